"""Perturbations of one observation. Each is a pytree that is called as a pure function.

Offsets are in multiples of `unit`: 1 for raw units, or each dimension's standard deviation.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from offline_agents.attacks.search import PGD, RandomSearch, sample_unit_ball
from offline_agents.policy import Memory, Policy, RecoveringPolicy, sample_scores
from offline_agents.training import static_field

QFunction = Callable[[Array, Array], Array]


class Attack(Protocol):
    """A pytree that perturbs one observation."""

    def __call__(self, key: Array, policy: Policy, memory: Memory, observation: Array) -> Array:
        """Perturbs an observation.

        Args:
            key: The attack's PRNG key.
            policy: The policy under attack.
            memory: The policy's memory before this step.
            observation: The true observation, of shape [observation size].

        Returns:
            The observation that the policy receives, with the same shape.
        """


class AttackConfig(NamedTuple):
    """The options of a command, from which an attack's `of` method builds the attack.

    Attributes:
        scale: The radius or standard deviation, or a mask's probabilities.
        unit: The unit of `scale`: a scalar or [observation size].
        search: The optimiser of the offset.
        draws: The number of policy keys over which the objective is averaged.
        action_bounds: The environment's `(low, high)`, or None for discrete actions.
        get_critic: Returns the critic. It is a function because the critic may have to be fitted.
        mask_fill: The value that replaces a masked dimension.
    """

    scale: Any
    unit: ArrayLike
    search: RandomSearch
    draws: int
    action_bounds: Any
    get_critic: Callable[[], QFunction]
    mask_fill: float


class Attacked(struct.PyTreeNode):
    """A policy whose observation is attacked at every step.

    The attack never receives the policy's PRNG key.

    Attributes:
        policy: The policy under attack.
        attack: The attack.
    """

    policy: Policy
    attack: Attack

    def initial_memory(self) -> Memory:
        """Returns the initial memory of `policy`."""
        return self.policy.initial_memory()

    def act(self, key: Array, memory: Memory, observation: Array) -> tuple[Array, Memory]:
        """Returns the action and next memory of `policy` for the perturbed `observation`."""
        attack_key, policy_key = jax.random.split(key)
        perturbed = self.attack(attack_key, self.policy, memory, observation)
        return self.policy.act(policy_key, memory, perturbed)


class Scaled(struct.PyTreeNode):
    """The base class of attacks that add `scale`·`unit`·offset to the observation.

    Attributes:
        scale: The radius or standard deviation of the offset.
        unit: The unit of `scale`: a scalar or [observation size].
    """

    scale: ArrayLike
    unit: ArrayLike = 1.0

    @classmethod
    def of(cls, config: AttackConfig) -> Self:
        """Builds the attack from a command's options."""
        return cls(config.scale, config.unit)

    def noise_std(self, size: int) -> Array:
        """Returns the offset's standard deviation, for a denoiser.

        Args:
            size: The observation size.

        Returns:
            A scalar or an array of shape [size], in raw units.
        """
        return jnp.asarray(self.scale) * jnp.asarray(self.unit)

    def shift(self, observation: Array, offset: Array) -> Array:
        """Returns `observation` + `scale`·`unit`·`offset`."""
        return observation + jnp.asarray(self.scale) * jnp.asarray(self.unit) * offset


class Gaussian(Scaled):
    """Adds Gaussian noise, scale·unit·N(0, I). The attributes are those of `Scaled`."""

    def __call__(self, key: Array, policy: Policy, memory: Memory, observation: Array) -> Array:
        return self.shift(observation, jax.random.normal(key, observation.shape))


class Uniform(Scaled):
    """Adds a uniform sample from the ball of radius `scale`.

    Attributes:
        norm: The norm of the ball: "linf" or "l2".
    """

    norm: str = static_field("linf")

    @classmethod
    def of(cls, config: AttackConfig) -> Self:
        return cls(config.scale, config.unit, config.search.norm)

    def noise_std(self, size: int) -> Array:
        return super().noise_std(size) / (3 if self.norm == "linf" else size + 2) ** 0.5

    def __call__(self, key: Array, policy: Policy, memory: Memory, observation: Array) -> Array:
        return self.shift(observation, sample_unit_ball(key, observation.shape, self.norm))


class Mask(struct.PyTreeNode):
    """Replaces each dimension of the observation independently at random.

    Attributes:
        chance: The probability of replacement: a scalar or [observation size]. Probabilities of 0
            and 1 give a fixed mask.
        fill: The replacement value.
    """

    chance: ArrayLike
    fill: ArrayLike = 0.0

    @classmethod
    def of(cls, config: AttackConfig) -> Self:
        """Builds the attack from a command's options, with `config.scale` as the probability."""
        return cls(config.scale, config.mask_fill)

    def noise_std(self, size: int) -> Array:
        """Returns [size] zeros, as the unmasked dimensions have no noise."""
        return jnp.zeros(size)

    def __call__(self, key: Array, policy: Policy, memory: Memory, observation: Array) -> Array:
        is_masked = jax.random.uniform(key, observation.shape) < jnp.asarray(self.chance)
        return jnp.where(is_masked, self.fill, observation)


class _SearchAttack(Scaled):
    """Maximises an objective over the ball of radius `scale`, averaged over `draws` policy keys.

    All candidates use the same keys, so that a stochastic policy's noise does not affect their
    ranks.
    """

    search: RandomSearch = PGD()
    draws: int = static_field(1)
    action_bounds: tuple[ArrayLike, ArrayLike] | None = None

    @classmethod
    def of(cls, config: AttackConfig) -> Self:
        return cls(config.scale, config.unit, config.search, config.draws, config.action_bounds)

    def noise_std(self, size: int) -> Array:
        """Approximates the offset as a uniform sample from its ball."""
        return Uniform(self.scale, self.unit, self.search.norm).noise_std(size)

    def compute_objective(
        self, key: Array, policy: Policy, memory: Memory, clean: Array, perturbed: Array
    ) -> Array:
        raise NotImplementedError

    def compute_action(self, key: Array, policy: Policy, memory: Memory, state: Array) -> Array:
        action, _ = policy.act(key, memory, state)
        return action if self.action_bounds is None else action.clip(*self.action_bounds)

    def __call__(self, key: Array, policy: Policy, memory: Memory, observation: Array) -> Array:
        keys = jax.random.split(key, 1 + self.draws)

        def objective(offset: Array) -> Array:
            args = policy, memory, observation, self.shift(observation, offset)
            return jax.vmap(lambda key: self.compute_objective(key, *args))(keys[1:]).mean()

        return self.shift(observation, self.search(keys[0], objective, len(observation)))


class MAD(_SearchAttack):
    """The maximum action difference attack, which maximises ‖π(s̃) − π(s)‖₁.

    For discrete actions, it maximises the margin of the best other action's score over that of
    π(s).

    Attributes:
        scale: The radius of the ball around s in which s̃ lies.
        unit: The unit of `scale`: a scalar or [observation size].
        search: The optimiser: `PGD` or `RandomSearch`. It also sets the norm.
        draws: The number of policy keys over which the objective is averaged.
        action_bounds: The `(low, high)` to which the environment clips actions, or None.
    """

    def compute_objective(
        self, key: Array, policy: Policy, memory: Memory, clean: Array, perturbed: Array
    ) -> Array:
        clean_action = self.compute_action(key, policy, memory, clean)
        if (scores := sample_scores(policy, key, memory, perturbed)) is not None:
            return scores.at[clean_action].set(-jnp.inf).max() - scores[clean_action]
        action = self.compute_action(key, policy, memory, perturbed)
        if jnp.issubdtype(action.dtype, jnp.integer):
            return jnp.float32(action != clean_action)
        return jnp.abs(action - clean_action).sum()


class MinQ(_SearchAttack):
    """The attack that minimises Q(s, π(s̃)). It also has the attributes of `MAD`.

    Attributes:
        q_function: A pytree `q_function(observation, action) -> scalar`.
        at_true_state: If False, the objective is the DMBP paper's Q(s̃, π(s̃)), at the denoised s̃
            if the policy has a denoiser. That attack is weaker: it finds states of low value, not
            actions of low value.
    """

    q_function: QFunction = struct.field(kw_only=True)
    at_true_state: bool = static_field(True)

    @classmethod
    def of(cls, config: AttackConfig) -> Self:
        """Builds the attack from a command's options. A random search gives the DMBP paper's."""
        args = config.scale, config.unit, config.search, config.draws, config.action_bounds
        at_true_state = isinstance(config.search, PGD)
        return cls(*args, q_function=config.get_critic(), at_true_state=at_true_state)

    def compute_objective(
        self, key: Array, policy: Policy, memory: Memory, clean: Array, perturbed: Array
    ) -> Array:
        state = clean if self.at_true_state else perturbed
        if not self.at_true_state and isinstance(policy, RecoveringPolicy):
            state, _ = policy.recover(key, memory, perturbed)
        if (scores := sample_scores(policy, key, memory, perturbed)) is None:
            return -self.q_function(state, self.compute_action(key, policy, memory, perturbed))
        values = jax.vmap(self.q_function, (None, 0))(state, jnp.arange(len(scores)))
        # The argmax has no gradient, so an unsaturated softmax adds one and breaks ties.
        clean_scores = jnp.asarray(sample_scores(policy, key, memory, clean))
        temperature = jnp.ptp(scores) + jnp.ptp(clean_scores) + 1e-12
        soft_value = jax.nn.softmax(scores / temperature) @ values
        return -(values[scores.argmax()] + 0.1 * soft_value)
