"""The type of each state dimension: continuous, piecewise constant or categorical."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.scipy.special import logit, xlogy

from offline_agents.compilation import is_traced, jit_for_compile_time
from offline_agents.datasets.dataset import Dataset
from offline_agents.normalisation import TransitionEncoder

MAX_CATEGORY_COUNT = 64
MAX_INTEGER_RANGE = 8  # of a dimension that counts as categorical
MAX_CHANGE_RATE = 0.2  # of a dimension that counts as piecewise constant
HAZARD_TABLE_SIZE = 2048
MIN_HAZARD_GAIN = 10.0  # in nats, on held-out episodes
INPUT_CLIP = 30.0  # standard deviations


def has_next_state(dataset: Dataset) -> Array:
    """Returns [N] flags. They exclude terminal rows, whose next state is often a placeholder."""
    return dataset.usable & ~dataset.terminated


class StateLayout(struct.PyTreeNode):
    """D is the observation size. A category is one joint value of all categorical dimensions."""

    encoder: TransitionEncoder
    low: Array  # [D]
    high: Array  # [D]
    is_categorical: Array  # [D]
    is_piecewise: Array  # [D]; constant between jumps
    jump_rate: Array  # [D]; 0 unless the dimension is piecewise constant
    categories: Array  # [category count, D]; unused rows are NaN
    hazard_offsets: Array  # [HAZARD_TABLE_SIZE]; added to a jump's logit at each timestep
    has_jumps: bool = struct.field(pytree_node=False)

    @classmethod
    def from_dataset(cls, dataset: Dataset, category_count: int, has_jumps: bool) -> "StateLayout":
        """With more than `category_count` categories, no dimension is categorical."""
        is_known = has_next_state(dataset)[:, None]
        next_states = jnp.where(is_known, dataset.next_observation, dataset.observation)
        states = jnp.concatenate([dataset.observation, next_states])
        low, high = states.min(axis=0), states.max(axis=0)
        changes = next_states != dataset.observation
        change_rate = changes.sum(axis=0) / jnp.maximum(is_known.sum(), 1)

        is_categorical = is_discrete(states) & (change_rate > 0)
        categories, is_complete = list_categories(states * is_categorical, category_count)
        is_categorical &= is_complete
        is_piecewise = ~is_categorical & (change_rate <= MAX_CHANGE_RATE * has_jumps)
        hazard_offsets = jnp.zeros(HAZARD_TABLE_SIZE)
        if has_jumps:
            hazard_offsets = _fit_hazard_offsets(dataset, (changes & is_piecewise).any(axis=1))
        return cls(
            encoder=TransitionEncoder.fit(dataset),
            low=low,
            high=high,
            is_categorical=is_categorical,
            is_piecewise=is_piecewise,
            jump_rate=change_rate * is_piecewise,
            categories=categories,
            hazard_offsets=hazard_offsets,
            has_jumps=has_jumps,
        )

    @property
    def is_continuous(self) -> Array:
        return ~self.is_categorical & ~self.is_piecewise

    def encode_inputs(self, state: Array, action: Array) -> Array:
        return self.encoder(state, action).clip(-INPUT_CLIP, INPUT_CLIP)

    def match_categories(self, state: Array) -> Array:
        """[category count]: true at the category of `state`."""
        is_equal = (self.categories == state) | ~self.is_categorical
        return is_equal.all(axis=-1) & ~jnp.isnan(self.categories[:, 0])

    def get_hazard_offset(self, timestep: Array) -> Array:
        return self.hazard_offsets.at[timestep].get(mode="fill", fill_value=0)


def is_discrete(states: Array) -> Array:
    """[D]: whether each dimension has at most two values, or only a few integers."""
    low, high = states.min(axis=0), states.max(axis=0)
    is_binary = ((states == low) | (states == high)).all(axis=0)
    return is_binary | ((states % 1 == 0).all(axis=0) & (high - low <= MAX_INTEGER_RANGE))


def list_categories(states: Array, category_count: int) -> tuple[Array, Array]:
    """The first `category_count` distinct rows, and whether there are no others."""

    def take_next(is_unlisted: Array, _: None) -> tuple[Array, Array]:
        row = jnp.where(is_unlisted.any(), states[is_unlisted.argmax()], jnp.nan)
        return is_unlisted & (states != row).any(axis=1), row

    is_unlisted, rows = jax.lax.scan(take_next, jnp.ones(len(states), bool), length=category_count)
    return rows, ~is_unlisted.any()


def _fit_hazard_offsets(dataset: Dataset, is_jump: Array) -> Array:
    """logit P(jump | timestep) − logit P(jump); 0 unless that predicts held-out episodes better."""
    index = dataset.episode % 2, dataset.timestep
    zeros = jnp.zeros((2, HAZARD_TABLE_SIZE))
    jump_counts, row_counts = (
        zeros.at[index].add(mask, mode="drop") for mask in (is_jump, has_next_state(dataset))
    )
    rate = jnp.clip(jump_counts.sum() / jnp.maximum(row_counts.sum(), 1), 1e-9, 0.5)

    def estimate_hazard(jump_counts: Array, row_counts: Array, prior_jumps: float) -> Array:
        return (jump_counts + prior_jumps) / (row_counts + prior_jumps / rate)

    hazard = estimate_hazard(jump_counts[::-1], row_counts[::-1], 0.5)
    gain = xlogy(jump_counts, hazard / rate)
    gain += xlogy(row_counts - jump_counts, (1 - hazard) / (1 - rate))
    pooled_hazard = estimate_hazard(jump_counts.sum(axis=0), row_counts.sum(axis=0), 0.02)
    return jnp.where(gain.sum() > MIN_HAZARD_GAIN, logit(pooled_hazard) - logit(rate), 0)


def detect_structure(dataset: Dataset) -> tuple[int, bool]:
    """Returns the smallest sufficient `category_count` and `has_jumps`; under jit, the largest."""
    layout = _build_general_layout(dataset)
    if is_traced(layout.jump_rate):
        return MAX_CATEGORY_COUNT, True
    layout = jax.device_get(layout)
    category_count = np.isfinite(layout.categories[:, 0]).sum() * layout.is_categorical.any()
    return int(category_count), bool(layout.jump_rate.any())


@jit_for_compile_time
def _build_general_layout(dataset: Dataset) -> StateLayout:
    return StateLayout.from_dataset(dataset, MAX_CATEGORY_COUNT, has_jumps=True)
