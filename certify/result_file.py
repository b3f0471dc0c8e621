"""The schema of a certification's result.json, with its only reader and writer.

docs/commands.md describes the keys. None stands for a missing or infinite number.
"""

import json
import math
from pathlib import Path
from typing import Any, TypedDict

from offline_agents import InputError
from offline_agents.files import PathLike, write_json

FORMAT_VERSION = 2
RESULT_FILE, POLICY_DIRECTORY = "result.json", "policy"


class BoundRow(TypedDict, total=False):
    """The bound at one radius or, with `upper` in place of `radius`, the clean interval."""

    radius: float
    estimate: Any
    lower: Any
    upper: Any
    status: str
    reason: str
    diagnostics: dict[str, Any]
    sigma: float
    noise_std: list[float]


class Run(TypedDict, total=False):
    """The outcome of one method, for one policy at one σ."""

    method: str
    kind: str
    guarantee: str
    functions: str | None
    policy: str | None
    policy_hash: str | None
    sigma: float
    noise_std: list[float]
    action_bounds: list[list[float]] | None
    dataset: dict[str, Any]
    has_given_starts: bool  # whether `start_states` replaced the logged start states
    log_value: float | None  # the behaviour policy's value in the dataset
    value_range: list[Any]
    clean: BoundRow
    certificates: list[BoundRow]
    others: dict[str, list[BoundRow]]
    diagnostics: dict[str, Any]
    effective_episodes: float | None
    model_errors: dict[str, Any] | None
    reward_model_error: dict[str, Any] | None


class Result(Run, total=False):
    """A certification. The keys of `Run` describe its best policy."""

    format_version: int
    runs: list[Run]
    second_opinions: list[Run]  # the runs of the methods after the first
    ranking: list[Run]
    comparisons: list[dict[str, Any]]
    requirement: dict[str, Any] | None
    claim: str
    assumptions: list[str]
    failure: str | None
    policy_options: dict[str, Any]
    denoiser: str | None
    denoiser_hash: str | None
    log: str | None  # the dataset's path or name
    log_hash: str | None
    log_notes: list[str]  # from the dataset's reader
    trusted_dimensions: list[int]
    time_limit: int | None
    device: str
    seconds: float
    config: dict[str, Any]


def write_result(directory: Path, result: Result, overwrite: bool) -> None:
    write_json(directory / RESULT_FILE, result, overwrite=overwrite)


def locate_result(source: PathLike) -> Path:
    path = Path(source).expanduser()
    return path / RESULT_FILE if path.is_dir() else path


def read_result(path: Path) -> Result:
    """Reads a result of any released format, and fills in the keys that early releases omit."""
    try:
        stored = json.loads(path.read_bytes())
        if stored["format_version"] > FORMAT_VERSION:
            raise InputError(f"{path} was written by a later release. Upgrade to open it.")
        result: Any = dict.fromkeys(("policy_hash", "denoiser", "denoiser_hash", "action_bounds"))
        result |= {name: stored["config"][name] for name in ("policy", "sigma")}
        result |= {"guarantee": stored["kind"].rpartition("; ")[2], "policy_options": {}} | stored
        for row in result["certificates"]:
            if not math.isfinite(row["radius"] + (row["lower"] or 0)):
                raise ValueError("a radius or a bound is not finite")
            row.setdefault("noise_std", result["noise_std"])
    except InputError:
        raise
    except (OSError, ValueError, LookupError, TypeError):
        raise InputError(f"{path} is not a certification. Pass its output directory.") from None
    return {"runs": [result], "second_opinions": []} | result
