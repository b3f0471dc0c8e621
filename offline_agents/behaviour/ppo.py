"""Proximal policy optimisation (Schulman et al. 2017, arXiv 1707.06347)."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax import Array

from offline_agents.behaviour.policy import BehaviourPolicy
from offline_agents.environments.rollouts import RolloutWorker, TransitionBatch
from offline_agents.environments.vector import Environments
from offline_agents.networks import MLP, apply_mlp
from offline_agents.normalisation import ActionRange, Normaliser
from offline_agents.policy import Memory
from offline_agents.train_state import TrainState
from offline_agents.training import Metrics, init_state, run_steps, static_field

EPOCH_COUNT, ROLLOUT_LENGTH = 10, 128


class _RawActionRecorder(struct.PyTreeNode):
    """Keeps the last raw action as its memory, since a saturated tanh cannot be inverted."""

    policy: BehaviourPolicy

    def initial_memory(self) -> Memory:
        args = jax.random.key(0), self.policy.normaliser.mean
        return jnp.zeros_like(jax.eval_shape(self.policy.sample_raw_action, *args))

    def act(self, key: Array, memory: Memory, observation: Array) -> tuple[Array, Memory]:
        pre_tanh_action = self.policy.sample_raw_action(key, observation)
        return self.policy.squash_action(pre_tanh_action), pre_tanh_action


class RolloutBuffer(struct.PyTreeNode):
    """PPO's training data. Every field has a leading axis over transitions."""

    observation: Array
    pre_tanh_action: Array
    log_probability: Array
    advantage: Array
    target: Array


class PPOState(struct.PyTreeNode):
    actor: TrainState
    critic: TrainState
    normaliser: Normaliser
    value_normaliser: Normaliser


class PPO(struct.PyTreeNode):
    """Maximises mean min(ρ·A, clip(ρ, 1 ± clip)·A), with ρ = π/π_old and A the λ-advantage."""

    action_range: ActionRange | None
    output_size: int = struct.field(pytree_node=False)
    hidden: tuple[int, ...] = static_field((64, 64))
    batch_size: int = static_field(256)
    learning_rate: float = 5e-4
    discount: float = 0.99
    trace_decay: float = 0.95
    clip: float = 0.2
    initial_std: float = 0.6

    def init(self, key: Array, observation: Array) -> PPOState:
        """Returns the initial state. `observation` is an example, which sets the input size."""
        actor_key, critic_key = jax.random.split(key)
        network = MLP(self.hidden, self.output_size).init(actor_key, observation)
        output_layer = network["params"][f"Dense_{len(self.hidden)}"]
        output_layer["kernel"] *= 0.01  # so that the initial policy is unbiased
        actor: dict[str, Any] = {"network": network}
        if self.action_range is not None:
            actor["log_std"] = jnp.full(self.output_size, jnp.log(self.initial_std), jnp.float32)
        return PPOState(
            TrainState.create(actor),
            TrainState.create(MLP((128, 64), 1).init(critic_key, observation)),
            Normaliser(jnp.zeros_like(observation), jnp.ones_like(observation)),
            Normaliser(jnp.zeros(()), jnp.ones(())),
        )

    def policy(self, state: PPOState) -> BehaviourPolicy:
        return BehaviourPolicy(state.actor.params, state.normaliser, self.action_range)

    def compute_actor_loss(self, params: Any, state: PPOState, batch: RolloutBuffer) -> Array:
        policy = self.policy(state).replace(params=params)
        log_probs = jax.vmap(policy.compute_log_probability)(
            batch.observation, batch.pre_tanh_action
        )
        ratio = jnp.exp(log_probs - batch.log_probability)
        clipped = ratio.clip(1 - self.clip, 1 + self.clip)
        return -jnp.minimum(ratio * batch.advantage, clipped * batch.advantage).mean()

    def _predict_value(self, params: Any, state: PPOState, observation: Array) -> Array:
        return apply_mlp(params, state.normaliser(observation).clip(-10, 10))[..., 0]

    def compute_critic_loss(self, params: Any, state: PPOState, batch: RolloutBuffer) -> Array:
        value = self._predict_value(params, state, batch.observation)
        return jnp.mean((value - state.value_normaliser(batch.target)) ** 2)

    def update(self, key: Array, state: PPOState, data: RolloutBuffer) -> tuple[PPOState, Metrics]:
        indices = jax.random.randint(key, (self.batch_size,), 0, len(data.target))
        batch = jax.tree.map(lambda column: column[indices], data)
        actor, actor_loss = state.actor.apply_gradient_step(
            self.compute_actor_loss, state, batch, learning_rate=self.learning_rate, max_norm=0.5
        )
        critic, critic_loss = state.critic.apply_gradient_step(
            self.compute_critic_loss, state, batch, learning_rate=self.learning_rate, max_norm=0.5
        )
        losses = {"actor_loss": actor_loss, "critic_loss": critic_loss}
        return state.replace(actor=actor, critic=critic), losses

    def compute_advantages(self, state: PPOState, batch: TransitionBatch) -> RolloutBuffer:
        """Computes λ-advantages from [time, environment] transitions.

        A truncation ends the trace, but bootstraps from the value of its next state.
        """
        value, next_value = (
            state.value_normaliser.denormalise(self._predict_value(state.critic.params, state, x))
            for x in (batch.observation, batch.next_observation)
        )
        td_errors = batch.reward + self.discount * ~batch.terminated * next_value - value
        decays = self.discount * self.trace_decay * ~(batch.terminated | batch.truncated)

        def accumulate(next_advantage: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
            advantage = step[0] + step[1] * next_advantage
            return advantage, advantage

        _, advantage = jax.lax.scan(accumulate, 0 * td_errors[0], (td_errors, decays), reverse=True)
        observation, pre_tanh_action, advantage, value = (
            x.reshape(-1, *x.shape[2:]) for x in (batch.observation, batch.memory, advantage, value)
        )
        log_probs = jax.vmap(self.policy(state).compute_log_probability)(
            observation, pre_tanh_action
        )
        standardised = Normaliser.fit(advantage)(advantage)
        return RolloutBuffer(
            observation, pre_tanh_action, log_probs, standardised, advantage + value
        )


@jax.jit
def _run_epochs(
    key: Array, ppo: PPO, state: PPOState, batch: TransitionBatch, iteration: int
) -> PPOState:
    def update_normaliser(old: Normaliser, values: Array) -> Normaliser:
        # New statistics change the networks' outputs, so the step size decays.
        return optax.incremental_update(Normaliser.fit(values), old, 1 / (1 + iteration))

    experience = ppo.compute_advantages(state, batch)
    value_normaliser = update_normaliser(state.value_normaliser, experience.target)
    state = state.replace(value_normaliser=value_normaliser)
    update_count = -(-EPOCH_COUNT * len(experience.target) // ppo.batch_size)
    state, _ = run_steps(key, ppo, state, experience, iteration * update_count, update_count)
    return state.replace(normaliser=update_normaliser(state.normaliser, experience.observation))


def train_online(
    key: Array, environments: Environments, steps: int, **settings: Any
) -> Iterator[tuple[BehaviourPolicy, int]]:
    """Alternates rollouts and PPO updates, with a linearly decaying learning rate.

    Yields the policy and the number of environment steps after each iteration.
    """
    bounds = environments.action_bounds
    action_range = None if bounds is None else ActionRange(*map(jnp.asarray, bounds))
    ppo = PPO(action_range, environments.num_actions or environments.action_shape[0], **settings)
    rollout_key, train_key = jax.random.split(key)
    state = init_state(train_key, ppo, jnp.zeros(environments.observation_size))
    worker = RolloutWorker(rollout_key, _RawActionRecorder(ppo.policy(state)), environments)
    steps_per_iteration = ROLLOUT_LENGTH * environments.count
    iteration_count = -(-steps // steps_per_iteration)
    for iteration in range(iteration_count):
        batches = []
        for _ in range(ROLLOUT_LENGTH):
            for env_index in worker.list_idle_indices():
                worker.start_episode(env_index)
            batches.append(worker.step())
        decayed = ppo.replace(learning_rate=ppo.learning_rate * (1 - iteration / iteration_count))
        stacked = TransitionBatch(*map(np.stack, zip(*batches, strict=True)))
        state = _run_epochs(train_key, decayed, state, stacked, iteration)
        worker.policy = _RawActionRecorder(ppo.policy(state))
        yield ppo.policy(state), (iteration + 1) * steps_per_iteration
