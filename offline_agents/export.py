"""Exports a policy as a portable program that runs without this package."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, export

from offline_agents.errors import InputError
from offline_agents.files import PathLike, atomic_write
from offline_agents.policy import Policy, is_markov
from offline_agents.precision import exact_products


def export_policy(
    path: PathLike,
    policy: Policy,
    observation_size: int,
    *,
    platforms: Sequence[str] = ("cpu", "cuda", "tpu"),
    overwrite: bool = False,
) -> None:
    """Writes a policy as a program that `jax.export.deserialize` loads.

    The program is `call(seed, observation) -> action`. `seed` is a [2] uint32 array. For a smoothed
    policy it must be new and secret at every step.

    Args:
        path: The output file.
        policy: A policy without memory.
        observation_size: The length of the float32 observation vector.
        platforms: The JAX platforms on which the program can run.
        overwrite: Whether to replace an existing file.

    Raises:
        InputError: If `policy` has memory, or if `path` exists and `overwrite` is False.
    """
    if not is_markov(policy):
        raise InputError("Cannot export a policy with memory. Run it with `deploy` instead.")

    @exact_products
    def act(seed: Array, observation: Array) -> Array:
        return policy.act(jax.random.wrap_key_data(seed, impl="threefry2x32"), (), observation)[0]

    seed = jax.ShapeDtypeStruct((2,), jnp.uint32)
    observation = jax.ShapeDtypeStruct((observation_size,), jnp.float32)
    program = export.export(jax.jit(act), platforms=platforms)(seed, observation)
    with atomic_write(path, overwrite=overwrite) as temporary_path:
        temporary_path.write_bytes(program.serialize())
