"""The one-step distortion and the threat model, against exact values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from certify import Smoothed
from certify.robustness.distortion import (
    compute_distorted_mean,
    compute_effective_mu,
    compute_mass_below,
    get_rank_weights,
)
from certify.robustness.threat_model import compute_mu, minimise_over_budget


def distort(probability, mu):
    return stats.norm.cdf(stats.norm.ppf(probability) + mu)


@pytest.mark.parametrize("order", [[0, 1, 2], [2, 0, 1]])
def test_compute_distorted_mean_of_three_values_is_exact(order):
    values, probabilities = np.array([[0, 1, 3], [0.1, 0.3, 0.6]], "f")[:, order]
    assert compute_distorted_mean(values, probabilities, 0.5) == pytest.approx(1.587938, abs=2e-6)
    assert compute_distorted_mean(values, probabilities, 0.0) == pytest.approx(2.1, abs=2e-6)


def test_compute_distorted_mean_counts_ties_once():
    tied = compute_distorted_mean(
        np.array([1, 0, 1, 0], "f"), np.array([0.4, 0.1, 0.3, 0.2], "f"), 0.7
    )
    assert tied == pytest.approx(1 - distort(0.3, 0.7), abs=1e-6)


@pytest.mark.parametrize("draw_count", [2, 5, 32, 128, 1024])
def test_get_rank_weights_is_never_optimistic(draw_count):
    rng = np.random.default_rng(draw_count)
    mus = np.r_[0, 0.1, 0.25, 0.5, 1, 5, rng.uniform(0, 3, 12), rng.uniform(0, 0.1, 4)].astype("f")
    cumulative = np.float64(get_rank_weights(mus, draw_count))
    probabilities = stats.norm.cdf(rng.uniform(-7, 5, 2000))
    expected = cumulative @ stats.binom.pmf(
        np.arange(draw_count + 1)[:, None], draw_count, probabilities
    )
    assert (expected >= distort(probabilities, np.float64(mus)[:, None]) * (1 - 2e-7)).all()
    assert (np.diff(cumulative) >= 0).all() and (cumulative[:, -1] == 1).all()
    assert cumulative[0] == pytest.approx(np.arange(draw_count + 1) / draw_count)


def test_compute_effective_mu_with_32_draws_is_close_to_mu():
    cumulative = get_rank_weights(np.array([0.25, 0.025 / 0.1], "f"), 32)
    assert (compute_effective_mu(cumulative) < 0.28).all() and (cumulative[:, 0] < 2e-6).all()


def test_compute_mu_divides_radii_by_the_noise():
    policy, radii = Smoothed(None, np.array([0.3, 0.4], "f")), np.array([0, 0.12], "f")
    assert compute_mu(policy, radii, "l2", 2) == pytest.approx([0, 0.4])
    assert compute_mu(policy, radii, "linf", 2) == pytest.approx([0, 0.5])
    assert compute_mu(Smoothed(None, 0.3), radii, "linf", 4) == pytest.approx([0, 0.8])
    assert compute_mu(Smoothed(None, 0.3, np.array([1, 0])), radii, "linf", 2)[1] == np.inf


def test_minimisation_spends_at_most_the_available_level():
    values = np.random.default_rng(0).random((4, 4))
    expected = [
        min(values[available - spent, spent] for spent in range(available + 1))
        for available in range(4)
    ]
    assert minimise_over_budget(values) == pytest.approx(expected)


@pytest.mark.parametrize("value_count", [2, 3, 11])
def test_compute_mass_below_ranks_values_computed_in_the_same_program(value_count):
    """XLA may compute a value twice, with a fused multiply-add only once."""

    def rank_scores(offset, weights, next_values, probability):
        backup = offset + weights * next_values
        scores = backup + probability * (offset * weights - backup)
        return compute_mass_below(jnp.maximum(scores, 0), jnp.ones(value_count, int))

    generator = np.random.default_rng(0)
    offset, weights, probability = generator.random((3, 96, value_count), np.float32)
    next_values = generator.random((96, 8, value_count), np.float32)
    rank_all = jax.vmap(jax.vmap(rank_scores, (None, None, 0, None)))
    ranks = jax.jit(rank_all)(offset, weights, next_values, probability)
    assert (np.sort(ranks) == np.arange(value_count)).all()
