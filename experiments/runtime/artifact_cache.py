"""A disk cache of a study's artifacts, so that interrupted runs resume and figures share work."""

import dataclasses
import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from offline_agents import Dataset, load_dataset, save_dataset, train
from offline_agents.checkpoints.storage import Checkpoint, build_run_settings
from offline_agents.files import write_json
from offline_agents.progress import report_progress

Row = dict[str, Any]


def group_rows(rows: list[Row], get_label: Callable[[Row], str]) -> dict[str, list[Row]]:
    return {x: [row for row in rows if get_label(row) == x] for x in map(get_label, rows)}


@dataclasses.dataclass(frozen=True)
class ArtifactCache:
    """Names each artifact's file by a hash of `cache_key`, the inputs that determine it."""

    directory: Path

    def get_path(self, name: str, cache_key: Any, suffix: str = "") -> Path:
        text = json.dumps(cache_key, sort_keys=True)
        digest = hashlib.blake2b(text.encode(), digest_size=5).hexdigest()
        return self.directory / f"{name.replace(' ', '-')}-{digest}{suffix}"

    def load_or_measure(self, name: str, cache_key: Any, measure: Callable[[], Any]) -> Any:
        path = self.get_path(name, cache_key, ".json")
        if not path.exists():
            with report_progress(f"Measuring {name}"):
                write_json(path, measure(), overwrite=True)
        return json.loads(path.read_bytes())

    def load_or_collect(self, name: str, cache_key: Any, collect: Callable[[], Dataset]) -> Dataset:
        path = self.get_path(name, cache_key, ".hdf5")
        if not path.exists():
            save_dataset(path, collect(), overwrite=True)
        return load_dataset(path, at_time_limit="terminated")

    def load_or_train(
        self, name: str, learner: Any, dataset: Dataset, steps: int, seed: int, cache_key: Any = ()
    ) -> Checkpoint:
        """`cache_key` defaults to the run's settings."""
        path = self.get_path(name, cache_key or build_run_settings(learner, dataset, steps, seed))
        with report_progress(f"Training {name}", steps) as progress:
            return train(
                learner, dataset, path, steps=steps, seed=seed, reuse=True, progress=progress
            )
