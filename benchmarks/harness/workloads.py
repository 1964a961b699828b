"""What each workload delivers. Every peer's environment imports this, so it needs only NumPy."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

Batch = dict[str, np.ndarray[Any, Any]]

CORES = len(os.sched_getaffinity(0))
DEFAULT_CACHE = Path.home() / ".cache" / "dataset-service" / "benchmarks"

IMAGE_SIDE = 224
IMAGE_SHAPE = (IMAGE_SIDE, IMAGE_SIDE, 3)
CROP_AREA = (0.08, 1.0)
CROP_ASPECT = (3 / 4, 4 / 3)
SEQUENCE_LENGTH = 2048
DENSE_COLUMNS = tuple(f"dense_{index}" for index in range(13))
ID_COLUMNS = tuple(f"id_{index}" for index in range(26))
HASH_BUCKETS = 1_000_000
EPOCH_ROWS = 4096


@dataclass(frozen=True)
class Workload:
    name: str
    batch_size: int
    columns: dict[str, tuple[str, tuple[int, ...]]]
    """The dtype and the shape of one row, for each column that a contender must deliver."""
    unit: str
    units_per_batch: float

    def check(self, batch: Batch) -> None:
        """Refuse a batch that is not the full one that the rates assume."""
        wanted = {name: (dtype, (self.batch_size, *shape)) for name, (dtype, shape) in self.columns.items()}
        found = {name: (array.dtype.name, array.shape) for name, array in batch.items()}
        if found != wanted:
            raise ValueError(f"A batch of {self.name} should be {wanted}, but is {found}")

    @property
    def batch_bytes(self) -> int:
        return self.batch_size * sum(np.dtype(column).itemsize for column in self.columns.values())


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("tensors", 64, {"image": ("uint8", IMAGE_SHAPE)}, "GB/s", 64 * IMAGE_SIDE**2 * 3 / 1e9),
        Workload("small", 32, {"id": ("int64", ())}, "batches/s", 1),
        Workload(
            "clicks",
            4096,
            {
                "label": ("int32", ()),
                "dense": ("float32", (len(DENSE_COLUMNS),)),
                "sparse": ("int32", (len(ID_COLUMNS),)),
            },
            "M rows/s",
            4096 / 1e6,
        ),
        Workload("tokens", 8, {"tokens": ("int32", (SEQUENCE_LENGTH,))}, "M tokens/s", 8 * SEQUENCE_LENGTH / 1e6),
        Workload("images", 64, {"image": ("uint8", IMAGE_SHAPE), "label": ("int32", ())}, "images/s", 64),
        Workload("epochs", 32, {"id": ("int64", ())}, "epochs/s", 32 / EPOCH_ROWS),
    )
}


def input_folder(workload: str, cache: Path, file_format: str = "parquet") -> Path:
    return cache / "data" / f"{workload}-{file_format}"


def input_files(workload: str, cache: Path, file_format: str = "parquet") -> list[str]:
    return sorted(str(path) for path in input_folder(workload, cache, file_format).glob(f"*.{file_format}"))


def multiplied(workload: str, cache: Path, copies: int, larger: Path) -> Path:
    """Makes `larger` a cache in which each of the workload's files has several names."""
    (folder := input_folder(workload, larger)).mkdir(parents=True)
    for number, file in enumerate(input_files(workload, cache) * copies):
        (folder / f"{number:04}.parquet").symlink_to(file)
    return larger
