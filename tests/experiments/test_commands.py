import h5py
import jax
import numpy as np
import pytest
from onnx import TensorProto
from onnx.helper import make_node
from scipy import stats

from certify import Neural, Smoothed, deploy
from certify.dice.options import DiceOptions
from certify.importance.estimators import ImportanceOptions
from certify.nested.task import NestedOptions
from experiments import accuracy, certify, collect, describe, train
from experiments.frames import load_results
from experiments.reporting import text
from offline_agents import Environments, load_dataset, load_policy, rollout, save_dataset
from tests.fixtures import (
    BANDIT_FIELDS,
    KEY,
    SHARED,
    make_bandit_dataset,
    make_linear_dataset,
    needs_shared,
    read_result,
    run_command,
    run_python,
    save_argmax_policy,
    save_onnx,
)


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_dataset("bandit.hdf5", make_bandit_dataset())
    save_argmax_policy("sign.onnx", [[0, 1]])
    return tmp_path


def simulate_value(policy, sigma):
    environments = Environments("CartPole-v1", 64, time_limit=700)
    rollouts = rollout(KEY, Smoothed(policy, sigma), environments, episodes=400)
    values = 0.01 * rollouts.episode_returns(0.99)
    return values.mean() + 0.99**700 * np.mean(rollouts.episode_lengths() == 700)


def test_certify_cartpole_bound_is_below_the_simulated_value(directory):
    process = run_python("-m", "experiments.certify", "--config=cartpole", "--config.out=out")
    assert process.returncode == 0, process.stderr
    assert "With 95% confidence" in process.stdout and "cpu" in process.stderr
    result, truth = read_result(directory), simulate_value(load_policy("out/policy"), 0.1)
    assert result["clean"]["estimate"] == pytest.approx(truth, rel=0.03)
    assert result["log_value"] < result["certificates"][0]["lower"] < truth
    assert result["dataset"]["episodes"] < load_dataset("out/log.hdf5").num_episodes


@needs_shared
@pytest.mark.slow
def test_certify_external_policy_bound_is_below_the_simulated_value(directory):
    policy = SHARED / "policies/cartpole_dqn.onnx"
    run_command(collect, "cartpole", policy=policy, transitions="5e4", out="dataset.hdf5")
    run_command(
        certify, "custom", dataset="dataset.hdf5", policy=policy, method="algorithm2", out="out"
    )
    clean, truth = read_result(directory)["clean"], simulate_value(load_policy(policy), 0.1)
    assert clean["estimate"] == pytest.approx(truth, rel=0.03)
    assert 0.85 * truth < clean["lower"] < truth


@pytest.mark.parametrize("method", ["nested", "algorithm2", "algorithm3"])
def test_certify_bandit_files_gives_tight_bounds(directory, capsys, method):
    run_command(certify, "custom", **BANDIT_FIELDS, method=method, radii="(0,0.5,1)")
    result = read_result(directory)
    assert (result["method"], result["dataset"]) == (method, make_bandit_dataset().summary())
    for row, exact in zip(result["certificates"], [0.841345, 0.691462, 0.5], strict=True):
        assert row["status"] == "ok" and exact - 0.03 < row["lower"] < exact
    assert result["log_value"] == pytest.approx(0.5, abs=0.03)
    assert result["claim"] in " ".join(capsys.readouterr().out.split())
    assert "read from the dataset" in " ".join(result["assumptions"])
    assert (directory / "out/bounds.png").read_bytes().startswith(b"\x89PNG")


def test_certify_std_unit_scales_sigma_and_radii(directory):
    """The observation is ±10, and the optimal action is its sign."""
    signs = np.resize([10.0, -10.0], (4000, 1)).astype(np.float32)
    dataset = make_bandit_dataset()
    rewards = (dataset.action == (signs[:, 0] > 0)).astype(np.float32)
    save_dataset(
        "signs.hdf5", dataset.replace(observation=signs, next_observation=signs, reward=rewards)
    )
    run_command(
        certify, "custom", **BANDIT_FIELDS | {"dataset": "signs.hdf5"}, sigma_unit="std", radii=0.5
    )
    result = read_result(directory)
    assert result["noise_std"] == [10]
    assert 0 < stats.norm.cdf(0.5) - result["certificates"][0]["lower"] < 0.02


@pytest.mark.parametrize(
    ("fields", "statuses"),
    [
        ({"method": "coindice"}, ["ok", "not_smoothed"]),
        ({"functions": "linear", "method": "algorithm3"}, ["estimate_only"] * 2),
        pytest.param(
            {"functions": "neural", "fit_steps": 2}, ["unsettled"] * 2, marks=pytest.mark.slow
        ),
    ],
)
def test_certify_withheld_bound_is_null_with_a_reason(directory, capsys, fields, statuses):
    run_command(certify, "custom", **BANDIT_FIELDS, radii="(0,0.5)", **fields)
    rows = read_result(directory)["certificates"]
    assert [row["status"] for row in rows] == statuses and rows[1]["lower"] is None
    assert rows[1]["reason"] in " ".join(capsys.readouterr().out.split())


@pytest.mark.slow
def test_accuracy_compares_with_the_simulator(capsys):
    """Always going left never reaches the lake's goal."""
    save_argmax_policy("left.onnx", np.tile([1, 0, 0, 0], (16, 1)))
    fields = {
        "collect.env": "FrozenLake-v1",
        "sigma": 0.01,
        "sizes": 2000,
        "simulated_episodes": 20,
    }
    run_command(accuracy, "custom", policy="left.onnx", **fields)
    output = capsys.readouterr().out
    assert "Simulated value 0 " in output and output.count("interval [0, ") == 2


def test_certify_without_held_out_episodes_exits(directory):
    run_command(train, "bcq", dataset="bandit.hdf5", steps=10, out="agent")
    with pytest.raises(SystemExit, match="trained on every episode"):
        run_command(certify, "custom", **BANDIT_FIELDS | {"policy": "agent"})


def test_parse_arguments_flags_override_config_file_and_defaults(directory):
    (directory / "config.py").write_text(
        "import ml_collections\n"
        "def get_config(size='1'):\n"
        "    return ml_collections.ConfigDict({'sigma': int(size), 'draws': 4, 'radii': [0, 1]})\n"
    )
    config = certify.command.parse_arguments(["--config", "config.py:3", "--config.draws", "9"])
    assert (config.sigma, config.draws, config.radii, config.discount) == (3, 9, (0, 1), 0.99)
    (directory / "config.py").write_text("def get_config(): return {'sigmas': 1}")
    with pytest.raises(SystemExit, match="Did you mean --config.sigma"):
        run_command(certify, "config.py")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"dataset": "absent.hdf5"}, "no dataset file at absent.hdf5"),
        ({"policy": "absent.onnx"}, "no policy at absent.onnx"),
        ({"dataset": "nan.hdf5"}, "'rewards' has NaN or infinite values.*row 3"),
        ({"dataset": "short.hdf5"}, "6 episode.*too few"),
        ({"dataset": "sign.onnx"}, "Cannot read the HDF5 file"),
        ({"dataset": "linear.hdf5"}, "incompatible with the dataset.*discrete"),
        ({"policy": "wide.onnx"}, "incompatible with the dataset.*3 values"),
        ({"policy": "real.onnx"}, "incompatible with the dataset.*continuous"),
        ({"policy": "."}, "Cannot read the checkpoint"),
        ({"sigma": 0, "radii": "(0,0.1)"}, "sigma above 0"),
        ({"sigma": -1, "radii": "(0.1,)"}, "sigma above 0"),
        ({"dataset": "copies.hdf5", "policy": "real.onnx"}, "200 of the dataset's .* exact copies"),
        ({"sigma": 1e-7}, "round its noise away"),
        ({"sigma": "nan"}, "finite number"),
        ({"sigmaa": 1}, "Did you mean --config.sigma"),
        ({"sigma_unit": "std"}, "constant in the dataset"),
        ({"radii": "(0,-1)"}, "non-negative"),
        ({"radii": "small"}, "finite numbers"),
        ({"method": "dice"}, "one of nested"),
        ({"method": "nested,weighted_is"}, "behaviour's probability"),
        ({"method": "nested,fqe", "horizon": 5}, "does not apply to the method fqe"),
        ({"confidence": 95}, "such as 0.95"),
        ({"discount": 1}, "below 1"),
        ({"draws": 2.5}, "an integer"),
        ({"reward_range": "(0.5,1)"}, "outside reward_range"),
        ({"can_terminate": False}, "dataset has 4,000 terminations"),
        ({"out": "sign.onnx/out"}, "Cannot write"),
    ],
)
def test_certify_invalid_input_exits_with_a_short_error(directory, fields, message):
    save_dataset("short.hdf5", make_bandit_dataset(6))
    save_dataset("linear.hdf5", make_linear_dataset())
    save_dataset(
        "copies.hdf5", jax.tree.map(lambda x: np.concatenate([x, x]), make_linear_dataset())
    )
    save_dataset("nan.hdf5", make_bandit_dataset())
    with h5py.File("nan.hdf5", "a") as file:
        file["rewards"][3] = np.inf
    save_argmax_policy("wide.onnx", np.ones((3, 2)))
    save_onnx("real.onnx", [make_node("Cast", ["x"], ["y"], to=TensorProto.FLOAT)], {}, [1, 1])
    with pytest.raises(SystemExit, match=message) as exit_info:
        run_command(certify, "custom", **BANDIT_FIELDS | fields)
    assert len(str(exit_info.value)) < 300 and not (directory / "out").exists()


@pytest.mark.parametrize(
    ("module", "preset", "fields", "message"),
    [
        (certify, "cartpol", {}, "presets are custom, cartpole"),
        (certify, "custom", {}, "No dataset"),
        (certify, "hopper", {"sigma_per_dimension": "(1,2)"}, "has 2 values; expected 11"),
        (collect, "custom", {"env": "Nowhere-v0"}, "cannot make"),
        (collect, "halfcheetah", {"policy": "sign.onnx"}, "incompatible with HalfCheetah"),
        (collect, "cartpole", {"out": "bandit.hdf5"}, "already exists"),
        (train, "bcq", {"dataset": "bandit.hdf5", "agent.hidden": "(0,)"}, "positive integers"),
    ],
)
def test_command_invalid_input_exits(module, preset, fields, message):
    with pytest.raises(SystemExit, match=message):
        run_command(module, preset, **fields)


def test_certify_existing_result_needs_overwrite(directory):
    (directory / "out").mkdir()
    (directory / "out/result.json").write_text('"earlier"')
    with pytest.raises(SystemExit, match="already exists"):
        run_command(certify, "custom", **BANDIT_FIELDS)
    assert read_result(directory) == "earlier"
    run_command(certify, "custom", **BANDIT_FIELDS, overwrite=True)
    assert read_result(directory)["method"] == "nested"


def test_config_defaults_match_the_estimator_defaults():
    config = certify.command.parse_arguments(["--config=custom"])
    for options in (NestedOptions(), DiceOptions(), ImportanceOptions(), Neural()):
        shared = vars(options).keys() & set(config) - {"functions", "draws"}
        assert shared and all(config[name] == getattr(options, name) for name in shared)


def test_certify_config_error_exits_without_importing_jax():
    process = run_python("-X", "importtime", "-m", "experiments.certify", "--config=custom")
    assert process.returncode == 1 and "Error: No dataset" in process.stderr
    assert "Traceback" not in process.stderr and "jaxlib" not in process.stderr


def test_help_non_ascii_value_prints_on_an_ascii_terminal(directory, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    (directory / "config.py").write_text(
        "def get_config(): return {'out': 'café'}", encoding="utf-8"
    )
    assert "caf" in run_python("-m", "experiments.certify", "--config=config.py", "--help").stdout


def test_format_lower_bound_rounds_down():
    assert [text.format_lower_bound(x) for x in (0.99999, -0.12341)] == ["0.9999", "-0.1235"]


def test_certify_several_methods_reports_second_opinions(directory, capsys):
    dataset = make_bandit_dataset()
    save_dataset(
        "known.hdf5", dataset.replace(behaviour_log_probability=np.log(0 * dataset.reward + 0.5))
    )
    fields = BANDIT_FIELDS | {"dataset": "known.hdf5", "radii": "(0,0.5,1)"}
    run_command(certify, "custom", **fields, method="dualdice,nested,fqe,doubly_robust")
    result, output = read_result(directory), capsys.readouterr().out
    runs = [result, *result["second_opinions"]]
    assert [run["method"] for run in runs] == ["dualdice", "nested", "fqe", "doubly_robust"]
    assert all(run["clean"]["estimate"] == pytest.approx(0.8413, abs=0.005) for run in runs)
    ratios = np.array([0.1587, 0.8413])
    assert result["effective_episodes"] == pytest.approx(2000 / (ratios @ ratios), rel=0.03)
    assert "doubly_robust (estimate only)" in output and runs[3]["certificates"][0]["lower"] is None


def test_certify_linear_rewards_gives_only_an_estimate(directory, capsys):
    run_command(certify, "custom", **BANDIT_FIELDS, rewards="linear", method="algorithm3")
    assert {row["status"] for row in read_result(directory)["certificates"]} == {"estimate_only"}
    assert "bound nothing about the true ones" in " ".join(capsys.readouterr().out.split())


def test_certify_csv_and_adapted_policy_gives_report_frame_and_agent(directory):
    """The observation is 11, which the policy's normalisation maps to 1."""
    actions, name = np.asarray(make_bandit_dataset().action), "<img src=x>.csv"
    rows = [f"11;{action};{action};ja" for action in actions]
    (directory / name).write_text(
        "\n".join(["<b>sensor;Action;gain;done", *rows]).replace("ja", "1")
    )
    fields = {"dataset": name, "columns": "{'rewards': 'gain'}", "endings": "terminated"}
    fields |= {"observation_mean": 10, "observation_std": 1, "radii": "(0,0.5,1)"}
    run_command(certify, "custom", **BANDIT_FIELDS | fields)
    result, html = (
        read_result(directory),
        (directory / "out/report.html").read_text(encoding="utf-8"),
    )
    assert result["certificates"][1]["lower"] == pytest.approx(0.68, abs=0.012)
    assert "&lt;img src=x&gt;.csv" in html and "&lt;b&gt;sensor" in html and "<b>" not in html
    assert all(text in html for text in (result["claim"], result["log_hash"], "data:image/png"))
    assert load_results("out").lower.tolist() == [row["lower"] for row in result["certificates"]]
    assert deploy("out")(np.zeros(1)) == 0


def test_certify_subsampled_dataset_keeps_the_minimum_reward(directory):
    dataset = make_bandit_dataset(40_000)
    save_dataset("large.hdf5", dataset.replace(reward=dataset.reward.at[5].set(-7)))
    run_command(
        certify, "custom", **BANDIT_FIELDS | {"dataset": "large.hdf5"}, max_transitions=4000
    )
    result = read_result(directory)
    assert result["dataset"]["episodes"] == 4000 and result["value_range"][0] == -7


def test_certify_custom_start_states_change_the_bound(directory):
    """Episodes start at 1 and −1 equally often, and action 1 has reward 1 in both states."""
    signs = np.resize(np.float32([1, -1]), (4000, 1))
    save_dataset(
        "signs.hdf5", make_bandit_dataset().replace(observation=signs, next_observation=signs)
    )
    np.save("starts.npy", [[-1.0]])
    run_command(
        certify,
        "custom",
        **BANDIT_FIELDS | {"dataset": "signs.hdf5"},
        start_states="starts.npy",
        radii=0,
    )
    assert 0.13 < read_result(directory)["certificates"][0]["lower"] < stats.norm.cdf(-1)


def test_describe_prints_counts_and_coverage(capsys):
    save_dataset("narrow.hdf5", make_bandit_dataset(optimal_fraction=2).replace(num_actions=2))
    config = describe.command.parse_arguments(
        ["--config.dataset=narrow.hdf5", "--config.policy=sign.onnx", "--config.sigma=1"]
    )
    result = describe.run(config)
    assert result["coverage"]["unsupported_share"] == pytest.approx(stats.norm.cdf(-1), abs=0.02)
    assert "4,000" in (output := capsys.readouterr().out) and "Nothing can be" in output
