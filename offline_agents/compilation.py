"""`jax.jit` for programs that take longer to compile than to run."""

import functools
from typing import Any, cast

import jax

from offline_agents.precision import Function

# These halve the compile time on a CPU. Matrix products are library calls, and keep their speed.
CPU_COMPILER_OPTIONS: dict[str, Any] = {"xla_backend_optimization_level": 1}
# XLA rejects an option that its version lacks.
if jax.__version_info__ < (0, 11):
    CPU_COMPILER_OPTIONS["xla_cpu_use_fusion_emitters"] = False
if jax.__version_info__[:2] == (0, 10):
    # By default YNNPACK also runs reductions, and is far slower than XLA on a short axis.
    CPU_COMPILER_OPTIONS["xla_cpu_experimental_ynn_fusion_type"] = (
        "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
    )


def is_traced(*trees: Any) -> bool:
    """Returns whether any leaf of `trees` is a tracer, as under jit or vmap."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def jit_for_compile_time(function: Function, **jit_options: Any) -> Function:
    """Returns `jax.jit(function, **jit_options)`, with `CPU_COMPILER_OPTIONS` on a CPU."""
    default_jit = jax.jit(function, **jit_options)
    cpu_jit = jax.jit(function, compiler_options=CPU_COMPILER_OPTIONS, **jit_options)

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        # Only the outermost jit takes options, and inside a jit even a constant is traced.
        is_nested = isinstance(jax.lax.iota("int32", 1), jax.core.Tracer)
        uses_options = not is_nested and jax.default_backend() == "cpu"
        return (cpu_jit if uses_options else default_jit)(*args, **kwargs)

    return cast(Function, wrapper)
