"""Summarises the suite's rows: coverage, tightness, refusals and ranking quality."""

import collections
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy import stats

from experiments.certification.common import encode_float
from experiments.configs.calibration_grid import REFERENCE_SIGMA
from experiments.reporting.deductions import MARGIN_KEYS
from experiments.reporting.text import format_columns, format_number
from experiments.runtime.artifact_cache import Row, group_rows

MAX_VIOLATION_FRACTION = 0.02
MAX_EXCESS = 0.03  # as a fraction of the truth's distance from a random policy's value
MIN_RANKED_POLICIES = 5


def compute_score(row: Row, key: str = "lower") -> float:
    """Normalises so that a random policy scores 0 and the truth 100. A refusal scores −∞."""
    if row[key] is None:
        return -np.inf
    distance = max(abs(row["truth"] - row["random_play"]), 1e-12)
    return 100 * (1 + (row[key] - row["truth"]) / distance)


def _rank_policies(rows: list[Row]) -> dict[str, Any]:
    """Returns Spearman's correlation with the truth, and the regret of the top-ranked policy."""
    truths = np.array([row["truth"] for row in rows])
    ranking: dict[str, Any] = {"policy_count": len(rows)}
    for key in ("lower", "estimate"):
        values = np.array([-np.inf if row[key] is None else row[key] for row in rows])
        is_varied = values.min() < values.max() and truths.min() < truths.max()
        # Between equal bounds, the choice may be the worst policy.
        regret = truths.max() - truths[values == values.max()].min()
        correlation = encode_float(stats.spearmanr(values, truths).statistic) if is_varied else None
        relative_regret = float(regret / max(np.ptp(truths), 1e-12))
        ranking[key] = {"correlation": correlation, "regret": relative_regret}
    return ranking


def _ablate_margins(rows: list[Row]) -> dict[str, dict[str, Any]]:
    """Returns, for each margin, how many bounds need it to stay valid, and its largest cost."""
    rows = [row for row in rows if row["lower"] is not None and row.get("diagnostics")]
    scores, ablations = np.array([compute_score(row) for row in rows]), {}
    for key in MARGIN_KEYS:
        raised = (row | {"lower": row["lower"] + (row["diagnostics"][key] or 0)} for row in rows)
        ablated = np.array([compute_score(row) for row in raised])
        ablations[key] = {
            "needed_count": int(np.sum((scores <= 100) & (ablated > 100))),
            "largest_cost": float(np.max(ablated - scores, initial=0)),
        }
    return ablations


def summarise_method(rows: list[Row]) -> dict[str, Any]:
    excesses = np.array([compute_score(row) / 100 - 1 for row in rows])
    reference = [row for row in rows if row["sigma"] == REFERENCE_SIGMA]

    def compute_median_score(rows: list[Row], is_attacked: bool) -> float | None:
        scores = [compute_score(row) for row in rows if bool(row["radius"]) == is_attacked]
        return encode_float(np.median(scores)) if scores else None

    own_agent_rows = [row for row in reference if row["is_own_agent"]]
    clean = group_rows([row for row in reference if not row["radius"]], lambda row: row["dataset"])
    refusals = collections.Counter(row["status"] for row in rows if row["lower"] is None)
    return {
        "bound_count": len(rows),
        "refusals": dict(refusals),
        "violation_count": int(np.sum(excesses > 0)),
        "largest_excess": float(excesses.max(initial=0)),
        "median_score": [compute_median_score(rows, x) for x in (False, True)],
        "own_agent_score": [compute_median_score(own_agent_rows, x) for x in (False, True)],
        "margins": _ablate_margins(rows),
        "rankings": {
            name: _rank_policies(group)
            for name, group in clean.items()
            if len(group) >= MIN_RANKED_POLICIES
        },
    }


def find_failure(summaries: dict[str, Any]) -> str | None:
    for method, summary in summaries.items():
        count, excess = summary["violation_count"], summary["largest_excess"]
        if count > MAX_VIOLATION_FRACTION * summary["bound_count"] or excess > MAX_EXCESS:
            return (
                f"{count} of {summary['bound_count']} bounds of {method} exceed the truth, by up "
                f"to {excess:.1%} of its distance from a random policy's value."
            )
    return None


def render_summaries(summaries: dict[str, Any]) -> str:
    table: dict[str, list[str]] = collections.defaultdict(list)
    rankings = {"dataset, method, ranked by": ["policies", "Spearman", "regret"]}
    for method, summary in summaries.items():
        count = summary["bound_count"]
        cells = {
            "method": method[:10],
            "bounds": str(count),
            "refused": f"{sum(summary['refusals'].values()) / count:.1%}",
            "coverage": f"{1 - summary['violation_count'] / count:.1%}",
            "largest excess over the truth, normalised": f"{summary['largest_excess']:.1%}",
            "median score, no attack": format_number(summary["median_score"][0]),
            "median score, under attack": format_number(summary["median_score"][1]),
            "own agent's median score, no attack": format_number(summary["own_agent_score"][0]),
            "own agent's median score, under attack": format_number(summary["own_agent_score"][1]),
        }
        for key, margin in summary["margins"].items():
            cells[f"bounds that need {key}"] = str(margin["needed_count"])
        for label, cell in cells.items():
            table[label].append(cell)
        for name, ranking in summary["rankings"].items():
            for key in ("lower", "estimate"):
                quality = map(format_number, ranking[key].values())
                rankings[f"{name}, {method}, {key}"] = [str(ranking["policy_count"]), *quality]
    return "\n\n".join(format_columns(rows) for rows in (table, rankings) if len(rows) > 1)


def plot_bounds(rows: list[Row]) -> Figure:
    """Plots bound against truth, with a random policy at 0 and each dataset's best policy at 1."""
    by_method = group_rows(rows, lambda row: row["method"])
    figure = Figure(figsize=(5 * len(by_method) + 2.5, 5), layout="constrained")
    panels = figure.subplots(ncols=len(by_method), squeeze=False)[0]
    for axes, (method, method_rows) in zip(panels, by_method.items(), strict=True):
        points = {}
        for name, group in group_rows(method_rows, lambda row: row["dataset"]).items():
            keys = "truth", "lower", "random_play"
            truth, lower, origin = np.array([[row[key] for row in group] for key in keys], float)
            unit = max(np.abs(truth - origin).max(), 1e-12)
            points[name] = (truth - origin) / unit, (lower - origin) / unit
        # Below every truth, so that a clipped bound never looks like a violation.
        bottom = min(0, *(truth.min() for truth, _ in points.values())) - 0.25
        for index, (name, (truth, lower)) in enumerate(points.items()):
            marker = "os^Dv"[index // 10 % 5]
            axes.plot(truth, np.fmax(lower, bottom), marker, markersize=4, label=name)
        axes.axline((0, 0), slope=1, color="grey", linewidth=1)
        axes.set(title=method, xlabel="truth", ylabel="bound (refused or very low: at the bottom)")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right upper", fontsize=7)
    return figure
