"""Combines both papers: measures whether denoising the smoothing noise raises a certificate."""

import functools

import jax
import numpy as np
from matplotlib.figure import Figure

import certify
from certify.result_file import Run
from experiments.certification import common
from experiments.certification.collection import collect_dataset
from experiments.certification.offline import OfflineCertifier
from experiments.certification.online import OnlineCertifier
from experiments.configs.certify import get_config
from experiments.reporting.text import format_columns, format_lower_bound, format_number
from experiments.runtime.artifact_cache import Row, group_rows
from experiments.studies.defence import DefenceStudy

METHOD_DEFENCE_PAIRS = (
    *(("policy_smoothing", defence) for defence in ("none", "denoiser")),
    *(("nested", defence) for defence in ("none", "memoryless")),
)


def _certify_agent(study: DefenceStudy, agent: str, method: str, defence: str, sigma: float) -> Run:
    config = get_config(study.dataset_name.partition("-")[0])
    config.update(method=method, episodes=study.config.certified_episodes)
    config.update(fit_steps=study.config.fit_steps, horizon=study.config.episode_steps)
    unit = certify.observation_std(study.dataset)
    denoiser = None if defence == "none" else study.get_denoiser(defence)
    base_policy, _ = study.get_agent(agent)
    policy = common.smooth_policy(config, base_policy, denoiser, sigma, unit, len(unit))
    arguments = study.config.radii, config.confidence
    dataset_key, key = jax.random.split(study.key)
    if method == "nested":
        size = study.config.certified_transitions
        dataset = collect_dataset(dataset_key, config.collect, policy.policy, size, sigma * unit)
        return OfflineCertifier(config, policy, dataset, *arguments).run(key, method)
    return OnlineCertifier(config, policy, *arguments, method).run(key)


def measure_certificates(study: DefenceStudy, agent: str) -> list[Row]:
    config, rows = study.config, []
    fields = "radii", "certified_episodes", "certified_transitions", "fit_steps"
    cache_key = [config[field] for field in fields]
    for sigma in config.sigmas:
        for method, defence in METHOD_DEFENCE_PAIRS:
            measure = functools.partial(_certify_agent, study, agent, method, defence, sigma)
            name = f"{agent} {method} {defence} {sigma:g}"
            result = study.load_or_measure(name, measure, cache_key)
            row = {"log": study.dataset_name, "method": method, "defence": defence, "sigma": sigma}
            rows.append(row | {key: result[key] for key in ("clean", "certificates")})
    return rows


def _format_label(row: Row) -> str:
    return f"{row['log']}, {row['method']}, defence {row['defence']}"


def render_table(rows: list[Row]) -> str:
    radii = [f"at {bound['radius']:g}" for bound in rows[0]["certificates"]]
    table = {"smoothing: value per step; sizes in standard deviations": ["estimate", *radii]}
    for row in rows:
        bounds = [format_lower_bound(bound["lower"]) for bound in row["certificates"]]
        label = f"{_format_label(row)}, sigma {row['sigma']:g}"
        table[label] = [format_number(row["clean"]["estimate"]), *bounds]
    return format_columns(table)


def plot_figure(rows: list[Row]) -> Figure:
    radii = [bound["radius"] for bound in rows[0]["certificates"]]
    figure = Figure(figsize=(max(3.5 * len(radii), 8), 4), layout="constrained")
    panels = figure.subplots(ncols=len(radii), sharey=True, squeeze=False)[0]
    for index, (axes, radius) in enumerate(zip(panels, radii, strict=True)):
        for label, group in group_rows(rows, _format_label).items():
            bounds = np.array([row["certificates"][index]["lower"] for row in group], float)
            axes.plot([row["sigma"] for row in group], bounds, "o-", label=None if index else label)
        axes.set(title=f"radius {radius:g}", xlabel="σ, in standard deviations")
    panels[0].set_ylabel("certified value per step")
    figure.legend(loc="outside lower center", ncols=2)
    return figure
