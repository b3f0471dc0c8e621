"""Plots of saved results."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from certify.registry import ESTIMATORS
from certify.result_file import Result
from experiments.reporting.text import get_unit_name, get_value_label
from offline_agents.files import atomic_write


def save_figure(figure: Figure, path: Path, overwrite: bool, dpi: int = 110) -> None:
    with atomic_write(path, overwrite=overwrite) as temporary_path:
        figure.savefig(temporary_path, dpi=dpi)


def _format_radius_label(result: Any) -> str:
    config = result["config"]
    name = "total attack budget" if config["budget"] == "total" else "attack radius"
    return f"{name} ({'ℓ2' if config['norm'] == 'l2' else 'ℓ∞'}, {get_unit_name(config)})"


def plot_audit(path: Path, result: dict[str, Any], overwrite: bool) -> None:
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    order = np.argsort(result["radii"])
    config = result["config"]

    def sort_by_radius(values: list[float | None]) -> np.ndarray:
        return np.array(values, float)[order]

    radii = sort_by_radius(result["radii"])
    for name, rows in result["attacks"].items():
        values, errors = (sort_by_radius([row[key] for row in rows]) for key in ("value", "error"))
        axes.errorbar(radii, values, 2 * errors, linewidth=1, label=f"attack: {name}")
    for run in result["logs"]:
        bounds = sort_by_radius([row["lower"] for row in run["certificates"]])
        axes.plot(radii, bounds, "k_", alpha=0.4)
    label = f"{result['method'].replace('_', ' ')} certificate"
    axes.plot(radii, sort_by_radius(result["certificate"]), "ko-", linewidth=2, label=label)
    for name, lower in result["baselines"].items():
        axes.plot(radii, sort_by_radius(lower), "s--", markersize=4, label=name.replace("_", " "))
    axes.axhline(result["random_play"]["value"], color="grey", linestyle=":", label="random policy")
    axes.set(xlabel=_format_radius_label(result), ylabel=f"value {get_value_label(config)}")
    axes.set_title(f"{config['collect']['env']}, σ = {config['sigma']}", parse_math=False)
    figure.legend(loc="outside right upper")
    save_figure(figure, path, overwrite)


def plot_bounds(result: Result) -> Figure:
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    rows = result["certificates"]
    points = sorted((row["radius"], row["lower"]) for row in rows if row["lower"] is not None)
    if points:
        # Between two radii only the larger one's bound is known to hold.
        axes.plot(*zip(*points, strict=True), "o-", drawstyle="steps-pre", label="certified bound")
    else:
        axes.text(0.5, 0.5, "Nothing is certified", ha="center", transform=axes.transAxes)
    levels = {
        "estimate with no attack": (result["clean"]["estimate"] if points else None, "C1", "-"),
        "behaviour policy's value": (result["log_value"], "grey", "--"),
        "lowest possible": (result["value_range"][0], "grey", ":"),
    }
    for label, (level, colour, style) in levels.items():
        if level is not None:
            axes.axhline(level, color=colour, linestyle=style, label=label)
    max_radius = max(row["radius"] for row in rows) or 1
    config = result["config"]
    sigmas = ", ".join(f"{sigma:g}" for sigma in sorted({row["sigma"] for row in rows}))
    noise = f"σ = {sigmas}" if any(result["noise_std"]) else "not smoothed"
    is_fraction = ESTIMATORS[result["method"]].claim == "action"
    axes.set(
        xlim=(-0.03 * max_radius, 1.03 * max_radius),
        xlabel=_format_radius_label(result),
        ylabel="fraction of states" if is_fraction else f"value {get_value_label(config)}",
        title=f"{result['method']}, {noise}, {100 * config['confidence']:.10g}% confidence",
    )
    axes.legend()
    return figure


def plot_curves(path: Path, curves: dict[str, list[float]]) -> None:
    names = [name for name in curves if name != "step"]
    figure = Figure(figsize=(4 * len(names), 3), layout="constrained")
    for axes, name in zip(figure.subplots(ncols=len(names), squeeze=False)[0], names, strict=True):
        axes.plot(curves["step"], curves[name], ".-")
        axes.set(xlabel="step", title=name.replace("_", " "))
    save_figure(figure, path, overwrite=True)
