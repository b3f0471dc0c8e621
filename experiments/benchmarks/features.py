"""Times each library feature on CartPole, as a command and a function, each in a new process."""

import functools
import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

import certify
import denoiser
import offline_agents
from certify import online
from certify.approximation.support import compute_unsupported_fractions
from certify.registry import ESTIMATORS
from certify.smoothing import remove_smoothing
from experiments.benchmarks.timing import run_subprocess, time_call
from experiments.configs.describe import MAX_TRANSITIONS
from offline_agents import Dataset, Environments, Policy, attacks, fit, load_policy, rollout

POLICY, ENV, SIGMA = "cartpole-expert", "CartPole-v1", 0.1
RADII = np.array([0, 0.01, 0.025, 0.05])
EPISODE_LENGTH = 500
ROWS_PER_TRAINING_STEP = 50


class Feature(NamedTuple):
    command: str | None  # a template with {dataset}, {rows}, {episodes} and {steps}
    function: Callable[[Any, Policy, Dataset], Any]


def collect_dataset(key: Any, row_count: int, probability_draws: int = 0) -> Dataset:
    envs = Environments(ENV, time_limit=min(EPISODE_LENGTH, row_count // 40))
    noise: Any = {"action_noise": (0.02, 0.1, 0.3), "observation_noise": (SIGMA, 1.5 * SIGMA)}
    behaviour = offline_agents.behaviour_mixture(
        load_policy(POLICY), envs, probability_draws=probability_draws, **noise
    )
    return rollout(key, behaviour, envs, transitions=row_count)


def _make_estimator_feature(method: str, **options: Any) -> Feature:
    command = f"certify custom dataset={{dataset}} policy={POLICY} method={method}"
    return Feature(command, lambda *args: ESTIMATORS[method].load_function()(*args, **options))


def _simulate(key: Any, policy: Policy, dataset: Dataset) -> Dataset:
    episode_count = dataset.num_transitions // EPISODE_LENGTH
    return rollout(key, policy, Environments(ENV, episode_count), episodes=episode_count)


def _simulate_attack(key: Any, policy: Policy, dataset: Dataset) -> Dataset:
    return _simulate(key, attacks.Attacked(remove_smoothing(policy), attacks.MAD(0.01)), dataset)


def _run_deployed_policy(key: Any, policy: Any, dataset: Dataset) -> None:
    act = certify.deploy(policy)
    for observation in np.asarray(dataset.observation):
        act(observation)


def _denoise_dataset(key: Any, policy: Policy, dataset: Dataset) -> Any:
    model = denoiser.Tracker().init_denoiser(key, dataset)
    columns = dataset.observation, dataset.action, dataset.episode_start
    return denoiser.clean_log(key, model, *columns)


def _make_training_feature(preset: str, learner: Any) -> Feature:
    command = f"train {preset} dataset={{dataset}} steps={{steps}}"

    def train(key: Any, policy: Policy, dataset: Dataset) -> Any:
        return fit(key, learner, dataset, dataset.num_transitions // ROWS_PER_TRAINING_STEP)

    return Feature(command, train)


FEATURES = {
    "collect": Feature(
        f"collect cartpole policy={POLICY} transitions={{rows}}",
        lambda key, _, dataset: collect_dataset(key, dataset.num_transitions),
    ),
    "describe": Feature(
        f"describe custom dataset={{dataset}} policy={POLICY} sigma={SIGMA}",
        lambda key, policy, x: compute_unsupported_fractions(
            key, policy, x.subsample(MAX_TRANSITIONS), 0.99
        ),
    ),
    "evaluate": Feature(f"evaluate cartpole policy={POLICY} episodes={{episodes}}", _simulate),
    "attack": Feature(
        f"evaluate cartpole policy={POLICY} episodes={{episodes}} attack=mad scale=0.01",
        _simulate_attack,
    ),
    "policy_smoothing": Feature(
        f"certify cartpole policy={POLICY} method=policy_smoothing episodes={{episodes}}",
        lambda *args: online.policy_smoothing(
            online.reward_table(_simulate(*args), EPISODE_LENGTH, 0), [0, 0.25], floor=0
        ),
    ),
    "train": _make_training_feature("cql", offline_agents.DiscreteCQL()),
    "denoiser": _make_training_feature("denoiser", denoiser.Tracker()),
    "clean_log": Feature(None, _denoise_dataset),
    "deploy": Feature(None, _run_deployed_policy),
    "nested": _make_estimator_feature("nested", radii=RADII),
    "tails": Feature(None, functools.partial(certify.tail_certificates, radii=RADII, levels=0.1)),
    "gendice": _make_estimator_feature("gendice", dice="gendice"),
    **{
        name: _make_estimator_feature(name)
        for name, method in ESTIMATORS.items()
        if not (method.is_online or method.takes_radii or "algorithm" in method.options)
    },
}


def _time_command(name: str, template: str, path: Path, row_count: int) -> str:
    sizes = {"episodes": row_count // EPISODE_LENGTH, "steps": row_count // ROWS_PER_TRAINING_STEP}
    words = (word.format(dataset=path, rows=row_count, **sizes) for word in template.split())
    module, preset, *fields = words
    if module != "describe":
        fields.append(f"out={path.with_name(name)}")
    command = [sys.executable, "-m", f"experiments.{module}", f"--config={preset}"]
    command += [f"--config.{field}" for field in fields]
    _, seconds, peak_gb = run_subprocess(command, JAX_ENABLE_COMPILATION_CACHE="0")
    return f"command {seconds:6.1f} s, {peak_gb:4.1f} GB"


def _time_function(name: str, path: Path) -> str:
    output, seconds, peak_gb = run_subprocess([sys.executable, "-m", __name__, name, path])
    first_time, compile_time, second_time = json.loads(output)
    line = f"function: start {seconds - first_time - second_time:4.1f} s, first call "
    line += f"{first_time:5.1f} s (compiling for {compile_time:4.1f} s), "
    return f"{line}second {second_time:6.2f} s, {peak_gb:4.1f} GB"


def run(config: ConfigDict) -> None:
    names = config.features.split(",") if config.features else list(FEATURES)
    for row_count in map(int, config.sizes):
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory) / "dataset.hdf5"
            dataset = collect_dataset(jax.random.key(0), row_count, probability_draws=64)
            offline_agents.save_dataset(path, dataset)
            for name in names:
                parts = [_time_function(name, path)]
                if (template := FEATURES[name].command) and config.commands:
                    parts.append(_time_command(name, template, path, row_count))
                print(f"{name:<17}{row_count:>8,}", "; ".join(parts), flush=True)


def _compute_union_length(spans: list[tuple[float, float]]) -> float:
    length = latest_end = 0.0
    for start, end in sorted(spans):
        length += max(end - max(start, latest_end), 0)
        latest_end = max(latest_end, end)
    return length


def _time_two_calls(name: str, path: str) -> None:
    """JAX's compilation spans nest and overlap execution, so compile time is their union."""
    policy = certify.Smoothed(load_policy(POLICY), SIGMA)
    dataset = offline_agents.load_dataset(path)
    call = functools.partial(FEATURES[name].function, jax.random.key(1), policy, dataset)
    spans: list[Any] = []
    jax.monitoring.register_event_time_span_listener(
        lambda event, start_time, end_time, **_: spans.append((start_time, end_time))
    )
    print(json.dumps([time_call(call), _compute_union_length(spans), time_call(call)]))


if __name__ == "__main__":
    _time_two_calls(*sys.argv[1:])
