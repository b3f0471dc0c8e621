"""ONNX operators, as functions `(xp, *inputs, **attributes)`.

`xp` is NumPy when every input is a constant and jax.numpy otherwise, so that shape arithmetic stays
concrete under jit. Parameters have ONNX's names, so one that changed from an attribute to an input
between opsets is accepted as either.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import onnx

Tensor = Any
Operator = Callable[..., Tensor]


def _to_ints(values: Tensor) -> tuple[int, ...]:
    return tuple(int(value) for value in np.ravel(values))


def _wrap_numpy(name: str) -> Operator:
    return lambda xp, *inputs: getattr(xp, name)(*inputs)


def _make_variadic(name: str) -> Operator:
    return lambda xp, *inputs: functools.reduce(getattr(xp, name), inputs)


def _make_reduction(reduce: Operator) -> Operator:
    def operator(
        xp: Any, x: Tensor, axes: Tensor = (), keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        axis = _to_ints(axes) or (() if noop_with_empty_axes else None)
        return reduce(xp, x, axis=axis, keepdims=bool(keepdims))

    return operator


def _make_arg_reduction(name: str) -> Operator:
    def operator(
        xp: Any, x: Tensor, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Tensor:
        find = functools.partial(getattr(xp, name), axis=axis, keepdims=bool(keepdims))
        return x.shape[axis] - 1 - find(xp.flip(x, axis)) if select_last_index else find(x)

    return operator


def _cast(xp: Any, x: Tensor, to: int, saturate: int = 1) -> Tensor:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(to)
    return x.astype(dtype if xp is np else jax.dtypes.canonicalize_dtype(dtype))


def _divide(xp: Any, a: Tensor, b: Tensor) -> Tensor:
    if np.issubdtype(a.dtype, np.integer):  # ONNX rounds towards zero
        return xp.sign(a) * xp.sign(b) * (abs(a) // abs(b))
    return a / b


def _gemm(
    xp: Any,
    a: Tensor,
    b: Tensor,
    c: Tensor = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    product = alpha * ((a.T if transA else a) @ (b.T if transB else b))
    return product if c is None else product + beta * c


def _reshape(xp: Any, x: Tensor, shape: Tensor, allowzero: int = 0) -> Tensor:
    sizes = enumerate(_to_ints(shape))
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in sizes])


def _slice(
    xp: Any, x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor = None, steps: Tensor = None
) -> Tensor:
    axes = range(len(starts)) if axes is None else axes
    steps = [1] * len(starts) if steps is None else steps
    index = [slice(None)] * x.ndim
    for axis, *bounds in zip(*map(_to_ints, (axes, starts, ends, steps)), strict=True):
        index[axis] = slice(*bounds)
    return x[tuple(index)]


def _split(
    xp: Any, x: Tensor, split: Tensor = None, axis: int = 0, *, num_outputs: int
) -> tuple[Tensor, ...]:
    sizes = [-(-x.shape[axis] // num_outputs)] * num_outputs if split is None else _to_ints(split)
    return tuple(xp.split(x, np.cumsum(sizes)[:-1], axis))


def _layer_norm(
    xp: Any,
    x: Tensor,
    scale: Tensor,
    bias: Tensor = 0.0,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    axes = tuple(range(axis % x.ndim, x.ndim))
    centred = x - x.mean(axes, keepdims=True)
    return centred / xp.sqrt((centred**2).mean(axes, keepdims=True) + epsilon) * scale + bias


def _instance_norm(
    xp: Any, x: Tensor, scale: Tensor, bias: Tensor, epsilon: float = 1e-5
) -> Tensor:
    """PyTorch exports GroupNorm as this operator."""
    scale, bias = (s.reshape(-1, *[1] * (x.ndim - 2)) for s in (scale, bias))
    return _layer_norm(xp, x, scale, bias, 2, epsilon)


def _dropout(
    xp: Any, x: Tensor, ratio: Tensor = 0, training_mode: Tensor = 0, seed: int = 0
) -> Tensor:
    if training_mode:
        raise ValueError("the model is in training mode; export it in evaluation mode")
    return x


def _batch_norm(
    xp: Any, x: Tensor, *statistics: Tensor, epsilon: float = 1e-5, **training: Any
) -> Tensor:
    if training.get("training_mode"):
        raise ValueError("the model is in training mode; export it in evaluation mode")
    scale, bias, mean, variance = (s.reshape(-1, *[1] * (x.ndim - 2)) for s in statistics)
    return (x - mean) / xp.sqrt(variance + epsilon) * scale + bias


# NumPy has these operators under the same name, in lower case.
_NUMPY_OPERATORS = (
    *("Abs", "Add", "Cos", "Exp", "Log", "MatMul", "Reciprocal", "Sin", "Sqrt", "Tanh"),
    *("Equal", "Greater", "Less", "Where"),
)
OPERATORS: dict[str, Operator] = {
    **{name: _wrap_numpy(name.lower()) for name in _NUMPY_OPERATORS},
    "And": _wrap_numpy("logical_and"),
    "ArgMax": _make_arg_reduction("argmax"),
    "ArgMin": _make_arg_reduction("argmin"),
    "BatchNormalization": _batch_norm,
    "Cast": _cast,
    "CastLike": lambda xp, x, like, saturate=1: x.astype(jax.dtypes.canonicalize_dtype(like.dtype)),
    "Celu": lambda xp, x, alpha=1.0: jax.nn.celu(x, alpha),
    "Clip": lambda xp, x, min=None, max=None: xp.clip(x, min, max),
    "Concat": lambda xp, *inputs, axis: xp.concatenate(inputs, axis),
    "ConstantOfShape": lambda xp, shape, value=None: np.full(
        _to_ints(shape), np.float32(0) if value is None else value.flat[0]
    ),
    "Div": _divide,
    "Dropout": _dropout,
    "Elu": lambda xp, x, alpha=1.0: jax.nn.elu(x, alpha),
    "Erf": lambda xp, x: jax.lax.erf(x),
    "Expand": lambda xp, x, shape: xp.broadcast_to(
        x, np.broadcast_shapes(x.shape, _to_ints(shape))
    ),
    "Flatten": lambda xp, x, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "Gather": lambda xp, x, indices, axis=0: xp.take(x, indices, axis),
    "GatherElements": lambda xp, x, indices, axis=0: xp.take_along_axis(x, indices, axis),
    "Gelu": lambda xp, x, approximate=b"none": jax.nn.gelu(x, approximate == b"tanh"),
    "Gemm": _gemm,
    "GreaterOrEqual": _wrap_numpy("greater_equal"),
    "HardSigmoid": lambda xp, x, alpha=0.2, beta=0.5: xp.clip(alpha * x + beta, 0, 1),
    "HardSwish": lambda xp, x: jax.nn.hard_swish(x),
    "Identity": lambda xp, x: x,
    "InstanceNormalization": _instance_norm,
    "LayerNormalization": _layer_norm,
    "LeakyRelu": lambda xp, x, alpha=0.01: jax.nn.leaky_relu(x, alpha),
    "LessOrEqual": _wrap_numpy("less_equal"),
    "LogSoftmax": lambda xp, x, axis=-1: jax.nn.log_softmax(x, axis),
    "Max": _make_variadic("maximum"),
    "Min": _make_variadic("minimum"),
    "Mish": lambda xp, x: jax.nn.mish(x),
    "Mul": _wrap_numpy("multiply"),
    "Neg": _wrap_numpy("negative"),
    "Not": _wrap_numpy("logical_not"),
    "Or": _wrap_numpy("logical_or"),
    "PRelu": lambda xp, x, slope: xp.where(x < 0, slope * x, x),
    "Pow": lambda xp, x, exponent: xp.power(x, exponent).astype(x.dtype),
    "ReduceL2": _make_reduction(lambda xp, x, **axes: xp.sqrt(xp.sum(x * x, **axes))),
    "ReduceLogSumExp": _make_reduction(lambda xp, x, **axes: jax.nn.logsumexp(x, **axes)),
    "ReduceMax": _make_reduction(lambda xp, x, **axes: xp.max(x, **axes)),
    "ReduceMean": _make_reduction(lambda xp, x, **axes: xp.mean(x, **axes)),
    "ReduceMin": _make_reduction(lambda xp, x, **axes: xp.min(x, **axes)),
    "ReduceSum": _make_reduction(lambda xp, x, **axes: xp.sum(x, **axes)),
    "Relu": lambda xp, x: jax.nn.relu(x),
    "Reshape": _reshape,
    "Selu": lambda xp, x, alpha=1.6732632, gamma=1.050701: gamma * jax.nn.elu(x, alpha),
    "Shape": lambda xp, x, start=0, end=None: np.array(x.shape[start:end], np.int64),
    "Sigmoid": lambda xp, x: jax.nn.sigmoid(x),
    "Slice": _slice,
    "Softmax": lambda xp, x, axis=-1: jax.nn.softmax(x, axis),
    "Softplus": lambda xp, x: jax.nn.softplus(x),
    "Softsign": lambda xp, x: jax.nn.soft_sign(x),
    "Split": _split,
    "Squeeze": lambda xp, x, axes=(): xp.squeeze(x, _to_ints(axes) or None),
    "Sub": _wrap_numpy("subtract"),
    "Sum": _make_variadic("add"),
    "Transpose": lambda xp, x, perm=None: xp.transpose(x, perm),
    "Unsqueeze": lambda xp, x, axes: xp.expand_dims(x, _to_ints(axes)),
}


def find_operator(name: str, opset: int) -> Operator:
    operator, flatten = OPERATORS[name], OPERATORS["Flatten"]
    if name in ("Softmax", "LogSoftmax") and opset < 13:  # these flatten all later axes
        return lambda xp, x, axis=1: operator(xp, flatten(xp, x, axis)).reshape(x.shape)
    return operator
