"""A mixture of behaviour policies, for collecting datasets with broad coverage."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from offline_agents.environments.rollouts import check_policy_spaces
from offline_agents.environments.vector import Environments
from offline_agents.errors import InputError
from offline_agents.policy import GreedyPolicy, Memory, Policy, is_markov


class MixtureMemory(struct.PyTreeNode):
    has_started: Array
    levels: Array  # [3]; the episode's action noise, observation noise and random-policy flag
    inner: Memory  # of the wrapped policy
    log_probability: Array | None  # of the last action; `rollout` logs it


class Mixture(struct.PyTreeNode):
    """Samples one behaviour for each episode. Build it with `behaviour_mixture`."""

    policy: Policy | None
    action_noise: Array
    observation_noise: Array
    unit: Array  # of the observation noise
    random_probability: float
    action_bounds: tuple[np.ndarray, np.ndarray] | None
    num_actions: int | None = struct.field(pytree_node=False)
    has_probabilities: bool = struct.field(pytree_node=False)
    sample_count: int = struct.field(pytree_node=False)

    def initial_memory(self) -> MixtureMemory:
        inner = () if self.policy is None else self.policy.initial_memory()
        log_probability = jnp.zeros(()) if self.has_probabilities else None
        return MixtureMemory(jnp.array(False), jnp.zeros(3), inner, log_probability)

    def act(self, key: Array, memory: MixtureMemory, observation: Array) -> tuple[Array, Memory]:
        # The step makes one call to each sampler, as on a CPU they cost more than the policy.
        uniform_key, normal_key, policy_key = jax.random.split(key, 3)
        action_size = 1 if self.action_bounds is None else len(self.action_bounds[0])
        uniforms = jax.random.uniform(uniform_key, (4 + action_size,))
        choice_uniforms, action_uniforms = jnp.split(uniforms, [4])
        normals = jax.random.normal(normal_key, (action_size + len(observation),))
        levels = jnp.where(memory.has_started, memory.levels, self._sample_levels(choice_uniforms))
        action_noise, observation_noise, is_random = levels

        action, inner = jnp.zeros((), jnp.int32), memory.inner
        if self.policy is not None and self.sample_count:
            samples = self._sample_actions(policy_key, observation, observation_noise)
            action = samples[0]
        elif self.policy is not None:
            noise = observation_noise * self.unit * normals[action_size:]
            action, inner = self.policy.act(policy_key, inner, observation + noise)
        memory = memory.replace(has_started=jnp.array(True), levels=levels, inner=inner)

        if self.action_bounds is not None:
            low, high = self.action_bounds
            noise = action_noise * (high - low) / 2 * normals[:action_size]
            noisy = jnp.clip(action, low, high) + noise
            return jnp.where(is_random, low + (high - low) * action_uniforms, noisy), memory
        assert self.num_actions is not None
        epsilon = jnp.where(is_random, 1.0, action_noise)
        random_action = (action_uniforms[0] * self.num_actions).astype(jnp.int32)
        executed = jnp.where(choice_uniforms[3] < epsilon, random_action, action)
        if self.has_probabilities:
            # Given the set of samples, the first is uniform over it, so the probability is exact.
            candidates = samples if self.policy and self.sample_count else action
            frequency = jnp.mean(executed == candidates)
            probability = epsilon / self.num_actions + (1 - epsilon) * frequency
            memory = memory.replace(log_probability=jnp.log(probability))
        return executed, memory

    def _sample_actions(self, key: Array, observation: Array, level: Array) -> Array:
        """Samples `sample_count` actions of the policy, each with its own observation noise."""
        assert self.policy is not None
        noise_key, policy_key = jax.random.split(key)
        shape = self.sample_count, len(observation)
        noise = level * self.unit * jax.random.normal(noise_key, shape)
        keys = jax.random.split(policy_key, self.sample_count)
        return jax.vmap(self.policy.act, (0, None, 0))(keys, (), observation + noise)[0]

    def _sample_levels(self, uniforms: Array) -> Array:
        action_noise, observation_noise = (
            levels[(uniforms[index] * len(levels)).astype(jnp.int32)]
            for index, levels in enumerate((self.action_noise, self.observation_noise))
        )
        return jnp.array([action_noise, observation_noise, uniforms[2] < self.random_probability])


def behaviour_mixture(
    policy: Policy | None,
    environments: Environments,
    *,
    action_noise: Sequence[float],
    observation_noise: Sequence[float] = (0.0,),
    random_share: float = 0.0,
    unit: ArrayLike = 1.0,
    probability_draws: int = 0,
) -> Mixture:
    """Builds a data collection policy that mixes noisy versions of a policy.

    Each episode uses one random entry of `action_noise` and one of `observation_noise`.

    Args:
        policy: The policy to add noise to. If None, all actions are uniformly random.
        environments: The environments in which the mixture will run.
        action_noise: For discrete actions, probabilities of a random action. For continuous
            actions, standard deviations, in units of half the action range.
        observation_noise: Standard deviations of the noise on the policy's input, in multiples of
            `unit`. The dataset stores the true observation.
        random_share: The probability that an episode uses uniformly random actions.
        unit: The unit of `observation_noise`: a scalar or [observation size].
        probability_draws: The number of actions that are sampled at each step to compute the
            behaviour probability. A discrete policy that is stochastic or has observation noise
            logs probabilities only if this is positive.

    Returns:
        A policy with memory, for `rollout`.

    Raises:
        InputError: If `policy` is incompatible with `environments`, or if `probability_draws` is
            set for continuous actions or a policy with memory.
    """
    if policy is not None:
        check_policy_spaces(policy, environments)
    is_greedy = policy is None or (isinstance(policy, GreedyPolicy) and not any(observation_noise))
    if probability_draws and not (environments.num_actions and (not policy or is_markov(policy))):
        raise InputError(
            f"probability_draws is {probability_draws}, but needs discrete actions and a policy "
            "without memory. Set it to 0."
        )
    is_computable = is_greedy or probability_draws > 0
    return Mixture(
        policy,
        jnp.asarray(action_noise, jnp.float32),
        jnp.asarray(observation_noise, jnp.float32),
        jnp.asarray(unit, jnp.float32),
        1.0 if policy is None else float(random_share),
        environments.action_bounds,
        environments.num_actions,
        has_probabilities=environments.num_actions is not None and is_computable,
        sample_count=0 if is_greedy else probability_draws,
    )
