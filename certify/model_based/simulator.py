"""One step of the attacked agent inside one ensemble member.

The attacker reweights the agent's noise draws as the Neyman-Pearson lemma allows, in the order of
their one-step values. Once V orders them correctly, this process's value is the nested bound.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from certify.robustness.distortion import compute_mass_below
from certify.robustness.objectives import CappedReturn, Context, Objective
from certify.smoothing import Smoothed
from offline_agents import Policy
from offline_agents.dynamics.ensemble import (
    CalibratedMember,
    DynamicsEnsemble,
    count_uniforms,
    sample_index,
)
from offline_agents.dynamics.member import NextStateDistribution, compute_mean
from offline_agents.networks import MLP, apply_mlp
from offline_agents.training import static_field

MAX_ENUMERATED_ACTIONS = 32
OUTCOME_COUNT = 8
VALUE_UNIT = 0.25  # of the objective's scale


class SupportLimits(struct.PyTreeNode):
    """A pair beyond either limit, or outside the logged action range, is unsupported."""

    disagreement: Array
    leverage: Array


class Scenario(struct.PyTreeNode):
    """One attacker and one objective. L is the number of budget levels, and m of draws."""

    step_mu: Array  # [L]; μ of a step that costs each number of levels
    cumulative_weights: Array  # [L, m + 1]; see `get_rank_weights`
    start_context: Context
    noise_scale: Array  # a factor on the ensemble's noise
    uses_gradient: Array  # shift the observation along the gradient instead of reweighting


class AugmentedState(struct.PyTreeNode):
    """The argument of V: the state, its timestep, the objective's context and the budget left."""

    state: Array
    timestep: Array
    context: Context
    budget_level: Array


class Prediction(struct.PyTreeNode):
    """A member's prediction for one state-action pair."""

    inputs: Array
    distribution: NextStateDistribution
    mean: Array
    rewards: Array  # [2]: if the episode continues, and if it terminates
    termination_probability: Array


class _Branches(struct.PyTreeNode):
    """One next state if the episode continues, and the alternative that it terminates."""

    reward_term: Array
    continuation: Array
    next_augmented: AugmentedState
    next_value: Array
    terminal_term: Array

    def compute_backup(self, termination_probability: Array) -> Array:
        continuing = self.reward_term + self.continuation * self.next_value
        return continuing + termination_probability * (self.terminal_term - continuing)


class Transition(struct.PyTreeNode):
    """One sampled outcome, with the backup averaged over `OUTCOME_COUNT` such outcomes."""

    continuation: Array
    next_augmented: AugmentedState
    next_value: Array
    backup: Array
    backup_at_mean: Array  # with V taken at the mean next state

    @property
    def reward_term(self) -> Array:
        """Its expectation is the reward's term for any V, and an accurate V cancels its noise."""
        return self.backup - self.continuation * self.next_value


class ActionSelection(struct.PyTreeNode):
    action: Array
    budget_level: Array  # after this step
    floor_weight: Array  # C₀, for outcomes too rare to be drawn
    control_variate: Array  # has mean 0, and cancels most of the selection's variance
    is_finite: Array


class Simulator(struct.PyTreeNode):
    """Methods take one augmented state. `params` holds the networks "value" and "jensen_gap".

    "jensen_gap" learns E V(s′) − V(E s′) for each pair, so that the order of the draws accounts
    for noise and jumps at the cost of one evaluation of V.
    """

    ensemble: DynamicsEnsemble
    policy: Policy
    objective: Objective
    reward_range: tuple[Array, Array]
    value_offset: Array
    limits: SupportLimits
    reward_function: Callable[..., Array] | None = static_field(None)
    termination_function: Callable[..., Array] | None = static_field(None)

    def encode_state(self, scenario: Scenario, augmented: AugmentedState) -> Array:
        state = self.ensemble.layout.encoder.states(augmented.state).clip(-10, 10)
        mu = scenario.step_mu[augmented.budget_level]
        context = self.objective.encode(augmented.context)
        return jnp.concatenate([state, context, jnp.tanh(mu)[None]])

    def init_params(self, key: Array, hidden: tuple[int, ...], inputs: Array, action: Array) -> Any:
        value_key, jensen_gap_key = jax.random.split(key)
        pair = jnp.append(inputs, self.ensemble.layout.encoder.encode_action(action))
        zeros = jax.nn.initializers.zeros
        return {
            "value": MLP(hidden, 1, output_init=zeros).init(value_key, inputs),
            "jensen_gap": MLP((32, 32), 1, output_init=zeros).init(jensen_gap_key, pair),
        }

    def predict_value(self, params: Any, features: Array) -> Array:
        output = apply_mlp(params["value"], features, activation=jax.nn.silu)[..., 0]
        return self.value_offset + VALUE_UNIT * self.objective.scale * output

    def predict_jensen_gap(self, params: Any, features: Array, action: Array) -> Array:
        encoded = self.ensemble.layout.encoder.encode_action(action).clip(-10, 10)
        output = apply_mlp(params["jensen_gap"], features, encoded)[..., 0]
        return 0.01 * VALUE_UNIT * self.objective.scale * output

    def compute_value(self, params: Any, scenario: Scenario, augmented: AugmentedState) -> Array:
        return self.predict_value(params, self.encode_state(scenario, augmented))

    def predict(
        self, member: CalibratedMember, augmented: AugmentedState, action: Array
    ) -> Prediction:
        layout, state = self.ensemble.layout, augmented.state
        inputs = layout.encode_inputs(state, action)
        distribution = member.predict_next_state(layout, state, inputs, augmented.timestep)
        mean, rewards = compute_mean(layout, distribution, state), member.predict_rewards(inputs)
        termination_probability = jax.nn.sigmoid(member.predict_termination_logit(inputs))
        return Prediction(inputs, distribution, mean, rewards, termination_probability)

    def apply_outcome(
        self, augmented: AugmentedState, reward: Array, terminated: Array, next_state: Array
    ) -> tuple[Array, Array, AugmentedState]:
        """Returns the reward's term, the next value's weight, and the next augmented state."""
        reward_term, continuation, context = self.objective.get_backup_terms(
            reward.clip(*self.reward_range), terminated, augmented.context
        )
        timestep = augmented.timestep + 1
        next_augmented = augmented.replace(state=next_state, timestep=timestep, context=context)
        return reward_term, continuation, next_augmented

    def _compute_branches(
        self,
        params: Any,
        scenario: Scenario,
        augmented: AugmentedState,
        action: Array,
        rewards: Array,
        next_state: Array,
    ) -> _Branches:
        terminates = jnp.array(False)
        transition = augmented.state, action, next_state
        if self.reward_function is not None:
            reward = jnp.reshape(self.reward_function(*transition), ())
            # The ensemble does not model terminal states, so they get the lower reward.
            rewards = jnp.stack([reward, jnp.minimum(reward, rewards[1])])
        if self.termination_function is not None:
            terminates = jnp.reshape(self.termination_function(*transition), ()) != 0
        reward = rewards[0]
        if self.reward_function is None:  # a learned penalty applies to these terminations too
            reward = jnp.where(terminates, rewards.min(), reward)
        reward_term, continuation, next_augmented = self.apply_outcome(
            augmented, reward, terminates, next_state
        )
        next_value = self.compute_value(params, scenario, next_augmented)
        terminal_term, _, _ = self.apply_outcome(augmented, rewards[1], jnp.array(True), next_state)
        return _Branches(reward_term, continuation, next_augmented, next_value, terminal_term)

    def compute_q_value(
        self,
        params: Any,
        member: CalibratedMember,
        scenario: Scenario,
        augmented: AugmentedState,
        action: Array,
    ) -> Array:
        prediction = self.predict(member, augmented, action)
        branches = self._compute_branches(
            params, scenario, augmented, action, prediction.rewards, prediction.mean
        )
        jensen_gap = self.predict_jensen_gap(params, self.encode_state(scenario, augmented), action)
        return branches.compute_backup(prediction.termination_probability) + jensen_gap

    def is_within_leverage(self, member: CalibratedMember, state: Array, action: Array) -> Array:
        """Runs the part of the support check that needs only one member."""
        inputs = self.ensemble.layout.encode_inputs(state, action)
        leverage = jnp.sum(member.compute_whitened_features(inputs) ** 2)
        return (leverage <= self.limits.leverage) & self.ensemble.is_action_logged(state, action)

    def check_support(
        self, member: CalibratedMember, augmented: AugmentedState, action: Array
    ) -> tuple[Array, Array]:
        """Returns whether the pair is supported, and the members' disagreement on it."""
        state = augmented.state
        disagreement = self.ensemble.compute_disagreement(state, action, augmented.timestep)
        members_agree = disagreement <= self.limits.disagreement
        return members_agree & self.is_within_leverage(member, state, action), disagreement

    @property
    def uniform_count(self) -> int:
        """How many uniform samples `sample_transition` takes. One batched draw compiles faster."""
        return 1 + OUTCOME_COUNT * (1 + count_uniforms(self.ensemble.layout))

    def sample_transition(
        self,
        uniforms: Array,
        params: Any,
        member: CalibratedMember,
        scenario: Scenario,
        augmented: AugmentedState,
        action: Array,
    ) -> Transition:
        layout, state = self.ensemble.layout, augmented.state
        prediction = self.predict(member, augmented, action)

        def sample_outcome(uniforms: Array) -> tuple[Array, Array]:
            next_state = member.sample_next_state(
                uniforms[1:], layout, prediction.distribution, state, scenario.noise_scale
            )
            if not isinstance(self.objective, CappedReturn):  # others need only the mean reward
                return prediction.rewards, next_state
            noise = jax.vmap(member.sample_reward_noise, (None, None, None, None, 0))(
                uniforms[0], layout, prediction.inputs, next_state, jnp.array([False, True])
            )
            return prediction.rewards + noise, next_state

        rewards, next_states = jax.vmap(sample_outcome)(uniforms[1:].reshape(OUTCOME_COUNT, -1))
        rewards = jnp.r_[rewards, prediction.rewards[None]]
        next_states = jnp.r_[next_states, prediction.mean[None]]
        compute_branches = jax.vmap(self._compute_branches, (None, None, None, None, 0, 0))
        branches = compute_branches(params, scenario, augmented, action, rewards, next_states)
        backups = branches.compute_backup(prediction.termination_probability)
        sampled = jax.tree.map(lambda x: x[0], branches)
        continues = uniforms[0] >= prediction.termination_probability
        return Transition(
            continuation=continues * sampled.continuation,
            next_augmented=sampled.next_augmented,
            next_value=sampled.next_value,
            backup=backups[:-1].mean(),
            backup_at_mean=backups[-1],
        )

    def _act(self, key: Array, state: Array, normals: Array) -> Array:
        """Returns the agent's action when its standardised noise is `normals`."""
        policy = self.policy
        if isinstance(policy, Smoothed):
            state += policy.compute_noise_std(len(state)) * normals
            policy = policy.policy
        return policy.act(key, (), state)[0]

    def select_action(
        self,
        key: Array,
        normals: Array,
        uniform: Array,
        params: Any,
        member: CalibratedMember,
        scenario: Scenario,
        augmented: AugmentedState,
    ) -> ActionSelection:
        """Samples the attacked action. `normals` is [draws (+ 1 for the gradient attack), D]."""
        state, level = augmented.state, augmented.budget_level
        draw_count = scenario.cumulative_weights.shape[-1] - 1
        keys = jax.random.split(key, len(normals))
        actions = jax.vmap(self._act, (0, None, 0))(keys[:draw_count], state, normals[:draw_count])
        is_finite = jnp.isfinite(actions).all()
        actions = jnp.nan_to_num(actions)
        if draw_count == 1:
            return ActionSelection(actions[0], level, jnp.zeros(()), jnp.zeros(()), is_finite)

        candidates, counts, assignments = self._list_candidates(actions)

        def is_supported(action: Array) -> Array:
            if len(candidates) < draw_count:
                return self.check_support(member, augmented, action)[0]
            # Checking each draw on all K members costs K times more. V learns where they disagree.
            return self.is_within_leverage(member, state, action)

        floor, are_supported = self.objective.floor, jax.vmap(is_supported)(candidates)

        def weight_candidates(spend: Array) -> tuple[Array, Array, Array, Array]:
            after_spending = augmented.replace(budget_level=level - spend)
            q_values = jax.vmap(self.compute_q_value, (None, None, None, None, 0))(
                params, member, scenario, after_spending, candidates
            )
            scores = jnp.where(are_supported, jnp.maximum(q_values, floor), floor)
            ranks, table = compute_mass_below(scores, counts), scenario.cumulative_weights[spend]
            return spend, scores, table[ranks + counts] - table[ranks], table[0]

        options = jax.vmap(weight_candidates)(jnp.arange(len(scenario.step_mu)).clip(max=level))
        worst = jnp.argmin(jnp.sum(options[2] * (options[1] - floor), axis=1))
        spend, scores, weights, floor_weight = (option[worst] for option in options)
        probabilities = weights / jnp.maximum(1 - floor_weight, 1e-12)
        index = sample_index(uniform, probabilities)
        control_variate = jnp.sum(probabilities * (scores - scores[index]))

        # By Stein's lemma this is the gradient of the smoothed Q, for black-box policies too.
        gradient = (scores[assignments] - scores[assignments].mean()) @ normals[:draw_count]
        shift = -scenario.step_mu[spend] * gradient / (jnp.linalg.norm(gradient) + 1e-30)
        shifted_action = jnp.nan_to_num(self._act(keys[-1], state, normals[-1] + shift))
        reweights = ~scenario.uses_gradient
        return ActionSelection(
            action=jnp.where(reweights, candidates[index], shifted_action),
            budget_level=level - spend,
            floor_weight=reweights * floor_weight,
            control_variate=reweights * control_variate,
            is_finite=is_finite,
        )

    def _list_candidates(self, actions: Array) -> tuple[Array, Array, Array]:
        """Returns the actions to score, their counts, and each draw's index among them."""
        action_count = self.ensemble.layout.encoder.num_actions
        if action_count is None or action_count > MAX_ENUMERATED_ACTIONS:
            return actions, jnp.ones(len(actions), int), jnp.arange(len(actions))
        # The last candidate stands for every action that the dataset does not have.
        candidates = jnp.arange(action_count + 1)
        assignments = jnp.where(actions < 0, action_count, jnp.minimum(actions, action_count))
        return candidates, jnp.sum(assignments == candidates[:, None], axis=1), assignments
