"""ONNX files as pure JAX policies, which support jit, vmap and differentiation."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from flax import struct
from google.protobuf.message import DecodeError
from jax import Array

from offline_agents.errors import InputError
from offline_agents.onnx_policy.graph import Graph, parse_model
from offline_agents.policy import MarkovPolicy, Memory


class OnnxPolicy(MarkovPolicy):
    weights: dict[str, Array]
    graph: Graph = struct.field(pytree_node=False)

    def act(self, key: Array, memory: Memory, observation: Array) -> tuple[Array, Memory]:
        action = self._evaluate(observation, self.graph.action_name)
        is_continuous = not self.graph.scores_name and jnp.issubdtype(action.dtype, jnp.floating)
        return action if is_continuous else action.squeeze().astype(jnp.int32), memory

    def _evaluate(self, observation: Array, name: str) -> Array:
        return self.graph.evaluate(self.weights, jnp.asarray(observation, jnp.float32), name)


class DiscreteOnnxPolicy(OnnxPolicy):
    def scores(self, observation: Array) -> Array:
        """Returns the input of the graph's ArgMax: one differentiable score per action."""
        assert self.graph.scores_name is not None
        return self._evaluate(observation, self.graph.scores_name)


def load_onnx_policy(path: Path) -> OnnxPolicy:
    try:
        graph, weights = parse_model(onnx.load(path, format="protobuf"))
        if any(np.isnan(weight).any() for weight in weights.values()):
            raise InputError("the weights contain NaN")
        policy = (DiscreteOnnxPolicy if graph.scores_name else OnnxPolicy)(weights, graph)
        jax.eval_shape(policy.act, jax.random.key(0), (), np.zeros(graph.observation_size, "f"))
    except (ValueError, OSError, DecodeError, onnx.checker.ValidationError) as error:
        raise InputError(
            f"{path} cannot be opened as an ONNX policy: {str(error).rstrip('.')}. Export the "
            "deterministic, feed-forward actor again, with any weights file beside it."
        ) from None
    return policy
