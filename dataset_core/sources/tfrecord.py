"""TFRecord files. A record is its length, a checksum of that, its bytes, and a checksum of those."""

import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import google_crc32c
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dataset_core.errors import SchemaError, SourceError
from dataset_core.sources import ranges, schemas, tf_canonical
from dataset_core.sources.bad_records import BadRecords
from dataset_core.sources.base import Split
from dataset_core.sources.streams import Opened, StreamSource
from dataset_core.sources.tf_example import Examples

T = TypeVar("T")

_HEAD, _TAIL = 12, 4
_length_at = struct.Struct("<Q").unpack_from


@dataclass(frozen=True, eq=False)
class TFRecordSource(StreamSource):
    name = "read_tfrecord"

    raw: bool = False

    def records(self, opened: Opened) -> Iterator[pa.RecordBatch]:
        rest, number, wanted = b"", 0, opened.chunk_bytes
        while more := opened.stream.read(wanted):
            chunk = rest + more
            offsets = _walk(chunk)
            _check_lengths(chunk, offsets, opened.split.label, number)
            starts = np.array(offsets if offsets[-1] <= len(chunk) else offsets[:-1], np.int64)
            yield pa.record_batch({"framed": ranges.cut(chunk, starts)})
            rest, number = chunk[starts[-1] :], number + len(starts) - 1
            wanted = max(opened.chunk_bytes, offsets[-1] - len(chunk))
        if rest:
            raise SourceError(f"{opened.split.label} is truncated in record {number}")

    def learn(self, samples: dict[str, pa.RecordBatch]) -> pa.Schema:
        if self.raw:
            return pa.schema([("record", pa.binary())])
        found, unread = {}, None
        for file, batch in samples.items():
            framed = batch["framed"]
            while len(framed) and file not in found:
                try:
                    found[file] = self._infer(_payloads(framed, file, 0), file)
                except BadRecords as bad:  # reported, or skipped, when the stream gets there
                    framed, unread = framed.take(np.delete(np.arange(len(framed)), bad.rows)), unread or bad.error
        if unread and not found:
            raise unread
        lists = {field.name for schema in found.values() for field in schema if pa.types.is_list(field.type)}
        for file, schema in found.items():
            found[file] = pa.schema(
                (name, pa.list_(kind) if name in lists and not pa.types.is_list(kind) else kind)
                for name, kind in zip(schema.names, schema.types, strict=True)
            )
        schema = schemas.settle(found, self.columns, self.declared)
        if not schema:
            raise SourceError(f"the records of {next(iter(samples))} hold no features. Pass raw=True for their bytes.")
        return schema

    def decode(self, batch: pa.RecordBatch, split: Split, row: int, schema: pa.Schema) -> pa.RecordBatch:
        records = _payloads(batch["framed"], split.label, row)
        if self.raw:
            return pa.RecordBatch.from_arrays([records.cast(pa.binary())], schema=schema)

        def columns(examples: Examples) -> pa.RecordBatch:
            others = examples.names.keys() - set(schema.names) if self.columns is None else ()
            if new := list(filter(examples.has_values, others)):
                raise ValueError(f"it has the new feature {min(new)!r}")
            return pa.RecordBatch.from_arrays([examples.column(field) for field in schema], schema=schema)

        return self._parse(records, split.label, row, columns, schema)

    def _infer(self, records: pa.Array, label: str) -> pa.Schema:
        return self._parse(records, label, 0, lambda examples: examples.infer(self.columns), pa.schema([]))

    def _parse(self, records: pa.Array, label: str, first: int, use: Callable[[Examples], T], schema: pa.Schema) -> T:
        try:
            return use(Examples(records))
        except ValueError:
            records = tf_canonical.rewritten(records, label, first)
        try:
            return use(Examples(records))
        except ValueError as error:
            bad = schemas.first_bad(records, lambda some: use(Examples(some)))
            raise SchemaError(
                f"record {first + bad} of {label} does not fit the schema: {error}. "
                + self._advice(Examples(records[bad : bad + 1]), schema)
            ) from None

    def _advice(self, record: Examples, schema: pa.Schema) -> str:
        wider = {}
        for field in record.infer(self.columns):
            known = schema.field(field.name) if field.name in schema.names else field.with_type(pa.null())
            try:
                if record.has_values(field.name):
                    record.column(known)
            except ValueError:
                if pa.types.is_null(known.type) or (pa.types.is_list(field.type) and not known.type.num_fields):
                    wider[field.name] = field.type
        if wider and len(schema):
            return f"Pass {schemas.advice({**self.declared, **wider})}, or leave it out with columns=[...]."
        return "No one schema= holds it: leave it out with columns=[...], or pass raw=True and parse it in a `map`."


def _walk(chunk: bytes) -> list[int]:
    """Where each record starts, and where the last ends. Each place follows from the one before, so this is a loop."""
    offsets, at, last = [0], 0, len(chunk) - _HEAD
    while at <= last:
        at += _length_at(chunk, at)[0] + _HEAD + _TAIL
        offsets.append(at)
    return offsets


def _masked(checksums: Iterator[int]) -> NDArray[np.uint32]:
    plain = np.fromiter(checksums, np.uint32)
    return ((plain >> 15) | (plain << 17)) + np.uint32(0xA282EAD8)


def _words(data: bytes | ranges.Bytes, kind: str, places: ranges.Offsets) -> NDArray[np.unsignedinteger]:
    size = np.dtype(kind).itemsize
    return np.ndarray((max(0, len(data) - size + 1),), kind, np.frombuffer(data, np.uint8), strides=(1,))[places]


def _check_lengths(chunk: bytes, offsets: list[int], label: str, first: int) -> None:
    starts = np.array(offsets[:-1], np.int64)
    lengths, which = np.unique(_words(chunk, "<u8", starts), return_inverse=True)
    expected = _masked(map(google_crc32c.value, lengths.view("V8").tolist()))[which]
    if len(bad := np.flatnonzero(expected != _words(chunk, "<u4", starts + 8))):
        hint = "" if first + bad[0] else " It may not be a TFRecord file, or may need compression='gzip' or 'zlib'."
        raise SourceError(f"{label} is corrupt: the length of record {first + bad[0]} fails its checksum.{hint}")


def _payloads(framed: pa.Array, label: str, first: int) -> pa.Array:
    data, offsets = ranges.layout(framed)
    records = ranges.gather(data, offsets[:-1] + _HEAD, offsets[1:] - _TAIL)
    found = _masked(map(google_crc32c.value, records.to_numpy(zero_copy_only=False)))
    if len(bad := np.flatnonzero(found != _words(data, "<u4", offsets[1:] - _TAIL))):
        raise BadRecords(bad.tolist(), f"{label} is corrupt: record {first + bad[0]} fails its checksum")
    return records
