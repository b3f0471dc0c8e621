"""TPU lowering, bfloat16 products, and several devices or hosts, as far as a CPU can test them."""

import json
import os
import socket
import subprocess
import sys

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import primitives

import certify
import denoiser
from certify import Neural, Smoothed, Tabular
from offline_agents import TD3BC, fit, save_dataset
from tests.fixtures import (
    KEY,
    ROOT,
    SIGN_POLICY,
    make_cliff_dataset,
    make_linear_dataset,
    make_linear_policy,
    save_argmax_policy,
)

pytestmark = pytest.mark.usefixtures("without_model_check")

POLICY, SMALL = Smoothed(make_linear_policy(0.5), 0.3), Neural(steps=2, hidden=(4,), networks=2)
ESTIMATORS = {
    "nested": lambda dataset: (
        certify.nested_certificate(KEY, POLICY, dataset, 0.1, functions=SMALL).lower
    ),
    "dice": lambda dataset: (
        certify.lift(
            certify.algorithm3(KEY, POLICY, dataset, functions=SMALL, dice="gendice"), 0.1
        ).lower
    ),
    "tracker": lambda dataset: denoiser.clean_log(
        KEY,
        fit(KEY, denoiser.Tracker(hidden=(4,), muon=False), dataset, 2).model,
        dataset.observation,
        dataset.action,
    ),
}


@pytest.mark.parametrize("name", [*ESTIMATORS, "agent"])
def test_tpu_lowering_uses_float32_and_exact_products(name):
    function = jax.jit(
        ESTIMATORS.get(name, lambda dataset: fit(KEY, TD3BC(), dataset, 2).ema_params)
    )
    text = jax.export.export(function, platforms=["tpu"])(make_linear_dataset(20)).mlir_module()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert products and "xf64>" not in text
    assert name == "agent" or all("HIGHEST" in line for line in products)


def test_nested_certificate_is_accurate_when_default_products_use_bfloat16(monkeypatch):
    bind = primitives.dot_general_p.bind

    def bind_rounded(*operands, **params):
        if params["precision"] is None:
            operands = [x.astype(jnp.bfloat16).astype(x.dtype) for x in operands]
        return bind(*operands, **params)

    monkeypatch.setattr(primitives.dot_general_p, "bind", bind_rounded)
    assert jnp.full((1, 7), 1.001) @ jnp.ones(7) == 7
    dataset, policy = make_cliff_dataset(40_001), Smoothed(SIGN_POLICY, 1.0)
    options = {"discount": 0.9, "functions": Tabular.of(dataset)}
    certificate = certify.nested_certificate(KEY, policy, dataset, [0, 0.5], **options)
    np.testing.assert_allclose(certificate.estimate, [0.346532, 0.183080], atol=0.001)
    assert (certificate.lower < np.array([0.346532, 0.183080])).all()


@pytest.mark.slow
@pytest.mark.parametrize(("host_count", "device_count"), [(1, 8), (2, 1)])
def test_certify_on_several_devices_or_hosts_matches_one(
    tmp_path, single_device_result, host_count, device_count
):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    cluster = {"JAX_COORDINATOR_ADDRESS": f"127.0.0.1:{port}", "JAX_NUM_PROCESSES": str(host_count)}
    processes = [
        start_certification(
            tmp_path,
            device_count,
            cluster | {"JAX_PROCESS_ID": str(host)} if host_count > 1 else {},
        )
        for host in range(host_count)
    ]
    result = wait_for_result(tmp_path, processes)
    assert result["device"] == f"{host_count * device_count} x cpu"
    estimates, expected = (
        [row["estimate"] for row in x["certificates"]] for x in (result, single_device_result)
    )
    np.testing.assert_allclose(estimates, expected, atol=1e-4)
    assert result["clean"]["lower"] == pytest.approx(
        single_device_result["clean"]["lower"], abs=1e-4
    )


@pytest.mark.slow
def test_model_based_certificate_runs_on_several_devices(tmp_path):
    fields = {"functions": "model", "check_support": True, "rounds": 2, "radii": 0.5}
    result = wait_for_result(tmp_path, [start_certification(tmp_path, 2, {}, **fields)])
    safe = 0.691462
    assert result["device"] == "2 x cpu" and result["functions"] == "model"
    assert 0.4 < result["certificates"][0]["lower"] < 0.5 * safe / (1 - 0.5 * safe)


@pytest.mark.slow
def test_model_based_certificate_with_a_total_budget_is_below_the_optimal_attack(tmp_path):
    fields = {"functions": "model", "check_support": True, "rounds": 4, "radii": 1, "draws": 512}
    fields |= {"discount": 1, "horizon": 3, "budget": "total", "budget_levels": 8}
    row = wait_for_result(tmp_path, [start_certification(tmp_path, 1, {}, **fields)])[
        "certificates"
    ][0]
    optimal_attack = 1.2369  # the minimum of Σₜ Πᵢ Φ(1 − δᵢ) over three steps, with ‖δ‖₂ = 1
    assert optimal_attack - 0.3 < row["lower"] < row["estimate"] < optimal_attack


@pytest.fixture(scope="module")
def single_device_result(tmp_path_factory):
    directory = tmp_path_factory.mktemp("single")
    return wait_for_result(directory, [start_certification(directory, 1, {})])


def start_certification(directory, device_count, variables, **overrides):
    if not (directory / "dataset.hdf5").exists():
        save_dataset(directory / "dataset.hdf5", make_cliff_dataset(400))
        save_argmax_policy(directory / "sign.onnx", [[0, 1]])
    fields = {
        "dataset": "dataset.hdf5",
        "policy": "sign.onnx",
        "sigma": 1,
        "discount": 0.5,
        "out": "out",
    }
    fields |= {
        "functions": "neural",
        "fit_steps": 200,
        "networks": 3,
        "draws": 64,
        "check_support": False,
    }
    command = [sys.executable, "-m", "experiments.certify", "--config=custom"]
    variables |= {"PYTHONPATH": str(ROOT), "JAX_NUM_CPU_DEVICES": str(device_count)}
    flags = [f"--config.{name}={value}" for name, value in (fields | overrides).items()]
    return subprocess.Popen(
        command + flags, cwd=directory, env=os.environ | variables, stderr=subprocess.PIPE
    )


def wait_for_result(directory, processes):
    try:
        errors = [process.communicate(timeout=300)[1] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert not any(process.returncode for process in processes), errors
    return json.loads((directory / "out/result.json").read_text())
