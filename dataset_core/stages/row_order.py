"""Telling which rows a batch function gave back, and in which order, without minding what it did to their values."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dataset_core.arrays import nested
from dataset_core.arrays.types import RaggedTensorType, is_list, numpy_dtype

Keys = NDArray[np.uint64]
SAMPLE_ROWS = 16
MOST_COLUMNS = 3
_TEXTS = (pa.string(), pa.binary(), pa.large_string(), pa.large_binary())
_FACTORS = np.arange(3, 19, 2, dtype=np.uint64) ** np.uint64(31)


class RowOrder:
    """Made before the call, which may change its input in place. It goes by columns whose values tell rows apart."""

    def __init__(self, batch: pa.RecordBatch) -> None:
        self._batch, self._places = batch, _places(len(batch))
        self._before = dict(itertools.islice(_telling(batch, self._places), MOST_COLUMNS))

    def evidence(self, output: pa.RecordBatch) -> Keys | None:
        """Keys of some output rows. None if the rows are where they were, or if no column has input values."""
        if not len(output):
            return None
        whole, moved = len(output) == len(self._batch), []
        places = self._places if whole else _places(len(output))
        for name, before in self._before.items():
            keys = None if (column := _column(output, name)) is None else _keys(column, places)
            if whole and keys is not None and keys.tobytes() == before.tobytes():
                return None
            moved += [(name, name, keys)] if keys is not None and _tell_apart(keys) else []
        others = (pair for pair in _telling(output, places) if pair[0] not in self._before)
        for name, keys in itertools.islice(others, MOST_COLUMNS):
            renamed = _column(self._batch, name) is None
            for source in self._before if renamed else [name]:
                now = self._before[source] if renamed else _keys(_column(self._batch, name), self._places)
                if whole and now is not None and keys.tobytes() == now.tobytes():
                    return None
                moved.append((source, name, keys))
        return next((keys for source, name, keys in moved if self._holds(source, keys, output[name])), None)

    def _holds(self, name: str, keys: Keys, made: pa.Array) -> bool:
        """Whether the input has these keys. Most that it has not are told by the length of the first row."""
        column = _column(self._batch, name)
        if (before := _parts(column)) and (after := _parts(made)) and made[0].is_valid:
            length = after[0][1] - after[0][0]
            alike = _keys(column, np.flatnonzero(np.diff(before[0]) == length))
            if length and alike is not None and keys[0] not in alike:
                return False
        every = _keys(column, slice(None))
        return every is not None and all((every == key).any() for key in keys)


def _places(count: int) -> NDArray[np.int64]:
    size = min(count, SAMPLE_ROWS)
    return np.arange(size) * (count - 1) // max(1, size - 1)


def _column(batch: pa.RecordBatch, name: str) -> pa.Array | None:
    place = batch.schema.get_field_index(name)
    return None if place < 0 else batch.column(place)


def _tell_apart(keys: Keys) -> bool:
    return len(set(keys.tolist())) > max(1, len(keys) // 2)


def _telling(batch: pa.RecordBatch, places: NDArray[np.int64]) -> Iterator[tuple[str, Keys]]:
    for number, name in enumerate(batch.schema.names):
        if (keys := _keys(batch.column(number), places)) is not None and _tell_apart(keys):
            yield name, keys


def _keys(array: pa.Array, rows: Any) -> Keys | None:
    """A number for each of these rows, equal for equal rows. That of a text or a list comes from a few of its items."""
    if isinstance(array, pa.ExtensionArray):
        array = array.storage.field(0) if isinstance(array.type, RaggedTensorType) else array.storage
    kind = array.type
    if pa.types.is_struct(kind) and kind.num_fields:
        parts = [keys for part in array.flatten()[:MOST_COLUMNS] if (keys := _keys(part, rows)) is not None]
        return np.add.reduce(parts) if parts else None
    if (dtype := numpy_dtype(kind)).kind in "iufmM":
        width = kind.byte_width
        bits = np.frombuffer(
            array.buffers()[1], f"{'i' if dtype.kind == 'i' else 'u'}{width}", len(array), array.offset * width
        )
        keys = bits[rows].astype(np.uint64)
        return _zero_if_null(keys, array, rows)
    if (found := _parts(array)) is None:
        return None
    bounds, items = found
    starts, lengths = bounds[:-1][rows, None].astype(np.int64), (bounds[1:][rows] - bounds[:-1][rows])[:, None]
    spots = np.hstack([lengths * np.arange(4) // 4, np.maximum(lengths - np.arange(1, 5), 0)]) + starts
    if not len(items) or (some := _keys(items, np.minimum(spots, len(items) - 1).reshape(-1))) is None:
        return None
    keys = (some.reshape(spots.shape) @ _FACTORS + np.uint64(1)) * lengths[:, 0].astype(np.uint64)
    return _zero_if_null(keys, array, rows)


def _parts(array: pa.Array) -> tuple[NDArray[np.integer], pa.Array] | None:
    """The bounds and the items of texts or lists."""
    if (kind := array.type) in _TEXTS and (data := array.buffers()[2]) is not None:
        width = 4 if kind in _TEXTS[:2] else 8
        bounds = np.frombuffer(array.buffers()[1], f"i{width}", len(array) + 1, array.offset * width)
        return bounds, pa.Array.from_buffers(pa.uint8(), data.size, [None, data])
    return nested.list_parts(array) if is_list(kind) else None


def _zero_if_null(keys: Keys, array: pa.Array, rows: Any) -> Keys:
    return np.where(nested.valid_rows(array)[rows], keys, np.uint64(0)) if array.null_count else keys
