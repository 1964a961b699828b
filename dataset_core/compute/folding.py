"""Making the rows of `zip`, `window` and `enumerate` from the rows that their cursors have listed."""

import json
import math
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dataset_core.arrays import picks, surprises
from dataset_core.arrays.types import fixed_shape
from dataset_core.compute.gathering import Gathering, Get
from dataset_core.compute.reading import no_rows
from dataset_core.compute.samples import Sample
from dataset_core.errors import SchemaError
from dataset_core.order.blocks import Block, handy_rows
from dataset_core.order.folds import Folded
from dataset_core.order.outline import Node


def schema_of(node: Node, schemas: Sequence[pa.Schema]) -> pa.Schema:
    """No columns if an input has none, as no row reaches its function."""
    if not all(map(len, schemas)):
        return pa.schema([])
    if node.op == "window" and node.key:
        if node.key not in schemas[0].names:
            names = surprises.visible(schemas[0]).names
            raise SchemaError(f"`window` has key={node.key!r}, and the columns are {names}")
        if pa.types.is_nested(kind := schemas[0].field(node.key).type) or isinstance(kind, pa.BaseExtensionType):
            raise SchemaError(f"the key of `window` must be a number, a text or a time, and {node.key!r} is {kind}")
    return _folded(node, list(map(no_rows, schemas)), np.arange(0)).schema


def samples_of(node: Node, inputs: Sequence[Iterator[Sample]]) -> Iterator[Sample]:
    """Rows like the real ones, made of whatever the inputs' samples hold."""
    filled, size, made = [(sample for sample in samples if len(sample[0])) for samples in inputs], node.count or 1, 0
    for samples in zip(*filled, strict=False):
        rows = max(len(batch) for batch, _ in samples)
        rows = min(rows, math.ceil(handy_rows(size * samples[0][0].nbytes / len(samples[0][0]))))
        batches = [picks.take(batch, np.arange(rows + size - 1) % len(batch)) for batch, _ in samples]
        yield _folded(node, batches, np.arange(rows) + made * (node.op == "enumerate")), samples[0][1]
        made += rows


class Folding(Gathering):
    """The input of the level above such a node, from its row `first` on."""

    def __init__(self, node: Node, sink: Folded, get: Get, first: int) -> None:
        super().__init__(next(iter(sink.sides), sink), get, borrowed=node.has_blocks)
        self._node, self._first = node, first
        self._others = [Gathering(side, get, borrowed=node.has_blocks) for side in sink.sides[1:]]
        self._starts = np.concatenate(sink.starts) if sink.starts else None

    def origin(self, row: int) -> tuple[Block, int] | None:
        return super().origin(row if self._starts is None else int(self._starts[row]))

    def rows(self, start: int, stop: int) -> pa.RecordBatch:
        if self._starts is None:
            batches = [super().rows(start, stop), *(other.rows(start, stop) for other in self._others)]
            return _folded(self._node, batches, np.arange(start, stop) + self._first)
        starts, size = self._starts[start:stop], self._node.count or 1
        first, span = int(starts.min()), int(np.ptp(starts)) + size
        if span <= len(starts) * size:
            return _folded(self._node, [super().rows(first, first + span)], starts - first)
        rows = self.at(_each_row(starts, size))  # most of the rows between are in no window
        return _folded(self._node, [rows], np.arange(len(starts)) * size)


def runs_of(keys: pa.Array, name: str, rows: NDArray[np.int64] | None) -> str:
    """What `order.folds.Runs` reads. `rows` are the keys' places in the file of this name, if those are known."""
    import pyarrow.compute as pc  # slow to import

    runs = pc.run_end_encode(keys, run_end_type=pa.int64())
    ends = runs.run_ends.to_numpy()
    firsts = [] if rows is None else rows[np.append(0, ends[:-1])].tolist()
    values = (runs.values.cast(pa.string()) if pa.types.is_temporal(keys.type) else runs.values).to_pylist()
    return json.dumps({"keys": list(map(repr, values)), "ends": ends.tolist(), "rows": firsts, "name": name})


def _folded(node: Node, batches: Sequence[pa.RecordBatch], numbers: NDArray[np.int64]) -> pa.RecordBatch:
    """`numbers` are the rows' places in the stream, or the starts of their windows in the batch."""
    if node.op == "enumerate":
        if node.key in batches[0].schema.names:
            raise SchemaError(f"`enumerate` adds the column {node.key!r}, which exists already; pass another column=")
        return batches[0].add_column(len(surprises.visible(batches[0].schema)), node.key, pa.array(numbers))
    batches = list(map(surprises.typed, batches))
    if node.op == "window":
        columns = [_windows(column, numbers, node.count or 1) for column in batches[0].columns]
        return pa.RecordBatch.from_arrays(columns, batches[0].schema.names)
    if node.fields:
        return pa.RecordBatch.from_arrays([batch.to_struct_array() for batch in batches], list(node.fields))
    names = [name for batch in batches for name in batch.schema.names]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise SchemaError(
            f"two inputs of `zip` have a column {twice!r}. Drop one with `select`, or name the inputs, as in "
            'zip({"a": first, "b": second}), to get a dict for each.'
        )
    return pa.RecordBatch.from_arrays([column for batch in batches for column in batch.columns], names)


def _each_row(starts: NDArray[np.int64], size: int) -> NDArray[np.int64]:
    return (starts[:, np.newaxis] + np.arange(size)).reshape(-1)


def _windows(column: pa.Array, starts: NDArray[np.int64], size: int) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(_stretches(column, starts, size), size)


def _stretches(array: pa.Array, starts: NDArray[np.int64], size: int) -> pa.Array:
    """`size` values from each start, end to end. Arrow would move numbers one by one."""
    kind = array.type
    if len(starts) and not array.null_count and pa.types.is_fixed_size_list(kind) and math.prod(fixed_shape(kind)[0]):
        values = _stretches(array.flatten(), starts * kind.list_size, size * kind.list_size)
        return pa.FixedSizeListArray.from_arrays(values, type=kind)
    if not len(starts) or array.null_count or not pa.types.is_primitive(kind) or kind.bit_width < 8:
        return picks.take(pa.record_batch([array], [""]), _each_row(starts, size)).column(0)
    width, data = kind.byte_width, array.buffers()[1]
    every = np.ndarray(len(array) - size + 1, f"V{size * width}", data, array.offset * width, (width,))
    return pa.Array.from_buffers(kind, len(starts) * size, [None, pa.py_buffer(every[starts].view(np.uint8))])
