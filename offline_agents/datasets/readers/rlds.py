"""RLDS datasets, as tensorflow-datasets writes them.

Parsing whole records needs no TensorFlow, and is hundreds of times faster than decoding each step.
"""

import json
import os
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from offline_agents.datasets.readers.context import (
    DatasetArgs,
    ReaderContext,
    check_memory,
    get_natural_sort_key,
)
from offline_agents.datasets.readers.episodes import Episode, join_episodes
from offline_agents.errors import InputError, wrap_read_errors

INFO_FILE = "dataset_info.json"
STEP_FIELDS = ("observation", "action", "reward", "is_terminal")


def get_dataset_path(name: str) -> Path:
    """Returns the directory of the dataset NAME[/CONFIG][:VERSION]."""
    root = os.environ.get("TFDS_DATA_DIR", "~/tensorflow_datasets")
    return Path(root).expanduser() / name.replace(":", "/")


def _list_versions(path: Path) -> list[Path]:
    files = (file for depth in ("", "*/", "*/*/") for file in path.glob(depth + INFO_FILE))
    return sorted((file.parent for file in files), key=lambda x: get_natural_sort_key(str(x)))


def recognises(path: Path) -> bool:
    return path.is_dir() and bool(_list_versions(path))


def read(context: ReaderContext) -> DatasetArgs:
    from tensorflow_datasets.proto import tf_example_pb2

    *others, directory = _list_versions(context.path)
    if any(other.parent != directory.parent for other in others):
        names = f"{others[0].parent.name} and {directory.parent.name}"
        raise InputError(f"The directory holds both {names}. Pass one of them.")
    if context.last_step not in (None, "step", "final_observation"):
        raise InputError(f"last_step is {context.last_step!r}. Use 'step' or 'final_observation'.")
    with wrap_read_errors(f"{INFO_FILE} or features.json"):
        info = json.loads((directory / INFO_FILE).read_bytes())
        specs = _flatten_specs(json.loads((directory / "features.json").read_bytes()))
        splits = {split["name"]: split for split in info["splits"]}
    name = context.split or ("train" if len(splits) != 1 else next(iter(splits)))
    if name not in splits:
        raise InputError(f"There is no split {name!r}. Set split to one of {', '.join(splits)}.")
    check_memory(int(splits[name].get("numBytes", 0)))
    context.add_note(f"Reading the split {name} of version {directory.name}.")
    tensors = {key: spec for key, spec in specs.items() if _is_required(context, key)}

    episodes = []
    for location, record in _read_records(directory, info, splits[name]):
        with wrap_read_errors(location):
            stored = tf_example_pb2.Example.FromString(record).features.feature
            steps: dict[str, dict[str, np.ndarray]] = {part: {} for part in STEP_FIELDS}
            for key, tensor in tensors.items():
                _, part, *subpath = key.split("/")
                steps[part]["/".join(subpath)] = _decode_feature(key, stored[key], tensor)
            if missing := [part for part in STEP_FIELDS if not steps[part]]:
                raise InputError(f"The steps have no {missing[0]!r}, which RLDS requires.")
            observations = context.flatten_parts(steps["observation"], context.observation_keys)
            actions = context.flatten_parts(steps["action"], name="Actions")
            rewards, terminated = steps["reward"][""], bool(steps["is_terminal"][""][-1:].any())
            episodes.append(Episode(location, observations, actions, rewards, terminated))
    return join_episodes(context, _drop_padding_steps(context, episodes))


def _is_required(context: ReaderContext, key: str) -> bool:
    head, part, *subpath = *key.split("/", 2), ""
    keys = context.observation_keys if part == "observation" and subpath[0] else None
    is_selected = not keys or any(f"{subpath[0]}/".startswith(f"{name}/") for name in keys)
    return head == "steps" and part in STEP_FIELDS and is_selected


def _drop_padding_steps(context: ReaderContext, episodes: list[Episode]) -> Iterator[Episode]:
    """Drops each episode's last step if it holds only the final observation.

    The RLDS standard requires such a step, but not all datasets follow the standard.
    """
    rewarded_names = [x.name for x in episodes if x.terminated and x.rewards[-1:].any()]
    if rewarded_names and not context.last_step:
        raise InputError(
            f"{rewarded_names[0]} has a reward on its terminal step, which RLDS leaves unused. Set "
            "last_step to 'step' if the reward is real, or else to 'final_observation'."
        )
    has_real_last_steps = any(
        not x.terminated and (x.rewards[-1:].any() or x.actions[-1:].any()) for x in episodes
    )
    for episode in episodes:
        is_real = has_real_last_steps and not episode.terminated
        if context.last_step == "step" or (is_real and not context.last_step):
            yield episode
            continue
        observations = episode.observations
        # D4RL's converter writes zeros in place of the final observation.
        is_placeholder = episode.terminated and not observations[-1].any()
        yield episode._replace(
            observations=observations[: len(observations) - bool(is_placeholder)],
            actions=episode.actions[:-1],
            rewards=episode.rewards[:-1],
        )


def _flatten_specs(feature: dict[str, Any], key: str = "") -> dict[str, Any]:
    """Flattens a TFDS feature specification to a dict of tensor specifications by path."""
    if "featuresDict" in feature:
        parts = feature["featuresDict"]["features"].items()
        children = (_flatten_specs(part, f"{key}{name}/") for name, part in parts)
        return {path: tensor for child in children for path, tensor in child.items()}
    if "sequence" in feature and key == "steps/":
        return _flatten_specs(feature["sequence"]["feature"], key)
    label = {"dtype": "int64", "shape": {}} if "classLabel" in feature else None
    return {key[:-1]: feature.get("tensor", label)}


def _decode_feature(key: str, feature: Any, tensor: dict[str, Any] | None) -> np.ndarray:
    if tensor is None or tensor["dtype"] == "string":
        raise InputError(f"{key} is not numeric. Select other parts with observation_keys.")
    shape = map(int, tensor["shape"].get("dimensions", ()))
    encoding = tensor.get("encoding")
    if encoding in ("bytes", "zlib"):
        chunks = feature.bytes_list.value
        contents = b"".join(map(zlib.decompress, chunks) if encoding == "zlib" else chunks)
        values = np.frombuffer(contents, tensor["dtype"])
    else:
        stored = feature.float_list.value or feature.int64_list.value
        values = np.array(stored, np.float32 if "float" in tensor["dtype"] else np.int64)
    return values.reshape(-1, *shape)


def _read_records(
    directory: Path, info: dict[str, Any], split: dict[str, Any]
) -> Iterator[tuple[str, bytes]]:
    """Yields the location and the bytes of each record in `split`."""
    file_format = info.get("fileFormat", "tfrecord")
    lengths = split.get("shardLengths", [])
    if file_format not in _SHARD_READERS:
        raise InputError(f"The file format must be tfrecord or array_record; got {file_format}.")
    for index, expected_count in enumerate(map(int, lengths)):
        name = f"{info['name']}-{split['name']}.{file_format}-{index:05}-of-{len(lengths):05}"
        record_count = 0
        with wrap_read_errors(name):
            for record_count, record in enumerate(_SHARD_READERS[file_format](directory / name), 1):
                yield f"record {record_count - 1} of {name}", record
            if record_count != expected_count:
                raise ValueError(f"found {record_count} of {expected_count} records")


def _read_tfrecords(path: Path) -> Iterator[bytes]:
    """Yields the records of a TFRecord file. A checksum follows each length and each record."""
    import google_crc32c

    def read_verified(size: int) -> bytes:
        start, data, stored = file.tell(), file.read(size), file.read(4)
        crc = google_crc32c.value(data)
        if struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32) != stored:
            raise ValueError(f"the checksum fails at byte {start:,}")
        return data

    with path.open("rb") as file:
        while file.peek(1):
            yield read_verified(int.from_bytes(read_verified(8), "little"))


def _read_array_records(path: Path) -> list[bytes]:
    from array_record.python.array_record_module import ArrayRecordReader

    return ArrayRecordReader(str(path)).read_all()


_SHARD_READERS: dict[str, Any] = {"tfrecord": _read_tfrecords, "array_record": _read_array_records}
