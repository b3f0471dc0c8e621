"""The grid of each experiment in the DMBP slides, and its table and plot."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.figure import Figure
from ml_collections import ConfigDict

from experiments.reporting.text import format_columns, format_number
from experiments.runtime.artifact_cache import ArtifactCache, Row, group_rows
from experiments.runtime.compilation_cache import clear_caches_between
from experiments.studies import smoothed_defence
from experiments.studies.defence import Condition, DefenceStudy

# The slides' scales in raw units: two for Gaussian noise, and one for the other perturbations.
SCALES = {
    "halfcheetah-expert": (0.05, 0.1, 0.05),
    "halfcheetah-medium-replay": (0.1, 0.15, 0.1),
    "hopper-expert": (0.05, 0.1, 0.05),
    "hopper-medium-replay": (0.1, 0.15, 0.1),
    "walker2d-expert": (0.1, 0.15, 0.1),
    "walker2d-medium-replay": (0.1, 0.15, 0.15),
}
ATTACKS = {"attacks": ("uniform", "mad", "minq"), "pgd": ("mad_pgd", "minq_pgd")}
PLOTTED_DIMENSIONS = 3


def _list_conditions(figure_name: str, study: DefenceStudy) -> list[Condition]:
    *noise_scales, attack_scale = SCALES[study.dataset_name]
    if figure_name in ATTACKS:
        return [Condition(name, attack_scale) for name in ATTACKS[figure_name]]
    if figure_name == "masking":
        size = study.environments.observation_size
        random_masks = [Condition("hide_any", count) for count in range(2, size // 2 + 2)]
        return [Condition("hide", dimension) for dimension in range(size)] + random_masks
    gaussian_conditions = [Condition("gaussian", scale) for scale in noise_scales]
    return [*gaussian_conditions, Condition()] if figure_name == "gaussian" else gaussian_conditions


def _list_cells(figure_name: str, study: DefenceStudy) -> Iterator[tuple[str, Condition, str]]:
    config = study.config
    agents = config.agents.split(",")
    defences = ["none", *config.defences.split(",")]
    has_all_agents = config.whole_grid or study.dataset_name.startswith("hopper")
    for agent, condition in itertools.product(agents, _list_conditions(figure_name, study)):
        is_main = agent == agents[0]
        if figure_name == "ablation":
            selected = ["none", "dmbp_m1", "dmbp", "denoiser"] * is_main
        elif figure_name in ("masking", "pgd"):
            selected = ["none", "denoiser"] * (is_main or config.whole_grid)
        else:
            selected = defences if is_main or config.whole_grid else defences[:2] * has_all_agents
        yield from ((agent, condition, defence) for defence in selected)


def measure_figures(
    config: ConfigDict, cache: ArtifactCache, figures: Sequence[str]
) -> dict[str, list[Row]]:
    rows: dict[str, list[Row]] = {figure_name: [] for figure_name in figures}
    for index, dataset_name in enumerate(clear_caches_between(config.logs.split(","), interval=1)):
        study = DefenceStudy(config, cache, dataset_name)
        for figure_name in clear_caches_between(figures, interval=1):
            if index and figure_name in ("ablation", "smoothing") and not config.whole_grid:
                continue
            if figure_name == "smoothing":
                agent = config.agents.split(",")[0]
                rows[figure_name] += smoothed_defence.measure_certificates(study, agent)
                continue
            for cell in _list_cells(figure_name, study):
                clean = study.measure_row(cell[0], Condition(), "none")["mean_return"]
                row = study.measure_row(*cell) | {"clean": clean}
                if any(x["trace"] and x["defence"] == cell[2] for x in rows[figure_name]):
                    row["trace"] = None
                rows[figure_name].append(row)
    return rows


def summarise_defences(rows: list[Row]) -> dict[str, Row]:
    """Returns each defence's mean fraction of clean return retained and of loss recovered."""

    def get_cell(row: Row) -> tuple:
        return row["log"], row["agent"], row["attack"], row["scale"]

    retained = {(*get_cell(row), row["defence"]): row["mean_return"] / row["clean"] for row in rows}
    summaries = {}
    for defence, group in group_rows(rows, lambda row: row["defence"]).items():
        defended = np.mean([retained[*get_cell(row), defence] for row in group])
        undefended = np.mean([retained[*get_cell(row), "none"] for row in group])
        recovered = (defended - undefended) / (1 - undefended) if undefended < 1 else None
        summaries[defence] = {"cells": len(group), "retained": defended, "recovered": recovered}
        summaries[defence]["error"] = np.mean([row["error"] for row in group])
    return summaries


def render_table(figure_name: str, rows: list[Row]) -> str:
    if figure_name == "smoothing":
        return smoothed_defence.render_table(rows)
    defences = list(group_rows(rows, lambda row: row["defence"]))
    table = {f"{figure_name}: mean return; a dash marks a cell not run": ["clean", *defences]}
    for label, group in group_rows(rows, "{log}, {agent}, {attack} {scale:g}".format_map).items():
        returns = {row["defence"]: format_number(row["mean_return"]) for row in group}
        table[label] = [format_number(group[0]["clean"]), *(returns.get(x, "-") for x in defences)]
    separate = "none", "hide", "hide_any"
    groups = group_rows(rows, lambda x: x["attack"] if x["attack"] in separate else "perturbed")
    for group_name, group in groups.items():
        summaries = summarise_defences(group)
        for name in ("cells", "retained", "recovered", "error"):
            cells = (format_number(summaries.get(x, {}).get(name)) for x in defences)
            table[f"{group_name}: {name}"] = ["", *cells]
    return format_columns(table)


def plot_figure(figure_name: str, rows: list[Row]) -> Figure:
    if figure_name == "smoothing":
        return smoothed_defence.plot_figure(rows)
    figure = Figure(figsize=(11, 8), layout="constrained")
    heights = [2, *[1] * PLOTTED_DIMENSIONS]
    return_axes, *trace_axes = figure.subplots(len(heights), height_ratios=heights)

    def get_label(row: Row) -> str:
        suffix = f" {row['scale']:g}" * row["attack"].startswith(("hide", "gaussian"))
        return row["attack"] + suffix

    labels = list(group_rows(rows, get_label))
    groups = group_rows(rows, lambda row: row["defence"])
    for index, (defence, group) in enumerate(groups.items()):
        offset = 0.7 * ((index + 0.5) / len(groups) - 0.5)
        positions = [labels.index(get_label(row)) + offset for row in group]
        fractions = [row["mean_return"] / row["clean"] for row in group]
        return_axes.plot(positions, fractions, "o", alpha=0.6, label=defence)
    return_axes.set_xticks(range(len(labels)), labels, rotation=60 * (len(labels) > 8))
    return_axes.set_ylabel("fraction of the clean return")
    return_axes.set_title(f"{figure_name}: one point for each dataset and agent")
    return_axes.legend(ncols=len(groups))

    traced = [row for row in rows if row["trace"] and row["defence"] != "none"]
    for axes, row in zip(trace_axes, itertools.cycle(traced), strict=False):
        dimension = trace_axes.index(axes) // len(traced)
        true, observed, recovered = np.array(row["trace"], float)[:, dimension]
        axes.plot(observed, ".", color="silver", label="observed")
        axes.plot(true, "k", label="true")
        axes.plot(recovered, "C3", linewidth=1, label="recovered")
        title = f"{row['log']}, {row['attack']} {row['scale']:g}, dimension {dimension}"
        axes.set_title(f"{row['defence']}: {title}")
    trace_axes[0].legend(ncols=3)
    trace_axes[-1].set_xlabel("step")
    return figure
