"""Smoke tests of each study at a small size. The findings are not checked."""

import pytest

from experiments import reproduce
from experiments.configs.reproduce import GROUPS
from experiments.studies import defence_figures
from offline_agents.behaviour import catalogue
from tests.fixtures import read_result, run_command

pytestmark = pytest.mark.usefixtures("without_model_check")


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for task in ("cartpole", "hopper"):
        monkeypatch.setitem(catalogue.DATASET_SIZES, task, 3000)
    return tmp_path


def parametrize_excluded(*slow_figures):
    """Runs a test without `slow_figures`, which compile their own programs, then with them."""
    return pytest.mark.parametrize(
        "excluded", [slow_figures, pytest.param((), marks=pytest.mark.slow)]
    )


def exclude_figures(monkeypatch, group, figures):
    monkeypatch.setitem(GROUPS, group, [name for name in GROUPS[group] if name not in figures])


@pytest.mark.slow
@parametrize_excluded("figure3", "targets", "cost", "adversarial")
def test_reproduce_paper_plots_every_figure_and_resumes(directory, capsys, monkeypatch, excluded):
    exclude_figures(monkeypatch, "paper", excluded)
    sizes = {"sizes": 8000, "agent_steps": 20, "fit_steps": 20, "networks": 2, "draws": 3}
    fields = sizes | {
        "tasks": "cartpole",
        "episodes": 10,
        "confidences": "(0.8,0.95)",
        "out": "out",
    }
    run_command(reproduce, "paper", **fields)
    figures = read_result(directory)["figures"]
    assert all(
        figures[name] and (directory / f"out/{name}.png").exists() for name in GROUPS["paper"]
    )
    assert {row["series"] for row in figures["figure1"]} == {"CROP", "CoinDICE", "nested"}
    for row in figures["figure1"]:  # so short a fit must be withheld
        assert row["covered"] is (True if row["series"] == "CROP" else None)
    assert any("not a certificate" in row["series"] for row in figures["percentile"])
    assert excluded or {row["target"] for row in figures["adversarial"]} == {"bcq", "bcq+pgd"}
    capsys.readouterr()
    run_command(reproduce, "figure5", **fields, overwrite=True)
    assert "Measuring" not in capsys.readouterr().err
    assert read_result(directory)["figures"]["figure5"] == figures["figure5"]


@parametrize_excluded("pgd", "ablation", "smoothing")
@pytest.mark.slow
def test_reproduce_dmbp_plots_every_figure(directory, monkeypatch, excluded):
    exclude_figures(monkeypatch, "dmbp", excluded)
    sizes = {"episodes": 2, "episode_steps": 10, "agent_steps": 2, "denoiser_steps": 2}
    sizes |= {"fit_steps": 2, "certified_episodes": 4, "certified_transitions": 1500, "sigmas": 0.2}
    run_command(
        reproduce,
        "dmbp",
        **sizes,
        logs="hopper-expert",
        agents="td3_bc",
        defences="denoiser",
        out="out",
    )
    figures = read_result(directory)["figures"]
    assert all(
        figures[name] and (directory / f"out/{name}.png").exists() for name in GROUPS["dmbp"]
    )
    assert len(figures["masking"]) == 2 * (11 + 5)
    undefended = [row["error"] for row in figures["gaussian"] if row["defence"] == "none"]
    assert undefended == pytest.approx([undefended[0], 2 * undefended[0], 0], rel=0.01)
    masked = defence_figures.summarise_defences(figures["masking"])
    assert masked["denoiser"]["error"] < masked["none"]["error"]


@pytest.mark.slow
def test_reproduce_figure1_with_a_converged_fit_covers_the_truth(directory):
    sizes = {"sizes": 20_000, "agent_steps": 20, "fit_steps": 3001, "networks": 3, "draws": 3}
    fields = {"tasks": "cartpole", "episodes": 100, "confidences": 0.95, "out": "out"}
    run_command(reproduce, "figure1", **sizes, **fields)
    rows = {row["series"]: row for row in read_result(directory)["figures"]["figure1"]}
    for series in ("CoinDICE", "nested"):
        assert rows[series]["status"] == "ok" and rows[series]["covered"]
        assert rows[series]["length"] < rows["CROP"]["length"]
