"""Caches compiled programs on disk for later runs, and limits how many stay in memory."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

import jax
import platformdirs

MAX_CACHE_BYTES = 2**30
CLEAR_INTERVAL = 4
Job = TypeVar("Job")


def enable_cache() -> None:
    """JAX's own settings take precedence: JAX_ENABLE_COMPILATION_CACHE=0 disables the cache."""
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        directory = platformdirs.user_cache_path("certified-policies") / "programs"
        jax.config.update("jax_compilation_cache_dir", str(directory))
        jax.config.update("jax_compilation_cache_max_size", MAX_CACHE_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def clear_caches_between(jobs: Iterable[Job], interval: int | None = None) -> Iterator[Job]:
    """Yields `jobs`, and clears JAX's in-memory caches after every `interval` of them.

    Without this, a few dozen jobs that each compile programs would exhaust the memory maps.
    """
    for index, job in enumerate(jobs):
        if index and index % (interval or CLEAR_INTERVAL) == 0:
            jax.clear_caches()
        yield job
