"""An attacker trained by RL: its action is the offset, and its reward is minus the victim's."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from offline_agents.attacks.perturbations import Scaled
from offline_agents.behaviour.policy import BehaviourPolicy
from offline_agents.behaviour.ppo import train_online
from offline_agents.environments.rollouts import act_batch, init_batch_memory, validate_actions
from offline_agents.environments.vector import Environments
from offline_agents.policy import Memory, Policy
from offline_agents.training import static_field


class LearnedAttack(Scaled):
    """An attack whose offset is the action of `actor`. Build it with `train_attacker`."""

    norm: str = static_field("l2")
    actor: BehaviourPolicy | None = None

    def perturb(self, observation: Array, action: Array) -> Array:
        """Adds the offset for `action` in [-1, 1]. In ℓ2, `action` gives only the direction."""
        length = jnp.linalg.norm(action) + 1e-12 if self.norm == "l2" else 1
        return self.shift(observation, action / length)

    def __call__(self, key: Array, policy: Policy, memory: Memory, observation: Array) -> Array:
        assert self.actor is not None
        return self.perturb(observation, jnp.tanh(self.actor.compute_output(observation)))


@jax.jit
def _perturb_batch(attack: LearnedAttack, states: Array, offsets: Array) -> Array:
    return jax.vmap(attack.perturb)(states, offsets)


class _AdversaryEnvironment(Environments):
    """The attacker's MDP: each step perturbs the state and runs the victim in `inner`."""

    def __init__(self, key: Array, victim: Policy, attack: LearnedAttack, inner: Environments):
        vars(self).update(vars(inner))
        ones = np.ones(inner.observation_size, np.float32)
        self.num_actions = None
        self.action_shape = ones.shape
        self.action_bounds = -ones, ones
        self._key, self._victim, self._attack = jax.device_put((key, victim, attack))
        self._inner, self._step_index = inner, 0
        self._states = np.zeros((inner.count, len(ones)), np.float32)
        self._memory = init_batch_memory(victim, inner.count)
        self._is_reset = np.ones(inner.count, bool)

    def reset(self, env_index: int, seed: int) -> np.ndarray:
        self._states[env_index] = self._inner.reset(env_index, seed)
        self._is_reset[env_index] = True
        return self._states[env_index].copy()

    def step(self, env_indices: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, ...]:
        self._step_index += 1
        offsets = np.zeros_like(self._states)
        offsets[env_indices] = actions
        perturbed = _perturb_batch(self._attack, self._states, offsets)
        victim_actions, self._memory = act_batch(
            self._key, self._step_index, self._victim, self._memory, self._is_reset, perturbed
        )
        victim_actions = validate_actions(np.asarray(victim_actions)[env_indices], self._inner)
        self._is_reset = np.zeros_like(self._is_reset)
        states, rewards, *end_flags = self._inner.step(env_indices, victim_actions)
        self._states[env_indices] = states
        return states, -rewards, *end_flags


def train_attacker(
    key: Array,
    victim: Policy,
    environments: Environments,
    scale: float,
    unit: ArrayLike = 1.0,
    *,
    norm: str = "l2",
    steps: int = 200_000,
    discount: float = 0.99,
) -> LearnedAttack:
    """Trains an attack on the true state with PPO. `replace(scale=...)` changes its radius."""
    victim_key, train_key = jax.random.split(key)
    attack = LearnedAttack(scale, unit, norm)
    mdp = _AdversaryEnvironment(victim_key, victim, attack, environments)
    [(actor, _)] = collections.deque(train_online(train_key, mdp, steps, discount=discount), 1)
    return attack.replace(actor=actor)
