"""Policy iteration for the attacker: fit V to simulated λ-returns, then measure the value."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from certify import sharding
from certify.model_based.simulator import VALUE_UNIT, AugmentedState, Scenario, Simulator
from certify.model_based.visitation import VisitSample
from offline_agents import Dataset
from offline_agents.chunks import index_leaves
from offline_agents.compilation import jit_for_compile_time
from offline_agents.dynamics.ensemble import CalibratedMember
from offline_agents.precision import exact_products
from offline_agents.train_state import TrainState

STEPS_PER_ROUND = 32
TRACE_DECAY = 0.95  # λ
FIT_STEPS, FIT_BATCH_SIZE = 48, 512  # of each round
LEARNING_RATE, AVERAGING_RATE = 3e-3, 0.02
DATASET_RESTART_PROBABILITY = 0.2
MAX_REMAINING_WEIGHT = 1e-3  # at which an evaluation stops; the remainder gets the floor
MAX_EVALUATION_STEPS = 32_000
REFERENCE_HORIZON = 200  # a longer horizon gets proportionally more rounds
CONVERGENCE_Z_SCORE = 2.5
MAX_ITERATIONS = 5
MAX_CLEAN_EVALUATIONS = 8
TARGET_CLEAN_ERROR = 0.005  # of the objective's scale
STEP_UNIFORM_COUNT = 7  # for the selection of a draw, the stop and the restart


class Schedule(struct.PyTreeNode):
    """An iteration is `rounds` rounds of fitting, and then one evaluation."""

    environments: int = struct.field(pytree_node=False)  # for each scenario and member
    rounds: int


class Totals(struct.PyTreeNode):
    """Weighted sums along one trajectory."""

    value: Array  # with the floor from the first unsupported pair on
    unpenalised_value: Array
    exit_weight: Array  # the weight of the first unsupported step
    step_weight: Array  # Σ weight, over the supported steps
    features: Array  # [members, F]; Σ weight·(the step's fraction of Q)·φ, over supported steps
    reward_weight: Array  # the same sum without the support features φ
    disagreement: Array  # Σ weight·disagreement, over the supported steps
    non_finite_count: Array


class _Environment(struct.PyTreeNode):
    augmented: AugmentedState
    weight: Array  # of the current state's value in the trajectory's value
    has_exited: Array  # whether the trajectory has reached an unsupported pair
    totals: Totals


class _Sample(struct.PyTreeNode):
    features: Array
    state: Array
    action: Array
    reward_weight: Array
    reward_term: Array
    continuation: Array
    next_value: Array
    restarted: Array
    gap_target: Array  # of the "jensen_gap" network; see `Simulator`


class Evaluation(struct.PyTreeNode):
    """Arrays start with [scenarios, members]."""

    totals: Totals  # means over the environments
    remaining_weight: Array
    value_variance: Array  # of `totals.value`, from the finite number of environments


class Solution(struct.PyTreeNode):
    params: Any
    previous: Evaluation | None  # one iteration before the last; None without an attacker
    last: Evaluation
    trajectory_count: Array  # of each scenario, over all evaluations
    visits: VisitSample  # of each scenario, over all evaluations


_Iteration = tuple[Array, TrainState, VisitSample, Evaluation, Evaluation]


def compute_decrease(previous: Evaluation, last: Evaluation) -> Array:
    """Returns each scenario's decrease in value between evaluations, beyond simulation error."""
    variance = jnp.mean(previous.value_variance + last.value_variance, axis=1)
    error = jnp.sqrt(variance / last.value_variance.shape[1])
    decrease = jnp.mean(previous.totals.value - last.totals.value, axis=1)
    return jnp.maximum(decrease - CONVERGENCE_Z_SCORE * error, 0)


def pool_evaluations(first: Evaluation, second: Evaluation, weight: Array | float) -> Evaluation:
    """Returns the mean of two independent evaluations, with `weight` on the second."""
    mean = jax.tree.map(lambda a, b: (1 - weight) * a + weight * b, first, second)
    variance = (1 - weight) ** 2 * first.value_variance + weight**2 * second.value_variance
    return mean.replace(value_variance=variance)


class _Sampler(struct.PyTreeNode):
    """Runs one environment of one member."""

    simulator: Simulator
    dataset: Dataset
    timesteps: Array

    def make_start(self, scenario: Scenario, state: Array) -> AugmentedState:
        full_budget = jnp.array(len(scenario.step_mu) - 1)
        return AugmentedState(state, jnp.zeros((), int), scenario.start_context, full_budget)

    def start_environments(
        self, uniforms: Array, params: Any, weights: Array, scenario: Scenario
    ) -> _Environment:
        """The totals start at E V(s₀) − V(s₀), which cancels the variance of the start state."""
        weights /= weights.sum()
        states = self.dataset.start_states
        make_start = functools.partial(self.make_start, scenario)
        compute_value = functools.partial(self.simulator.compute_value, params, scenario)
        values = jax.vmap(lambda x: compute_value(make_start(x)))(states)

        cumulative_weights = jnp.cumsum(weights)
        features = jnp.zeros(self.simulator.ensemble.members.whitening.shape[:-1])

        def start(uniform: Array) -> _Environment:
            index = jnp.sum(cumulative_weights[:-1] <= uniform)
            offset, zero = weights @ (values - values[index]), jnp.zeros(())
            totals = Totals(offset, offset, zero, zero, features, zero, zero, zero)
            return _Environment(make_start(states[index]), jnp.ones(()), jnp.array(False), totals)

        return jax.vmap(start)(uniforms)

    def _sample_restart(self, uniforms: Array, scenario: Scenario) -> AugmentedState:
        """Samples a start state, or sometimes any logged state, to fit V beyond one trajectory."""
        dataset = self.dataset
        row = (uniforms[2] * dataset.num_transitions).astype(int)
        logged = AugmentedState(
            dataset.observation[row],
            self.timesteps[row],
            self.simulator.objective.sample_context(uniforms[:2], self.timesteps[row]),
            (uniforms[3] * len(scenario.step_mu)).astype(int),
        )
        state = dataset.start_states[(uniforms[2] * dataset.num_episodes).astype(int)]
        is_logged = uniforms[4] < DATASET_RESTART_PROBABILITY
        return optax.tree.where(is_logged, logged, self.make_start(scenario, state))

    def step(
        self,
        noise: tuple[Array, Array, Array],
        params: Any,
        is_training: Array,
        member: CalibratedMember,
        scenario: Scenario,
        environment: _Environment,
    ) -> tuple[_Environment, _Sample]:
        simulator, augmented = self.simulator, environment.augmented
        objective, floor = simulator.objective, simulator.objective.floor
        key, normals, uniforms = noise
        (action_uniform, stop_uniform), restart_uniforms, transition_uniforms = jnp.split(
            uniforms, [2, STEP_UNIFORM_COUNT]
        )
        scenario = scenario.replace(
            uses_gradient=scenario.uses_gradient & ~is_training,
            noise_scale=jnp.where(is_training, 1, scenario.noise_scale),
        )
        selection = simulator.select_action(
            key, normals, action_uniform, params, member, scenario, augmented
        )
        action = selection.action
        after_spending = augmented.replace(budget_level=selection.budget_level)
        transition = simulator.sample_transition(
            transition_uniforms, params, member, scenario, after_spending, action
        )
        is_supported, disagreement = simulator.check_support(member, augmented, action)
        draw_mass = 1 - selection.floor_weight
        floor_term = selection.floor_weight * floor + draw_mass * selection.control_variate
        reward_term = jnp.where(is_supported, transition.reward_term, floor)
        penalised_term = floor_term + draw_mass * reward_term
        continuation = draw_mass * transition.continuation

        weight, is_in_support = environment.weight, ~environment.has_exited
        stays_in_support = is_in_support & is_supported
        reward_weight = stays_in_support * weight * objective.compute_step_weight(augmented.context)
        increments = Totals(
            value=jnp.where(is_in_support, weight * penalised_term, 0),
            unpenalised_value=weight * (floor_term + draw_mass * transition.reward_term),
            exit_weight=(is_in_support & ~is_supported) * weight,
            step_weight=stays_in_support * weight,
            features=reward_weight * simulator.ensemble.compute_features(augmented.state, action),
            reward_weight=reward_weight,
            disagreement=jnp.where(stays_in_support, weight * disagreement, 0),
            non_finite_count=jnp.float32(~selection.is_finite & is_in_support & (weight > 0)),
        )
        # In training, stopping at random makes visits proportional to their weight in the value.
        restarted = is_training & (stop_uniform >= continuation * is_supported)
        restart = self._sample_restart(restart_uniforms, scenario)
        next_environment = _Environment(
            augmented=optax.tree.where(restarted, restart, transition.next_augmented),
            weight=weight * continuation,
            has_exited=~stays_in_support,
            totals=optax.tree.add(environment.totals, increments),
        )
        return next_environment, _Sample(
            features=simulator.encode_state(scenario, augmented),
            state=augmented.state,
            action=action,
            reward_weight=reward_weight,
            reward_term=penalised_term,
            continuation=continuation * is_supported,
            next_value=transition.next_value.clip(floor, objective.ceiling),
            restarted=restarted,
            gap_target=jnp.where(is_supported, transition.backup - transition.backup_at_mean, 0),
        )


def _compute_lambda_returns(samples: _Sample) -> Array:
    """The first axis of `samples` is time."""

    def accumulate(later_return: Array, sample: _Sample) -> tuple[Array, Array]:
        trace = TRACE_DECAY * ~sample.restarted
        next_value = sample.next_value + trace * (later_return - sample.next_value)
        lambda_return = sample.reward_term + sample.continuation * next_value
        return lambda_return, lambda_return

    return jax.lax.scan(accumulate, samples.next_value[-1], samples, reverse=True)[1]


def _fit_networks(
    key: Array, simulator: Simulator, train_state: TrainState, samples: _Sample, rate: Array
) -> TrainState:
    lambda_returns = _compute_lambda_returns(samples)
    columns = samples.features, samples.action, lambda_returns, samples.gap_target
    axis_count = samples.reward_term.ndim
    columns = jax.tree.map(lambda x: x.reshape(-1, *x.shape[axis_count:]), columns)
    unit = VALUE_UNIT * simulator.objective.scale

    def compute_loss(params: Any, rows: Array) -> Array:
        features, actions, returns, gap_targets = (column[rows] for column in columns)
        value_errors = simulator.predict_value(params, features) - returns
        gap_errors = simulator.predict_jensen_gap(params, features, actions) - gap_targets
        return jnp.mean((value_errors / unit) ** 2 + (100 * gap_errors / unit) ** 2)

    def update(train_state: TrainState, rows: Array) -> tuple[TrainState, None]:
        train_state, _ = train_state.apply_gradient_step(compute_loss, rows, learning_rate=rate)
        return train_state.update_target(AVERAGING_RATE), None

    batches = jax.random.randint(key, (FIT_STEPS, FIT_BATCH_SIZE), 0, len(columns[0]))
    return jax.lax.scan(update, train_state, batches)[0]


@functools.partial(jit_for_compile_time, static_argnames="hidden")
def init_params(
    key: Array, simulator: Simulator, dataset: Dataset, scenarios: Scenario, hidden: tuple[int, ...]
) -> Any:
    scenario = index_leaves(scenarios, 0)
    sampler = _Sampler(simulator, dataset, dataset.timestep)
    start = sampler.make_start(scenario, dataset.observation[0])
    features = simulator.encode_state(scenario, start)
    return simulator.init_params(key, hidden, features, dataset.action[0])


@jit_for_compile_time
@exact_products
def solve_scenarios(
    key: Array,
    simulator: Simulator,
    dataset: Dataset,
    scenarios: Scenario,
    params: Any,
    schedule: Schedule,
) -> Solution:
    """Iterates until a further iteration no longer lowers any scenario's value.

    With one draw there is no attacker. V is then fitted once, and evaluations are pooled until
    their error is small.

    Evaluations are fresh simulations in which V is only a control variate, so its level cannot
    bias them. Fitting and evaluating share one loop, so that the step compiles once.
    """
    sampler, ensemble = _Sampler(simulator, dataset, dataset.timestep), simulator.ensemble
    scenario_count = len(scenarios.noise_scale)
    shape = ensemble.member_count, scenario_count * schedule.environments
    repeated = jax.tree.map(lambda x: jnp.repeat(x, schedule.environments, axis=0), scenarios)
    draw_count = scenarios.cumulative_weights.shape[-1] - 1
    has_attacker = draw_count > 1
    horizon = 1 / (1 - simulator.objective.effective_discount)
    round_count = schedule.rounds * jnp.clip(horizon / REFERENCE_HORIZON, 1, 5)

    def start_environments(key: Array, params: Any) -> _Environment:
        start = jax.vmap(sampler.start_environments, (0, None, None, 0))
        uniforms = jax.random.uniform(key, (shape[0], scenario_count, schedule.environments))
        start_all = jax.vmap(start, (0, None, 0, None))
        environments = start_all(uniforms, params, ensemble.start_weights, scenarios)
        return jax.tree.map(lambda x: x.reshape(*shape, *x.shape[3:]), environments)

    def simulate_round(
        key: Array, params: Any, is_training: Array, environments: _Environment
    ) -> tuple[_Environment, _Sample]:
        def simulate_member(item: tuple[Array, CalibratedMember, _Environment]) -> Any:
            key, member, environments = item
            normal_shape = shape[1], draw_count + has_attacker, dataset.observation_size
            uniform_shape = shape[1], STEP_UNIFORM_COUNT + simulator.uniform_count

            def step(environments: _Environment, keys: Array) -> tuple[_Environment, _Sample]:
                noise = (
                    jax.random.split(keys[0], shape[1]),
                    jax.random.normal(keys[1], normal_shape),
                    jax.random.uniform(keys[2], uniform_shape),
                )
                step_all = jax.vmap(sampler.step, (0, None, None, None, 0, 0))
                return step_all(noise, params, is_training, member, repeated, environments)

            return jax.lax.scan(step, environments, jax.random.split(key, (STEPS_PER_ROUND, 3)))

        items = jax.random.split(key, shape[0]), ensemble.members, environments
        environments, samples = sharding.spread(jax.vmap(simulate_member), items)
        return environments, jax.tree.map(lambda x: x.swapaxes(0, 1), samples)

    def record_visits(key: Array, visits: VisitSample, samples: _Sample) -> VisitSample:
        def group_by_scenario(x: Array) -> Array:
            x = x.reshape(-1, scenario_count, schedule.environments, *x.shape[3:]).swapaxes(0, 1)
            return x.reshape(scenario_count, -1, *x.shape[3:])

        columns = map(group_by_scenario, (samples.state, samples.action, samples.reward_weight))
        return jax.vmap(VisitSample.add)(visits, jax.random.split(key, scenario_count), *columns)

    def run_stage(carry: tuple[TrainState, VisitSample, Array], stage: tuple[Array, Array]) -> Any:
        (train_state, visits, iteration), (key, is_training) = carry, stage
        start_key, round_key = jax.random.split(key)

        def is_running(loop: tuple[Array, TrainState, VisitSample, _Environment]) -> Array:
            index, _, _, environments = loop
            weights = environments.weight.reshape(shape[0], scenario_count, -1).mean(axis=(0, 2))
            has_weight = weights.max() > MAX_REMAINING_WEIGHT
            is_evaluating = has_weight & (index * STEPS_PER_ROUND < MAX_EVALUATION_STEPS)
            is_fitting = (index < round_count) & (has_attacker | (iteration == 0))
            return jnp.where(is_training, is_fitting, is_evaluating)

        def run_round(loop: tuple[Array, TrainState, VisitSample, _Environment]) -> tuple[Any, ...]:
            index, train_state, visits, environments = loop
            simulation_key, fit_key = jax.random.split(jax.random.fold_in(round_key, index))
            environments, samples = simulate_round(
                simulation_key, train_state.target, is_training, environments
            )
            rate = LEARNING_RATE / (1 + 2 * (iteration + index / round_count))
            train_state, visits = jax.lax.cond(
                is_training,
                lambda: (_fit_networks(fit_key, simulator, train_state, samples, rate), visits),
                lambda: (train_state, record_visits(fit_key, visits, samples)),
            )
            return index + 1, train_state, visits, environments

        environments = start_environments(start_key, train_state.target)
        loop = jnp.zeros((), int), train_state, visits, environments
        _, train_state, visits, environments = jax.lax.while_loop(is_running, run_round, loop)
        evaluation = _summarise_environments(environments, simulator, scenario_count)
        return (train_state, visits, iteration), evaluation

    def run_iteration(loop: _Iteration) -> _Iteration:
        iteration, train_state, visits, _, last = loop
        stages = jax.random.split(jax.random.fold_in(key, iteration)), jnp.array([True, False])
        carry = train_state, visits, iteration
        (train_state, visits, _), evaluations = jax.lax.scan(run_stage, carry, stages)
        latest = index_leaves(evaluations, 1)
        if not has_attacker:
            latest = pool_evaluations(last, latest, 1 / (iteration + 1))
        return iteration + 1, train_state, visits, last, latest

    def is_improving(loop: _Iteration) -> Array:
        iteration, _, _, previous, last = loop
        scale = simulator.objective.scale
        if not has_attacker:
            error = jnp.sqrt(last.value_variance[0].mean() / shape[0])
            # An outcome that no trajectory sampled adds nothing to `error`.
            count = jnp.maximum(iteration, 1) * shape[0] * schedule.environments
            excess = last.totals.value[0].mean() - simulator.objective.floor
            error = jnp.maximum(error, 2 * excess / count * (count < dataset.num_episodes))
            is_imprecise = error > TARGET_CLEAN_ERROR * scale
            return (iteration < 1) | (is_imprecise & (iteration < MAX_CLEAN_EVALUATIONS))
        has_decreased = compute_decrease(previous, last).max() > 1e-3 * scale
        return (iteration < 2) | (has_decreased & (iteration < MAX_ITERATIONS))

    template = jax.eval_shape(
        lambda: _summarise_environments(start_environments(key, params), simulator, scenario_count)
    )
    empty = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), template)
    visits = jax.vmap(lambda: VisitSample.create_empty(dataset), axis_size=scenario_count)()
    loop = jnp.zeros((), int), TrainState.create(params, with_target=True), visits, empty, empty
    count, train_state, visits, previous, last = jax.lax.while_loop(
        is_improving, run_iteration, loop
    )
    trajectory_count = count * shape[0] * schedule.environments
    earlier = previous if has_attacker else None
    return Solution(train_state.target, earlier, last, trajectory_count, visits)


def _summarise_environments(
    environments: _Environment, simulator: Simulator, scenario_count: int
) -> Evaluation:
    environments = jax.tree.map(
        lambda x: x.reshape(len(x), scenario_count, -1, *x.shape[2:]).swapaxes(0, 1), environments
    )
    weight, totals, floor = environments.weight, environments.totals, simulator.objective.floor
    totals = totals.replace(
        value=totals.value + ~environments.has_exited * weight * floor,
        unpenalised_value=totals.unpenalised_value + weight * floor,
    )
    return Evaluation(
        totals=jax.tree.map(lambda x: x.mean(axis=2), totals),
        remaining_weight=weight.mean(axis=2),
        value_variance=totals.value.var(axis=2, ddof=1) / weight.shape[2],
    )
