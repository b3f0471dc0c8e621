"""Times whole jobs against a baseline or a peer library that does the same work."""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

import certify
import offline_agents
from certify.importance.estimators import ImportanceOptions
from experiments.benchmarks.features import ENV, POLICY, SIGMA
from experiments.benchmarks.timing import (
    run_peer_script,
    run_subprocess,
    time_call,
    time_compile_and_run,
)
from experiments.certification.online import OnlineCertifier
from experiments.configs.certify import get_config
from offline_agents import Dataset, Environments, behaviour_mixture, rollout
from offline_agents.behaviour.ppo import train_online

KEY = jax.random.key(0)
TRANSITION_COUNT, DRAW_COUNT, PPO_STEPS = 50_000, 32, 40_960
FQE_ERROR = 0.01
GAINS = (0.0, 0.0, 1.0, 0.1)  # of a linear controller, which the peer scripts reimplement


def _compute_controller_action(observation: Any) -> Any:
    return observation @ np.array(GAINS) > 0


def _make_problem() -> tuple[certify.Smoothed, Dataset, float]:
    policy = certify.Smoothed(offline_agents.as_policy(_compute_controller_action), SIGMA)
    rollouts = rollout(jax.random.key(1), policy, Environments(ENV, 1000), episodes=20_000)
    envs, noise = Environments(ENV), (0.02, 0.1, 0.3)
    behaviour = behaviour_mixture(policy, envs, action_noise=noise, probability_draws=256)
    dataset = rollout(jax.random.key(2), behaviour, envs, transitions=TRANSITION_COUNT)
    return policy, dataset, 0.01 * rollouts.episode_returns(0.99).mean()


class _Timing(NamedTuple):
    first_call: float  # includes compilation
    median: float


def time_estimators(config: ConfigDict) -> None:
    policy, dataset, truth = _make_problem()
    print(f"The simulated value is {truth:.4f}; the dataset has {TRANSITION_COUNT:,} steps.")

    def time_estimator(name: str, estimator: Any, **options: Any) -> _Timing:
        """The first call compiles. Each call uses a different seed."""
        intervals: list[certify.Interval] = []

        def run_estimator() -> Any:
            intervals.append(estimator(jax.random.key(len(intervals)), policy, dataset, **options))
            return intervals

        compile_time, seconds = time_compile_and_run(run_estimator, config.repeats)
        errors = ", ".join(f"{abs(x.estimate / truth - 1):.2%}" for x in intervals)
        covered_count = sum(bool(x.lower <= truth <= x.upper) for x in intervals)
        line = f"{name:<22}{seconds:5.2f} s, and {compile_time:4.1f} s to compile; errors {errors}"
        print(f"{line}; covered with {covered_count} of {len(intervals)} seeds", flush=True)
        return _Timing(compile_time + seconds, seconds)

    single_time = time_estimator("coindice", certify.coindice).median
    ratio = single_time / time_estimator("algorithm2", certify.algorithm2, draws=DRAW_COUNT).median
    print(f"{DRAW_COUNT} runs of Algorithm 1 take {DRAW_COUNT * ratio:.1f} times as long.")
    time_estimator("fqe", certify.fqe)
    # A peer gives only an estimate, from one network and with no support check.
    options = {"functions": certify.Neural(3001, networks=2), "check_support": False, "draws": 16}
    fqe_timing = time_estimator("fqe, estimate", certify.fqe, **options)
    wis_timing = time_estimator("weighted_is", certify.weighted_is)
    time_estimator("weighted_is, one draw", certify.weighted_is, draws=1)
    if not config.peer_python:
        return
    with tempfile.TemporaryDirectory() as directory:
        offline_agents.save_dataset(path := Path(directory) / "dataset.hdf5", dataset)
        for seed in range(1 + config.repeats):
            arguments: Any = path, seed, truth, FQE_ERROR, SIGMA, *GAINS
            peer_time, error = run_peer_script(config.peer_python, "d3rlpy_fqe", *arguments)
            print(
                f"d3rlpy's FQE, seed {seed}: {peer_time:.1f} s to an error of {error:.2%}; "
                f"{peer_time / fqe_timing.median:.1f} times as long, or "
                f"{peer_time / fqe_timing.first_call:.1f} with our compilation",
                flush=True,
            )
        arguments = "scope_rl_sampling", path, ImportanceOptions().draws, SIGMA, *GAINS
        draw_time, peer_time, estimate = run_peer_script(config.peer_python, *arguments)
        print(
            f"scope-rl's weighted sampling: {draw_time:.2f} s of NumPy for the probabilities, and "
            f"{peer_time:.3f} s; error {abs(estimate / truth - 1):.2%}; "
            f"{(draw_time + peer_time) / wis_timing.median:.2f} times as long"
        )


def time_online_methods(config: ConfigDict) -> None:
    settings = get_config("cartpole")
    policy = certify.Smoothed(offline_agents.load_policy(POLICY), SIGMA)
    certifier = OnlineCertifier(settings, policy, (0, 0.01), 0.95, "crop_mean")
    compile_time, seconds = time_compile_and_run(lambda: certifier.run(KEY), config.repeats)
    microseconds = 1e6 * seconds / certifier.run(KEY)["dataset"]["transitions"]
    print(f"crop_mean: compile {compile_time:.1f} s, {microseconds:.2f} microseconds per step")
    envs = Environments("Hopper-v5", 32)
    compile_time, seconds = time_compile_and_run(
        lambda: list(train_online(KEY, envs, PPO_STEPS)), 1
    )
    line = f"PPO, {PPO_STEPS:,} steps of Hopper: compile {compile_time:.1f} s, run {seconds:.1f} s"
    if config.peer_python:
        [peer_time] = run_peer_script(config.peer_python, "sb3_ppo", PPO_STEPS)
        line += f"; Stable-Baselines3 {peer_time:.1f} s, {peer_time / seconds:.1f} times as long"
    print(line)


def time_startup(config: ConfigDict) -> None:
    command = [sys.executable, "-m", "experiments.certify"]
    print(f"--help: {run_subprocess([*command, '--help'])[1]:.2f} s")
    misspelt = [*command, "--config=cartpole", "--config.sigam=1"]
    seconds = time_call(lambda: subprocess.run(misspelt, capture_output=True))
    print(f"An unknown field: {seconds:.2f} s")
    with tempfile.TemporaryDirectory() as directory:
        for run in ("first", "second"):
            flags = ["--config=cartpole", f"--config.out={directory}/{run}"]
            cache_variables = {
                "JAX_COMPILATION_CACHE_DIR": f"{directory}/cache",
                "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.1",
            }
            _, seconds, peak_gb = run_subprocess(command + flags, **cache_variables)
            print(f"The main job's {run} run: {seconds:.1f} s, {peak_gb:.1f} GB", flush=True)
