import jax
import numpy as np

from offline_agents import make_dataset
from offline_agents.dynamics.layout import StateLayout
from offline_agents.dynamics.strata import Strata


@jax.jit
def query_strata(dataset, states, actions):
    strata = Strata.from_dataset(StateLayout.from_dataset(dataset, 8, False), dataset)
    return jax.vmap(strata.contains)(states, actions)


def test_action_missing_from_a_constant_context_is_not_logged():
    generator = np.random.default_rng(0)
    contexts = generator.integers(8, size=400)
    states = np.c_[contexts, generator.random(400)]
    actions = (generator.random(400) < 0.5) & (contexts != 3)
    dataset = make_dataset(states, actions, actions, np.ones(400), np.zeros(400), states)
    queries = np.float32([[2, 0.5], [3, 0.5], [3, 0.5], [9, 0.5], [2, 0.5]])
    is_logged = query_strata(dataset, queries, np.array([1, 1, 0, 0, 2]))
    assert is_logged.tolist() == [True, False, True, False, False]


def test_category_without_a_logged_successor_is_not_logged():
    """Every episode is truncated in category 1, and the dataset omits next observations."""
    categories = np.arange(400) % 2
    actions = np.arange(400) // 2 % 2
    dataset = make_dataset(np.c_[categories], actions, actions, np.zeros(400), categories)
    is_logged = query_strata(dataset, np.float32([[0], [1]]), np.ones(2, int))
    assert is_logged.tolist() == [True, False]


def test_terminal_rows_do_not_count_for_a_stratum_without_a_logged_successor():
    """Action 1 ends each episode: one in ten by a termination, and the others by a time-out."""
    actions = np.arange(400) % 2
    terminals = np.arange(400) % 20 == 1
    dataset = make_dataset(np.ones(400), actions, actions, terminals, actions & ~terminals)
    strata = Strata.from_dataset(StateLayout.from_dataset(dataset, 8, False), dataset)
    np.testing.assert_allclose(strata.row_counts[:2], [200, 200 / 180])
