"""Smoke tests of the benchmarks. The measured times are not checked."""

import pytest

from experiments import benchmark
from experiments.benchmarks import loading
from tests.fixtures import ROOT, run_command


def test_loading_benchmark_reads_every_format(monkeypatch, capsys):
    monkeypatch.setattr(loading, "EPISODE_COUNT", 2)
    loading.run(benchmark.command.parse_arguments(["--config=loading", "--config.repeats=1"]))
    assert capsys.readouterr().out.count("first call") == 9


@pytest.mark.slow
def test_features_benchmark_times_function_and_command(monkeypatch, capsys):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    run_command(benchmark, "features", features="evaluate", sizes=1000)
    assert "GB; command" in capsys.readouterr().out
