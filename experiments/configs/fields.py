"""Declares, sets and validates config fields. This module does not import JAX."""

import ast
import contextlib
import math
import numbers
import os
from collections.abc import Sequence
from typing import Any

from ml_collections.config_dict import ConfigDict, FieldReference, placeholder

from offline_agents import InputError

_TYPE_DESCRIPTIONS = {
    bool: "True or False",
    int: "an integer",
    float: "a finite number",
    tuple: "finite numbers, such as '(0,0.1)'",
    str: "a string",
}


def make_untyped_field(default: Any) -> Any:
    """Returns a field that accepts any type, such as a value or a tuple of values."""
    return FieldReference(default, field_type=object)


def make_optional_fields(field_type: type, *names: str) -> dict[str, Any]:
    """Returns a field of `field_type` for each of `names`, with the default None."""
    return {name: placeholder(field_type) for name in names}


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and math.isfinite(value)


def make_run_fields() -> dict[str, Any]:
    return {"out": placeholder(str), "overwrite": False, "seed": 0}


def make_dataset_fields() -> dict[str, Any]:
    return {
        **make_optional_fields(str, "dataset", "split", "start_states"),
        **make_optional_fields(str, "columns", "observation_keys"),
        **make_optional_fields(str, "at_time_limit", "endings", "timeout_reasons", "last_step"),
        **make_optional_fields(bool, "discrete", "reset_rows"),
        **make_optional_fields(tuple, "action_low", "action_high"),
        "time_limit": placeholder(int),
    }


def make_policy_fields() -> dict[str, Any]:
    """Returns the fields for the pre- and post-processing that an exported policy omits."""
    return {
        **make_optional_fields(tuple, "action_low", "action_high"),
        **make_optional_fields(tuple, "observation_mean", "observation_std"),
        "rescale_actions": placeholder(bool),
        "observation_clip": placeholder(float),
        "check_pairs": placeholder(str),
    }


def flatten_config(config: Any, prefix: str = "") -> dict[str, Any]:
    """Returns every field, keyed by its dotted name."""
    flat: dict[str, Any] = {}
    for name, value in config.items():
        is_section = isinstance(value, ConfigDict | dict)
        flat |= flatten_config(value, f"{prefix}{name}.") if is_section else {prefix + name: value}
    return flat


def add_agent_field(config: ConfigDict, field: str) -> None:
    """Adds an agent hyperparameter that no config lists. `check_training` validates it later."""
    section, _, name = field.rpartition(".")
    if section in ("agent", "train.agent") and section.partition(".")[0] in config:
        with (agent := config[section]).unlocked():
            if name.isidentifier() and name not in agent:
                agent[name] = make_untyped_field(None)


def set_field(config: ConfigDict, field: str, value: Any, is_optional: bool) -> None:
    """Sets a field from a value or its string form, converted to the field's type."""
    section, _, name = field.rpartition(".")
    parent = config[section] if section else config
    field_type = parent.get_type(name)
    if field_type is object:
        parent[name] = _parse_literal(value)
        return
    is_unset = is_optional and value in (None, "None")
    parent[name] = None if is_unset else convert_field(field, field_type, value)


def convert_field(field: str, field_type: type, value: Any) -> Any:
    try:
        return _convert_value(field_type, value)
    except (ValueError, TypeError, SyntaxError, OverflowError):
        raise InputError(
            f"{field} must be {_TYPE_DESCRIPTIONS[field_type]}; got {value!r}."
        ) from None


def _parse_literal(value: Any) -> Any:
    if isinstance(value, str) and not os.path.exists(value):
        with contextlib.suppress(ValueError, SyntaxError):
            value = ast.literal_eval(value)
    return tuple(value) if isinstance(value, list) else value


def _convert_value(field_type: type, value: Any) -> Any:
    if value is None:
        raise ValueError
    if field_type is str:
        return str(value)
    if field_type is bool:
        return ("false", "true", "0", "1").index(str(value).lower()) % 2 == 1
    if field_type is tuple:
        items = ast.literal_eval(value) if isinstance(value, str) else value
        items = [items] if isinstance(items, int | float) else items
        return tuple(item if type(item) is int else _convert_value(float, item) for item in items)
    number = float(value)
    if not math.isfinite(number) or (field_type is int and not number.is_integer()):
        raise ValueError
    return field_type(number)


def require(is_valid: Any, config: ConfigDict, field: str, requirement: str) -> None:
    if not is_valid:
        raise InputError(f"{field} must be {requirement}; got {config[field]!r}.")


def require_value(config: ConfigDict, field: str, example: str) -> None:
    if not config[field]:
        raise InputError(f"No {field} is given. Add --config.{field}={example}.")


def require_choices(config: ConfigDict, **choices_by_field: Sequence[str]) -> None:
    for field, choices in choices_by_field.items():
        require(config[field] in choices, config, field, f"one of {', '.join(choices)}")


def require_subset(config: ConfigDict, field: str, choices: Sequence[str]) -> None:
    is_subset = set(config[field].split(",")) <= set(choices)
    require(is_subset, config, field, f"a subset of {','.join(choices)}")


def require_at_least(config: ConfigDict, **minimums: float) -> None:
    for field, bound in minimums.items():
        require(config[field] is None or config[field] >= bound, config, field, f"at least {bound}")


def require_all_at_least(config: ConfigDict, field: str, minimum: float, requirement: str) -> None:
    """Requires a tuple that is not empty and has no value below `minimum`."""
    require(config[field] and min(config[field]) >= minimum, config, field, requirement)


def require_confidence(config: ConfigDict) -> None:
    require(0 < config.confidence < 1, config, "confidence", "between 0 and 1, such as 0.95")


def check_run_fields(config: ConfigDict) -> None:
    require(0 <= config.seed < 2**31, config, "seed", "from 0 to 2147483647")
