"""Infers the role of each column, such as observations or rewards, from its name."""

import re
from collections.abc import Mapping
from typing import Any

from offline_agents.datasets.readers.context import ReaderContext, get_natural_sort_key
from offline_agents.errors import InputError, suggest_name

_OBSERVATION = "(observations?|obs|states?|s|o)"
ROLE_PATTERNS = {
    "observations": _OBSERVATION,
    "next_observations": f"(next|new)_?{_OBSERVATION}|{_OBSERVATION}_?(next|prime|tp1)",
    "actions": "actions?|acts?|a",
    "rewards": "rewards?|rews?|r",
    "terminals": "(is_)?(terminals?|terminated|terminateds|terminations?)",
    "timeouts": "(is_)?(time_?outs?|truncated|truncateds|truncations?)|time_?limit_truncated",
    "dones": "(is_)?dones?",
    "reason": "(end|done|termination|stop)_reason|reason",
    "episode": "(episodes?|ep|runs?|traj|trajectory|rollout)(_?(ids?|index|idx|num|number))?",
    "episode_starts": "episode_starts?|is_first",
    "environment": "(env|worker)_?(id|index|idx)|env",
    "step": "(time_?)?step(_?(id|index|idx))?|t|frame_index",
    "probabilities": "(action|behaviou?r)_prob(s|ability|abilities)?|propensity|pscore",
    "log_probabilities": "(infos_)?((action|behaviou?r)_)?log_?p(robs?|robability|robabilities)?",
}
VECTOR_ROLES = ("observations", "next_observations", "actions")
_METADATA = re.compile(
    r"(unnamed.*|index|idx|id|level_0|seed|date.*|time|timestamp"
    r"|.*_time|.*returns?|discount|infos?_.*)?"
)


def normalise_name(name: str) -> str:
    return re.sub(r"[\W_]+", "_", str(name).lower()).strip("_")


def infer_role(name: str) -> str | None:
    """Returns the role of a column, or None. Vectors may be split, as in obs_3 or obs/arm."""
    for role, pattern in ROLE_PATTERNS.items():
        if re.fullmatch(pattern, normalise_name(name)):
            return role
    stems = re.sub(r"_?\d+$", "", normalise_name(name)), normalise_name(re.split(r"[/.]", name)[0])
    matches = (r for r in VECTOR_ROLES for stem in stems if re.fullmatch(ROLE_PATTERNS[r], stem))
    return next(matches, None)


def assign_roles(context: ReaderContext, columns: Mapping[str, Any]) -> dict[str, list[str]]:
    """Maps each role to its column names. `context.columns` overrides the inferred roles."""
    explicit = {role: _resolve_names(role, x, columns) for role, x in context.columns.items()}
    assigned = {name for names in explicit.values() for name in names}
    inferred: dict[str | None, list[str]] = {}
    for name in (name for name in columns if name not in assigned):
        inferred.setdefault(infer_role(name), []).append(name)
    unassigned = [x for x in inferred.pop(None, []) if not _METADATA.fullmatch(normalise_name(x))]
    roles = {str(role): sorted(names, key=_get_column_sort_key) for role, names in inferred.items()}
    roles |= explicit

    numeric = [name for name in unassigned if _has_numbers(columns[name])]
    if "observations" not in roles and numeric and all(columns[x].ndim == 1 for x in numeric):
        next_names = [name for name in numeric if normalise_name(name).startswith("next_")]
        roles["observations"] = [name for name in numeric if name not in next_names]
        listing = ", ".join(roles["observations"])
        context.add_note(f"Observations are taken to be, in this order: {listing}.")
        original_names = {normalise_name(name): name for name in next_names}
        expected = [f"next_{normalise_name(name)}" for name in roles["observations"]]
        if set(expected) <= original_names.keys():
            roles.setdefault("next_observations", [original_names[name] for name in expected])
    elif unassigned:
        listing = ", ".join(unassigned[:12]) + ", ..." * (len(unassigned) > 12)
        context.add_note(f"These columns are not used: {listing}.")
    for role in ("rewards", "actions", "observations"):
        if not roles.get(role):
            raise InputError(f"There is no '{role}' column. Pass columns={{'{role}': NAME}}.")
    for role, names in roles.items():
        if role not in explicit and role in inferred:
            _check_unambiguous(role, names)
    return {role: names for role, names in roles.items() if names}


def _has_numbers(column: Any) -> bool:
    """Returns whether any leading cell is numeric, so that a partly corrupt column is reported."""
    cells = (str(cell).strip().lower() for cell in column[:100])
    pattern = r"[-+]?[\d.,]+(e[-+]?\d+)?|true|false|\[.*"
    return any(re.fullmatch(pattern, cell, re.DOTALL) for cell in cells)


def _get_column_sort_key(name: str) -> list[Any]:
    return get_natural_sort_key(normalise_name(name))


def _resolve_names(role: str, names: Any, columns: Mapping[str, Any]) -> list[str]:
    """Resolves the user's `names` for `role` to keys of `columns`."""
    if role not in ROLE_PATTERNS:
        raise InputError(f"columns has the key {role!r}. Use some of {', '.join(ROLE_PATTERNS)}.")
    original_names = {normalise_name(name): name for name in columns}
    listed = [names] if isinstance(names, str) else list(names or ())
    if len(listed) > 1 and role not in (*VECTOR_ROLES, "episode"):
        raise InputError(f"columns names {len(listed)} columns as the {role}. Name one.")
    if missing := [x for x in listed if normalise_name(x) not in original_names]:
        raise InputError(f"There is no column {missing[0]!r}.{suggest_name(missing[0], columns)}")
    return [name if name in columns else original_names[normalise_name(name)] for name in listed]


def _check_unambiguous(role: str, names: list[str]) -> None:
    """Raises InputError unless `names` are one column, or the parts of one vector."""
    stems = {re.sub(r"_?\d+$", "", normalise_name(re.split(r"[/.]", name)[0])) for name in names}
    has_duplicates = len({*map(normalise_name, names)}) < len(names)
    if len(stems) > 1 or (len(names) > 1 and role not in VECTOR_ROLES) or has_duplicates:
        raise InputError(
            f"Both {names[0]!r} and {names[-1]!r} could be the {role}. "
            f"Choose with columns={{'{role}': NAME}}."
        )
