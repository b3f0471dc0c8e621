"""Status messages go to standard error, so that standard output holds only results."""

import sys

import jax


def print_status(*lines: str) -> None:
    for line in lines:
        print(line, file=sys.stderr, flush=True)


def describe_device() -> str:
    device = jax.devices()[0]
    name = device.platform + (f" ({device.device_kind})" if device.platform != "cpu" else "")
    return name if jax.device_count() == 1 else f"{jax.device_count()} x {name}"
