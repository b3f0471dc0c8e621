"""Chooses and checks the commands' output paths."""

import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from experiments.runtime import console
from offline_agents import InputError
from offline_agents.files import write_json


def choose_path(config: ConfigDict, job: str, suffix: str = "") -> Path:
    default = f"results/{job}-{time.strftime('%Y%m%d-%H%M%S')}{suffix}"
    return Path(config.out or default).expanduser()


def choose_directory(config: ConfigDict, job: str, *file_names: str) -> Path:
    """Returns the output directory, after `check_writable`."""
    check_writable(directory := choose_path(config, job), file_names, config.overwrite)
    return directory


def check_writable(directory: Path, names: Iterable[str], overwrite: bool) -> None:
    """Raises `InputError` before a long job if a file is unwritable or would be overwritten."""
    for path in (directory / name for name in names):
        if path.exists() and not overwrite:
            raise InputError(
                f"{path} already exists. Choose another --config.out, or add --config.overwrite."
            )
        if path.is_dir():
            raise InputError(f"{path} is a directory. Choose another --config.out.")
    try:
        ancestor = next(filter(Path.exists, (directory, *directory.absolute().parents)))
        tempfile.TemporaryFile(dir=ancestor).close()
    except OSError as error:
        raise InputError(
            f"Cannot write in {directory}: {error.strerror}. Choose another --config.out."
        ) from None


def save_result(
    path: Path, contents: dict[str, Any], config: ConfigDict, start_time: float | None = None
) -> dict[str, Any]:
    """Writes and returns `contents`, with the device, the time since `start_time` and `config`."""
    timing = {} if start_time is None else {"seconds": time.perf_counter() - start_time}
    result = contents | {"device": console.describe_device(), **timing, "config": config.to_dict()}
    write_json(path, result, overwrite=config.overwrite)
    return result
