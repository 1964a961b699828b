"""The first part of `bucket_by_length`: telling each row's bucket."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dataset_core.errors import SchemaError
from dataset_core.order.outline import Bucketing
from dataset_core.stages import sequences
from dataset_core.stages.base import Stage, StageRun


@dataclass(frozen=True, eq=False)
class Bucket(Stage):
    """Adds each column's lengths. Padding is left to the level that gathers the steps."""

    bucketing: Bucketing
    truncate: bool

    @property
    def structure(self) -> str:
        how = self.bucketing
        return f"bucket_by_length({how.columns}, {how.lengths}, pad={how.pad}, truncate={self.truncate})"

    @property
    def label(self) -> str:
        return "bucket_by_length"

    @property
    def keeps_count(self) -> bool:
        return True

    @property
    def by_tokens(self) -> bool:
        return False

    def output_schema(self, schema: pa.Schema) -> pa.Schema:
        fields = [self.column(schema, name) for name in self.bucketing.columns]
        sequences.check_sequences(self.label, fields, self.bucketing.pad)
        for field in fields:
            if (added := f"{field.name}_length") in schema.names:
                raise SchemaError(f"{self.label} adds the column {added!r}, which exists already; rename yours")
            schema = schema.set(schema.get_field_index(field.name), field.with_type(pa.list_(field.type.value_type)))
            schema = schema.append(pa.field(added, pa.int32()))
        return schema

    def apply(self, batch: pa.RecordBatch, run: StageRun) -> pa.RecordBatch | None:
        schema, limits = run.schema or self.output_schema(batch.schema), self.bucketing.lengths
        columns = dict(zip(batch.schema.names, batch.columns, strict=True))
        longest = np.zeros(len(batch), np.int64)
        for name in self.bucketing.columns:
            lengths, values = sequences.lengths_of(batch[name]), sequences.values_of(batch[name], name)
            if lengths.max() > limits[-1]:
                if not self.truncate:
                    raise SchemaError(
                        f"a row has {lengths.max()} values in {name!r}, and the longest bucket holds {limits[-1]}. "
                        "Add a longer bucket, filter such rows out, or pass truncate=True."
                    )
                values, lengths = values[sequences.counting_up(lengths) < limits[-1]], np.minimum(lengths, limits[-1])
            columns[name] = pa.ListArray.from_arrays(pa.array(np.append(0, lengths.cumsum()), pa.int32()), values)
            columns[f"{name}_length"] = pa.array(lengths, pa.int32())
            np.maximum(longest, lengths, out=longest)
        run.block.buckets = np.searchsorted(limits, longest).astype(np.uint8)
        return pa.RecordBatch.from_arrays(list(columns.values()), schema=schema)


def as_steps(
    rows: pa.RecordBatch, valid: NDArray[np.bool_], buckets: NDArray[np.int64], bucketing: Bucketing | None
) -> pa.RecordBatch:
    """Marks the real rows, and pads each to the length of its step's bucket."""
    for name in bucketing.columns if bucketing else ():
        assert bucketing is not None
        place, widths = rows.schema.get_field_index(name), np.take(bucketing.lengths, buckets)
        rows = rows.set_column(place, rows.field(place), sequences.padded(rows[name], name, widths, bucketing.pad))
    return rows.append_column("_valid", pa.array(valid))
