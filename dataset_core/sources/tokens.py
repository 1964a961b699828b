"""Files of nothing but token ids, each cut into sequences of one length."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dataset_core.arrays.to_arrow import make_batch, to_arrow
from dataset_core.errors import SchemaError, SourceError
from dataset_core.limits import MIB
from dataset_core.sources import files, probes
from dataset_core.sources.base import IndexedSource, Listing, Split
from dataset_core.sources.files import File, FileSet
from dataset_core.sources.stacks import Stack, Stored
from dataset_core.sources.token_files import layout_of


@dataclass(frozen=True, eq=False)
class TokenSource(IndexedSource):
    name = "read_tokens"

    paths: FileSet
    length: int
    dtype: np.dtype[Any] | None

    def files(self) -> list[str]:
        return [file.name for file in self._find()]

    def inspect(self) -> Listing:
        found = self._find()
        index_bytes = probes.PROBED_BYTES // len(found)
        stored = files.inspect_each(
            found, lambda file: self._cut(file, index_bytes), self.paths.is_local(found[0].name)
        )
        if not (parts := [each for each in stored if each.shape[0]]):
            largest = max(stored, key=lambda each: each.file.size)
            count = (largest.file.size - largest.offset) // largest.dtype.itemsize
            raise SourceError(f"length={self.length} is more than any file holds: {largest.file} has {count:,} tokens")
        if other := next((each for each in parts if each.dtype != parts[0].dtype), None):
            raise SchemaError(
                f"{parts[0].file} holds {parts[0].dtype} but {other.file} holds {other.dtype}. Read each kind by "
                "itself, convert one with map_batches, and join them with `mix` or `concat`."
            )
        stack = Stack(parts)
        split = Split(len(stack), locator=stack, size=len(stack) * self.length * stack.dtype.itemsize)
        schema = _batch(np.zeros((1, self.length), stack.dtype)).schema
        fingerprint = self.paths.identify(found, self.length, stack.dtype.str)
        return Listing(
            schema,
            [split],
            fingerprint,
            contents=self.paths.contents(found, MIB),  # a mix may have hundreds of these sources
            files=[each.file for each in stored],
            stamps=[f"{self.length} {each.dtype}" for each in stored],
            file_rows=[each.shape[0] for each in stored],
        )

    def take(self, rows: range | NDArray[np.int64], schema: pa.Schema, split: Split) -> pa.RecordBatch:
        return _batch(split.locator.take(self.paths, rows))

    def _find(self) -> list[File]:
        found = self.paths.find(lambda name: name.lower().endswith((".bin", ".npy")))
        if not (data := [file for file in found if not file.name.endswith(".idx")]):
            raise SourceError(f"{found[0]} is an index. Name the .bin file beside it.")
        return data

    def _cut(self, file: File, index_bytes: int) -> Stored:
        dtype, offset = layout_of(self.paths, file, self.dtype, index_bytes)
        rows = (file.size - offset) // (dtype.itemsize * self.length)
        return Stored(file, (rows, self.length), False, dtype, offset)


def _batch(tokens: NDArray[Any]) -> pa.RecordBatch:
    return make_batch({"tokens": to_arrow(tokens, "tokens")})
