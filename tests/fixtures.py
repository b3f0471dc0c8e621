"""Shared test helpers: exactly solved problems, small files and command runners."""

import bisect
import json
import os
import subprocess
import sys
from pathlib import Path

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from flax import struct
from onnx import helper, numpy_helper

from offline_agents import as_policy, make_dataset

ROOT = Path(__file__).parents[1]
PACKAGES = ("offline_agents", "certify", "denoiser", "experiments")
SHARED = ROOT.parent / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the shared samples are missing")
KEY = jax.random.key(0)


def _is_positive(observation):
    return observation[0] > 0


def _sample_from_table(table, key, observation):
    return jax.random.categorical(key, jnp.log(table[observation[0].astype(int)]))


SIGN_POLICY = as_policy(_is_positive)


def make_table_policy(table):
    """Returns a stochastic policy with the [states, actions] probabilities `table`."""
    return as_policy(_sample_from_table, jnp.asarray(table, jnp.float32), stochastic=True)


def make_one_state_dataset(actions, rewards, terminals):
    ones = np.ones((len(actions), 1))
    return make_dataset(ones, actions, rewards, terminals, 0 * ones, ones, num_actions=2)


def make_bandit_dataset(row_count=4000, seed=0, optimal_fraction=0.5):
    """Returns one-step episodes in which action 1, the optimal one, has reward 1."""
    actions = np.random.default_rng(seed).random(row_count) < optimal_fraction
    return make_one_state_dataset(actions, actions, np.ones(row_count))


def make_cliff_dataset(row_count=4000, seed=0):
    """Returns a dataset in which action 1 has reward 1 and continues, and action 0 terminates."""
    actions = np.random.default_rng(seed).random(row_count) < 0.7
    return make_one_state_dataset(actions, actions, ~actions)


class FrozenLake:
    """Gymnasium's slippery 4×4 FrozenLake, solved exactly from its transition table."""

    def __init__(self, discount=0.99):
        self.outcomes = gymnasium.make("FrozenLake-v1").unwrapped.P
        self.discount = discount
        self.transitions, self.reward = np.zeros((16, 4, 16)), np.zeros((16, 4))
        for state, action in np.ndindex(16, 4):
            for probability, next_state, reward, terminated in self.outcomes[state][action]:
                self.transitions[state, action, next_state] += probability * (not terminated)
                self.reward[state, action] += probability * reward
        q = np.zeros((16, 4))
        for _ in range(2000):
            q = self.reward + discount * self.transitions @ q.max(axis=1)
        self.optimal_policy = np.eye(4)[q.argmax(axis=1)]

    def make_epsilon_greedy(self, epsilon):
        return (1 - epsilon) * self.optimal_policy + epsilon / 4

    def compute_value(self, table):
        """Returns the exact per-step value of the policy `table` from the start state."""
        transition_matrix = np.einsum("sa,sat->st", table, self.transitions)
        values = np.linalg.solve(
            np.eye(16) - self.discount * transition_matrix, (table * self.reward).sum(1)
        )
        return (1 - self.discount) * values[0]

    def sample_dataset(self, table, episode_count, seed, time_limit=100):
        rng, records = np.random.default_rng(seed), []
        cumulative = table.cumsum(axis=1)[:, :-1].tolist()
        for uniforms in rng.random((episode_count, time_limit, 2)).tolist():
            state = 0
            for step, (action_uniform, outcome_uniform) in enumerate(uniforms, 1):
                action = bisect.bisect(cumulative[state], action_uniform)
                outcomes = self.outcomes[state][action]
                _, next_state, reward, terminated = outcomes[int(outcome_uniform * len(outcomes))]
                records.append((state, action, reward, terminated, step == time_limit, next_state))
                state = next_state
                if terminated:
                    break
        return make_dataset(*zip(*records, strict=True), num_actions=4)


def pad_dataset(dataset, row_count):
    """Pads to `row_count` rows with an unreachable state, so that datasets share a compilation."""
    dataset, pad_count = jax.device_get(dataset), row_count - dataset.num_transitions
    fill = {"observation": -1, "next_observation": -1, "usable": True}
    columns = {
        name: np.insert(column, [0] * pad_count, fill.get(name, 0), axis=0)
        for name, column in vars(dataset).items()
        if np.ndim(column) and name != "episode_start"
    }
    for name, column in columns.items():  # the first episode keeps its first row
        column[[0, pad_count]] = column[[pad_count, 0]]
        assert not (name == "terminated" and column[0])
    starts = dataset.episode_start + pad_count * (dataset.episode_start > 0)
    return dataset.replace(**columns, episode_start=starts.astype(np.int32))


def make_linear_dataset(episode_count=200, length=20, action_noise=0.7, seed=0):
    """Samples s′ = 0.8s + 0.5a + N(0, 0.1²) and r = −s² − 0.1a², under a = −0.5s + noise."""
    rng = np.random.default_rng(seed)
    states = np.zeros((episode_count, length + 1))
    states[:, 0] = rng.uniform(-(3**0.5), 3**0.5, episode_count)  # bounded: no outliers
    actions = action_noise * rng.normal(size=(episode_count, length))
    for t in range(length):
        actions[:, t] -= 0.5 * states[:, t]
        noise = rng.normal(0, 0.1, episode_count)
        states[:, t + 1] = 0.8 * states[:, t] + 0.5 * actions[:, t] + noise
    observations, next_observations = states[:, :-1].ravel(), states[:, 1:].ravel()
    rewards = -(observations**2) - 0.1 * actions.ravel() ** 2
    columns = observations, actions.ravel(), rewards, 0 * observations, None, next_observations
    return make_dataset(*columns, time_limit=length)


def _compute_linear_action(gain, observation):
    return -gain * observation


def make_linear_policy(gain):
    return as_policy(_compute_linear_action, jnp.float32(gain))


def compute_linear_value(gain, sigma, discount, start_second_moment=1.0):
    """Returns the exact per-step value of a = −gain·(s + noise) in the linear system."""
    second_moment, total = start_second_moment, 0.0
    for t in range(2000):
        total -= discount**t * (second_moment + 0.1 * gain**2 * (second_moment + sigma**2))
        second_moment = (0.8 - 0.5 * gain) ** 2 * second_moment + (0.5 * gain * sigma) ** 2 + 0.01
    return (1 - discount) * total


def save_onnx(path, nodes, tensors, input_shape, opset=17, output_type=onnx.TensorProto.FLOAT):
    """Writes a graph with the input "x" and the output "y"."""
    graph = helper.make_graph(
        nodes,
        "policy",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, input_shape)],
        [helper.make_tensor_value_info("y", output_type, None)],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in tensors.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9)
    onnx.save(model, path)
    return path


def save_argmax_policy(path, weights):
    weights = np.asarray(weights, np.float32)
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["scores"]),
        helper.make_node("ArgMax", ["scores"], ["y"], axis=1, keepdims=0),
    ]
    shape = ["batch", len(weights)]
    return save_onnx(path, nodes, {"w": weights}, shape, output_type=onnx.TensorProto.INT64)


class StepCounterPolicy(struct.PyTreeNode):
    """A policy with memory, whose action is 0.25 times the timestep."""

    def initial_memory(self):
        return jnp.zeros(1)

    def act(self, key, memory, observation):
        return memory, memory + 0.25


def assert_trees_equal(first, second):
    assert jax.tree.structure(first) == jax.tree.structure(second)
    jax.tree.map(np.testing.assert_array_equal, first, second)


BANDIT_FIELDS = {
    "dataset": "bandit.hdf5",
    "policy": "sign.onnx",
    "discount": 0,
    "sigma": 1,
    "out": "out",
}


def run_command(module, preset, **fields):
    module.command.main([f"--config={preset}", *(f"--config.{k}={v}" for k, v in fields.items())])


def run_python(*arguments):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=environment)


def read_result(directory):
    return json.loads((directory / "out/result.json").read_text(), parse_constant=pytest.fail)
