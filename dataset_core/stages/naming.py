"""The `name_column` of a `mix`."""

from dataclasses import dataclass

import pyarrow as pa

from dataset_core.arrays import surprises
from dataset_core.errors import SchemaError
from dataset_core.stages.base import Stage, StageRun


@dataclass(frozen=True)
class Name(Stage):
    takes_surprises = True

    target: str
    name: str

    @property
    def structure(self) -> str:
        return f"name_column({self.target})"

    @property
    def keeps_count(self) -> bool:
        return True

    def reads(self, column: str) -> bool:
        return False

    def output_schema(self, schema: pa.Schema) -> pa.Schema:
        if self.target in schema.names:
            raise SchemaError(f"name_column={self.target!r} is a column of input {self.name!r} already; choose another")
        return schema.insert(len(surprises.visible(schema)), pa.field(self.target, pa.string()))

    def apply(self, batch: pa.RecordBatch, run: StageRun) -> pa.RecordBatch:
        return batch.add_column(len(surprises.visible(batch.schema)), self.target, pa.repeat(self.name, len(batch)))
