import json

import gymnasium
import numpy as np
import pytest

from experiments import calibrate
from experiments.calibration import problems, spring, summary
from experiments.configs.calibration_grid import DATASETS
from experiments.reporting.deductions import MARGIN_KEYS
from offline_agents import load_dataset
from tests.fixtures import SHARED, needs_shared, run_command


def test_calibrate_quick_covers_exact_values_and_resumes(tmp_path, monkeypatch):
    run_command(calibrate, "quick", sigmas=0.4, out=tmp_path)
    result = json.loads((tmp_path / "result.json").read_bytes())
    rows = result["figures"]["calibration"]
    assert len(rows) == 2 and result["failure"] is None and (tmp_path / "calibration.png").exists()
    for row in rows:
        assert row["status"] == "ok" and row["truth"] - 0.1 < row["lower"] < row["truth"]
        assert row["estimate"] == pytest.approx(row["truth"], abs=0.03)
    monkeypatch.setattr("experiments.calibration.coverage.OfflineCertifier", pytest.fail)
    run_command(calibrate, "quick", sigmas=0.4, out=tmp_path, overwrite=True)
    assert json.loads((tmp_path / "result.json").read_bytes())["figures"] == result["figures"]


def test_calibration_halves_are_disjoint():
    sources = {
        half: {spec.source for spec in DATASETS.values() if spec.half == half}
        for half in ("development", "test")
    }
    assert all(sources.values()) and not sources["development"] & sources["test"]


def test_compute_value_matches_the_collected_episodes(monkeypatch):
    monkeypatch.setattr(problems, "EPISODE_LENGTH", 150)
    problem = problems.PROBLEMS["crash"]
    returns = 0.05 * problem.collect_dataset(4000, 0).episode_returns(problems.DISCOUNT)
    gain = problems.BEHAVIOUR_GAIN
    exact = problem.compute_value(gain, sigma=problems.BEHAVIOUR_NOISE / gain)
    assert returns.mean() == pytest.approx(exact, abs=3.5 * returns.std() / 4000**0.5)


@needs_shared
def test_spring_simulator_reproduces_the_public_dataset():
    dataset = load_dataset(SHARED / "samples/datasets/public/neorl2/dmsd.npz").get_rows(
        np.arange(40)
    )
    environment = gymnasium.make(spring.ENV_ID).unwrapped
    environment.reset(seed=0)
    environment._state = np.float64(dataset.observation[0])
    steps = [environment.step(np.asarray(action))[:2] for action in dataset.action]
    np.testing.assert_allclose([step[0] for step in steps], dataset.next_observation, atol=1e-4)
    np.testing.assert_allclose([step[1] for step in steps], dataset.reward, atol=1e-2)


def test_summarise_method_counts_violations_refusals_and_regret():
    shared = {"dataset": "a", "sigma": 0.1, "radius": 0, "random_play": 0, "is_own_agent": True}
    rows = [
        shared | {"truth": truth, "lower": lower, "estimate": truth, "status": status}
        for truth, lower, status in [
            (1, 1.1, "ok"),
            (2, 1.8, "ok"),
            (3, 2.4, "ok"),
            (4, 2.8, "ok"),
            (5, None, "vacuous"),
        ]
    ]
    rows[1]["diagnostics"] = dict.fromkeys(MARGIN_KEYS, 0.1) | {"drift": 0.3}
    result = summary.summarise_method(rows)
    assert result["margins"]["drift"] == pytest.approx({"needed_count": 1, "largest_cost": 15})
    assert result["margins"]["noise_cost"]["needed_count"] == 0
    assert (result["violation_count"], result["refusals"]) == (1, {"vacuous": 1})
    assert (result["largest_excess"], result["own_agent_score"][0]) == pytest.approx((0.1, 80))
    assert result["rankings"]["a"]["lower"] == pytest.approx({"correlation": 0, "regret": 0.25})
    assert result["rankings"]["a"]["estimate"] == pytest.approx({"correlation": 1, "regret": 0})
    assert "1 of 5 bounds" in summary.find_failure({"nested": result})
    assert summary.find_failure({"nested": summary.summarise_method(rows[1:])}) is None
