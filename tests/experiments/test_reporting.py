"""Statuses, deductions, comparisons and trusted dimensions, through the commands."""

import numpy as np
import pytest
from scipy import stats

import certify as library
from certify import Smoothed, Status, deploy
from experiments import certify, train
from offline_agents import InputError, make_dataset, save_dataset
from tests.fixtures import (
    BANDIT_FIELDS,
    KEY,
    SIGN_POLICY,
    make_bandit_dataset,
    read_result,
    run_command,
    save_argmax_policy,
)


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_dataset("bandit.hdf5", make_bandit_dataset())
    save_argmax_policy("sign.onnx", [[0, 1]])
    return tmp_path


def read_output(capsys):
    return " ".join(capsys.readouterr().out.split())


def get_statuses(result):
    return [row["status"] for row in result["certificates"]]


@pytest.mark.parametrize("method", ["nested", "algorithm3"])
def test_certify_bound_at_the_floor_is_vacuous(directory, method):
    with pytest.raises(SystemExit) as exit_info:
        run_command(certify, "custom", **BANDIT_FIELDS, method=method, radii="(0,9)", require=0)
    result = read_result(directory)
    assert exit_info.value.code == 3 and result["certificates"][-1]["lower"] is None
    assert get_statuses(result)[0] == "ok" and get_statuses(result)[-1] == "vacuous"
    with pytest.raises(InputError, match="nothing at radius 9"):
        deploy("out", radius=9)


def test_certify_unsupported_action_needs_a_reward_range(directory, capsys):
    """Action 0 has no data, and reward −100. At σ = 0.3 only an attack makes it likely."""
    save_dataset(
        "bandit.hdf5",
        make_bandit_dataset(optimal_fraction=2).replace(num_actions=2),
        overwrite=True,
    )
    fields = BANDIT_FIELDS | {"sigma": 0.3, "radii": "(0,0.4)"}
    run_command(certify, "custom", **fields)
    assert get_statuses(read_result(directory)) == ["ok", "needs_reward_range"]
    assert (
        "--config.reward_range=" in (output := read_output(capsys)) and "(estimate 0.97" in output
    )
    run_command(certify, "custom", **fields, reward_range="(-100,1)", overwrite=True)
    exact = 1 - 101 * stats.norm.cdf(-2)
    assert exact - 1 < read_result(directory)["certificates"][1]["lower"] < exact


@pytest.mark.parametrize("estimator", ["algorithm3", "fqe", "per_decision_is"])
def test_estimator_unsupported_action_needs_a_reward_range(estimator):
    dataset = make_bandit_dataset(optimal_fraction=2).replace(
        num_actions=2, behaviour_log_probability=np.zeros(4000)
    )
    options = {"discount": 0, "functions": library.Tabular.of(dataset)}
    options |= {"interval": "bernstein"} if estimator == "per_decision_is" else {}
    arguments = KEY, Smoothed(SIGN_POLICY, 0.5), dataset
    assert getattr(library, estimator)(*arguments, **options).status == Status.NEEDS_REWARD_RANGE


def test_certify_reports_sorted_deductions_with_advice(directory, capsys):
    run_command(certify, "custom", **BANDIT_FIELDS, radii="(0,0.5)")
    output, html = read_output(capsys), (directory / "out/report.html").read_text(encoding="utf-8")
    for text in (output, html):
        assert 0 < text.index("at radius 0.5, largest first") < text.index("The attack")
        assert text.index("The attack") < text.index("Outcomes missing from the dataset")
        assert "largest deduction, use a smaller radius" in text


def test_certify_time_limit_suggests_the_episode_return(capsys):
    dataset = make_bandit_dataset()
    ones = np.ones(4000)
    save_dataset(
        "limited.hdf5",
        make_dataset(ones, dataset.action, dataset.reward, 0 * ones, None, ones, time_limit=8),
    )
    run_command(certify, "custom", **BANDIT_FIELDS | {"dataset": "limited.hdf5"})
    assert "--config.horizon=8 --config.discount=1" in read_output(capsys)


def test_certify_equivalent_policies_compare_as_inconclusive(directory, capsys):
    save_argmax_policy("equivalent.onnx", [[0, 2]])
    save_argmax_policy("wrong.onnx", [[1, 0]])
    run_command(
        certify,
        "custom",
        **BANDIT_FIELDS | {"policy": "wrong.onnx,sign.onnx,equivalent.onnx"},
        radii=0,
    )
    equivalent, *others = read_result(directory)["comparisons"]
    assert equivalent["lower"] < 0 < equivalent["upper"] and equivalent["better"] is None
    for row in others:
        assert 0 < row["lower"] < 2 * stats.norm.cdf(1) - 1 < row["upper"]
        assert row["better"] == row["policies"][0] and row["policies"][1].endswith("wrong.onnx")
    assert "1 minus 2: cannot tell" in read_output(capsys)


@pytest.mark.parametrize("norm", ["l2", "linf"])
def test_certify_trusted_dimension_has_no_noise_or_attack(directory, norm):
    """The policy is optimal if the sum of its two inputs, which is 1 without noise, is positive."""
    states = np.tile(np.float32([3, -2]), (4000, 1))
    dataset = make_bandit_dataset().replace(observation=states, next_observation=states)
    save_dataset("bandit.hdf5", dataset, overwrite=True)
    save_argmax_policy("sign.onnx", [[0, 1], [0, 1]])
    run_command(
        certify, "custom", **BANDIT_FIELDS, sigma_per_dimension="(1,0)", radii=0.5, norm=norm
    )
    result = read_result(directory)
    assert 0 < stats.norm.cdf(0.5) - result["certificates"][0]["lower"] < 0.02
    assert result["noise_std"] == [1, 0] and "trusted dimensions (1)" in result["claim"]
    act = deploy("out")
    assert np.mean([act(states[0]) for _ in range(2000)]) == pytest.approx(0.8413, abs=0.04)


def test_nested_certificate_zero_sigma_is_trusted_only_when_declared():
    dataset = make_bandit_dataset()
    dataset = dataset.replace(
        observation=np.ones((4000, 2), "f"), next_observation=np.ones((4000, 2), "f")
    )
    policy = Smoothed(SIGN_POLICY, np.array([1.0, 0.0]))
    undeclared, declared = (
        library.nested_certificate(KEY, smoothed, dataset, 0.5, discount=0)
        for smoothed in (policy, policy.replace(trusted=(1,)))
    )
    assert [undeclared.status, declared.status] == [Status.NOT_SMOOTHED, Status.OK]
    for certificate in (declared, library.lift(declared.clean, 0.5)):
        assert "except in dimensions 1;" in certificate.claim


@pytest.mark.slow
def test_certify_saved_ensemble_needs_its_training_episodes(directory, capsys):
    run_command(train, "dynamics", dataset="bandit.hdf5", steps=300, out="model")
    assert "On held-out episodes" in read_output(capsys)
    run_command(certify, "custom", **BANDIT_FIELDS, dynamics="model", radii=0, rounds=2)
    result = read_result(directory)
    assert result["functions"] == "model" and not (directory / "out/dynamics").exists()
    assert 0.78 < result["certificates"][0]["lower"] < stats.norm.cdf(1)
    save_dataset("other.hdf5", make_bandit_dataset(seed=1))
    with pytest.raises(SystemExit, match="episodes that are missing"):
        run_command(
            certify,
            "custom",
            **BANDIT_FIELDS | {"dataset": "other.hdf5", "out": "new"},
            dynamics="model",
        )
