"""Converts named columns with one row for each step to the arguments of `make_dataset`."""

import functools
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from offline_agents.datasets.readers import cells, rows
from offline_agents.datasets.readers.cells import LocationFormatter
from offline_agents.datasets.readers.context import DatasetArgs, ReaderContext
from offline_agents.datasets.readers.roles import VECTOR_ROLES, assign_roles, normalise_name
from offline_agents.datasets.readers.rows import FLAG_ROLES, Columns
from offline_agents.errors import InputError

LABEL_ROLES = ("episode", "environment", "reason")


def parse_columns(
    context: ReaderContext,
    raw_columns: Mapping[str, Any],
    locate: LocationFormatter = "row {}".format,
    *,
    allow_blanks: bool = False,
) -> DatasetArgs:
    """Returns the arguments of `make_dataset`. With `allow_blanks`, an empty flag is false."""
    arrays = {str(name): np.asarray(values) for name, values in raw_columns.items()}
    arrays = {name: values for name, values in arrays.items() if values.ndim}
    table = {
        role: stack_columns(context, role, {x: arrays[x] for x in names}, locate)
        for role, names in assign_roles(context, arrays).items()
    }
    if allow_blanks:
        table |= {x: np.nan_to_num(table[x]) for x in (*FLAG_ROLES, "episode_starts") if x in table}
    row_count, all_observations = len(table["rewards"]), None
    if not row_count:
        raise InputError("The dataset has no rows. Provide one row for each step.")
    if len(table["observations"]) > row_count and "next_observations" not in table:
        all_observations = table.pop("observations")
    for role, values in table.items():
        if len(values) != row_count:
            raise InputError(f"'{role}' has {len(values)} rows, but 'rewards' has {row_count}.")
    if "reason" in table:
        table = _parse_end_reasons(context, table.pop("reason"), locate) | table
    table["row"] = np.arange(row_count)
    if all_observations is not None:
        table |= rows.split_observations(table, all_observations)
    table = rows.merge_final_rows(rows.sort_into_episodes(context, table, locate))
    rows.check_end_flags(table, locate)
    table = rows.drop_reset_rows(context, table, locate)

    for role in (*VECTOR_ROLES, "rewards"):
        if role in table and not np.isfinite(table[role]).all():
            invalid_row = table["row"][~np.isfinite(table[role]).all(axis=1)].min()
            raise InputError(
                f"'{role}' has NaN or infinite values, or empty cells, first in "
                f"{locate(invalid_row)}. Fix them, or remove their episodes."
            )
    log_probs = table.get("log_probabilities")
    if "probabilities" in table:
        with np.errstate(all="ignore"):
            log_probs = np.log(table["probabilities"])
    names = (*VECTOR_ROLES, *FLAG_ROLES, "rewards", "last_rows", "stops", "known_successors")
    return {name: table.get(name) for name in names} | {"behaviour_log_probabilities": log_probs}


def stack_columns(
    context: ReaderContext, role: str, parts: Columns, locate: LocationFormatter
) -> np.ndarray:
    """Combines the columns `parts` of one role into [N] labels or an [N, width] array."""
    if role in LABEL_ROLES:
        labels = [values.reshape(len(values), -1) for values in parts.values()]
        if any(x.shape[1] > 1 or (x.dtype.kind == "f" and (x % 1 > 0).any()) for x in labels):
            raise InputError(
                f"{next(iter(parts))!r} does not hold a label for each row. If it is not the "
                f"{role}, pass columns={{'{role}': None}}."
            )
        columns = (x[:, 0] for x in labels)
        return functools.reduce(lambda a, b: a.astype(str) + "/" + b.astype(str), columns)
    numbers = {name: cells.parse_numbers(name, values, locate) for name, values in parts.items()}
    has_paths = any(re.search(r"[/.]", name) for name in parts)
    if role in VECTOR_ROLES and has_paths and role not in context.columns:
        nested = {re.split(r"[/.]", name, maxsplit=1)[-1]: x for name, x in numbers.items()}
        if role == "actions":
            return context.flatten_parts(nested, name="Actions")
        return context.flatten_parts(nested, context.observation_keys)
    flat = [context.flatten_parts(values) for values in numbers.values()]
    return np.hstack(flat) if len(flat) > 1 else flat[0]


def _parse_end_reasons(
    context: ReaderContext, reasons: np.ndarray, locate: LocationFormatter
) -> Columns:
    """Converts a column of end reasons to "timeouts" and "dones" flags."""
    import pandas as pd

    codes, names = pd.factorize(reasons)
    end_types = []
    for index, word in enumerate(map(normalise_name, names)):
        if word in ("", "none", "running"):
            end_types.append("")
        elif context.timeout_reasons is not None:
            is_timeout = word in map(normalise_name, context.timeout_reasons)
            end_types.append("timeouts" if is_timeout else "terminals")
        elif re.fullmatch(cells.TIMEOUT_WORDS, word):
            end_types.append("timeouts")
        elif re.fullmatch(cells.TERMINATION_WORDS, word):
            end_types.append("terminals")
        else:
            raise InputError(
                f"The end reason {names[index]!r}, in {locate(int(np.argmax(codes == index)))}, "
                "may be a truncation or a termination. List the truncations in timeout_reasons."
            )
    row_types = np.array([*end_types, ""])[codes]
    return {"timeouts": (row_types == "timeouts")[:, None], "dones": (row_types != "")[:, None]}
