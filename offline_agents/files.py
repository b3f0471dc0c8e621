"""Atomic file writes."""

import contextlib
import json
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from offline_agents.errors import InputError

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def atomic_write(path: PathLike, *, overwrite: bool = False) -> Iterator[Path]:
    """Yields a temporary path, which is renamed to `path` only if the block succeeds."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.{path.name}")
    try:
        yield temporary_path
        if path.exists() and not overwrite:
            raise InputError(f"{path} already exists. Choose another name, or set overwrite=True.")
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_json(path: PathLike, contents: Any, *, overwrite: bool = False) -> None:
    text = json.dumps(contents, indent=2, allow_nan=False) + "\n"
    with atomic_write(path, overwrite=overwrite) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")
