import gymnasium
import jax
import numpy as np
import pytest

from offline_agents import Environments, InputError, load_dataset, load_policy, rollout
from offline_agents.behaviour import catalogue
from offline_agents.environments.vector import BATCH_CLASSES
from tests.fixtures import KEY


@pytest.mark.parametrize("name", BATCH_CLASSES)
@pytest.mark.parametrize("stage", ["stage0", "medium"])
def test_batched_physics_equals_gymnasium(name, stage):
    policy = load_policy(f"{name[:-3].lower()}-{stage}")
    # Any option selects Gymnasium's own step function.
    batched, sequential = Environments(name, 3, 300), Environments(name, 3, 300, render_mode=None)
    assert isinstance(sequential._batch._envs[0], gymnasium.Env) and not hasattr(
        batched._batch, "_envs"
    )
    datasets = [
        rollout(KEY, policy, environments, episodes=8) for environments in (batched, sequential)
    ]
    jax.tree.map(np.testing.assert_array_equal, *datasets)
    assert datasets[0].terminated.any() or name == "HalfCheetah-v5" or stage == "medium"


@pytest.mark.parametrize(
    ("task", "min_return"),
    [
        *[("cartpole", 490), ("pendulum", -250), ("reacher", -7)],
        *[("hopper", 3000), ("walker2d", 3500), ("halfcheetah", 5000)],
    ],
)
def test_shipped_expert_exceeds_its_minimum_return(task, min_return):
    summary = catalogue.load_task_summary(task)
    rollouts = rollout(
        KEY, load_policy(f"{task}-expert"), Environments(summary["env"], 16), episodes=16
    )
    assert rollouts.episode_returns().mean() > min_return
    random, medium, expert = (
        summary["stages"][s]["mean_return"] for s in ("random", "medium", "expert")
    )
    assert 0.2 < (medium - random) / (expert - random) < 0.8
    assert summary["command"].startswith(f"python -m experiments.behaviour --config={task}")


def test_shipped_policies_load_and_are_small():
    assert all(load_policy(name).params for name in catalogue.POLICY_PATHS)
    assert sum(path.stat().st_size for path in catalogue.POLICY_DIRECTORY.rglob("*.*")) < 5e6


def test_load_dataset_generates_a_named_dataset_once(monkeypatch, capsys):
    monkeypatch.setitem(catalogue.DATASET_SIZES, "cartpole", 3001)
    dataset = load_dataset("cartpole-medium-expert")
    assert "not D4RL's" in capsys.readouterr().err
    assert dataset.num_transitions == 3001 and dataset.timestep[1500] == 0
    assert dataset.episode_lengths()[0] < dataset.episode_lengths()[-2] == 500
    jax.tree.map(np.testing.assert_array_equal, dataset, load_dataset("cartpole-medium-expert"))
    assert not capsys.readouterr().err


def test_loaders_reject_d4rl_names_with_a_suggestion():
    with pytest.raises(
        InputError, match="Did you mean hopper-medium. That dataset is our own, not D4"
    ):
        load_dataset("hopper-medium-v2")
    with pytest.raises(InputError, match="Did you mean hopper-expert"):
        load_policy("hopper_expert")


@pytest.mark.parametrize("contents", [b"", b"text", b"\x81\xa1a\x01", b"\xc1", b"\x01"])
def test_load_policy_rejects_other_msgpack_files(tmp_path, contents):
    (tmp_path / "state.msgpack").write_bytes(contents)
    with pytest.raises(InputError, match="pass the checkpoint directory"):
        load_policy(tmp_path / "state.msgpack")
