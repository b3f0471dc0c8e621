"""The intervals in each of Yao and Du's figures, and their tables and plots."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from ml_collections import ConfigDict

from experiments.reporting.text import format_columns, format_number
from experiments.runtime.artifact_cache import ArtifactCache, Row, group_rows
from experiments.runtime.compilation_cache import clear_caches_between
from experiments.studies.intervals import ATTACK_MU, IntervalStudy, Scenario


class FigureSpec(NamedTuple):
    title: str
    methods: tuple[str, ...]
    targets: tuple[str, ...] = ("bcq",)
    rewards: str = "logged"


_BY_SEED = "draws", "averaged", "nested"
_MAIN_METHODS = "coindice", "nested"
FIGURE_SPECS = {
    "figure1": FigureSpec("CROP against DICE, by confidence", ("crop", *_MAIN_METHODS)),
    "figure2": FigureSpec("CROP against DICE, by dataset size", ("crop", *_MAIN_METHODS)),
    "figure3": FigureSpec(
        "Three seeds against averaging first: linear rewards", _BY_SEED, rewards="linear"
    ),
    "figure4": FigureSpec("Three seeds against averaging first: original rewards", _BY_SEED),
    "figure5": FigureSpec("DualDICE and GenDICE", ("dualdice", "gendice", *_MAIN_METHODS)),
    "percentile": FigureSpec("Lower bounds on the median episode", ("draws", "crop", "nested")),
    "targets": FigureSpec("BCQ against CQL as the target", _MAIN_METHODS, ("bcq", "cql")),
    "cost": FigureSpec("The cost of smoothing", ("timing",)),
    "adversarial": FigureSpec(
        "Clean against PGD-augmented training", _MAIN_METHODS, ("bcq", "bcq+pgd")
    ),
}


def _list_scenarios(config: ConfigDict, figure_name: str) -> list[Scenario]:
    spec, sizes = FIGURE_SPECS[figure_name], sorted(map(int, config.sizes))
    tasks = ["cartpole"] if figure_name == "adversarial" else config.tasks.split(",")
    sizes = {"figure2": sizes, "cost": sizes[:1]}.get(figure_name, sizes[-1:])
    scenarios = itertools.product(tasks, sizes, spec.targets)
    return [Scenario(task, size, target, spec.rewards) for task, size, target in scenarios]


def measure_figures(
    config: ConfigDict, cache: ArtifactCache, figures: Sequence[str]
) -> dict[str, list[Row]]:
    """Iterates over scenarios first, so that all figures share each scenario's fit."""
    rows: dict[str, list[Row]] = {name: [] for name in figures}
    scenarios = {scenario for name in figures for scenario in _list_scenarios(config, name)}
    for scenario in clear_caches_between(sorted(scenarios), interval=1):
        study = IntervalStudy(config, cache, scenario)
        for name in (name for name in figures if scenario in _list_scenarios(config, name)):
            rows[name] += [
                vars(scenario) | row
                for method in FIGURE_SPECS[name].methods
                for row in study.measure_rows(method)
                if row["series"].startswith("median") == (name == "percentile")
            ]
    return rows


def _select_default_confidence(rows: list[Row]) -> list[Row]:
    """Returns the rows at the confidence level nearest to 0.95."""
    nearest = min((row["confidence"] for row in rows), key=lambda level: abs(level - 0.95))
    return [row for row in rows if row["confidence"] == nearest]


def render_table(figure_name: str, rows: list[Row]) -> str:
    if figure_name == "cost":
        title = FIGURE_SPECS[figure_name].title
        column_keys = {"compile, s": "compile_seconds", "run, s": "seconds"}
    else:
        rows = _select_default_confidence(rows)
        title = f"{FIGURE_SPECS[figure_name].title}, at {rows[0]['confidence']:.0%}"
        column_keys = {name: name for name in ("truth", "estimate", "lower", "length", "covered")}
        column_keys[f"at mu {ATTACK_MU}"] = "bound"

    def format_cell(value: Any) -> str:
        return ("no", "yes")[value] if isinstance(value, bool) else format_number(value)

    table = {
        f"{row['task']}, {row['target']}, {row['size']:,} steps: {row['series']}"
        + (f" ({row['status']})" if row.get("status", "ok") != "ok" else ""): [
            format_cell(row[name]) for name in column_keys.values()
        ]
        for row in rows
    }
    return format_columns({title: list(column_keys), **table})


def plot_figure(figure_name: str, rows: list[Row]) -> Figure:
    tasks = group_rows(rows, lambda row: row["task"])
    row_count = 1 if figure_name in ("cost", "percentile") else 2
    figure = Figure(figsize=(max(4.2 * len(tasks), 7), 1.4 + 2.7 * row_count), layout="constrained")
    grid = figure.subplots(row_count, len(tasks), squeeze=False).T
    for column, (task, group) in zip(grid, tasks.items(), strict=True):
        column[0].set_title(task)
        (_plot_times if figure_name == "cost" else _plot_intervals)(figure_name, group, column)
    entries = {
        label: handle
        for axes in grid.flat
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    figure.legend(entries.values(), entries.keys(), loc="outside lower center", ncols=3)
    figure.suptitle(FIGURE_SPECS[figure_name].title)
    return figure


def _plot_times(figure_name: str, rows: list[Row], column: Any) -> None:
    names = [row["series"] for row in rows]
    run_times = [row["seconds"] for row in rows]
    column[0].bar(names, run_times, label="running")
    compile_times = [row["compile_seconds"] for row in rows]
    column[0].bar(names, compile_times, bottom=run_times, label="compiling")
    column[0].set_ylabel("seconds")


def _plot_intervals(figure_name: str, rows: list[Row], column: Any) -> None:
    """Plots lengths above and the intervals below. A cross marks one that excludes the truth."""
    x_key = "size" if figure_name == "figure2" else "confidence"
    show_target = len(FIGURE_SPECS[figure_name].targets) > 1
    rows = _select_default_confidence(rows) if figure_name == "figure2" else rows
    ticks = sorted({row[x_key] for row in rows})
    groups = group_rows(rows, lambda row: f"{row['target']}: " * show_target + row["series"])
    for index, (label, group) in enumerate(groups.items()):
        x = np.array([ticks.index(row[x_key]) for row in group])
        colour = f"C{index}"
        lower, upper, length, truth = (
            np.array([row[name] for row in group], float)
            for name in ("lower", "upper", "length", "truth")
        )
        y = lower if figure_name == "percentile" else length
        is_miss = np.array([row["covered"] is False for row in group])
        suffix = " (withheld)" * bool(np.isnan(lower).all())
        column[0].plot(x, y, "o-", color=colour, label=label + suffix)
        if is_miss.any():
            column[0].plot(x[is_miss], y[is_miss], "kx", markersize=12, label="truth outside")
        positions = x + 0.6 * ((index + 0.5) / len(groups) - 0.5)
        column[-1].vlines(positions, lower, upper, color=colour, linewidth=3)
        column[-1].plot(positions, truth, "k_", markersize=10, label="simulated truth")
    column[-1].set_ylabel("value per step")
    if figure_name != "percentile":
        column[0].set(ylabel="interval length", ylim=(0, None))
    for axes in column:
        axes.set_xticks(range(len(ticks)), [f"{tick:,}" for tick in ticks])
        axes.set_xlabel("transitions in the dataset" if x_key == "size" else x_key)
