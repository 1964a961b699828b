"""Rows picked from several batches, against Python's lists."""

import numpy as np
import pyarrow as pa
import pytest

from dataset_core.arrays import picks
from dataset_core.arrays.bulky import BULKY_BYTES
from dataset_core.arrays.to_arrow import to_arrow


def column(kind, count, rng):
    sizes = rng.integers(0, 4 * BULKY_BYTES, count) * (rng.random(count) < 0.8)
    if kind == "tensor":
        return to_arrow(rng.random((count, 8, 9)), kind)
    if kind == "ragged tensor":
        return to_arrow([rng.random((1 + i, 2 + i % 3)) for i in range(count)], kind)
    if kind == "struct":
        parts = {name: column(name, count, rng) for name in ("number", "text", "tokens")}
        return pa.StructArray.from_arrays(list(parts.values()), list(parts), mask=pa.array(rng.random(count) < 0.02))
    values, arrow = {
        "number": (sizes.tolist(), pa.int16()),
        "text": (["é" * size + str(size) for size in sizes], pa.string()),
        "word": (list(map(str, sizes)), pa.large_string()),
        "bytes": ([rng.bytes(size) for size in sizes], pa.large_binary()),
        "tokens": ([rng.integers(0, 99, size).tolist() for size in sizes], pa.list_(pa.int32())),
        "holes": ([[1.5, None if size < 9 else size] for size in sizes.tolist()], pa.large_list(pa.float64())),
        "nulls": ([rng.bytes(size) if size > 9 else None for size in sizes], pa.binary()),
        "empty": ([[]] * count, pa.list_(pa.int8())),
        "frames": ([rng.random((size // 99, 3)).tolist() for size in sizes], pa.list_(pa.list_(pa.float64(), 3))),
        "vector": (rng.random((count, 70)).tolist(), pa.list_(pa.float64(), 70)),
        "flags": ([[bool(size % 2)] * (size % 5) for size in sizes], pa.list_(pa.bool_())),
        "lists": ([[[size], [1, 2]] for size in sizes.tolist()], pa.list_(pa.list_(pa.int64()))),
    }[kind]
    return pa.array(values, arrow)


KINDS = ["tensor", "ragged tensor", "struct", "number", "text", "word", "bytes", "tokens", "holes", "nulls", "empty"]
KINDS += ["frames", "vector", "flags", "lists"]


@pytest.mark.parametrize("seed", range(60))
def test_any_parts_in_any_order(seed):
    rng = np.random.default_rng(seed)
    kinds, parts, expected = [KINDS[seed % len(KINDS)], *rng.choice(KINDS, seed % 3).tolist()], [], []
    for _ in range(rng.integers(1, 5)):
        batch = pa.record_batch([column(kind, 12, rng) for kind in kinds], [f"c{i}" for i in range(len(kinds))])
        batch = batch[rng.integers(4) :]
        rows = range(*sorted(rng.integers(0, 9, 2))) if rng.random() < 0.5 else rng.integers(0, 8, rng.integers(7))
        parts.append(picks.Part(batch, rows))
        expected += map(batch.to_pylist().__getitem__, rows)
    order = rng.permutation(len(expected)) if seed % 4 else None
    (gathered := picks.gather(parts, order)).validate(full=True)
    assert gathered.schema == parts[0].batch.schema
    assert gathered.to_pylist() == (expected if order is None else [expected[i] for i in order])


@pytest.mark.parametrize("rows", [np.array([0, 3]), np.array([-1]), range(2, 4)])
def test_rows_that_are_not_there_are_refused(rows):
    batch = pa.record_batch({"data": [b"x" * BULKY_BYTES] * 3})
    with pytest.raises(IndexError, match="not all among 3"):
        picks.gather([picks.Part(batch, rows)], np.arange(len(rows)))


@pytest.mark.parametrize("values", [[b"", b"x" * 4 * BULKY_BYTES], [[], [1, 2]]])
def test_nothing_but_empty_values(values):
    taken = picks.take(pa.record_batch({"data": values}), np.array([0, 0]))
    taken.validate(full=True)
    assert taken["data"].to_pylist() == values[:1] * 2


def test_parts_of_different_types_are_refused():
    parts = [
        picks.Part.whole(pa.record_batch({"a": pa.array([[1]], pa.list_(kind))})) for kind in (pa.int64(), pa.int8())
    ]
    with pytest.raises(pa.ArrowInvalid):
        picks.gather(parts, np.array([1, 0]))
