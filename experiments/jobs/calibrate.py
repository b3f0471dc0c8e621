"""Implements the command `experiments.calibrate`."""

from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from certify.result_file import RESULT_FILE
from experiments.calibration import summary
from experiments.calibration.artifacts import Artifacts
from experiments.calibration.coverage import measure_dataset, select_cases
from experiments.configs.calibration_grid import DATASETS
from experiments.reporting import plots
from experiments.runtime import console, outputs
from experiments.runtime.artifact_cache import ArtifactCache, group_rows
from experiments.runtime.compilation_cache import clear_caches_between
from offline_agents import InputError

FORMAT_VERSION = 1
PLOT_FILE = "calibration.png"
PUBLIC_DATASET = "spring-public"


def run(config: ConfigDict) -> dict[str, Any]:
    directory = outputs.choose_directory(config, "calibrate", RESULT_FILE, PLOT_FILE)
    cache = ArtifactCache(Path(config.work).expanduser() if config.work else directory / "work")
    artifacts = Artifacts(config, cache)
    names = config.datasets.split(",")
    if PUBLIC_DATASET in names and config.spring_dataset:
        artifacts.load_source(PUBLIC_DATASET)  # so that an invalid file fails early
    elif PUBLIC_DATASET in names:
        console.print_status(f"Skipping {PUBLIC_DATASET}. To include it, set spring_dataset.")
        names.remove(PUBLIC_DATASET)
    specs = [DATASETS[name] for name in names if select_cases(artifacts, DATASETS[name])]
    if not specs:
        raise InputError("No case is selected. Change datasets, sigmas or own_policy_only.")
    jobs = clear_caches_between(specs, interval=2)
    rows = [row for spec in jobs for row in measure_dataset(artifacts, spec)]
    by_method = group_rows(rows, lambda row: row["method"])
    summaries = {method: summary.summarise_method(group) for method, group in by_method.items()}
    result = {
        "format_version": FORMAT_VERSION,
        "summaries": summaries,
        "figures": {"calibration": rows},
        "failure": summary.find_failure(summaries),
    }
    result = outputs.save_result(directory / RESULT_FILE, result, config)
    plots.save_figure(summary.plot_bounds(rows), directory / PLOT_FILE, config.overwrite)
    print(f"\n{summary.render_summaries(summaries)}\n")
    print(f"Wrote {RESULT_FILE} and {PLOT_FILE} to {directory}.")
    return result
