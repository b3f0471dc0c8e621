"""Data frames, from memory or from a table file."""

from typing import Any

from offline_agents.datasets.readers.columns import parse_columns
from offline_agents.datasets.readers.context import DatasetArgs, ReaderContext
from offline_agents.datasets.readers.roles import VECTOR_ROLES, infer_role
from offline_agents.errors import InputError


def read_frame(
    context: ReaderContext, frame: Any, row_label: str = "row", offset: int = 0
) -> DatasetArgs:
    """Parses `frame`. Messages number its rows from `offset`, after the word `row_label`."""
    if any(frame.index.names):
        frame = frame.reset_index()
    is_empty = frame.isna().all(axis=1).to_numpy()
    if is_empty.any():
        context.add_note(f"{is_empty.sum():,} empty rows were dropped.")
    indices, frame = (~is_empty).nonzero()[0] + offset, frame[~is_empty]
    if len(duplicates := frame.columns[frame.columns.duplicated()]):
        raise InputError(f"Two columns are named {duplicates[0]!r}. Rename one.")
    if frame.empty:
        raise InputError("The table has no rows. Provide one row for each step.")
    columns = {
        str(name): values.to_numpy()
        for name, values in frame.items()
        if values.notna().any() or infer_role(str(name)) in (*VECTOR_ROLES, "rewards")
    }
    return parse_columns(context, columns, lambda i: f"{row_label} {indices[i]}", allow_blanks=True)
