"""What a checkpoint is held against: the calls of each part of a plan, and the files of each source.

A *part* is a source, or a call that joins several inputs, with the calls that follow it up to the next that does.
"""

import functools
import itertools
import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dataset_core.plan.plan import Plan, Written
from dataset_core.sources.base import IndexedSource, Listing, Source

_FILES = pa.schema(
    {"name": pa.large_binary(), "size": pa.int64(), "stamp": pa.string(), "date": pa.int64(), "units": pa.int64()}
)


class Files(NamedTuple):
    """Those of one source, in its order."""

    names: list[bytes]
    marks: list[str]  # each changes with its file's rows, as far as listing it tells
    dates: NDArray[np.int64]  # 0 if unknown
    edges: NDArray[np.int64]  # where each one's splits begin, and the last one's end; of an indexed source, its rows


def serialized(plan: Plan, listings: Sequence[Listing]) -> bytes:
    batches = list(map(_files, plan.sources, listings))
    top = plan.root.inputs[0] if plan.root.op == "batch" else plan.root
    sources = zip(plan.sources, listings, strict=True)
    others = [
        name for source, listing in sources for name in (listing.other_files if listing.files else source.files())
    ]
    schema = _FILES.with_metadata({"parts": json.dumps(_part(top, itertools.count())), "others": json.dumps(others)})
    options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
    with pa.ipc.new_file(sink := pa.BufferOutputStream(), schema, options=options) as writer:
        for batch in batches:
            writer.write_batch(batch)
    return bytes(sink.getvalue())


class Catalog:
    def __init__(self, data: bytes) -> None:
        self._reader = pa.ipc.open_file(data, options=pa.ipc.IpcReadOptions(use_threads=False))
        #: The last part: its "calls", the numbers of its functions as "code", and the parts that are its "inputs".
        self.top: dict[str, Any] = json.loads(self._reader.schema.metadata[b"parts"])
        self.files = functools.cache(self._files)

    @property
    def names(self) -> list[str]:
        sources = range(self._reader.num_record_batches)
        names = [os.fsdecode(name) for source in sources for name in self.files(source).names]
        return sorted(names + json.loads(self._reader.schema.metadata[b"others"]))

    def _files(self, source: int) -> Files:
        columns = self._reader.get_batch(source)
        marks = map("{} {}".format, columns["size"].to_numpy().tolist(), columns["stamp"].to_pylist())
        edges = np.append(0, columns["units"].to_numpy().cumsum())
        return Files(columns["name"].to_pylist(), list(marks), columns["date"].to_numpy(), edges)


def _part(written: Written, functions: Iterator[int]) -> dict[str, Any]:
    if len(written.inputs) != 1 or written.op == "mix":
        inputs = [_part(each, functions) for each in written.inputs]
        return {"calls": [written.call], "code": [], "inputs": inputs}
    part = _part(written.inputs[0], functions)
    part["calls"] += [written.call] if written.op != "buckets" else []
    part["code"] += [next(functions)] if written.stage and written.stage.code else []
    return part


def _files(source: Source, listing: Listing) -> pa.RecordBatch:
    files, stamps, units = listing.files, listing.stamps or [""] * len(listing.files), listing.file_rows
    names = [file.name for file in files]
    if files and not isinstance(source, IndexedSource):
        splits, rows = Counter(split.file for split in listing.splits), Counter[str]()
        for split in listing.splits if source.counted else ():
            rows[split.file] += split.rows
        units, stamps = [splits[name] for name in names], list(map("{} {}".format, stamps, map(rows.get, names)))
    sizes, dates = [file.size for file in files], [max(0, file.version) for file in files]
    return pa.record_batch([list(map(os.fsencode, names)), sizes, stamps, dates, units], schema=_FILES)
