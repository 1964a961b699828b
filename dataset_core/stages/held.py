"""Columns that stay Python objects between row functions, and are stored only when something else needs them.

A batch has such a column as places in a list, so stages that only pick rows or columns need know nothing of it.
"""

import contextlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from dataset_core.arrays.objects import from_pickles
from dataset_core.arrays.to_arrow import make_batch
from dataset_core.arrays.types import HeldType, PickledType
from dataset_core.errors import SchemaError
from dataset_core.stages.results import Misfit, Results

HELD = HeldType()


@dataclass
class HeldColumn:
    values: list[Any]
    kind: pa.DataType  # that it is stored as; HELD if the sample had none
    maker: str  # for messages
    declared: Mapping[str, pa.DataType] = field(default_factory=dict)  # by its maker

    def at(self, places: pa.Array) -> list[Any]:
        return list(map(self.values.__getitem__, places.storage.to_numpy().tolist()))


class Held(dict[str, HeldColumn]):
    """The objects of the rows in hand, by column."""

    def hold(self, name: str, column: HeldColumn) -> pa.Array:
        self[name] = column
        return pa.ExtensionArray.from_storage(HELD, pa.array(np.arange(len(column.values))))

    def among(self, batch: pa.RecordBatch) -> list[str]:
        return [name for name in self if name in batch.schema.names and batch.schema.field(name).type == HELD]

    def unpickled(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        for place, kind in enumerate(batch.schema.types):
            if isinstance(kind, PickledType):
                name, column = (
                    batch.schema.names[place],
                    HeldColumn(from_pickles(batch[place]), kind.form, "from_generator"),
                )
                batch = batch.set_column(place, name, self.hold(name, column))
        return batch

    def stored(self, batch: pa.RecordBatch, names: Iterable[str], *, learning: bool) -> pa.RecordBatch:
        """The batch with these columns in Arrow. One function has made them all."""
        arrays: dict[str, Any] = {}
        for name in names:
            column = self[name]
            results, known = Results(column.declared, None), column.kind != HELD
            try:
                arrays[name] = array = results.column(column.at(batch[name]), name, column.kind if known else None)
                if not (known or learning):
                    raise Misfit(f"column {name!r} had no one type in the sample", {name: array.type}, column.declared)
            except Misfit as misfit:
                arrays[name] = misfit
        if not arrays:
            return batch
        results.batch(arrays)
        return make_batch({name: arrays.get(name, batch[name]) for name in batch.schema.names})

    def shown(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """While the schema is learned: the batch as it would be stored, as far as it can be."""
        for name in self.among(batch):
            with contextlib.suppress(SchemaError):
                batch = self.stored(batch, [name], learning=True)
                self[name].kind = batch.schema.field(name).type
        return batch


def without_pickles(schema: pa.Schema) -> pa.Schema:
    return pa.schema(
        [(each.name, each.type.form if isinstance(each.type, PickledType) else each.type) for each in schema]
    )
