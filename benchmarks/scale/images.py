"""A pipeline with the shape of ImageNet in Parquet, described by the real code. No file exists."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

import dataset_client as dc
from dataset_core.compute.runner import Runner
from dataset_core.limits import MIB
from dataset_core.plan import shipping
from dataset_core.protos import service_pb2 as pb
from dataset_core.sources.base import Listing, Source, Split

IMAGES = 1_281_167
FILES = 1024
GROUP_ROWS = 100
ENCODED_BYTES = 110_000
DECODED_BYTES = 224 * 224 * 3
BATCH_ROWS = 64


@dataclass(frozen=True)
class Images(Source):
    name = "read_images"

    def inspect(self) -> Listing:
        splits = []
        for file in range(FILES):
            rows = IMAGES * (file + 1) // FILES - IMAGES * file // FILES
            for start in range(0, rows, GROUP_ROWS):
                count = min(GROUP_ROWS, rows - start)
                splits.append(Split(count, f"train-{file:05}.parquet", first_row=start, size=count * ENCODED_BYTES))
        return Listing(pa.schema({"image": pa.binary()}), splits, "images", reader_bytes=2 * MIB)

    def read(self, split: Split, schema: pa.Schema, batch_rows: int) -> Iterator[pa.RecordBatch]:
        for start in range(0, split.rows, batch_rows):
            yield pa.record_batch([[bytes(ENCODED_BYTES)] * min(batch_rows, split.rows - start)], schema)


def _decode(row: dict[str, Any]) -> dict[str, Any]:
    return {"image": np.zeros(DECODED_BYTES, np.uint8)}


def described() -> pb.Dataset:
    plan = dc.Pipeline.from_source(Images()).shuffle().map(_decode).repeat().batch(BATCH_ROWS, remainder="drop").plan
    record = shipping.pack(plan)
    record.description.CopyFrom(Runner(plan).describe())
    return record
