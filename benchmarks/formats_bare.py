"""Each format's usual library reading one file into memory on one thread. Every function returns the rows."""

import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet as pq


def parquet(path: Path) -> int:
    return len(pq.ParquetFile(path).read(use_threads=False))


def arrow(path: Path) -> int:
    with pa.OSFile(str(path)) as file:  # mapping it would read nothing
        return sum(map(len, pa.ipc.open_stream(file)))


def csv(path: Path) -> int:
    return len(pyarrow.csv.read_csv(path, pyarrow.csv.ReadOptions(use_threads=False)))


def json_lines(path: Path) -> int:
    return len(pyarrow.json.read_json(path, pyarrow.json.ReadOptions(use_threads=False)))


def text(path: Path) -> int:
    with open(path, encoding="utf-8") as file:
        return len(file.readlines())


def tar(path: Path) -> int:
    """What the webdataset package does, before it groups the members."""
    with tarfile.open(path, "r|") as archive:
        return sum(bool(archive.extractfile(member).read()) for member in archive) // 2


def folder(path: Path) -> int:
    return sum(bool(file.read_bytes()) for file in path.iterdir())


def npy(path: Path) -> int:
    return len(np.load(path))
