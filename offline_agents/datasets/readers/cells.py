"""Parses text columns as numbers and flags."""

from collections.abc import Callable

import numpy as np

from offline_agents.errors import InputError

LocationFormatter = Callable[[int], str]  # formats a row index for messages, as in "line 7"
_BOOLEAN_WORDS = {"true": 1, "t": 1, "yes": 1, "y": 1, "false": 0, "f": 0, "no": 0, "n": 0}
TIMEOUT_WORDS = r"time_?(limit|out).*|truncat.*|max_(episode_)?(steps|length)|step_limit|horizon"
TERMINATION_WORDS = r"termina.*|f[ae]ll.*|fail.*|crash.*|collision|dead|death|died|goal.*|success"


def parse_numbers(name: str, column: np.ndarray, locate: LocationFormatter) -> np.ndarray:
    """Converts `column` to numbers. Empty cells become NaN; a cell may hold a list or its text."""
    if column.dtype.kind in "biuf":
        return column
    import pandas as pd  # imported lazily, as it is slow to load

    cells = pd.Series(column.astype(str) if column.dtype.kind == "S" else column)
    present = cells.dropna()
    first = present.iloc[0] if len(present) else None
    if isinstance(first, str) and first.lstrip().startswith("["):
        present = present.str.replace(r"[][,]", " ", regex=True).str.split()
    if len(present) and np.ndim(present.iloc[0]):
        sizes = present.map(np.size)
        if (is_ragged := sizes != sizes.iloc[0]).any():
            row, size = is_ragged.idxmax(), sizes.iloc[0]
            raise InputError(f"{name!r} has {sizes[row]} values in {locate(row)}, not {size}.")
        values = np.array(present.tolist()).reshape(len(present), -1)
        matrix = np.full((len(cells), values.shape[1]), np.nan)
        matrix[present.index] = np.transpose(
            [parse_numbers(name, x, lambda i: locate(present.index[i])) for x in values.T]
        )
        return matrix
    text = present.astype(str).str.strip().str.lower()
    numbers = pd.to_numeric(text, errors="coerce").fillna(text.map(_BOOLEAN_WORDS))
    if len(invalid := text.index[numbers.isna() & (text != "")]):
        cell = str(cells[invalid[0]])[:30]
        raise InputError(f"{name!r} is {cell!r} in {locate(invalid[0])}. Store it as numbers.")
    return numbers.reindex(cells.index).to_numpy(float)
