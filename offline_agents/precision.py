"""Full float32 matrix products. The default is TF32 on recent GPUs and bfloat16 on TPUs."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax

Function = TypeVar("Function", bound=Callable[..., Any])


def exact_products(function: Function) -> Function:
    """Decorates `function` so that its matrix products use the highest precision.

    Bellman errors and covariances need this, as they are small differences of large numbers.
    """

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return function(*args, **kwargs)

    return cast(Function, wrapper)
