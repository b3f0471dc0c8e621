"""Ranks the runs of each policy and σ, and assembles the contents of result.json."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from ml_collections import ConfigDict

from certify.result_file import FORMAT_VERSION, BoundRow, Result, Run


def _get_lower_bound(row: BoundRow) -> float:
    return -math.inf if row["lower"] is None else row["lower"]


def select_claimed_row(rows: Sequence[BoundRow]) -> BoundRow:
    """Returns the row with the largest certified radius, or the first row if none is certified."""
    certified = (row for row in rows if row["lower"] is not None)
    return max(certified, key=lambda row: row["radius"], default=rows[0])


def _select_best_sigmas(runs: Sequence[Run]) -> Run:
    """At each radius, takes every bound from the σ with the highest bound on the mean."""
    best_runs = [
        max(runs, key=lambda run: _get_lower_bound(run["certificates"][index]))
        for index in range(len(runs[0]["certificates"]))
    ]

    def select_rows(get_rows: Callable[[Run], list[BoundRow]]) -> list[BoundRow]:
        return [
            get_rows(run)[index] | {"sigma": run["sigma"], "noise_std": run["noise_std"]}
            for index, run in enumerate(best_runs)
        ]

    certificates = select_rows(lambda run: run["certificates"])
    others = {name: select_rows(lambda run: run["others"][name]) for name in runs[0]["others"]}  # noqa: B023
    claimed_run = best_runs[certificates.index(select_claimed_row(certificates))]
    return claimed_run | {"certificates": certificates, "others": others}


def _evaluate_requirement(config: ConfigDict, rows: Sequence[BoundRow]) -> dict[str, Any]:
    by_radius = sorted(rows, key=lambda row: row["radius"])
    passing = itertools.takewhile(lambda row: _get_lower_bound(row) >= config.require, by_radius)
    largest_radius = max((row["radius"] for row in passing), default=None)
    radius = max(config.radii or [0.0])
    is_met = largest_radius is not None and largest_radius >= radius
    return {
        "value": config.require,
        "radius": radius,
        "largest_radius": largest_radius,
        "met": is_met,
    }


def _compare_policies(first: Run, second: Run) -> dict[str, Any]:
    """Bounds the difference of two clean values, from their simultaneously valid intervals."""
    clean: Any = first["clean"]
    other: Any = second["clean"]

    def subtract_endpoints(end: str, other_end: str) -> float | None:
        return None if None in (clean[end], other[other_end]) else clean[end] - other[other_end]

    is_valid = clean["status"] == other["status"] == "ok"
    lower, upper = subtract_endpoints("lower", "upper"), subtract_endpoints("upper", "lower")
    better = None
    if is_valid and lower is not None and upper is not None and not lower <= 0 <= upper:
        better = (first if lower > 0 else second)["policy"]
    return {
        "policies": [first["policy"], second["policy"]],
        "sigmas": [first["sigma"], second["sigma"]],
        "estimate": subtract_endpoints("estimate", "estimate"),
        "lower": lower if is_valid else None,
        "upper": upper if is_valid else None,
        "better": better,
    }


def assemble_result(config: ConfigDict, runs_by_policy: list[list[Run]]) -> Result:
    """Ranks policies by their bounds, largest radius first. The top level describes the best."""

    def get_sort_key(run: Run) -> list[float]:
        rows = sorted(run["certificates"], key=lambda row: -row["radius"])
        return [_get_lower_bound(row) for row in rows]

    ranked = sorted(map(_select_best_sigmas, runs_by_policy), key=get_sort_key, reverse=True)
    runs = [run for runs in runs_by_policy for run in runs]
    rows = ranked[0]["certificates"]
    return {
        **ranked[0],  # type: ignore[typeddict-item]
        "format_version": FORMAT_VERSION,
        "ranking": [{"policy": x["policy"], "certificates": x["certificates"]} for x in ranked],
        "comparisons": [_compare_policies(*pair) for pair in itertools.combinations(ranked, 2)],
        "runs": runs,
        "requirement": None if config.require is None else _evaluate_requirement(config, rows),
        "config": config.to_dict(),
    }
