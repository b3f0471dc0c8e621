import numpy as np
import pytest

from certify import deploy
from denoiser import load_denoiser
from experiments import audit, certify, collect, evaluate, train
from offline_agents import InputError, load_dataset
from tests.fixtures import read_result, run_command, save_argmax_policy

TRAINING_FIELDS = {
    "agent.hidden": "(16,16)",
    "agent.batch_size": 128,
    "steps": 1000,
    "dataset": "dataset.hdf5",
}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("denoising")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        save_argmax_policy("balance.onnx", [[0, 0.05], [0, 0.1], [0, 1], [0, 0.3]])
        run_command(collect, "cartpole", transitions=10_000, out="dataset.hdf5")
        run_command(train, "denoiser", **TRAINING_FIELDS, out="tracker")
        yield directory


def run_on_cartpole(directory, module, **fields):
    run_command(module, "cartpole", policy="balance.onnx", out="out", overwrite=True, **fields)
    return read_result(directory)


@pytest.mark.parametrize(
    "attack", [{"attack": "gaussian", "scale": 0.5}, {"attack": "mask", "mask": 3}]
)
def test_evaluate_denoiser_recovers_the_onnx_policy_return(directory, attack):
    fields = attack | {"episodes": 16, "episode_steps": 200}
    undefended = run_on_cartpole(directory, evaluate, **fields)["mean_return"]
    assert (
        run_on_cartpole(directory, evaluate, **fields, denoiser="tracker")["mean_return"]
        > 170
        > 120
        > undefended
    )


def test_certify_denoiser_with_memory_uses_rollouts_and_deploys(directory):
    fields = {"sigma": 0.5, "episodes": 200, "horizon": 100, "discount": 1, "radii": "(0,0.01)"}
    undefended = run_on_cartpole(directory, certify, **fields, method="policy_smoothing")
    result = run_on_cartpole(directory, certify, **fields, denoiser="tracker")
    assert result["method"] == "policy_smoothing" and "with its denoiser" in result["claim"]
    assert result["certificates"][1]["lower"] > 1.5 * undefended["certificates"][1]["lower"]
    with pytest.raises(InputError, match="Pass denoiser=load_denoiser"):
        deploy("out")
    act = deploy("out", denoiser=load_denoiser("tracker"))
    with pytest.raises(InputError, match="reset"):
        act(np.zeros(4))
    act.reset()
    assert act(np.zeros(4)) in (0, 1)
    with pytest.raises(SystemExit, match="has memory, so a dataset cannot"):
        run_on_cartpole(directory, certify, denoiser="tracker", dataset="dataset.hdf5")


def test_certify_custom_env_with_tracker_assumes_no_dataset(directory):
    fields = {"env": "CartPole-v1", "episodes": 200, "horizon": 100, "policy": "balance.onnx"}
    run_command(certify, "custom", **fields, denoiser="tracker", out="out", overwrite=True)
    result = read_result(directory)
    assert result["method"] == "policy_smoothing" and "dataset" not in str(result["assumptions"])


@pytest.mark.slow
def test_audit_with_denoiser_finds_no_violation(directory):
    sizes = {"episodes": 100, "attack_episodes": 16, "attacker_steps": 2000, "horizon": 50}
    result = run_on_cartpole(
        directory, audit, **sizes, denoiser="tracker", sigma=0.5, radii="(0,0.05)"
    )
    assert result["method"] == "policy_smoothing" and result["coverage"] == [1, 1]


@pytest.mark.slow
def test_certify_memoryless_denoiser_uses_held_out_episodes(directory, capsys):
    run_command(train, "memoryless", **TRAINING_FIELDS, train_share=0.3, out="memoryless")
    result = run_on_cartpole(
        directory, certify, denoiser="memoryless", dataset="dataset.hdf5", fit_steps=3000
    )
    assert (
        result["method"] == "nested" and "that memoryless was trained on" in capsys.readouterr().err
    )
    with pytest.raises(SystemExit, match="No dataset"):
        run_command(
            certify, "custom", policy="balance.onnx", denoiser="memoryless", env="CartPole-v1"
        )
    assert result["dataset"]["episodes"] == pytest.approx(
        0.7 * load_dataset("dataset.hdf5").num_episodes, abs=1
    )
