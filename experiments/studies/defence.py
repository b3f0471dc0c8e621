"""Closed-loop evaluation of an agent under one perturbation, with each defence."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from ml_collections import ConfigDict
from scipy import stats

import denoiser
from experiments.runtime.artifact_cache import ArtifactCache, Row
from offline_agents import Dataset, Environments, Policy, attacks, load_dataset, rollout
from offline_agents.behaviour.catalogue import load_task_summary
from offline_agents.environments.rollouts import TransitionBatch
from offline_agents.policy import Memory
from offline_agents.registry import AGENTS, ATTACKS

TRACE_STEPS = 200
PERIOD_COUNT = 5  # equal parts of an episode, for each of which the error is reported


@dataclasses.dataclass(frozen=True, order=True)
class Condition:
    attack: str = "none"  # or gaussian, uniform, mad, minq, mad_pgd, minq_pgd, hide or hide_any
    scale: float = 0.0  # for hide, the masked dimension; for hide_any, the number of them


class _RecordingPolicy(struct.PyTreeNode):
    """Records the perturbed observation, recovered state and episode's mask in its memory."""

    policy: Any
    attack: attacks.Attack
    masked_count: Array  # the number of dimensions that each episode masks at random
    observation_size: int = struct.field(pytree_node=False)

    def initial_memory(self) -> Memory:
        zeros = jnp.zeros(self.observation_size)
        records = dict.fromkeys(("observed", "state", "uniform_samples"), zeros)
        return records | {"policy": self.policy.initial_memory()}

    def act(self, key: Array, memory: Memory, observation: Array) -> tuple[Array, Memory]:
        mask_key, attack_key, key = jax.random.split(key, 3)
        inner_memory = memory["policy"]
        samples = memory["uniform_samples"]  # drawn once in each episode
        samples = jnp.where(samples.any(), samples, jax.random.uniform(mask_key, samples.shape))
        is_masked = jnp.sum(samples[:, None] > samples, axis=1) < self.masked_count
        observed = self.attack(attack_key, self.policy, inner_memory, observation)
        observed = jnp.where(is_masked, jnp.nan, observed)
        if isinstance(self.policy, denoiser.Denoised):
            state, policy_input = self.policy.recover(key, inner_memory, observed)[0], observed
        else:
            state = policy_input = jnp.nan_to_num(observed)
        action, inner_memory = self.policy.act(key, inner_memory, policy_input)
        records = {"observed": observed, "state": state, "uniform_samples": samples}
        return action, records | {"policy": inner_memory}


class DefenceStudy:
    """The defences on one dataset. Agents and denoisers are trained lazily, on a cache miss."""

    def __init__(self, config: ConfigDict, cache: ArtifactCache, dataset_name: str):
        self.config, self.cache, self.dataset_name = config, cache, dataset_name
        self.env = load_task_summary(dataset_name.partition("-")[0])["env"]
        self.key, self.tuning_key = jax.random.split(jax.random.key(config.seed))
        self.get_agent = functools.cache(self._train_agent)
        self.get_denoiser = functools.cache(self._train_denoiser)

    @functools.cached_property
    def dataset(self) -> Dataset:
        return load_dataset(self.dataset_name)

    @functools.cached_property
    def environments(self) -> Environments:
        return Environments(self.env, self.config.episodes, self.config.episode_steps)

    def _train_learner(self, name: str, learner: Any, steps: int) -> Any:
        name = f"{name} {self.dataset_name}"
        return self.cache.load_or_train(name, learner, self.dataset, steps, self.config.seed).state

    def _train_agent(self, name: str) -> tuple[Policy, Any]:
        agent = AGENTS[name]()
        state = self._train_learner(name, agent, self.config.agent_steps or agent.DEFAULT_STEPS)
        return agent.policy(state), agent.q_function(state)

    def _train_denoiser(self, name: str) -> denoiser.Denoiser:
        if name == "kalman":
            return denoiser.kalman_filter(self.dataset)
        learner: Any = {
            "denoiser": denoiser.Tracker(),
            "memoryless": denoiser.Memoryless(),
            "dmbp": denoiser.DMBP(highest_step=10),
            "dmbp_m1": denoiser.DMBP(highest_step=10, loss_steps=1),
            "unet": denoiser.DMBP.published(self.dataset_name).replace(highest_step=10),
        }[name]
        learner = learner.replace(steps=self.config.denoiser_steps or learner.steps)
        return self._train_learner(name, learner, learner.steps).model

    def defend_policy(self, policy: Policy, defence: str, noise_std: Array) -> Policy:
        """Every defence receives `noise_std`, except the default denoiser, which estimates it."""
        if defence == "none":
            return policy
        if defence == "average":
            return denoiser.tuned_average(self.tuning_key, self.dataset, noise_std).defend(policy)
        model = self.get_denoiser(defence)
        return model.defend(policy, None if defence == "denoiser" else noise_std)

    def load_or_measure(self, name: str, measure: Any, extra_key: Any = None) -> Any:
        fields = "episodes", "episode_steps", "agent_steps", "denoiser_steps", "seed"
        cache_key = [self.config[field] for field in fields], extra_key
        return self.cache.load_or_measure(f"{self.dataset_name} {name}", cache_key, measure)

    def measure_row(self, agent: str, condition: Condition, defence: str) -> Row:
        name = f"{agent} {condition.attack} {condition.scale:g} {defence}"
        labels = {"log": self.dataset_name, "agent": agent, **vars(condition), "defence": defence}
        measure = functools.partial(self._evaluate_agent, agent, condition, defence)
        return labels | self.load_or_measure(name, measure)

    def _evaluate_agent(self, agent: str, condition: Condition, defence: str) -> Row:
        policy, critic = self.get_agent(agent)
        size = self.dataset.observation_size
        name = condition.attack.removesuffix("_pgd")
        scale = float(condition.scale)
        attack: Any = attacks.Mask(np.arange(size) == (scale if name == "hide" else -1), np.nan)
        if name in ATTACKS:
            search = attacks.PGD() if condition.attack.endswith("_pgd") else attacks.RandomSearch()
            bounds = self.environments.action_bounds
            config = attacks.AttackConfig(scale, 1.0, search, 1, bounds, lambda: critic, np.nan)
            attack = ATTACKS[name].of(config)
        policy = self.defend_policy(policy, defence, attack.noise_std(size))
        masked_count = jnp.float32(scale if name == "hide_any" else 0)
        recorder = _RecordingPolicy(policy, attack, masked_count, size)
        errors, trace = [], list[Any]()
        unit = np.std(self.dataset.observation, axis=0)

        # All episodes start at the same step.
        def record_step(episodes: np.ndarray, batch: TransitionBatch) -> None:
            states = batch.memory["state"]
            errors.append(np.mean(((states - batch.observation) / unit) ** 2, axis=1))
            if episodes[0] == 0 and len(trace) < TRACE_STEPS:
                trace.append([batch.observation[0], batch.memory["observed"][0], states[0]])

        environments, count = self.environments, self.config.episodes
        rollouts = rollout(self.key, recorder, environments, episodes=count, on_step=record_step)
        returns = rollouts.episode_returns()
        period = -(-(environments.time_limit or 0) // PERIOD_COUNT)
        period_errors = (errors[i : i + period] for i in range(0, len(errors), period))
        traces = np.round(np.array(trace, float), 4).transpose(1, 2, 0)
        return {
            "mean_return": returns.mean(),
            "standard_error": stats.sem(returns),
            "error": _compute_root_mean(errors),
            "error_by_period": list(map(_compute_root_mean, period_errors)),
            "trace": np.where(np.isnan(traces), None, traces).tolist(),  # type: ignore[call-overload]
        }


def _compute_root_mean(squares: list[np.ndarray]) -> float:
    return float(np.sqrt(np.concatenate(squares).mean()))
