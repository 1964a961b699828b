"""Parquet files, plain or in Hive partitions. A split is a row group."""

import functools
import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from dataset_core.arrays.types import plain_schema
from dataset_core.errors import SourceError
from dataset_core.limits import MIB
from dataset_core.sources import files, hive, int96, probes
from dataset_core.sources.base import Listing, Source, Split
from dataset_core.sources.files import File
from dataset_core.sources.schemas import unify
from dataset_core.sources.stores import handles

if TYPE_CHECKING:
    from dataset_core.sources.predicates import Predicate


class _Footer(NamedTuple):
    metadata: pq.FileMetaData
    version: str


class _Summary(NamedTuple):
    schema: pa.Schema
    version: str
    group_rows: list[int]
    group_bytes: list[int]
    coarse: pa.Schema | None  # with INT96 as microseconds, if it has any


@dataclass(frozen=True, eq=False)
class ParquetSource(Source):
    name = "read_parquet"
    columnar = True

    paths: files.FileSet
    columns: tuple[str, ...] | None
    predicate: "Predicate | None" = None  # only rules out files and row groups; `Where` picks the rows
    partitioning: bool = True

    def files(self) -> list[str]:
        return [file.name for file in self._find()]

    def inspect(self) -> Listing:
        listed = self._find()
        found = {file.name: file for file in [file for file in listed if file.size] or listed[:1]}
        names = list(found)
        key_schema, values = hive.partitions(names) if self.partitioning else (pa.schema([]), [{}] * len(names))
        keys, columns = dict(zip(names, values, strict=True)), self.columns

        def with_keys(stored: pa.Schema) -> pa.Schema:
            added = [key for key in key_schema if key.name not in stored.names]
            return pa.schema([*stored, *added]) if added else stored

        if self.predicate:
            stored = files.inspect_each([found[names[0]]], self._summarise)[0].schema
            needed = self.predicate.columns(with_keys(stored))
            columns = columns and tuple(dict.fromkeys([*columns, *needed]))
            admitted = self.predicate.admits([_absent(each, stored) for each in values], with_keys(stored))
            names = list(itertools.compress(names, admitted)) or names[:1]
        kept = [found[name] for name in names]
        summaries = files.inspect_each(kept, self._summarise, self.paths.is_local(names[0]))
        holders = [file for file, s in zip(kept, summaries, strict=True) if s.coarse and any(s.group_rows)]
        if (unit := self._int96_unit(holders, columns)) == "us":
            summaries = [s._replace(schema=s.coarse) if s.coarse else s for s in summaries]
        # A file without rows often has other types, or no columns at all.
        filled = {name: s for name, s in zip(names, summaries, strict=True) if any(s.group_rows)}
        schema = unify({name: with_keys(s.schema) for name, s in (filled or {names[0]: summaries[0]}).items()}, columns)

        def splits_of(name: str) -> list[Split]:
            summary = filled[name]
            constants, starts = _absent(keys[name], summary.schema), [0, *itertools.accumulate(summary.group_rows)]
            groups: Iterable[int] = range(len(summary.group_rows))
            if self.predicate:
                groups = sorted(self.predicate.row_groups(self.paths, name, constants, with_keys(summary.schema)))
            rows, sizes = summary.group_rows, summary.group_bytes
            locator = (summary.version, constants, found[name], unit if summary.coarse else None)
            return [Split(rows[i], name, (i, *locator), starts[i], size=sizes[i]) for i in groups]

        splits = list(itertools.chain(*files.inspect_each(list(filled), splits_of, local=not self.predicate)))
        largest = max((size for summary in summaries for size in summary.group_bytes), default=0)
        return Listing(
            schema,
            splits,
            files.fingerprint(names, [summary.version for summary in summaries]),
            # A reader holds a page, a dictionary and a read buffer for each column.
            reader_bytes=min(2 * largest, len(schema) * 2 * MIB),
            contents=self.paths.contents(kept, probes.FEWER_BYTES),
            files=kept,
            stamps=[summary.version for summary in summaries],
        )

    def read(self, split: Split, schema: pa.Schema, batch_rows: int) -> Iterator[pa.RecordBatch]:
        group, version, constants, file, unit = split.locator
        with self.paths.reader(file) as stored:
            try:
                if file.size <= files.SMALL_FILE_BYTES:  # one request, and the footer is parsed once
                    handle = pa.BufferReader(stored.read(0, file.size))
                    reader = _open(file, handle, unit=unit)
                    footer = _footer(reader, handle)
                else:
                    handle, footer = handles.unchecked(stored), _cached_footer(self, file)
                    buffer = 0 if batch_rows >= split.rows else MIB // 16 if stored.store.local else MIB
                    reader = _open(file, handle, footer.metadata, buffer, unit)
                if footer.version != version:
                    raise file.changed("it has another footer")
                wanted = set(schema.names) - constants.keys()
                leaves = [leaf for leaf, steps in enumerate(reader.column_paths) if steps[0] in wanted]
                if unit:
                    int96.check(_opener(file, handle, footer.metadata), file.name, group, leaves, unit)
                for batch in reader.iter_batches(batch_rows, [group], leaves, use_threads=False):
                    stored.check()
                    for key in constants.keys() & schema.names:
                        value = pa.scalar(constants[key], schema.field(key).type)
                        batch = batch.append_column(key, pa.repeat(value, len(batch)))
                    yield batch
            except (OSError, pa.ArrowException, SourceError) as error:
                if isinstance(error, OSError) and not (_is_damage(error) or isinstance(error, FileNotFoundError)):
                    raise
                stored.check()  # a file that is being rewritten looks damaged
                if isinstance(error, OSError) and _is_damage(error):
                    raise SourceError(f"{file} is corrupt in row group {group}: {error}") from error
                raise

    def read_footer(self, file: File) -> _Footer:
        with self.paths.reader(file) as stored:
            handle = handles.unchecked(stored)
            return _footer(_open(file, handle), handle)

    def _find(self) -> list[File]:
        return self.paths.find(files.data_files(".parquet"))

    def _summarise(self, file: File) -> _Summary:
        metadata, version = self.read_footer(file)
        groups = [metadata.row_group(i) for i in range(metadata.num_row_groups)]
        schema, nanoseconds = _plain_schema(metadata.schema.to_arrow_schema().serialize().to_pybytes())
        coarse = None
        if nanoseconds and int96.leaves(metadata):
            coarse = plain_schema(_open(file, pa.BufferReader(b""), metadata, unit="us").schema_arrow)
        rows, sizes = [group.num_rows for group in groups], [group.total_byte_size for group in groups]
        return _Summary(schema, version, rows, sizes, coarse)

    def _int96_unit(self, holders: list[File], columns: tuple[str, ...] | None) -> str:
        """Microseconds hold every date. Nanoseconds are kept if the first rows of some files have any."""

        def is_fine(file: File) -> bool:
            with self.paths.reader(file) as stored:
                return int96.starts_fine(_opener(file, handles.unchecked(stored), None), columns)

        return "ns" if any(files.inspect_each(files.spread(holders), is_fine)) else "us"


def _opener(file: File, handle: pa.NativeFile, metadata: pq.FileMetaData | None) -> int96.Opener:
    return functools.partial(_open, file, handle, metadata, MIB)


def _open(
    file: File, handle: pa.NativeFile, metadata: pq.FileMetaData | None = None, buffer: int = 0, unit: str | None = None
) -> Any:
    """The reader inside a `ParquetFile`, which itself adds a third to the cost of a tiny file."""
    reader = pq.ParquetReader()
    try:
        reader.open(
            handle,
            metadata=metadata,
            pre_buffer=False,
            buffer_size=buffer,
            coerce_int96_timestamp_unit=unit,
            page_checksum_verification=True,
            arrow_extensions_enabled=True,
        )
    except (pa.ArrowInvalid, OSError) as error:
        if isinstance(error, OSError) and not _is_damage(error):
            raise
        raise SourceError(f"{file} is not Parquet, or is truncated or corrupt: {error}") from error
    return reader


def _footer(reader: Any, handle: pa.NativeFile) -> _Footer:
    size = reader.metadata.serialized_size + 8
    return _Footer(reader.metadata, hashlib.sha256(handle.read_at(size, handle.size() - size)).hexdigest()[:16])


@functools.lru_cache(64)
def _cached_footer(source: ParquetSource, file: File) -> _Footer:
    """Parsing a footer costs as much as all its row groups, so it is not done for each of them."""
    return source.read_footer(file)


@functools.lru_cache(16)
def _plain_schema(serialized: bytes) -> tuple[pa.Schema, bool]:
    """Thousands of files usually share one schema, which is then converted once. Also, whether it has any ns."""
    schema = plain_schema(pa.ipc.read_schema(pa.py_buffer(serialized)))
    return schema, any("timestamp[ns" in str(kind) for kind in schema.types)


def _absent(keys: dict[str, Any], stored: pa.Schema) -> dict[str, Any]:
    """A partition key that the file also stores is read from the file."""
    return {key: value for key, value in keys.items() if key not in stored.names}


def _is_damage(error: OSError) -> bool:
    """Arrow reports a page that does not decode as an OSError too."""
    signs = ("thrift", "corrupt", "decompress", "crc", "page", "parquet", "end of stream")
    own_words = re.sub(r"'[^']*'|\S*[/.]\w\S*", "", str(error)).lower()  # a store's error quotes the file's path
    return type(error) is OSError and error.errno is None and any(sign in own_words for sign in signs)
