"""Implements the command `experiments.reproduce`."""

import json
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from certify.result_file import RESULT_FILE
from experiments.configs.reproduce import GROUPS, is_defence_study
from experiments.reporting import plots
from experiments.runtime import console, outputs
from experiments.runtime.artifact_cache import ArtifactCache
from experiments.studies import defence_figures, interval_figures

FORMAT_VERSION = 1


def run(config: ConfigDict) -> dict[str, Any]:
    directory = Path(config.out or f"results/reproduce-{config.study}").expanduser()
    figures = GROUPS.get(config.study, (config.study,))
    files = RESULT_FILE, *(f"{name}.png" for name in figures)
    outputs.check_writable(directory, files, config.overwrite)
    cache = ArtifactCache(Path(config.work or directory / "work").expanduser())
    study = defence_figures if is_defence_study(config.study) else interval_figures
    outputs.check_writable(cache.directory, [], config.overwrite)
    console.print_status(f"Device: {console.describe_device()}. Cache: {cache.directory}.")
    rows_by_figure = study.measure_figures(config, cache, figures)
    result = {"format_version": FORMAT_VERSION, "figures": rows_by_figure}
    result = outputs.save_result(directory / RESULT_FILE, result, config)
    for name, rows in json.loads((directory / RESULT_FILE).read_bytes())["figures"].items():
        figure = study.plot_figure(name, rows)
        plots.save_figure(figure, directory / f"{name}.png", config.overwrite)
        print(study.render_table(name, rows), end="\n\n")
    print(f"Wrote {directory / RESULT_FILE}, and the figures beside it.")
    return result
