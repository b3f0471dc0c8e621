import json

import numpy as np
import pytest
from scipy import stats

from denoiser.registry import LEARNERS
from experiments import behaviour, certify, evaluate, train
from experiments.configs.train import make_training_config
from offline_agents import load_policy, save_dataset
from offline_agents.behaviour import catalogue
from offline_agents.registry import AGENTS
from tests.fixtures import (
    make_bandit_dataset,
    make_linear_dataset,
    read_result,
    run_command,
    run_python,
)


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(catalogue.DATASET_SIZES, "pendulum", 28_000)
    save_dataset("bandit.hdf5", make_bandit_dataset(200))
    save_dataset("linear.hdf5", make_linear_dataset(20))
    return tmp_path


def run_evaluation(directory, preset, **fields):
    run_command(evaluate, preset, out="out", overwrite=True, **fields)
    return read_result(directory)


def test_training_config_field_types_match_the_learners():
    field_types = {
        name: type(value)
        for learner_class in [*AGENTS.values(), *LEARNERS.values()]
        for name, value in vars(learner_class()).items()
    }
    assert all(
        field_types[name] is make_training_config().agent.get_type(name)
        for name in make_training_config().agent
    )


@pytest.mark.slow
def test_train_pendulum_agent_scores_high_and_lower_under_attack(directory, capsys):
    fields = {"agent.hidden": "(64,64)", "agent.batch_size": 128, "agent.target_rate": 0.05}
    fields["agent.value_weight"] = 10  # a run this short needs a larger weight on the critic
    run_command(train, "td3_bc", dataset="pendulum-full-replay", steps=8000, out="agent", **fields)
    assert "not D4RL's" in capsys.readouterr().err
    curves = json.loads((directory / "agent/curves.json").read_text())
    assert curves["step"][-1] == 8000 and (directory / "agent/curves.png").exists()

    clean = run_evaluation(directory, "custom", env="Pendulum-v1", policy="agent", episodes=30)
    assert clean["normalised_score"] > 85
    assert clean["mean_return"] == pytest.approx(np.mean(clean["returns"]))
    assert clean["interval"] == pytest.approx(
        stats.ttest_1samp(clean["returns"], 0).confidence_interval()
    )
    attacked = run_evaluation(
        directory, "pendulum", policy="agent", episodes=30, attack="minq", scale=0.5
    )
    assert attacked["mean_return"] < clean["interval"][0]


@pytest.mark.parametrize(
    "attack",
    [
        {"attack": "gaussian", "scale": 0.5},
        {"attack": "uniform", "scale": 10, "unit": "std", "dataset": "cartpole-random"},
        {"attack": "mask", "mask": "(2,3)"},
        {"attack": "mad", "scale": 0.3, "search": "random", "norm": "l2"},
        {"attack": "minq", "scale": 0.3, "dataset": "cartpole-random"},
    ],
    ids=lambda attack: attack["attack"],
)
def test_evaluate_each_attack_lowers_the_expert_return(directory, monkeypatch, attack):
    monkeypatch.setitem(catalogue.DATASET_SIZES, "cartpole", 5000)
    result = run_evaluation(directory, "cartpole", policy="cartpole-expert", episodes=8, **attack)
    assert len(result["returns"]) == 8 and result["mean_return"] < 300


def test_train_discrete_dataset_selects_the_discrete_agent(directory):
    fields = {"dataset": "bandit.hdf5", "agent.hidden": "(4,)", "train_share": 0.5}
    run_command(train, "cql", steps=200, out="agent", **fields)
    assert json.loads((directory / "agent/settings.json").read_text())["agent"] == "discrete_cql"


def test_behaviour_learns_and_saves_its_stages(directory):
    run_command(behaviour, "cartpole", steps=15_000, episodes=8, out="out")
    summary = json.loads((directory / "out/stages.json").read_text())
    assert (
        summary["stages"]["expert"]["mean_return"] > 4 * summary["stages"]["random"]["mean_return"]
    )
    assert summary["command"].endswith("--config.episodes=8 --config.steps=15000")
    assert load_policy("out/medium.msgpack").action_range is None


POLICY_FIELDS = {"policy": "cartpole-expert"}


@pytest.mark.parametrize(
    ("module", "preset", "fields", "message"),
    [
        (train, "td3_bc", {"dataset": "bandit.hdf5"}, "TD3BC needs continuous actions"),
        (train, "bc", {"dataset": "linear.hdf5", "agent.threshold": 0.5}, "not a setting of BC"),
        (train, "bc", {"dataset": "linear.hdf5", "agent.hiden": 3}, "Did you mean hidden"),
        (certify, "cartpole", {"train.agent.treshold": 3}, "Did you mean threshold"),
        (train, "rorl", {"dataset": "linear.hdf5", "agent.critics": 1}, "at least 2 critics"),
        (train, "cql", {"dataset": "linear.hdf5", "agent.samples": 0}, "at least 1"),
        (evaluate, "custom", POLICY_FIELDS, "No env is given"),
        (evaluate, "hopper", POLICY_FIELDS, "incompatible with Hopper-v5"),
        (evaluate, "cartpole", POLICY_FIELDS | {"attack": "fgsm"}, "one of none, gaussian"),
        (evaluate, "cartpole", POLICY_FIELDS | {"attack": "mad"}, "Add --config.scale"),
        (
            evaluate,
            "cartpole",
            POLICY_FIELDS | {"attack": "mask", "mask": 4},
            "dimensions are 0 to 3",
        ),
        (evaluate, "cartpole", POLICY_FIELDS | {"attack": "mask", "scale": 2}, "at most 1"),
        (certify, "cartpole", {"train.algorithm": "dqn"}, "one of bcq"),
    ],
)
def test_command_invalid_input_exits_without_output(directory, module, preset, fields, message):
    with pytest.raises(SystemExit, match=message):
        run_command(module, preset, out="out", **fields)
    assert not (directory / "out").exists()


def test_train_without_mujoco_succeeds(directory):
    script = (
        "import sys; sys.modules['mujoco'] = None; from experiments.train import command; "
        "command.main(['--config=bc', '--config.dataset=linear.hdf5', '--config.steps=1'])"
    )
    process = run_python("-c", script)
    assert process.returncode == 0, process.stderr
