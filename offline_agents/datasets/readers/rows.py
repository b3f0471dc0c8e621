"""Groups rows into episodes, and drops the rows that are not transitions."""

import numpy as np

from offline_agents.datasets.readers.cells import LocationFormatter
from offline_agents.datasets.readers.context import ReaderContext
from offline_agents.errors import InputError

FLAG_ROLES = ("terminals", "timeouts", "dones")
Columns = dict[str, np.ndarray]  # by role; "row" holds each row's index in the input


def _has_end_flag(table: Columns) -> np.ndarray:
    default = np.zeros(len(table["row"]), bool)
    flags = (table[name][:, 0] != 0 for name in FLAG_ROLES if name in table)
    return np.logical_or.reduce([default, *flags])


def _is_last_row(table: Columns) -> np.ndarray:
    default = np.zeros(len(table["row"]), bool)
    return table.get("last_rows", default) | table.get("stops", default)


def check_end_flags(table: Columns, locate: LocationFormatter) -> None:
    """Raises InputError for an end flag within an episode, which would add a false start state."""
    if "episode" not in table:
        return
    is_early = (_has_end_flag(table) & ~_is_last_row(table))[:-1]
    if "step" in table:
        is_early &= np.diff(table["step"][:, 0].astype(float)) > 0
    if is_early.any():
        raise InputError(
            f"An episode ends in {locate(table['row'][is_early.argmax()])}, but its id continues. "
            "Flag only its last row or, if one id has several episodes, map it as 'environment'."
        )


def drop_reset_rows(context: ReaderContext, table: Columns, locate: LocationFormatter) -> Columns:
    """Drops the row after each episode end, in which a Gymnasium vector environment only resets."""
    is_reset = np.append(False, (_has_end_flag(table) & ~table.get("stops", np.False_))[:-1])
    if context.reset_rows is None and is_reset.sum() >= 3 and not table["rewards"][is_reset].any():
        states, rows = table["observations"], np.flatnonzero(is_reset[:-1])
        # A reset step moves from a final state to one that is nearer to the first start state.
        distance = np.linalg.norm(states[rows] - states[0], axis=1)
        if np.mean(np.linalg.norm(states[rows + 1] - states[0], axis=1) < distance) > 0.9:
            raise InputError(
                f"The row after each episode, such as {locate(table['row'][rows[0]])}, looks like "
                "a reset step. Set reset_rows to True to drop such rows, or else to False."
            )
    if not context.reset_rows:
        return table
    if "stops" in table:
        table["stops"] = table["stops"] | np.roll(table["stops"] & is_reset, -1)
    context.add_note(f"{is_reset.sum():,} rows were dropped, as they only reset an episode.")
    return {role: values[~is_reset] for role, values in table.items()}


def split_observations(table: Columns, observations: np.ndarray) -> Columns:
    """Splits `observations` that have one extra row in each episode, or in the whole dataset."""
    is_end = _has_end_flag(table)
    if "episode" in table:
        is_end[:-1] |= table["episode"][1:] != table["episode"][:-1]
    is_end[-1], extra_count = True, len(observations) - len(is_end)
    if extra_count == is_end.sum():
        row = table["row"] + np.cumsum(is_end) - is_end
        return {"observations": observations[row], "next_observations": observations[row + 1]}
    if extra_count == 1:
        is_known = np.append(~is_end[:-1], True)
        pairs = {"observations": observations[:-1], "next_observations": observations[1:]}
        return pairs | {"known_successors": is_known}
    raise InputError(
        f"There are {len(observations)} observations for {len(is_end)} steps in {is_end.sum()} "
        "episodes. Provide one for each step, or one more in each episode."
    )


def sort_into_episodes(
    context: ReaderContext, table: Columns, locate: LocationFormatter
) -> Columns:
    """Sorts the rows into episode order, and marks the last row of each episode."""
    labels = [table[role] for role in ("environment", "episode") if role in table]
    if not labels and not {"step", "episode_starts"} & table.keys():
        return table
    group = np.zeros(len(table["row"]), int)
    for values in labels:
        import pandas as pd

        codes, names = pd.factorize(values)
        if (codes < 0).any():
            raise InputError(f"The episode id is missing in {locate(int(codes.argmin()))}. Add it.")
        group = pd.factorize(group * len(names) + codes)[0]
    order = np.argsort(group, kind="stable")
    if "step" in table and "episode" in table:
        by_step = np.lexsort((table["step"][:, 0], group))
        is_repeat = (np.diff(group[by_step]) == 0) & (np.diff(table["step"][by_step, 0]) == 0)
        order = order if is_repeat.any() else by_step
    if (order != table["row"]).any():
        table = {role: values[order] for role, values in table.items()}
        group = group[order]

    is_last = np.append(np.diff(group) != 0, True)
    if "episode" not in table:
        table["stops"], is_last = is_last, np.zeros_like(is_last)
    if "episode_starts" in table:
        is_last[:-1] |= table["episode_starts"][1:, 0] != 0
    if {"episode", "step", "episode_starts"} & table.keys():
        table["last_rows"] = is_last
    return _validate_timesteps(context, table, locate) if "step" in table else table


def _validate_timesteps(
    context: ReaderContext, table: Columns, locate: LocationFormatter
) -> Columns:
    """Checks that timesteps are consecutive, and drops episodes whose start is missing.

    A missing or repeated row would pair a state with the wrong successor.
    """
    step = table["step"][:, 0].astype(float)
    increment = np.diff(step)
    if "episode" not in table:
        table["last_rows"][:-1] |= (increment < 0) & (step[1:] == step.min())
    is_end = _is_last_row(table) | _has_end_flag(table)
    is_step_index = (~is_end).any() and (step % 1 == 0).all()
    is_step_index = is_step_index and (increment[~is_end[:-1]] == 1).mean() > 0.5
    if (is_invalid := ~is_end[:-1] & ~(increment == 1 if is_step_index else increment > 0)).any():
        i = is_invalid.argmax()
        raise InputError(
            f"Step {step[i + 1]:g}, in {locate(table['row'][i + 1])}, follows step {step[i]:g}. "
            "Fix the missing or repeated row, or ignore steps with columns={'step': None}."
        )
    is_first = np.append(True, is_end[:-1])
    starts_late = step[is_first] > step.min()
    has_missing_starts = is_step_index and 0 < starts_late.mean() < 0.5
    if not has_missing_starts or ("episode" not in table and not starts_late[0]):
        return table
    is_kept = ~starts_late[np.cumsum(is_first) - 1]
    context.add_note(f"{np.sum(~is_kept):,} rows were dropped, as their episodes lack a start.")
    return {role: values[is_kept] for role, values in table.items()}


def merge_final_rows(table: Columns) -> Columns:
    """Converts an episode's last row to a next observation if it has no action and reward."""
    is_empty = np.isnan(table["actions"]).all(axis=1) & np.isnan(table["rewards"]).all(axis=1)
    if not is_empty.any() or "next_observations" in table:
        return table
    is_last, has_flag = _is_last_row(table), _has_end_flag(table)
    is_final = is_empty & (is_last | has_flag | np.roll(has_flag, 1))
    is_final &= ~np.roll(is_last | is_empty, 1)
    is_final[0] = False
    before_final = np.roll(is_final, -1)
    for role in {*FLAG_ROLES, "last_rows", "stops"} & table.keys():
        table[role] = table[role].copy()
        table[role][before_final] = np.maximum(table[role][before_final], table[role][is_final])
    table["next_observations"] = np.roll(table["observations"], -1, axis=0)
    table["known_successors"] = before_final | ~(is_last | _has_end_flag(table))
    table["known_successors"][-1] = False
    return {role: values[~is_final] for role, values in table.items()}
