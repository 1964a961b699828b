"""`bucket_by_length`: telling each row's bucket, and padding it to its step's."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from dataset_core import checks
from dataset_core.arrays.nested import Flags
from dataset_core.arrays.padding import Arrays, Ints, axes_of, padded_field, type_for
from dataset_core.errors import SchemaError
from dataset_core.order.outline import Bucketing
from dataset_core.order.windows import MOST_BUCKETS
from dataset_core.stages import sequences
from dataset_core.stages.base import Stage, StageRun
from dataset_core.stages.steps import VALID


def checked_bucketing(names: tuple[str, ...], columns: object, lengths: object, pad: sequences.Padding) -> Bucketing:
    def limits(given: object, *, first: bool) -> tuple[int, ...]:
        if not isinstance(given, Iterable) or isinstance(given, Mapping):
            raise TypeError(f"lengths must be a list such as [64, 128, 256], got {given!r}")
        found = [checks.integer("each of lengths", each, 1) for each in given]
        if found != sorted(set(found) if first else found) or not 0 < len(found) <= MOST_BUCKETS:
            raise ValueError(f"lengths must be 1 to {MOST_BUCKETS} rising numbers, got {found}")
        return tuple(found)

    if not isinstance(columns, Mapping):
        return Bucketing(names, limits(lengths, first=True), pad)
    first, *others = (limits(columns[name], first=name == names[0]) for name in names)
    if lengths is not None or any(len(each) != len(first) for each in others):
        raise ValueError(f"a dict of columns needs a length for each in every bucket, and no lengths=; got {columns}")
    return Bucketing(names, first, pad, tuple(others))


@dataclass(frozen=True, eq=False)
class Bucket(Stage):
    """Adds each column's lengths. Padding is left to the level that gathers the steps."""

    learns_schema = True  # for the axes after the first, which must be alike on all consumers

    bucketing: Bucketing
    truncate: bool

    @property
    def structure(self) -> str:
        how = self.bucketing
        lengths, unit = (how.lengths, *how.others) if how.others else how.lengths, ", by tokens" * self.by_tokens
        return f"bucket_by_length({how.columns}, {lengths}, pad={how.pad}, truncate={self.truncate}{unit})"

    @property
    def label(self) -> str:
        return "bucket_by_length"

    @property
    def keeps_count(self) -> bool:
        return True

    @property
    def may_reject(self) -> bool:
        return not self.truncate

    @property
    def by_tokens(self) -> bool:
        return self.bucketing.tokens > 0

    def output_schema(self, schema: pa.Schema) -> pa.Schema:
        names = self.bucketing.columns
        sequences.check_arrays(self.label, [self.column(schema, name) for name in names], self.bucketing.pad)
        sequences.check_added(self.label, schema, [f"{name}_length" for name in names])
        return schema

    def apply(self, batch: pa.RecordBatch, run: StageRun) -> pa.RecordBatch | None:
        limits, lengths = self.bucketing.limits, {}
        for name in limits:
            arrays = Arrays.of(batch[name], name, sequences.pad_of(self.bucketing.pad, name))
            arrays = arrays.truncated(limits[name][-1]) if self.truncate else arrays
            field = run.schema.field(name) if run.schema else self._learned(name, arrays)
            lengths[name] = arrays.shapes[:, 0]
            batch = batch.set_column(batch.schema.get_field_index(name), field, self._as(field, arrays, run))
            batch = batch.append_column(f"{name}_length", pa.array(lengths[name].astype(np.int32)))
        buckets = np.max([np.searchsorted(limits[name], lengths[name]) for name in limits], axis=0)

        def error(row: int) -> SchemaError:
            name = next(name for name in limits if lengths[name][row] > limits[name][-1])
            return SchemaError(
                f"{self.label}: {run.block.where(row)} has {lengths[name][row]} values in {name!r}, and the longest "
                f"bucket holds {limits[name][-1]}. Add a longer bucket, filter such rows out, or pass truncate=True."
            )

        fitting = buckets < len(self.bucketing.lengths)
        batch = run.block.without(batch, np.flatnonzero(~fitting), error)
        run.block.buckets = buckets[fitting][: len(batch)].astype(np.uint8)
        return batch

    def _learned(self, name: str, arrays: Arrays) -> pa.Field:
        later, limits = arrays.shapes[arrays.shapes[:, 0].argmax(), 1:].tolist(), self.bucketing.limits[name]
        kind = type_for(arrays.element, (None, *later)) if all(later) else pa.list_(pa.null())  # so more rows are tried
        return padded_field(name, kind, (limits[0] if len(set(limits)) == 1 else None, *later))

    def _as(self, field: pa.Field, arrays: Arrays, run: StageRun) -> pa.Array:
        (_, *later), shapes = axes_of(field.type)[0], arrays.shapes
        odd = shapes[:, 0] > 0
        odd &= (shapes[:, 1:] != later).any(axis=1) if len(later) == shapes.shape[1] - 1 else True
        if odd.any():
            row = int(odd.argmax())
            raise SchemaError(
                f"{run.block.where(row)} has the shape {tuple(shapes[row].tolist())} in {field.name!r}, and other rows "
                f"have {(None, *later)}. Only the first axis may vary here; `padded_batch` pads any."
            )
        return arrays.as_arrow(field.type, field.name)


def as_steps(rows: pa.RecordBatch, valid: Flags, buckets: Ints, bucketing: Bucketing | None) -> pa.RecordBatch:
    """Marks the real rows, and pads each to its step's bucket. A slot that a budget has no room for gets a null."""
    used = np.ones(len(rows), bool)
    if bucketing and bucketing.tokens:
        capacities = bucketing.tokens // np.array(bucketing.lengths)
        used = np.arange(len(rows)) % capacities[0] < capacities[buckets]
    for name, limits in bucketing.limits.items() if bucketing else ():
        assert bucketing is not None
        place, arrays = rows.schema.get_field_index(name), Arrays.of(rows[name], name)
        shapes = arrays.shapes.copy()
        shapes[used, 0] = np.take(limits, buckets[used])
        padded = arrays.padded(shapes, sequences.pad_of(bucketing.pad, name))
        rows = rows.set_column(place, rows.field(place), padded.as_arrow(rows.field(place).type, name))
    return rows.append_column(VALID, pa.array(valid, mask=~used))
