import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.helper import make_node

from offline_agents import InputError, as_policy, load_policy
from offline_agents.onnx_policy.operators import OPERATORS
from tests.fixtures import KEY, SHARED, needs_shared, save_argmax_policy, save_onnx

RNG = np.random.default_rng(0)
FLOAT = onnx.TensorProto.FLOAT


def sample_floats(*shape):
    return RNG.uniform(0.5, 1.5, shape).astype(np.float32)


@jax.jit
def compute_actions(policy, observations):
    return jax.vmap(lambda x: policy.act(KEY, policy.initial_memory(), x)[0])(observations)


def run_onnxruntime(path, observations, shape):
    session = onnxruntime.InferenceSession(str(path))
    name = session.get_inputs()[0].name
    return np.array([session.run(None, {name: x.reshape(shape)})[0].ravel() for x in observations])


def make_case(name, *inputs, opset=20, prelude=None, **attributes):
    """Returns a test case for the operator `name` on constants and "x", of shape [1, 2, 3]."""
    inputs = inputs or ("x",)
    names = [x if isinstance(x, str) else f"c{i}" for i, x in enumerate(inputs)]
    tensors = {n: x for n, x in zip(names, inputs, strict=True) if not isinstance(x, str)}
    outputs = ["unused", "out"] if name == "Split" else ["out"]
    nodes = [*(prelude or []), make_node(name, names, outputs, **attributes)]
    return pytest.param(name, nodes, tensors, opset, id=f"{name}-{opset}")


POSITIVE = [make_node("Exp", ["x"], ["p"])]
FLAT = [make_node("Flatten", ["x"], ["f"], axis=2)]
MASKS = [
    make_node("Sin", ["x"], ["s"]),
    make_node("Cos", ["x"], ["c"]),
    make_node("Less", ["x", "s"], ["a"]),
    make_node("Less", ["x", "c"], ["b"]),
]
UNARY = "Abs Cos Erf Exp Gelu Identity Mish Neg Reciprocal Relu Sigmoid Sin Softplus Tanh"
UNARY += " Celu Dropout HardSigmoid HardSwish Selu Softsign"
BINARY = "Add Div Equal Greater GreaterOrEqual Less LessOrEqual Max Min Mul Sub Sum"
REDUCTIONS = ["ReduceL2", "ReduceLogSumExp", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum"]
CASES = [
    *(make_case(name) for name in UNARY.split()),
    *(make_case(name, "x", sample_floats(3)) for name in BINARY.split()),
    *(make_case(name, "x", [-1], keepdims=0) for name in REDUCTIONS),
    *(make_case(name, opset=11, axes=[1]) for name in REDUCTIONS),
    *(make_case(name, "p", prelude=POSITIVE) for name in ("Log", "Sqrt")),
    *(make_case(name, "a", "b", prelude=MASKS) for name in ("And", "Or")),
    *(make_case(name, opset=opset) for name in ("Softmax", "LogSoftmax") for opset in (11, 13)),
    make_case(
        "ArgMax", "r", prelude=[make_node("Relu", ["x"], ["r"])], axis=2, select_last_index=1
    ),
    make_case("ArgMin", axis=1, keepdims=0),
    make_case(
        "BatchNormalization",
        "x",
        sample_floats(2),
        sample_floats(2),
        sample_floats(2),
        sample_floats(2),
        epsilon=0.1,
    ),
    make_case("Cast", to=onnx.TensorProto.INT64),
    make_case("CastLike", "x", np.int64(1)),
    make_case("Clip", "x", "", np.float32(0.3)),
    make_case("Clip", opset=9, min=-0.2, max=0.4),
    make_case("Concat", "x", sample_floats(1, 1, 3), axis=1),
    make_case("ConstantOfShape", "s", prelude=[make_node("Shape", ["x"], ["s"])]),
    make_case("Div", "i", np.int64(2), prelude=[make_node("Cast", ["x"], ["i"], to=7)]),
    make_case("Elu", alpha=0.5),
    make_case("Expand", "x", [2, 1, 1]),
    make_case("Flatten", axis=-1),
    make_case("Gather", "x", [-1, 0], axis=2),
    make_case("GatherElements", "x", [[[2], [0]]], axis=2),
    make_case("Gelu", approximate="tanh"),
    make_case(
        "Gemm",
        "f",
        sample_floats(4, 2),
        sample_floats(4),
        prelude=FLAT,
        alpha=2.0,
        beta=0.5,
        transA=1,
        transB=1,
    ),
    make_case("InstanceNormalization", "x", sample_floats(2), sample_floats(2)),
    make_case("LayerNormalization", "x", sample_floats(2, 3), sample_floats(2, 3), axis=1),
    make_case("LeakyRelu", alpha=0.2),
    make_case("MatMul", "x", sample_floats(3, 4)),
    make_case("Not", "a", prelude=MASKS),
    make_case("Pow", "x", np.float32(2)),
    make_case("PRelu", "x", sample_floats(3)),
    make_case("Reshape", "x", [0, -1]),
    make_case("Shape", start=1),
    make_case("Slice", "x", [-1], [-(2**63) + 1], [2], [-2]),
    make_case("Slice", opset=9, starts=[0, 1], ends=[1, 2**63 - 1]),
    make_case("Split", "x", [1, 2], axis=2),
    make_case("Split", axis=2, num_outputs=2),
    make_case("Squeeze", "x", [0]),
    make_case("Transpose", perm=[0, 2, 1]),
    make_case("Unsqueeze", opset=11, axes=[0, -1]),
    make_case("Where", "a", "x", sample_floats(3), prelude=MASKS),
]


def test_every_operator_has_a_case():
    assert {entry.values[0] for entry in CASES} == set(OPERATORS)


@pytest.mark.parametrize(("name", "nodes", "tensors", "opset"), CASES)
def test_operator_matches_onnxruntime(tmp_path, name, nodes, tensors, opset):
    nodes = [*nodes, make_node("Cast", ["out"], ["y"], to=FLOAT)]
    path = save_onnx(tmp_path / "p.onnx", nodes, tensors, [1, 2, 3], opset)
    observations = 2 * np.random.default_rng(1).normal(size=(8, 6)).astype(np.float32)
    np.testing.assert_allclose(
        compute_actions(load_policy(path), observations),
        run_onnxruntime(path, observations, (1, 2, 3)),
        rtol=1e-4,
        atol=1e-5,
    )


EXPORTS = [*SHARED.glob("policies/*.onnx"), *SHARED.glob("samples/policies/*.onnx")]


@needs_shared
@pytest.mark.parametrize("path", sorted(EXPORTS), ids=lambda path: path.stem)
def test_exported_policies_match_onnxruntime_and_are_differentiable(path):
    policy = load_policy(path)
    size = policy.graph.observation_size
    observations = np.random.default_rng(2).normal(size=(32, size)).astype(np.float32)
    expected = run_onnxruntime(path, observations, (1, size))
    np.testing.assert_allclose(
        compute_actions(policy, observations).reshape(32, -1), expected, atol=1e-4
    )

    compute_output = getattr(policy, "scores", lambda x: policy.act(KEY, (), x)[0])
    jacobians = jax.jit(jax.vmap(jax.jacobian(compute_output)))(observations)
    assert np.isfinite(jacobians).all() and jacobians.any()
    if expected.dtype.kind == "i":
        np.testing.assert_array_equal(
            jax.vmap(compute_output)(observations).argmax(1), expected[:, 0]
        )


def test_scores_returns_the_argmax_input(tmp_path):
    weights = sample_floats(3, 2)
    policy = load_policy(save_argmax_policy(tmp_path / "p.onnx", weights))
    np.testing.assert_allclose(jax.jacobian(policy.scores)(jnp.ones(3)), weights.T)


def test_equal_graphs_share_one_compilation(tmp_path):
    first, second = (
        load_policy(save_argmax_policy(tmp_path / n, sample_floats(3, 2))) for n in "ab"
    )
    assert jax.tree.structure(first) == jax.tree.structure(second)


def test_load_policy_rejects_unknown_operators_only_on_the_action_path(tmp_path):
    nodes = [make_node("Hardmax", ["x"], ["h"]), make_node("Tanh", ["h"], ["y"])]
    with pytest.raises(InputError, match="unsupported operator.*Hardmax"):
        load_policy(save_onnx(tmp_path / "p.onnx", nodes, {}, [1, 2]))
    nodes[1].input[0] = "x"
    policy = load_policy(save_onnx(tmp_path / "p.onnx", nodes, {}, [1, 2]))
    np.testing.assert_allclose(policy.act(KEY, (), jnp.ones(2))[0], np.tanh(1), rtol=1e-6)


@pytest.mark.parametrize("contents", [b"", b"not a model", b"PK\x03\x04\x00\x00"])
def test_load_policy_rejects_non_onnx_files(tmp_path, contents):
    (tmp_path / "p.onnx").write_bytes(contents)
    with pytest.raises(InputError, match="cannot be opened as an ONNX policy"):
        load_policy(tmp_path / "p.onnx")


def test_load_policy_reads_and_requires_external_weights(tmp_path):
    path = save_argmax_policy(tmp_path / "p.onnx", [[1, 2]])
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="w", size_threshold=0)
    assert load_policy(path).scores(jnp.ones(1)).tolist() == [1, 2]
    (tmp_path / "w").unlink()
    with pytest.raises(InputError, match="weights file beside it"):
        load_policy(path)


def test_as_policy_passes_params_and_key():
    policy = as_policy(lambda w, key, x: w * x + jax.random.normal(key), 2.0, stochastic=True)
    action, memory = policy.act(KEY, policy.initial_memory(), jnp.ones(2))
    np.testing.assert_allclose(action, [2 + jax.random.normal(KEY)] * 2)
    assert memory == ()
