"""The jobs of `benchmarks.padded` as a DataLoader's workers do them. Each shuffles within a record batch."""

import io
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import soundfile
import soxr

from benchmarks.harness.workloads import Batch

Piece = tuple[Path, int]
SAMPLE_RATE = 16_000


def pieces(folder: Path) -> list[Piece]:
    return [(path, i) for path in sorted(folder.iterdir()) for i in range(pa.ipc.open_file(path).num_record_batches)]


def _column(piece: Piece) -> pa.Array:
    return pa.ipc.open_file(pa.memory_map(str(piece[0]))).get_batch(piece[1])["x"]


def _batches(count: int, size: int, row: Callable[[int], np.ndarray]) -> Iterator[Batch]:
    for places in np.random.default_rng().permutation(count).reshape(-1, size).tolist():
        yield _padded(list(map(row, places)))


def _padded(rows: Sequence[np.ndarray]) -> Batch:
    lengths = list(map(len, rows))
    batch = np.zeros((len(rows), max(lengths), *rows[0].shape[1:]), rows[0].dtype)
    for place, (row, length) in enumerate(zip(rows, lengths, strict=True)):
        batch[place, :length] = row
    return {"x": batch, "x_length": np.array(lengths, np.int32)}


def arrays(size: int, piece: Piece) -> Iterator[Batch]:
    column = _column(piece)
    offsets, items = column.offsets.to_pylist(), column.values
    nested = pa.types.is_fixed_size_list(items.type)
    values = items.values.to_numpy().reshape(len(items), -1) if nested else items.to_numpy()
    return _batches(len(column), size, lambda row: values[offsets[row] : offsets[row + 1]])


def sounds(size: int, piece: Piece) -> Iterator[Batch]:
    column = _column(piece)

    def decoded(row: int) -> np.ndarray:
        samples, rate = soundfile.read(io.BytesIO(column[row].as_py()), dtype="float32")
        return samples if rate == SAMPLE_RATE else soxr.resample(samples, rate, SAMPLE_RATE)

    return _batches(len(column), size, decoded)
