"""Fits a critic for a policy that has none. The critic guides attacks, and is not a bound."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from offline_agents.datasets.dataset import Dataset
from offline_agents.errors import InputError
from offline_agents.networks import MLP, apply_mlp
from offline_agents.normalisation import TransitionEncoder
from offline_agents.policy import Policy, check_policy_shapes, is_markov, sample_actions
from offline_agents.train_state import TrainState
from offline_agents.training import Metrics, fit


class FittedCritic(struct.PyTreeNode):
    """The function Q(observation, action) that `fit_critic` returns."""

    train_state: TrainState
    encoder: TransitionEncoder
    value_scale: Array

    def __call__(self, observation: Array, action: Array) -> Array:
        values = apply_mlp(self.train_state.target, self.encoder(observation, action))
        return self.value_scale * values[..., 0]


class _FittedQLearner(struct.PyTreeNode):
    """Minimises (Q(s, a) − r − γ·Q′(s′, a′))². Its data is a dataset and the policy's a′."""

    discount: float

    def init(self, key: Array, data: tuple[Dataset, Array]) -> FittedCritic:
        dataset, _ = data
        # This scale keeps the network's outputs near 10 for any rewards and discount.
        scale = (jnp.abs(dataset.reward).mean() + 1e-12) / (1 - self.discount) / 10
        encoder = TransitionEncoder.fit(dataset)
        example = encoder(dataset.observation[0], dataset.action[0])
        params = MLP((128, 64), 1, layer_norm=True).init(key, example)
        return FittedCritic(TrainState.create(params, with_target=True), encoder, scale)

    def update(
        self, key: Array, state: FittedCritic, data: tuple[Dataset, Array]
    ) -> tuple[FittedCritic, Metrics]:
        dataset, next_actions = data
        indices = jax.random.randint(key, (256,), 0, dataset.num_transitions)
        batch = dataset.get_rows(indices)
        next_value = ~batch.terminated * state(batch.next_observation, next_actions[indices])
        target = (batch.reward + self.discount * next_value) / state.value_scale
        inputs = state.encoder(batch.observation, batch.action)
        train_state, loss = state.train_state.apply_gradient_step(
            lambda params: jnp.mean(batch.usable * (apply_mlp(params, inputs)[:, 0] - target) ** 2),
            learning_rate=1e-3,
        )
        return state.replace(train_state=train_state.update_target(0.05)), {"loss": loss}


def fit_critic(
    key: Array, policy: Policy, dataset: Dataset, *, discount: float = 0.99, steps: int = 10_000
) -> FittedCritic:
    """Estimates a policy's Q function by fitted Q evaluation.

    Args:
        key: A PRNG key.
        policy: A policy without memory.
        dataset: The transitions. Their actions must vary, or Q cannot distinguish actions.
        discount: The discount factor, below 1.
        steps: The number of gradient steps.

    Returns:
        A pytree `q(observation, action) -> scalar`, for `attacks.MinQ`.

    Raises:
        InputError: If `policy` has memory or is incompatible with `dataset`.
    """
    shapes = dataset.observation_size, dataset.action.shape[1:], dataset.num_actions
    check_policy_shapes(policy, *shapes, "the dataset")
    if not is_markov(policy):
        raise InputError("Cannot fit a critic for a policy with memory. Pass a Markov policy.")
    action_key, fit_key = jax.random.split(key)
    next_actions = sample_actions(action_key, policy, dataset.next_observation)
    if dataset.num_actions is None:  # an environment would clip them too
        next_actions = next_actions.clip(*dataset.action_range)
    return fit(fit_key, _FittedQLearner(discount), (dataset, next_actions), steps)
