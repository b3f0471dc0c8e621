"""Times the nested certificate's hot loops, relative to the machine's matrix-product FLOP/s."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from ml_collections import ConfigDict

from certify import Neural, Smoothed, observation_std
from certify.approximation.fitted_q import fit_networks
from certify.approximation.support import FEATURE_COUNT, SKETCH_SIZE, fit_leverage_support
from certify.nested.neural import LARGE_FIT, build_regression
from certify.nested.task import build_task
from certify.robustness.action_samples import sample_policy_actions
from certify.robustness.objectives import MeanReturn
from experiments.benchmarks.features import RADII
from experiments.benchmarks.timing import count_flops, report_peak_flops, time_compile_and_run
from offline_agents import load_dataset, load_policy
from offline_agents.training import init_state

KEY = jax.random.key(0)
TRANSITION_COUNT, FIT_STEPS = 50_000, 2000


def run(config: ConfigDict) -> None:
    peak_flops = report_peak_flops()
    for name in ("cartpole-expert", "hopper-expert"):
        _time_stages(name, peak_flops, config.repeats)


def _time_stages(name: str, peak_flops: float, repeats: int) -> None:
    def time_stage(stage: str, flops: float, function: Callable[..., Any], *args: Any) -> Any:
        call = functools.partial(function, KEY, *args)
        compile_time, seconds = time_compile_and_run(call, repeats)
        line = f"{name:<16}{stage:<20}compile {compile_time:4.1f} s, run {seconds:5.2f} s"
        print(f"{line}, {flops / seconds / peak_flops:.0%} of peak", flush=True)
        return call()

    dataset = load_dataset(name).subsample(TRANSITION_COUNT)
    functions = Neural(FIT_STEPS)
    policy = Smoothed(load_policy(name), 0.1, observation_std(dataset))
    task = build_task(MeanReturn, policy, dataset, RADII, {})
    problem, draw_count, row_count = task.problem, task.options.draws or 0, dataset.num_transitions

    # One product for the Gram matrix, one for the logged action's leverage, and one per action.
    leverage_flops = 2 * FEATURE_COUNT * (FEATURE_COUNT if dataset.num_actions else SKETCH_SIZE)
    support_flops = 2 * FEATURE_COUNT**2 + leverage_flops * (1 + (dataset.num_actions or 0))
    support = time_stage("support", row_count * support_flops, fit_leverage_support, problem)

    draw_flops = count_flops(policy.policy.act, KEY, (), dataset.observation[0])
    draw_flops += 0 if dataset.num_actions else leverage_flops
    flops = row_count * draw_count * draw_flops
    samples, _ = time_stage("draws", flops, sample_policy_actions, problem, support, draw_count)

    regression = build_regression(KEY, problem, task.objective, samples, task.step_mu, draw_count)
    learner = functions.build_learner(dataset, regression.get_head_weights().size, LARGE_FIT)
    state, networks = init_state(KEY, learner, regression), functions.networks
    flops = networks * FIT_STEPS * count_flops(learner.update, KEY, state, regression)
    time_stage(f"{FIT_STEPS:,} fitting steps", flops, fit_networks, learner, regression, networks)
