"""`decode_audio`: the columns that the samples go to."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from dataset_core.arrays import picks
from dataset_core.arrays.casts import cast
from dataset_core.arrays.to_arrow import to_arrow
from dataset_core.arrays.types import RaggedTensorType
from dataset_core.errors import SchemaError
from dataset_core.stages import sequences
from dataset_core.stages.base import StageRun
from dataset_core.stages.decoding import Decode, files_in, holds_files


@dataclass(frozen=True, eq=False)
class DecodeAudio(Decode):
    medium = extra = "audio"

    sample_rate: int | None
    mono: bool

    def output_schema(self, schema: pa.Schema) -> pa.Schema:
        if not holds_files(kind := self.column(schema, self.source).type):
            raise SchemaError(f"decode_audio: column {self.source!r} is {kind}, and must hold the bytes of audio files")
        schema = self.replaced(schema, pa.list_(pa.float32()) if self.mono else RaggedTensorType(pa.float32(), 2))
        if self.sample_rate:
            return schema
        sequences.check_added(self.label, schema, [f"{self.target}_rate"])
        return schema.append(pa.field(f"{self.target}_rate", pa.int32()))

    def apply(self, batch: pa.RecordBatch, run: StageRun) -> pa.RecordBatch | None:
        schema, files = run.schema or self.output_schema(batch.schema), list(files_in(batch[self.source]))
        kept, sounds, rates = np.zeros(len(batch), bool), list[object](), []
        for row in (row for rows, _ in run.draws(lambda: len(sounds), seeded=False) for row in rows):
            try:
                sound, rate = run.tool.decode(files[row](), self.sample_rate, self.mono)
            except Exception as cause:
                if self.reject(batch, self.source, row, cause, run):
                    continue
                break
            sounds.append(sound)
            rates.append(rate)
            kept[row] = True
        place = schema.get_field_index(self.target)
        others = batch.remove_column(place)
        if len(sounds) < len(batch):
            run.block.note_survivors(kept)
            others = picks.take(others, np.flatnonzero(kept))
        if not sounds:
            return None
        columns = others.columns if self.sample_rate else [*others.columns, pa.array(rates, pa.int32())]
        columns.insert(place, cast(to_arrow(sounds, self.target, schema.types[place]), schema.types[place]))
        return pa.RecordBatch.from_arrays(columns, schema=schema)
