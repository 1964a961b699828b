"""The job of `benchmarks.windows` as a DataLoader's worker does it: whole batches, from one series at a time."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.harness.workloads import Batch

SIZE, FEATURES, SERIES_ROWS, BATCH = 96, 8, 4096, 256


def series_in(path: Path) -> list[tuple[np.ndarray, np.ndarray]]:
    table = pa.ipc.open_file(pa.memory_map(str(path))).read_all().combine_chunks()
    values = table["x"].chunk(0).flatten().to_numpy().reshape(-1, SERIES_ROWS, FEATURES)
    return list(zip(table["series"].to_numpy().reshape(-1, SERIES_ROWS), values, strict=True))


def windows(shuffled: bool, path: Path) -> Iterator[Batch]:
    for keys, values in series_in(path):
        views = {"series": sliding_window_view(keys, SIZE), "x": sliding_window_view(values, (SIZE, FEATURES))[:, 0]}
        count = len(views["x"])
        starts = np.random.default_rng().permutation(count) if shuffled else np.arange(count)
        for some in starts[: count - count % BATCH].reshape(-1, BATCH):
            yield {name: view[some] for name, view in views.items()}
