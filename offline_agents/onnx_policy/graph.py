"""An ONNX graph as a hashable program, so that equal graphs share one compilation."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from jax import Array

from offline_agents.errors import InputError
from offline_agents.onnx_policy.operators import OPERATORS, find_operator

STANDARD_DOMAINS = ("", "ai.onnx")
MIN_OPSET = 7  # earlier opsets broadcast differently
PASS_THROUGH_OPERATORS = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")


@dataclasses.dataclass(frozen=True)
class Graph:
    nodes: tuple[bytes, ...]  # serialised, and only those on the path to the action
    constants: tuple[bytes, ...]  # serialised tensors that must stay concrete: shapes and indices
    opset: int
    input_name: str
    input_shape: tuple[int, ...]  # the batch axis comes first, unless there is only one axis
    action_name: str
    scores_name: str | None  # the input of the final ArgMax
    is_squashed: bool  # the graph ends in Tanh

    @property
    def observation_size(self) -> int:
        return int(np.prod(self.input_shape)) // self.batch_size

    @property
    def batch_size(self) -> int:
        return self.input_shape[0] if len(self.input_shape) > 1 else 1

    def evaluate(self, weights: Mapping[str, Array], observation: Array, name: str) -> Array:
        """Returns the flattened tensor `name` for one observation."""
        if observation.shape != (self.observation_size,):
            raise InputError(f"the graph takes one observation of {self.observation_size} values")
        tensors = map(onnx.TensorProto.FromString, self.constants)
        values: dict[str, Any] = {t.name: onnx.numpy_helper.to_array(t) for t in tensors}
        values |= weights
        values[self.input_name] = jnp.tile(observation, self.batch_size).reshape(self.input_shape)
        # At lower precision a GPU or TPU would run, and certify, a slightly different policy.
        with jax.default_matmul_precision("highest"):
            for node in map(onnx.NodeProto.FromString, self.nodes):
                values |= self._apply_node(node, values)
        return jnp.asarray(values[name]).reshape(self.batch_size, -1)[0]

    def _apply_node(self, node: onnx.NodeProto, values: dict[str, Any]) -> dict[str, Any]:
        attributes = {attribute.name: _read_attribute(attribute) for attribute in node.attribute}
        if node.op_type == "Split":
            attributes["num_outputs"] = len(node.output)
        try:
            inputs = [values[name] if name else None for name in node.input]
            xp = jnp if any(isinstance(x, Array) for x in inputs) else np
            result = find_operator(node.op_type, self.opset)(xp, *inputs, **attributes)
        except (TypeError, ValueError, LookupError) as error:
            cause = str(error).splitlines()[0]
            raise InputError(f"the {node.op_type} operator failed: {cause}") from error
        outputs = result if isinstance(result, tuple) else (result,)
        return dict(zip(node.output, outputs, strict=False))


def _read_attribute(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def parse_model(model: onnx.ModelProto) -> tuple[Graph, dict[str, Array]]:
    """Extracts the subgraph that computes the model's first output, and its weights."""
    opset = max((o.version for o in model.opset_import if o.domain in STANDARD_DOMAINS), default=0)
    if opset < MIN_OPSET or not model.graph.output:
        raise InputError(f"the file holds no ONNX graph of opset {MIN_OPSET} or later")
    action_name = model.graph.output[0].name
    required, nodes = {action_name}, list[onnx.NodeProto]()
    tensors = {t.name: onnx.numpy_helper.to_array(t) for t in model.graph.initializer}
    for node in reversed(model.graph.node):
        if required.isdisjoint(node.output):
            continue
        if node.op_type == "Constant":
            tensors[node.output[0]] = np.asarray(_read_attribute(node.attribute[0]))
        else:
            required.update(node.input)
            nodes.insert(0, node)
    _check_operators(nodes)

    inputs = [i for i in model.graph.input if i.name in required and i.name not in tensors]
    if len(inputs) != 1:
        raise InputError(f"the action depends on {len(inputs)} inputs, not on one observation")
    sizes = [dimension.dim_value for dimension in inputs[0].type.tensor_type.shape.dim]
    if not sizes or not all(sizes[1:] or sizes):
        raise InputError("the input does not declare the observation size")

    tensors = {name: tensor for name, tensor in tensors.items() if name in required}
    weights = {name: tensor for name, tensor in tensors.items() if tensor.dtype.kind == "f"}
    final_node = _find_final_node(nodes, action_name)
    graph = Graph(
        nodes=tuple(node.SerializeToString() for node in nodes),
        constants=tuple(
            onnx.numpy_helper.from_array(tensor, name).SerializeToString()
            for name, tensor in tensors.items()
            if name not in weights
        ),
        opset=opset,
        input_name=inputs[0].name,
        input_shape=tuple(size or 1 for size in sizes),
        action_name=action_name,
        scores_name=final_node.input[0] if final_node.op_type == "ArgMax" else None,
        is_squashed=final_node.op_type == "Tanh",
    )
    return graph, jax.device_put(weights)


def _check_operators(nodes: list[onnx.NodeProto]) -> None:
    names = {
        n.op_type if n.domain in STANDARD_DOMAINS else f"{n.domain}.{n.op_type}" for n in nodes
    }
    if unknown := sorted(names - OPERATORS.keys()):
        raise InputError(f"the graph uses the unsupported operator(s) {', '.join(unknown)}")


def _find_final_node(nodes: list[onnx.NodeProto], name: str) -> onnx.NodeProto:
    """Returns the last node before the tensor `name` that is not in `PASS_THROUGH_OPERATORS`."""
    for node in reversed(nodes):
        if name in node.output:
            if node.op_type not in PASS_THROUGH_OPERATORS:
                return node
            name = node.input[0]
    return onnx.NodeProto()
