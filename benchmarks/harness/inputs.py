"""Seeded Parquet files for the workloads that read any, made once and kept in the cache."""

import functools
import sys
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness.workloads import DENSE_COLUMNS, ID_COLUMNS, input_folder

FILES = 16


def clicks(rows: int, rng: np.random.Generator) -> pa.Table:
    columns = {"label": (rng.random(rows) < 0.25).astype(np.int32)}
    for name in DENSE_COLUMNS:
        columns[name] = rng.lognormal(1.0, 1.5, rows).astype(np.float32)
    # As in real click logs, ids are hashes, and a column has from ten to millions of distinct values.
    for name, distinct in zip(ID_COLUMNS, np.geomspace(10, 1e7, len(ID_COLUMNS)), strict=True):
        ranks = (distinct ** rng.random(rows)).astype(np.int64)
        columns[name] = ranks * 2_654_435_761 % 2**40
    return pa.table(columns)


def _tokens(rows: int, rng: np.random.Generator) -> pa.Table:
    lengths = np.ceil(rng.lognormal(np.log(300), 1.0, rows)).astype(np.int32)
    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    values = rng.integers(0, 50_000, offsets[-1], dtype=np.int32)
    return pa.table({"tokens": pa.ListArray.from_arrays(offsets, values)})


@functools.cache
def _photographs() -> list[np.ndarray]:
    from sklearn.datasets import load_sample_images  # Slow to import, and only needed on a cold cache.

    return [cv2.cvtColor(photo, cv2.COLOR_RGB2BGR) for photo in load_sample_images().images]


def _jpeg(rng: np.random.Generator) -> bytes:
    photo = _photographs()[rng.integers(len(_photographs()))]
    top, left = rng.integers(photo.shape[0] - 375), rng.integers(photo.shape[1] - 500)
    crop = photo[top : top + 375, left : left + 500]
    if rng.random() < 0.5:
        crop = cv2.flip(crop, 1)
    return cv2.imencode(".jpg", crop, [cv2.IMWRITE_JPEG_QUALITY, 95])[1].tobytes()


def _images(rows: int, rng: np.random.Generator) -> pa.Table:
    labels = rng.integers(0, 1000, rows, dtype=np.int32)
    return pa.table({"image": [_jpeg(rng) for _ in range(rows)], "label": labels})


# How to make rows, the rows in a row group, and the row groups in a file.
LAYOUTS: dict[str, tuple[Callable[[int, np.random.Generator], pa.Table], int, int]] = {
    "clicks": (clicks, 65_536, 3),
    "tokens": (_tokens, 4_096, 3),
    "images": (_images, 128, 3),
}


def make_parquet(workload: str, cache: Path) -> None:
    """Write a workload's files, unless it reads none or they are in the cache."""
    folder = input_folder(workload, cache)
    if workload not in LAYOUTS or folder.exists():
        return
    print(f"Writing {folder}", file=sys.stderr)
    make_rows, rows, groups = LAYOUTS[workload]
    partial = folder.with_suffix(".partial")
    partial.mkdir(parents=True, exist_ok=True)
    for index in range(FILES):
        table = make_rows(rows * groups, np.random.default_rng(index))
        pq.write_table(table, partial / f"part-{index:02}.parquet", row_group_size=rows)
    partial.rename(folder)
