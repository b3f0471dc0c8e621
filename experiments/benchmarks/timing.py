"""Measures run time, floating-point operations and subprocesses."""

import contextlib
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil

from offline_agents import InputError

PEERS_DIRECTORY = Path(__file__).parent / "peers"
POLL_INTERVAL_SECONDS = 0.01


def time_call(function: Callable[[], Any]) -> float:
    start_time = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - start_time


def time_compile_and_run(function: Callable[[], Any], repeats: int) -> tuple[float, float]:
    """Returns the compile time (the first call's excess) and later calls' median, in seconds."""
    seconds = [time_call(function) for _ in range(1 + repeats)]
    median = float(np.median(seconds[1:]))
    return max(seconds[0] - median, 0), median


def report_peak_flops() -> float:
    """Prints and returns the floating-point operations per second of large matrix products."""
    matrix = jnp.ones((2048, 2048))
    peak_flops = 2 * 2048**3 / time_compile_and_run(lambda: matrix @ matrix, 10)[1]
    print(f"2048 x 2048 matrix products run at {peak_flops / 1e9:.0f} GFLOP/s.")
    return peak_flops


def count_flops(function: Callable[..., Any], *arguments: Any) -> float:
    """Returns XLA's FLOP count, which includes a loop's body once and both arms of a branch."""
    cost: Any = jax.jit(function).lower(*arguments).cost_analysis()
    return cost["flops"] if cost else float("nan")


def run_subprocess(command: Sequence[Any], **variables: str) -> tuple[str, float, float]:
    """Returns the command's standard output, run time in seconds, and peak memory in GB."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start_time = time.perf_counter()
        environment = os.environ | variables
        child = psutil.Popen(list(map(str, command)), stdout=output, stderr=errors, env=environment)
        peak_bytes = 0
        while child.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                peak_bytes = max(peak_bytes, child.memory_info().rss)
            time.sleep(POLL_INTERVAL_SECONDS)
        seconds = time.perf_counter() - start_time
        output.seek(0)
        errors.seek(0)
        if child.returncode:
            cause = errors.read().strip().rpartition("\n")[2]
            raise InputError(f"{command[2]} failed: {cause}")
        return output.read(), seconds, peak_bytes / 1e9


def run_peer_script(python: str, script: str, *arguments: Any) -> list[float]:
    """Runs a peer (third-party) library's script, and returns the numbers on its last line."""
    output, _, _ = run_subprocess([python, "-I", PEERS_DIRECTORY / f"{script}.py", *arguments])
    return [float(token) for token in output.strip().rpartition("\n")[2].split()]
