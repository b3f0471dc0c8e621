"""The pre- and post-processing of imported ONNX policies, and `export_policy`."""

import json

import jax
import numpy as np
import pytest
from onnx.helper import make_node

from certify import Smoothed
from offline_agents import InputError, export_policy, load_policy
from offline_agents.onnx_policy.adapter import check_action_scale
from tests.fixtures import KEY, SHARED, make_linear_dataset, save_onnx

SAMPLES = SHARED / "samples/policies"
EXPECTED = json.loads((SAMPLES / "expected.json").read_text()) if SAMPLES.is_dir() else {}


def save_single_operator(directory, operator):
    return save_onnx(
        directory / f"{operator}.onnx", [make_node(operator, ["x"], ["y"])], {}, [1, 1]
    )


@pytest.mark.parametrize("name", EXPECTED)
def test_load_policy_reproduces_each_exporters_actions(name):
    pairs = np.load(SAMPLES / EXPECTED[name]["check"])
    bounds = (pairs["action_low"], pairs["action_high"]) if "action_low" in pairs else None
    policy = load_policy(
        SAMPLES / name, action_bounds=bounds, check=SAMPLES / EXPECTED[name]["check"]
    )
    actions = jax.jit(jax.vmap(lambda x: policy.act(KEY, (), x)[0]))(pairs["observations"])
    np.testing.assert_allclose(actions, pairs["actions"].reshape(actions.shape), atol=1e-4)


def test_load_policy_applies_and_checks_statistics_and_bounds(tmp_path):
    observations, tanh_path = np.array([-90.0, 0, 4]), save_single_operator(tmp_path, "Tanh")
    statistics = {"observation_mean": 1, "observation_std": 2, "observation_clip": 2}
    pairs = observations, 1 + 3 * np.tanh([-2, -0.5, 1.5])
    load_policy(tanh_path, action_bounds=(-2, 4), check=pairs, **statistics)
    load_policy(
        save_single_operator(tmp_path, "Neg"),
        action_bounds=(-2, 4),
        check=(observations, [4, 0, -2]),
    )
    with pytest.raises(InputError, match="fails 3 of 3 pairs"):
        load_policy(tanh_path, check=pairs, **statistics)


def test_check_action_scale_rejects_a_mismatch(tmp_path):
    dataset, tanh_path = make_linear_dataset(), save_single_operator(tmp_path, "Tanh")
    for scale in (1, 0.05):
        rescaled = dataset.replace(action=scale * dataset.action.clip(-2, 2))
        with pytest.raises(InputError, match="different scale"):
            check_action_scale(Smoothed(load_policy(tanh_path), 0.1), rescaled)
        check_action_scale(load_policy(tanh_path, action_bounds=(-2 * scale, 2 * scale)), rescaled)


def test_export_policy_reproduces_the_smoothed_policy(tmp_path):
    policy, observation = Smoothed(load_policy("pendulum-expert"), 0.3), np.ones(3, "f")
    export_policy(tmp_path / "policy", policy, 3)
    program = jax.export.deserialize(bytearray((tmp_path / "policy").read_bytes()))
    action = program.call(jax.random.key_data(KEY), observation)
    np.testing.assert_allclose(action, policy.act(KEY, (), observation)[0], atol=1e-5)
    assert "tpu" in program.platforms
