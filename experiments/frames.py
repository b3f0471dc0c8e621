"""Loads saved results into a data frame."""

import json
from pathlib import Path
from typing import Any

import pandas as pd

from certify.result_file import locate_result, read_result
from offline_agents import InputError
from offline_agents.files import PathLike


def load_results(*directories: PathLike) -> pd.DataFrame:
    """Loads the results that commands wrote.

    Args:
        *directories: Output directories, or paths of their result.json files.

    Returns:
        A data frame with one row for each radius of every run of every method, each episode of
        an evaluation, or each row of a study. The column `result` holds the source directory.

    Raises:
        InputError: If a path does not hold a readable result.
    """
    rows = []
    for path in map(locate_result, directories):
        try:
            result_rows = _read_rows(path)
        except InputError:
            raise
        except (OSError, ValueError, LookupError, TypeError):
            raise InputError(f"{path} is not a result. Pass an output directory.") from None
        rows += [{"result": str(path.parent), **row} for row in result_rows]
    return pd.json_normalize(rows)


def _read_rows(path: Path) -> list[dict[str, Any]]:
    result = json.loads(path.read_bytes())
    if "figures" in result:
        return [{"figure": name, **row} for name, rows in result["figures"].items() for row in rows]
    if "returns" in result:
        episodes = zip(result["returns"], result["lengths"], strict=True)
        return [{"return": episode_return, "length": length} for episode_return, length in episodes]
    if not (runs := result.get("logs")):  # an audit has those
        result = read_result(path)
        runs = result["runs"] + result["second_opinions"]
    config = result["config"]
    return [
        {
            name: run.get(name, result.get(name, config.get(name)))
            for name in ("method", "policy", "sigma")
        }
        | {"run": index, "confidence": config["confidence"], "clean": run["clean"], **row}
        for index, run in enumerate(runs)
        for row in run["certificates"]
    ]
