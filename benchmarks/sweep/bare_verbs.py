"""More jobs of `benchmarks.sweep` without the service: other files, and stages that join, pad or keep rows."""

import functools
import io
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.harness.workloads import Batch
from benchmarks.sweep import bare
from benchmarks.sweep import functions as user
from benchmarks.sweep.bare import SEQUENCE_LENGTH, RowGroup

BATCH, WINDOW, SHARDS = 256, 16, 4


def json_array(path: Path) -> Iterator[Batch]:
    return bare.collated(json.loads(path.read_bytes()))


def sequences(path: Path) -> Iterator[Batch]:
    rows = np.asarray(np.memmap(path, np.uint16, "r")).reshape(-1, SEQUENCE_LENGTH)
    for some in np.array_split(np.random.default_rng().permutation(len(rows)), 8):
        yield {"tokens": rows.take(some, axis=0)}


def fill_null(piece: RowGroup) -> Iterator[Batch]:
    table = bare.table_of(piece)
    yield bare.columns(pa.table([column.fill_null(0) for column in table.columns], names=table.column_names))


def with_origin(piece: RowGroup) -> Iterator[Batch]:
    for block in bare.read(piece):
        rows = len(block["id"])
        yield {**block, "_file": np.full(rows, str(piece[0]), object), "_row": np.arange(rows) + piece[1] * rows}


def mixup(piece: RowGroup) -> Iterator[Batch]:
    for block in bare.read(piece):
        for start in range(0, len(block["id"]), BATCH):
            yield user.mixup({name: column[start : start + BATCH] for name, column in block.items()})


def padded(piece: RowGroup) -> Iterator[Batch]:
    tokens, lengths = bare.tokens_of(piece)
    ends = np.append(0, lengths.cumsum())
    for start in range(0, len(lengths), BATCH):
        own = lengths[start : start + BATCH]
        rows = np.zeros((len(own), own.max()), np.int32)
        rows[np.arange(own.max()) < own[:, np.newaxis]] = tokens[ends[start] : ends[start + len(own)]]
        yield {"tokens": rows, "tokens_length": own.astype(np.int32)}


def windows(piece: RowGroup) -> Iterator[Batch]:
    for block in bare.read(piece):
        yield {name: sliding_window_view(column, WINDOW).copy() for name, column in block.items()}


def numbered(piece: RowGroup) -> Iterator[Batch]:
    for block in bare.read(piece):
        yield {**block, "index": np.arange(len(block["id"]))}


def shard(piece: RowGroup) -> Iterator[Batch]:
    for block in bare.read(piece):
        yield {name: column[::SHARDS].copy() for name, column in block.items()}


def zipped(pair: tuple[RowGroup, RowGroup]) -> Iterator[Batch]:
    yield {**next(bare.read(pair[0], ["id", "x0"])), **next(bare.read(pair[1], ["label", "x1"]))}


_kept = functools.cache(lambda piece: next(bare.features(piece)))


def cached(piece: RowGroup) -> Iterator[Batch]:
    yield {name: column.copy() for name, column in _kept(piece).items()}


def decode_audio(piece: RowGroup) -> Iterator[Batch]:
    import soundfile  # only this case needs the `audio` extra

    for block in bare.read(piece):
        clips = (soundfile.read(io.BytesIO(each), dtype="float32")[0] for each in block["audio"])
        yield {"audio": np.fromiter(clips, object, len(block["audio"]))}
