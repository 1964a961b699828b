"""The user's own code in `benchmarks.sweep`. Every contender runs it."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.harness.workloads import Batch

Row = dict[str, Any]

SHARD_ROWS = 4096


def scale(row: Row) -> Row:
    return {**row, "x0": row["x0"] * 2.0}


def clean(row: Row) -> Row:
    return {"text": row["text"].upper(), "length": len(row["text"])}


def crop(row: Row) -> Row:
    return {"tokens": row["tokens"][:32]}


def is_even(row: Row) -> bool:
    return row["label"] % 2 == 0


def words(row: Row) -> list[Row]:
    return [{"word": word} for word in row["text"].split()[:8]]


def features(block: Batch) -> Batch:
    return {"x": np.tanh(np.stack([block[f"x{i}"] for i in range(8)], axis=1)), "label": block["label"]}


def mixup(batch: Batch) -> Batch:
    x = features(batch)["x"]
    return {"x": 0.8 * x + 0.2 * x[::-1], "label": batch["label"]}


@functools.cache
def arrays() -> Batch:
    """A dataset that a user holds in memory."""
    rng, rows = np.random.default_rng(0), 500_000
    return {"x": rng.random((rows, 32), np.float32), "label": rng.integers(0, 10, rows)}


class Digits:
    """A map-style dataset whose items cost little."""

    def __init__(self) -> None:
        self._images = np.random.default_rng(0).integers(0, 256, (1000, 28, 28), np.uint8)

    def __len__(self) -> int:
        return 60_000

    def __getitem__(self, index: int) -> Row:
        return {"image": self._images[index % 1000].astype(np.float32) / 255, "label": index % 10}


def events(shard: int) -> Iterator[Row]:
    for number in range(SHARD_ROWS):
        yield {"id": shard * SHARD_ROWS + number, "value": number / 7, "kind": "click"}
