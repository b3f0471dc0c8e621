import gymnasium
import jax
import numpy as np
import pytest
from onnx.helper import make_node
from scipy import stats

from certify import deploy
from experiments import audit, certify
from experiments.certification import ranking
from experiments.configs.certify import get_config
from experiments.jobs.audit import summarise_audit
from experiments.runtime import compilation_cache
from offline_agents import InputError, save_dataset
from tests.fixtures import (
    BANDIT_FIELDS,
    make_bandit_dataset,
    make_cliff_dataset,
    read_result,
    run_command,
    save_argmax_policy,
    save_onnx,
)


class Cliff(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 2, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.ones(1, "f"), {}

    def step(self, action):
        return np.ones(1, "f"), float(action), action == 0, False, {}


gymnasium.register("Cliff-v0", Cliff, max_episode_steps=100)
CLIFF_FIELDS = {"policy": "sign.onnx", "env": "Cliff-v0", "sigma": 1, "discount": 0.9, "out": "out"}


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_dataset("bandit.hdf5", make_bandit_dataset())
    save_argmax_policy("sign.onnx", [[0, 1]])
    save_argmax_policy("wrong.onnx", [[1, 0]])
    return tmp_path


def get_lower_bounds(rows):
    return np.array([row["lower"] for row in rows])


def test_certify_several_sigmas_and_policies_deploys_the_best(directory, capsys, monkeypatch):
    fields = BANDIT_FIELDS | {"radii": "(0,0.5,1.5)"}
    run_command(
        certify, "custom", **fields | {"sigma": "(0.5,2)", "policy": "wrong.onnx,sign.onnx"}
    )
    result = read_result(directory)
    assert [row["policy"] for row in result["ranking"]] == [
        str(directory / "sign.onnx"),
        str(directory / "wrong.onnx"),
    ]
    assert [row["sigma"] for row in result["certificates"]] == [0.5, 0.5, 2]
    exact = stats.norm.cdf([2, 1, -0.25])
    assert (get_lower_bounds(result["certificates"]) < exact).all()
    assert get_lower_bounds(result["certificates"]) == pytest.approx(exact, abs=0.02)
    assert "split over the 4 choices" in capsys.readouterr().out

    run_command(
        certify, "custom", **fields | {"sigma": 2, "confidence": 1 - 0.05 / 4, "out": "single/out"}
    )
    assert read_result(directory / "single")["certificates"][2] == result["certificates"][2]

    monkeypatch.chdir(directory / "single")
    for radius, sigma in [(0.3, 0.5), (None, 2)]:
        act = deploy(directory / "out", radius=radius)
        assert np.mean([act([1.0]) for _ in range(2000)]) == pytest.approx(
            stats.norm.cdf(1 / sigma), abs=0.06
        )
    with pytest.raises(InputError, match="nothing at radius 2"):
        deploy(directory / "out", radius=2)
    with pytest.raises(InputError, match="not the policy that was certified"):
        deploy(directory / "out", policy=directory / "wrong.onnx")
    saved = directory / "out/result.json"
    saved.write_text(saved.read_text().replace('"radius": 0.5', '"radius": "0.5"'))
    with pytest.raises(InputError, match="not a certification"):
        deploy(saved)


def test_assemble_result_uses_one_sigma_for_each_radius():
    def make_run(sigma, mean, survival):
        rows = [[{"radius": 0.0, "lower": lower}] for lower in (mean, survival)]
        noise = {"sigma": sigma, "noise_std": [sigma], "policy": None}
        return noise | {"certificates": rows[0], "others": {"survival 1": rows[1]}}

    result = ranking.assemble_result(
        get_config(), [[make_run(0.3, 0.9, 0.0), make_run(3, 0.6, 0.4)]]
    )
    assert result["others"]["survival 1"][0] == {
        "radius": 0,
        "lower": 0,
        "sigma": 0.3,
        "noise_std": [0.3],
    }


def test_deploy_online_result_matches_the_simulated_agent(directory):
    def save_policy(*operator):
        nodes = [make_node("MatMul", ["x", "w"], ["z"]), make_node(*operator, ["z"], ["y"])]
        save_onnx("unbounded.onnx", nodes, {"w": np.full((3, 1), 100, "f")}, [1, 3])

    save_policy("Identity")
    fields = {"env": "Pendulum-v1", "policy": "unbounded.onnx", "episodes": 64, "horizon": 5}
    run_command(certify, "custom", **fields, method="crop_mean", out="out")
    assert "a discounted return of at least" in read_result(directory)["claim"]
    assert deploy("out")([1, 1, 1]) == [2]
    save_policy("Neg")
    with pytest.raises(InputError, match="not the policy that was certified"):
        deploy("out")


def test_certify_unmet_requirement_exits_with_3(directory, capsys):
    with pytest.raises(SystemExit) as exit_info:
        run_command(certify, "custom", **BANDIT_FIELDS, radii=0.8, require=0.69)
    assert exit_info.value.code == 3 and "not certified at radius 0.8" in capsys.readouterr().err
    assert read_result(directory)["requirement"]["largest_radius"] == 0.4
    run_command(certify, "custom", **BANDIT_FIELDS, radii=0.4, require=0.69, overwrite=True)
    assert "is certified is 0.4" in " ".join(capsys.readouterr().out.split())


def test_certify_quantiles_and_survival_match_exact_values(directory, capsys):
    save_dataset("cliff.hdf5", make_cliff_dataset())
    fields = {"dataset": "cliff.hdf5", "discount": 1, "horizon": 8, "radii": "(0,0.5)"}
    run_command(certify, "custom", **BANDIT_FIELDS | fields, quantiles=0.55, survival=4)
    others = read_result(directory)["others"]
    assert get_lower_bounds(others["quantile 0.55"]).tolist() == [4, 2]
    assert get_lower_bounds(others["survival 4"]) == pytest.approx(
        stats.norm.cdf([1, 0.5]) ** 4, abs=0.03
    )
    assert "per episode" in capsys.readouterr().out and "cvar 0.55" in others


@pytest.mark.parametrize(
    "method", ["policy_smoothing", "crop_mean", "crop_percentile", "crop_action", "crop_tree"]
)
def test_certify_online_method_gives_valid_bounds(directory, method):
    run_command(certify, "custom", **CLIFF_FIELDS, method=method, radii="(0,0.01,3)")
    clean, small, large = (row["lower"] for row in read_result(directory)["certificates"])
    assert clean >= small > 0.15 and (large or 0) < 0.00232  # the optimal attack's value
    assert clean < 0.346532 or method not in ("policy_smoothing", "crop_mean")


def test_audit_finds_the_optimal_attack_and_no_violation(directory, capsys):
    sizes = {"collect.transitions": 3000, "attack_episodes": 2000, "attacker_steps": 30_000}
    run_command(audit, "custom", **CLIFF_FIELDS, **sizes, radii="(0,0.5)", logs=2)
    result = read_result(directory)
    for name in ("pgd_q", "learned"):
        assert result["attacks"][name][1]["value"] == pytest.approx(0.183080, abs=0.02)
    assert result["attacks"]["random"][1]["value"] > 0.25
    assert result["baselines"]["policy_smoothing"][1] < result["certificate"][1] < 0.183080
    assert result["broken_logs"] == [0, 0] and "No attack broke" in capsys.readouterr().out
    assert result["logs"][0]["dataset"] != result["logs"][1]["dataset"]
    assert (directory / "out/audit.png").exists()


@pytest.mark.slow
def test_audit_model_critic_finds_the_optimal_attack(directory):
    sizes = {"collect.transitions": 3000, "attack_episodes": 2000, "fit_steps": 300, "rounds": 3}
    run_command(
        audit,
        "custom",
        **CLIFF_FIELDS,
        **sizes,
        functions="model",
        radii="(0,0.5)",
        attacks="pgd_q",
    )
    result = read_result(directory)
    assert result["attacks"]["pgd_q"][1]["value"] == pytest.approx(0.183080, abs=0.02)
    assert 0.12 < result["certificate"][1] < 0.183080


@pytest.mark.parametrize(("interval", "expected_count"), [(1, 2), (4, 1)])
def test_certify_releases_compiled_programs_between_policies(monkeypatch, interval, expected_count):
    """A program that was compiled before the run is traced again only if it was released."""
    traces = []
    probe = jax.jit(lambda: traces.append(True))
    probe()
    monkeypatch.setattr(compilation_cache, "CLEAR_INTERVAL", interval)
    save_argmax_policy("other.onnx", [[0, 2]])
    fields = CLIFF_FIELDS | {
        "policy": "sign.onnx,other.onnx",
        "method": "crop_mean",
        "out": "ranked",
    }
    run_command(certify, "custom", **fields)
    probe()
    assert len(traces) == expected_count


@pytest.mark.parametrize(
    ("bounds", "should_fail"),
    [
        ([0.52], False),
        ([0.54], True),
        ([0.54] + [0.4] * 19, False),
        ([0.54] * 5 + [None] * 15, True),
    ],
)
def test_summarise_audit_fails_on_too_many_violations(bounds, should_fail):
    result = {
        "method": "nested",
        "radii": [0.1],
        "logs": [{"certificates": [{"lower": lower}]} for lower in bounds],
        "attacks": {
            "weak": [{"value": 0.9, "error": 0.01}],
            "strong": [{"value": 0.5, "error": 0.01}],
        },
        "random_play": {"value": 0.1},
        "baselines": {},
    }
    summary = summarise_audit(result, 0.95)
    assert len(bounds) > 1 or bool(summarise_audit(result, 0.8)["failure"]) == should_fail
    assert bool(summary["failure"]) == should_fail and summary["coverage"][0] < 1


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"divergence": "chi2"}, "does not apply to the method nested"),
        ({"method": "algorithm3", "horizon": 5}, "does not apply to the method algorithm3"),
        ({"method": "crop_mean"}, "No env is given"),
        ({"sigma": "(0.1,'a')"}, "a finite number, or several"),
        ({"sigma_per_dimension": "(1,2)"}, "has 2 values; expected 1"),
        ({"quantiles": 50}, "between 0 and 1"),
        ({"policy": "sign.onnx,absent.onnx"}, "no policy at absent.onnx"),
    ],
)
def test_certify_invalid_option_exits_without_output(directory, fields, message):
    with pytest.raises(SystemExit, match=message):
        run_command(certify, "custom", **BANDIT_FIELDS | fields)
    assert not (directory / "out").exists()
