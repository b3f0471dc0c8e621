"""The lift and the numerical routines, against exact values and SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, special, stats

from certify import Interval, Status, lift
from certify.approximation.features import _approximate_cosine
from certify.dice.divergence_ball import compute_worst_case_weights
from certify.numerics import compute_t_quantile
from certify.robustness.lift import lift_normalised_value

lift_jitted = jax.jit(lift_normalised_value)


def make_interval(lower, **changes):
    fields = {"sigma": 1.0, "discount": 0.9, "floor": 0.0, "ceiling": 1.0, "status": Status.OK}
    fields = {name: jnp.asarray(value) for name, value in (fields | changes).items()}
    return Interval(lower, lower, lower, 0.95, diagnostics=None, **fields)


@pytest.mark.parametrize(
    ("value", "mu", "discount", "exact"),
    [
        (0.841345, 0.5, 0.0, 0.691462),
        (0.841345, 1.0, 0.0, 0.5),
        (0.346532, 0.0, 0.9, 0.346532),
        (0.346532, 0.5, 0.9, 0.027665),
        (0.346532, 1.0, 0.9, 0.000229),
        (0.9, 0.01, 0.99, 0.880517),
        (0.9, 0.1, 0.99, 0.634710),
        (0.9, 0.25, 0.99, 0.250906),
    ],
)
def test_lift_normalised_value_matches_exact_values(value, mu, discount, exact):
    assert lift_jitted(value, mu, discount) == pytest.approx(exact, abs=3e-6)


@pytest.mark.parametrize("seed", range(30))
def test_lift_normalised_value_never_exceeds_a_float64_solution(seed):
    rng = np.random.default_rng(seed)
    value = float(np.float32(special.expit(rng.uniform(-8, 15))))
    mu = float(np.float32(10 ** rng.uniform(-4, 0.7)))
    discount = float(np.float32(rng.choice([0, 0.5, 0.9, 0.99, 0.999])))
    steps = np.arange(40_000)
    weights, budgets = (1 - discount) * discount**steps, mu * np.sqrt(steps + 1)
    u = optimize.brentq(
        lambda u: weights @ special.ndtr(u / budgets + budgets / 2) - value, -1e7, 1e7, xtol=1e-15
    )
    exact = weights @ special.ndtr(u / budgets - budgets / 2)
    assert lift_jitted(value, mu, discount) <= exact + 2e-7
    assert lift_jitted(value, mu, discount) >= exact - (1e-3 if value < 0.9999 else 0.2)


def test_lift_rescales_rewards_and_decreases_with_the_radius():
    interval = make_interval(-2 + 5 * 0.346532, floor=-2.0, ceiling=3.0, sigma=0.2)
    certificate = lift(interval, np.array([0, 0.1, 0.2, 1e6]))
    np.testing.assert_allclose(
        certificate.lower, -2 + 5 * np.array([0.346532, 0.027665, 0.000229, -np.inf]), atol=1e-5
    )
    assert certificate.status[-1] == Status.VACUOUS


def test_lift_lowers_a_value_at_the_ceiling():
    assert lift(make_interval(1.0), 5.0).lower < 0.1


@pytest.mark.parametrize(
    ("interval", "radius", "status"),
    [
        (make_interval(0.5, sigma=0.0), 0.1, Status.NOT_SMOOTHED),
        (make_interval(0.5, status=Status.ESTIMATE_ONLY), 0.0, Status.ESTIMATE_ONLY),
        (make_interval(0.5), -0.1, Status.INVALID_INPUT),
        (make_interval(0.5), np.nan, Status.INVALID_INPUT),
        (make_interval(np.nan), 0.1, Status.NOT_FINITE),
    ],
)
def test_lift_of_an_invalid_input_gives_no_bound(interval, radius, status):
    certificate = lift(interval, radius)
    assert (certificate.lower, certificate.status) == (-np.inf, status)


def test_compute_t_quantile_matches_scipy_or_is_conservative():
    alpha, degrees = np.meshgrid([0.5, 0.05, 0.01, 1e-6], [1, 4, 31, 300, 100_000])
    ratio = compute_t_quantile(alpha, degrees) / stats.t.isf(alpha / 2, degrees)
    np.testing.assert_allclose(ratio[:-1], 1, atol=1e-3)
    assert (ratio[-1] >= 1).all() and (ratio[-1] < 1.03).all()


@pytest.mark.parametrize("radius", [0.01, 0.8])
@pytest.mark.parametrize("name", ["kl", "chi2"])
def test_compute_worst_case_weights_matches_a_general_optimiser(name, radius):
    losses = np.random.default_rng(0).exponential(size=12)

    def compute_divergence(w):
        return np.mean(2 * (special.xlogy(w, w) - w + 1) if name == "kl" else (w - 1) ** 2)

    optimum = optimize.minimize(
        lambda w: np.mean(w * losses),
        np.ones(12),
        bounds=[(1e-12, 12)] * 12,
        constraints=[
            {"type": "eq", "fun": lambda w: w.mean() - 1},
            {"type": "ineq", "fun": lambda w: radius - compute_divergence(w)},
        ],
        tol=1e-10,
    )
    weights = compute_worst_case_weights(jnp.asarray(losses), radius, name)
    np.testing.assert_allclose(weights, optimum.x, atol=2e-3)
    np.testing.assert_allclose(compute_worst_case_weights(jnp.ones(12), radius, name), 1, rtol=1e-6)


def test_approximate_cosine_matches_numpy():
    turns = np.linspace(-3, 3, 1001, dtype=np.float32)
    exact = np.cos(2 * np.pi * turns.astype(float))
    np.testing.assert_allclose(_approximate_cosine(turns), exact, atol=5e-6)
