"""Arrow IPC, in the file format (Feather) or the stream format (the cache files of Hugging Face datasets)."""

import contextlib
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from dataset_core.arrays.types import plain_schema
from dataset_core.errors import SourceError
from dataset_core.sources import files, streams
from dataset_core.sources.base import Listing, Source, Split
from dataset_core.sources.files import File, FileSet
from dataset_core.sources.schemas import unify, with_index
from dataset_core.sources.streams import Opened, StreamSource

_MAGIC = b"ARROW1\0\0"


def _is_data(name: str) -> bool:
    """Hugging Face keeps the results of `map` and `filter` beside a dataset, as cache-<hash>.arrow."""
    return files.data_files()(name) and not re.fullmatch(r"cache-[0-9a-f]{16}.*\.arrow", name)


def _unify(schemas: dict[str, pa.Schema], columns: tuple[str, ...] | None) -> pa.Schema:
    return unify({file: plain_schema(schema) for file, schema in schemas.items()}, columns)


def _checked(batch: pa.RecordBatch, names: list[str]) -> pa.RecordBatch:
    """The format has no checksums, and bad offsets would crash whoever follows them."""
    batch = batch.select(names).replace_schema_metadata()
    batch.validate(full=True)
    return batch


@dataclass(frozen=True, eq=False)
class MappedArrowSource(Source):
    """Local files. They are mapped, so batches are counted and passed over without reading them."""

    name = "read_arrow"
    columnar = True

    paths: FileSet
    columns: tuple[str, ...] | None

    def files(self) -> list[str]:
        return [file.name for file in self.paths.find(_is_data)]

    def inspect(self) -> Listing:
        found = self.paths.find(_is_data)
        filled = [file for file in found if file.size] or found
        surveys = dict(zip(filled, files.inspect_each(filled, self._survey, local=True), strict=True))
        schemas = {file.name: schema for file, (schema, splits) in surveys.items() if splits}
        return Listing(
            _unify(schemas or {filled[0].name: surveys[filled[0]][0]}, self.columns),
            [split for _, splits in surveys.values() for split in splits],
            self.paths.identify(found),
            contents=self.paths.contents(found),
            files=found,
        )

    def read(self, split: Split, schema: pa.Schema, batch_rows: int) -> Iterator[pa.RecordBatch]:
        file, start, stop = split.locator
        with self._open(file, None) as reader:
            for batch in _batches(reader, start, stop):
                yield _checked(batch, schema.names)

    def _survey(self, file: File) -> tuple[pa.Schema, list[Split]]:
        with self._open(file, None) as reader:
            schema = reader.schema
        with self._open(file, [0]) as reader:  # in a compressed file, other columns would be expanded too
            counts = list(map(len, _batches(reader, 0, None)))
        step = max(1, round(len(counts) * streams.RANGE_BYTES / file.size))
        starts = [0, *itertools.accumulate(counts)]
        groups = (range(start, min(start + step, len(counts))) for start in range(0, len(counts), step))
        splits = (
            Split(starts[each.stop] - starts[each.start], file.name, (file, each.start, each.stop), starts[each.start])
            for each in groups
        )
        return schema, [split for split in splits if split.rows]

    @contextlib.contextmanager
    def _open(self, file: File, fields: list[int] | None) -> Iterator[Any]:
        self.paths.check(file)
        options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=fields)
        with pa.memory_map(self.paths.locate(file.name)[1]) as mapped:
            opener = pa.ipc.open_file if mapped.read_at(len(_MAGIC), 0) == _MAGIC else pa.ipc.open_stream
            try:
                yield opener(mapped, options=options)
            except (OSError, pa.ArrowException) as error:
                raise SourceError(f"{file.name} is not Arrow IPC, or is truncated or corrupt: {error}") from error


def _batches(reader: Any, start: int, stop: int | None) -> Iterator[pa.RecordBatch]:
    if isinstance(reader, pa.ipc.RecordBatchFileReader):
        return map(reader.get_batch, range(reader.num_record_batches)[start:stop])
    return itertools.islice(reader, start, stop)


@dataclass(frozen=True, eq=False)
class StreamedArrowSource(StreamSource):
    """Remote or compressed files, which would have to be read whole to count their rows."""

    name = "read_arrow"

    def is_data(self, name: str) -> bool:
        return _is_data(name)

    def records(self, opened: Opened) -> Iterator[pa.RecordBatch]:
        if opened.stream.peek(len(_MAGIC)).startswith(_MAGIC):
            opened.stream.read(len(_MAGIC))  # the file format wraps a stream
            while opened.stream.peek(4).startswith(bytes(4)):
                opened.stream.read(4)  # some writers pad it further
        try:
            reader = pa.ipc.open_stream(opened.stream, options=pa.ipc.IpcReadOptions(use_threads=False))
            yield pa.RecordBatch.from_arrays([pa.nulls(0, kind) for kind in reader.schema.types], schema=reader.schema)
            yield from reader
        except OSError as error:
            if "message body" not in str(error):
                raise
            raise pa.ArrowInvalid(f"it is truncated: {error}") from error

    def learn(self, samples: dict[str, pa.RecordBatch]) -> pa.Schema:
        filled = {file: batch for file, batch in samples.items() if len(batch)} or samples
        return _unify({file: batch.schema for file, batch in filled.items()}, self.columns)

    def decode(self, batch: pa.RecordBatch, split: Split, row: int, schema: pa.Schema) -> pa.RecordBatch:
        if batch.schema.names != schema.names:
            batch = with_index(batch, schema)
            _unify({"the first file": schema, split.label: batch.schema}, self.columns)
        return _checked(batch, schema.names)
