"""Times the inner loops: updates, rollouts and denoising steps."""

import functools
import itertools
from typing import Any

import gymnasium
import jax
import numpy as np
from ml_collections import ConfigDict

import denoiser
from denoiser.registry import LEARNERS
from experiments.benchmarks.timing import (
    count_flops,
    report_peak_flops,
    run_peer_script,
    time_compile_and_run,
)
from offline_agents import Dataset, Environments, load_policy, make_dataset, rollout
from offline_agents.environments.vector import redirect_mujoco_warnings
from offline_agents.registry import AGENTS
from offline_agents.training import init_state, run_steps

KEY = jax.random.key(0)
STEP_COUNTS = {"bc": 300, "td3_bc": 100, "cql": 8, "bcq": 8}
STEP_COUNTS |= {"discrete_cql": 300, "discrete_bcq": 300}
STEP_COUNTS_WITHOUT_PEER = {"diffusion_ql": 8, "rorl": 2, "denoiser": 100, "memoryless": 100}
AGENTS_WITH_LOOPS = ("diffusion_ql", "td3_bc")  # XLA cannot count their operations


def _make_random_dataset(observation_size: int, action_size: int | None) -> Dataset:
    rng, size = np.random.default_rng(0), 20_000
    actions = rng.uniform(-1, 1, (size, action_size)) if action_size else rng.integers(0, 2, size)
    observations, terminals = rng.normal(size=(size, observation_size)), np.arange(size) % 100 == 99
    return make_dataset(observations, actions, rng.normal(size=size), terminals, 0 * terminals)


def time_updates(config: ConfigDict) -> None:
    peak_flops = report_peak_flops()
    for name, steps in (STEP_COUNTS | STEP_COUNTS_WITHOUT_PEER).items():
        agent = AGENTS[name].published() if name in AGENTS else LEARNERS[name]()
        dataset = _make_random_dataset(11, None if name.startswith("discrete") else 3)
        state = init_state(KEY, agent, dataset)
        update = functools.partial(run_steps, KEY, agent, state, dataset, 0, steps)
        compile_time, seconds = time_compile_and_run(update, config.repeats)
        update_ms = 1000 * seconds / steps
        line = f"{name:<14}compile {compile_time:5.1f} s{update_ms:9.2f} ms per update"
        if name not in AGENTS_WITH_LOOPS:
            flops = count_flops(agent.update, KEY, state, dataset) * steps
            line += f", {flops / seconds / peak_flops:.0%} of peak"
        if config.peer_python and name in STEP_COUNTS:
            [peer_ms] = run_peer_script(
                config.peer_python, "d3rlpy_updates", name, steps, config.repeats
            )
            line += f"; d3rlpy {peer_ms:.2f} ms, {peer_ms / update_ms:.1f} times as long"
        print(line, flush=True)


def time_rollouts(config: ConfigDict) -> None:
    env_count, step_count = 32, 1000
    for env in ("CartPole-v1", "Hopper-v5", "Walker2d-v5", "HalfCheetah-v5"):
        policy = load_policy(f"{env[:-3].lower()}-expert")
        environments = Environments(env, env_count)
        simulate = functools.partial(rollout, KEY, policy, environments, episodes=2 * env_count)
        compile_time, seconds = time_compile_and_run(simulate, config.repeats)
        rate = simulate().num_transitions / seconds
        with redirect_mujoco_warnings():
            vector = gymnasium.make_vec(env, env_count, vectorization_mode="sync")
        loop = functools.partial(_run_vector_env, vector, policy, step_count)
        peer_rate = env_count * step_count / time_compile_and_run(loop, config.repeats)[1]
        line = f"{env:<16}compile {compile_time:4.1f} s{rate:9,.0f} steps per second; SyncVectorEnv"
        print(f"{line} {peer_rate:,.0f}, {rate / peer_rate:.1f} times as long", flush=True)


@jax.jit
def _select_actions(policy: Any, step_index: int, observations: Any) -> Any:
    keys = jax.random.split(jax.random.fold_in(KEY, step_index), len(observations))
    return jax.vmap(policy.act, (0, None, 0))(keys, (), observations)[0]


def _run_vector_env(vector: Any, policy: Any, step_count: int) -> None:
    observations, _ = vector.reset(seed=0)
    for step_index in range(step_count):
        observations = vector.step(np.asarray(_select_actions(policy, step_index, observations)))[0]


class _ConstantEnv(gymnasium.Env):
    """Returns a constant observation of HalfCheetah's size, at negligible cost."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (17,))
    action_space = gymnasium.spaces.Box(-1, 1, (6,))

    def __init__(self, masked_count: int):
        self._observation = np.where(np.arange(17) < masked_count, np.nan, 0.1)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        return self._observation, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        return self._observation, 0.0, False, False, {}


def time_denoising(config: ConfigDict) -> None:
    """Times one environment through the Gymnasium wrapper. Training does not affect the time."""
    dataset, action = _make_random_dataset(17, 6), np.zeros(6, np.float32)
    learners = {
        "denoiser": denoiser.Tracker(),
        "memoryless": denoiser.Memoryless(),
        "dmbp": denoiser.DMBP(),
        "unet": denoiser.DMBP.published(),
    }
    for (name, learner), masked_count in itertools.product(learners.items(), (0, 1)):
        model = init_state(KEY, learner, dataset).model
        noise = None if model.ESTIMATES_NOISE else 0.05 * (not masked_count)
        wrapped = denoiser.DenoiseObservation(_ConstantEnv(masked_count), model, noise)
        wrapped.reset(seed=0)
        repeats = config.repeats * (1 if name == "unet" else 100)
        compile_time, seconds = time_compile_and_run(
            functools.partial(wrapped.step, action), repeats
        )
        operation = "infilling" if masked_count else "denoising"
        line = f"{name:<12}{operation} compile {compile_time:4.1f} s{1000 * seconds:10.3f} ms"
        print(f"{line} per step", flush=True)
