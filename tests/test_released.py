"""Files that released versions wrote still open, resume and deploy.

Release 0.4.0 ran `released/write_samples.py` to write `released/format-1`.
"""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import serialization

from certify import deploy
from denoiser import load_denoiser
from experiments.frames import load_results
from offline_agents import TD3BC, InputError, load_dataset, load_policy, registry, train
from tests.released.write_samples import AGENTS, DENOISERS, STEP_COUNT, compute_outputs

SAMPLES = Path(__file__).parent / "released/format-1"
OUTPUTS = json.loads((SAMPLES / "outputs.json").read_bytes())
LEARNERS = AGENTS | DENOISERS

pytestmark = pytest.mark.usefixtures("without_optimisations")


@pytest.fixture(autouse=True)
def samples_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SAMPLES.parent, tmp_path / "released") / SAMPLES.name)


def load_training_dataset(name):
    return load_dataset(f"{LEARNERS[name][1]}.hdf5", at_time_limit="terminated")


def test_samples_cover_every_agent():
    assert set(registry.AGENTS) <= set(AGENTS)


@pytest.mark.parametrize("name", LEARNERS)
def test_checkpoint_gives_the_released_outputs(name):
    outputs = compute_outputs(name, name, load_training_dataset(name))
    np.testing.assert_allclose(outputs, OUTPUTS[name], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", [*LEARNERS, "named", "onnx"])
def test_deploy_accepts_the_result_only_with_its_policy(name):
    path, denoiser = f"result-{name}.json", load_denoiser(name) if name in DENOISERS else None
    deploy(path, denoiser=denoiser)
    with pytest.raises(InputError, match="certifie"):
        deploy(path, denoiser=denoiser, policy="../sign.onnx" if name != "onnx" else edit_onnx())
    assert len(load_results(path)) == 1


def edit_onnx():
    contents = Path("../linear.onnx").read_bytes()
    Path("edited.onnx").write_bytes(contents.replace(np.float32(-1).tobytes(), bytes(4)))
    return "edited.onnx"


def test_deploy_accepts_the_result_after_the_agent_gains_a_hyperparameter(monkeypatch):
    class ExtendedTD3BC(TD3BC):
        new_weight: float = 0.5

    monkeypatch.setattr("offline_agents.TD3BC", ExtendedTD3BC)
    monkeypatch.setattr("offline_agents.agents.td3_bc.TD3BC", ExtendedTD3BC)
    assert registry.AGENTS["td3_bc"] is ExtendedTD3BC
    assert deploy("result-td3_bc.json")(np.zeros(3)).shape == (1,)


def test_deploy_accepts_the_first_releases_result(monkeypatch):
    monkeypatch.chdir("..")
    assert deploy("result-0.1.0.json")(np.array([10.0])) == 1
    assert load_results("result-0.1.0.json")["radius"].tolist() == [0, 0.01, 0.05, 0.1, 0.25]


def test_interrupted_run_resumes_to_the_released_result():
    dataset = load_training_dataset("td3_bc")
    train(AGENTS["td3_bc"][0], dataset, "td3_bc", steps=STEP_COUNT)
    outputs = compute_outputs("td3_bc", "td3_bc", dataset)
    np.testing.assert_allclose(outputs, OUTPUTS["td3_bc finished"], atol=2e-5)
    assert not np.allclose(outputs, OUTPUTS["td3_bc"], atol=2e-4)
    with pytest.raises(InputError, match="certifie"):
        deploy("result-td3_bc.json")


@pytest.mark.parametrize("name", ["adversarial_bcq", "memoryless"])
def test_resumed_run_starts_from_every_stored_array(name):
    stored = serialization.msgpack_restore(Path(name, "state.msgpack").read_bytes())["state"]
    dataset, learner = load_training_dataset(name), LEARNERS[name][0]
    settings = json.loads(Path(name, "settings.json").read_bytes())
    Path(name, "settings.json").write_text(json.dumps(settings | {"steps": 1000}))
    state = train(learner, dataset, name, steps=1000, reuse=True).state
    restored = {np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(state)}
    assert {leaf.tobytes() for leaf in jax.tree.leaves(stored)} <= restored


def test_deploy_refuses_a_result_of_a_later_format():
    result = json.loads(Path("result-bc.json").read_bytes())
    Path("later.json").write_text(json.dumps(result | {"format_version": 99}))
    for load in (deploy, load_results):
        with pytest.raises(InputError, match="later release"):
            load("later.json")


def test_load_policy_refuses_a_state_of_a_later_format():
    path = Path("bc/state.msgpack")
    contents = serialization.msgpack_restore(path.read_bytes()) | {"format_version": 99}
    path.write_bytes(serialization.msgpack_serialize(contents))
    with pytest.raises(InputError, match="later release"):
        load_policy("bc")
