"""Each format's usual library reading one file on one thread, into a table or into the service's columns."""

import tarfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet as pq

from benchmarks.harness.workloads import Batch


def _objects(values: list[str] | list[bytes]) -> np.ndarray:
    return np.fromiter(values, object, len(values))


def parquet(path: Path) -> pa.Table:
    return pq.ParquetFile(path).read(use_threads=False)


def arrow(path: Path) -> pa.Table:
    """This only maps the file. Joining its batches into arrays then copies it once."""
    return pa.ipc.open_stream(pa.memory_map(str(path))).read_all()


def csv(path: Path) -> pa.Table:
    return pyarrow.csv.read_csv(path, pyarrow.csv.ReadOptions(use_threads=False))


def json_lines(path: Path) -> pa.Table:
    return pyarrow.json.read_json(path, pyarrow.json.ReadOptions(use_threads=False))


def text(path: Path) -> Iterator[Batch]:
    with open(path, encoding="utf-8", newline="\n") as file:
        yield {"text": _objects([line.removesuffix("\n") for line in file])}


def tar(path: Path) -> Iterator[Batch]:
    """With `tarfile`, as the webdataset package does."""
    samples: dict[str, dict[str, bytes]] = defaultdict(dict)
    with tarfile.open(path, "r:") as archive:
        for member in archive:
            key, _, suffix = member.name.partition(".")
            samples[key][suffix] = archive.extractfile(member).read()
    yield {
        "__key__": _objects(list(samples)),
        "cls": np.array([int(sample["cls"]) for sample in samples.values()]),
        "jpg": _objects([sample["jpg"] for sample in samples.values()]),
    }


def folder(path: Path) -> Iterator[Batch]:
    files = sorted(path.iterdir(), key=str)
    yield {"path": _objects(list(map(str, files))), "bytes": _objects(list(map(Path.read_bytes, files)))}


def npy(path: Path) -> Iterator[Batch]:
    yield {"data": np.load(path)}
