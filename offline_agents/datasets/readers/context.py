"""The options and helpers that all readers share."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from offline_agents.errors import InputError

DatasetArgs = dict[str, Any]  # for `make_dataset`
WORKING_COPIES = 4  # copies of the data during validation and transfer to the device


def get_natural_sort_key(name: str) -> list[Any]:
    """Returns a sort key that puts obs_2 before obs_10."""
    return [int(part) if part.isdecimal() else part.lower() for part in re.split(r"(\d+)", name)]


def check_memory(stored_bytes: float) -> None:
    """Raises InputError if loading `stored_bytes` of data would exhaust the available memory."""
    required = WORKING_COPIES * stored_bytes
    available = psutil.virtual_memory().available
    if required > available:
        raise InputError(
            f"Loading needs about {required / 1e9:,.1f} GB of memory, but {available / 1e9:,.1f} "
            "GB is available. Keep fewer episodes, or use a larger machine."
        )


def get_leaves(nested: Any, prefix: str = "") -> dict[str, Any]:
    """Returns the arrays in nested dicts and tuples, keyed by paths such as "arm/position"."""
    if isinstance(nested, Mapping | tuple):
        items = nested.items() if isinstance(nested, Mapping) else enumerate(nested)
        children = (get_leaves(part, f"{prefix}{name}/") for name, part in items)
        return {path: leaf for child in children for path, leaf in child.items()}
    return {prefix[:-1]: nested}


@dataclasses.dataclass
class ReaderContext:
    """A reader's path and options, which `load_dataset` documents, and its notes for the user."""

    path: Path
    columns: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    observation_keys: Sequence[str] | None = None
    timeout_reasons: Sequence[str] | None = None
    action_bounds: Any = None
    split: str | None = None
    last_step: str | None = None
    reset_rows: bool | None = None
    notes: list[str] = dataclasses.field(default_factory=list)

    def add_note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def flatten_parts(
        self, nested: Any, keys: Sequence[str] | None = None, name: str = "Observations"
    ) -> np.ndarray:
        """Concatenates the leaves of `nested` to [N, width], in the order of `keys` or by name."""
        parts = get_leaves(nested)
        order = sorted(parts, key=get_natural_sort_key)
        if keys and order != [""]:
            matches = {key: [x for x in order if f"{x}/".startswith(f"{key}/")] for key in keys}
            if missing := [key for key, paths in matches.items() if not paths]:
                raise InputError(f"No observation part {missing[0]!r} is among {', '.join(order)}.")
            order = [path for paths in matches.values() for path in paths]
        if len(parts) > 1:
            self.add_note(f"{name} are, in this order: {', '.join(order)}.")
        arrays = [np.asarray(parts[path]) for path in order]
        if len({len(array) for array in arrays}) > 1:
            raise InputError(f"The parts {', '.join(order)} must have the same length.")
        flat = [array.reshape(len(array), int(np.prod(array.shape[1:]))) for array in arrays]
        return np.hstack(flat) if len(flat) > 1 else flat[0]
