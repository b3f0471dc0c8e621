"""The small stochastic policies that PPO trains."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from offline_agents.networks import apply_mlp
from offline_agents.normalisation import ActionRange, Normaliser
from offline_agents.policy import MarkovPolicy, Memory


class BehaviourPolicy(MarkovPolicy):
    """A categorical policy, or a Gaussian policy that tanh squashes into the action range.

    A raw action is the sample before squashing.
    """

    params: dict[str, Any]  # "network", and "log_std" for continuous actions
    normaliser: Normaliser
    action_range: ActionRange | None

    def compute_output(self, observation: Array) -> Array:
        """Returns the logits, or the mean of the Gaussian."""
        inputs = self.normaliser(observation).clip(-10, 10)
        return apply_mlp(self.params["network"], inputs, activation=jnp.tanh)

    def sample_scores(self, key: Array, memory: Memory, observation: Array) -> Array | None:
        logits = self.compute_output(observation)
        return None if self.action_range else logits + jax.random.gumbel(key, logits.shape)

    def sample_raw_action(self, key: Array, observation: Array) -> Array:
        output = self.compute_output(observation)
        if self.action_range is None:
            return jnp.asarray(self.sample_scores(key, (), observation)).argmax()
        return output + jnp.exp(self.params["log_std"]) * jax.random.normal(key, output.shape)

    def compute_log_probability(self, observation: Array, pre_tanh_action: Array) -> Array:
        output = self.compute_output(observation)
        if self.action_range is None:
            return jax.nn.log_softmax(output)[pre_tanh_action]
        std = jnp.exp(self.params["log_std"])
        return jax.scipy.stats.norm.logpdf(pre_tanh_action, output, std).sum()

    def squash_action(self, pre_tanh_action: Array) -> Array:
        bounds = self.action_range
        return pre_tanh_action if bounds is None else bounds.from_unit(jnp.tanh(pre_tanh_action))

    def act(self, key: Array, memory: Memory, observation: Array) -> tuple[Array, Memory]:
        return self.squash_action(self.sample_raw_action(key, observation)), memory
