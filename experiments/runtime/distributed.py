"""Multi-host execution, in which every host runs the same command."""

import contextlib
import copy
import os
import tempfile
from collections.abc import Iterator

import jax
from ml_collections import ConfigDict


@contextlib.contextmanager
def initialise_distributed(config: ConfigDict) -> Iterator[ConfigDict]:
    """Connects the hosts that the environment variables name. Only host 0 keeps its outputs."""
    is_pod = "," in os.environ.get("TPU_WORKER_HOSTNAMES", "")
    if (is_pod or "JAX_COORDINATOR_ADDRESS" in os.environ) and not jax.distributed.is_initialized():
        count, index = os.environ.get("JAX_NUM_PROCESSES"), os.environ.get("JAX_PROCESS_ID")
        jax.distributed.initialize(
            num_processes=int(count) if count else None, process_id=int(index) if index else None
        )
    if jax.process_index() == 0:
        yield config
        return
    with tempfile.TemporaryDirectory() as temporary_directory:
        config = copy.deepcopy(config)
        config.out = temporary_directory
        yield config
