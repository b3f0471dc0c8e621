"""Parquet tables."""

from pathlib import Path

from offline_agents.datasets.readers.context import DatasetArgs, ReaderContext, check_memory
from offline_agents.datasets.readers.tables import read_frame
from offline_agents.errors import wrap_read_errors


def recognises(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq")


def read(context: ReaderContext) -> DatasetArgs:
    import pyarrow.dataset

    with wrap_read_errors("the Parquet table"):
        stored = pyarrow.dataset.dataset(context.path, partitioning="hive")
        head = stored.head(100)
        check_memory(stored.count_rows() * head.nbytes / max(len(head), 1))
        frame = stored.to_table().flatten().to_pandas()
    return read_frame(context, frame)
