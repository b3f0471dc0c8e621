"""Implements the command `experiments.train`."""

from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from denoiser.registry import LEARNERS
from experiments.certification.ensembles import measure_errors
from experiments.configs.train import ALGORITHMS, list_learner_classes
from experiments.reporting import plots, text
from experiments.runtime import console, inputs, outputs
from offline_agents import Adversarial, Dataset, InputError, build_ensemble, train, unseen_episodes
from offline_agents.agents.base import check_action_type
from offline_agents.files import write_json
from offline_agents.progress import report_progress
from offline_agents.registry import DYNAMICS_MODELS

CURVES_FILE, PLOT_FILE = "curves.json", "curves.png"


def build_learner(config: ConfigDict, dataset: Dataset, source: str) -> Any:
    agent_class = list_learner_classes(config.algorithm)[-1 if dataset.num_actions else 0]
    agent = agent_class.published(Path(source).name) if config.published else agent_class()
    if config.algorithm in LEARNERS:
        agent = agent.replace(steps=config.steps or agent.steps)
    elif config.algorithm in DYNAMICS_MODELS:
        agent = agent.replace(steps=config.steps).configure(dataset)
    else:
        check_action_type(agent, dataset)
    overrides = {name: value for name, value in config.agent.items() if value is not None}
    if unknown := overrides.keys() - vars(agent).keys():
        raise InputError(
            f"agent.{min(unknown)} is not a setting of {agent_class.__name__}, whose settings are "
            f"{', '.join(vars(agent))}."
        )
    return agent.replace(**overrides)


def train_learner(
    config: ConfigDict, dataset: Dataset, source: str, directory: Path, seed: int, overwrite: bool
) -> Any:
    """Returns the trained policy, denoiser or ensemble. `source` is the dataset's name or path."""
    agent = build_learner(config, dataset, source)
    steps = config.steps if config.algorithm in ALGORITHMS else agent.steps
    steps = steps or (agent.PUBLISHED_STEPS if config.published else agent.DEFAULT_STEPS)
    title = f"Training {type(agent).__name__} on {dataset.num_episodes:,} episodes"
    if config.pgd.share:
        agent = Adversarial(agent, **config.pgd)
    if overwrite:  # stale curves would prevent this run from resuming after an interruption
        for file in (CURVES_FILE, PLOT_FILE):
            (directory / file).unlink(missing_ok=True)
    with report_progress(f"{title} for {steps:,} steps", steps) as progress:
        options = {"steps": steps, "seed": seed, "overwrite": overwrite, "progress": progress}
        run = train(agent, dataset, directory, **options)
    curves = {name: values.tolist() for name, values in run.curves.items()}
    write_json(directory / CURVES_FILE, curves, overwrite=True)
    plots.plot_curves(directory / PLOT_FILE, curves)
    if config.algorithm in DYNAMICS_MODELS:
        return build_ensemble(jax.random.key(seed), run.state, dataset)
    return agent.denoiser(run.state) if config.algorithm in LEARNERS else agent.policy(run.state)


def run(config: ConfigDict) -> Any:
    directory = outputs.choose_directory(config, "train", CURVES_FILE, PLOT_FILE)
    dataset = inputs.read_dataset(config)
    for name in inputs.parse_paths(config.exclude):
        if not Path(name).expanduser().is_dir():
            raise InputError(f"exclude must name checkpoint directories; got {name}.")
        dataset = unseen_episodes(dataset, name)
    if config.train_share < 1:
        dataset, _ = dataset.split(config.train_share, config.seed)
    console.print_status(f"Device: {console.describe_device()}")
    trained = train_learner(
        config, dataset, config.dataset, directory, config.seed, config.overwrite
    )
    kind = "denoiser" if config.algorithm in LEARNERS else "policy"
    if config.algorithm in DYNAMICS_MODELS:
        kind = "ensemble"
        print(text.describe_model_errors(measure_errors(trained, dataset)))
    print(f"Wrote the {kind} and its training curves to {directory}.")
    return trained
