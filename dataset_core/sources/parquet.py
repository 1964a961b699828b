"""Parquet files, plain or in Hive partitions. A split is a row group."""

import functools
import hashlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from dataset_core.arrays.types import plain_schema
from dataset_core.errors import SourceError
from dataset_core.limits import MIB
from dataset_core.sources import files, hive
from dataset_core.sources.base import Listing, Source, Split
from dataset_core.sources.schemas import unify

if TYPE_CHECKING:
    from dataset_core.sources.predicates import Predicate

TINY_FILE_BYTES = MIB // 16  # Arrow reads this much to find any footer
PROBED_BYTES = 2 * MIB  # the footers already tell most rewrites apart


class _Footer(NamedTuple):
    metadata: pq.FileMetaData
    version: str


class _Summary(NamedTuple):
    schema: pa.Schema
    version: str
    group_rows: list[int]
    group_bytes: list[int]


@dataclass(frozen=True, eq=False)
class ParquetSource(Source):
    name = "read_parquet"
    columnar = True

    paths: files.FileSet
    columns: tuple[str, ...] | None
    predicate: "Predicate | None" = None  # only rules out files and row groups; `Where` picks the rows
    partitioning: bool = True

    def files(self) -> list[str]:
        return [file.name for file in self.paths.find(files.data_files())]

    def inspect(self) -> Listing:
        found = self.paths.find(files.data_files())
        names = [file.name for file in found if file.size] or [found[0].name]
        key_schema, values = hive.partitions(names) if self.partitioning else (pa.schema([]), [{}] * len(names))
        keys, columns = dict(zip(names, values, strict=True)), self.columns

        def with_keys(stored: pa.Schema) -> pa.Schema:
            added = [key for key in key_schema if key.name not in stored.names]
            return pa.schema([*stored, *added]) if added else stored

        if self.predicate:
            stored = files.inspect_each(names[:1], self._summarise)[0].schema
            needed = self.predicate.columns(with_keys(stored))
            columns = columns and tuple(dict.fromkeys([*columns, *needed]))
            admitted = self.predicate.admits([_absent(each, stored) for each in values], with_keys(stored))
            names = list(itertools.compress(names, admitted)) or names[:1]
        kept = set(names)
        summaries = files.inspect_each(names, self._summarise, self.paths.is_local(names[0]))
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
            return [Split(rows[i], name, (i, summary.version, constants), starts[i], size=sizes[i]) for i in groups]

        splits = list(itertools.chain(*files.inspect_each(list(filled), splits_of, local=not self.predicate)))
        largest = max((size for summary in summaries for size in summary.group_bytes), default=0)
        return Listing(
            schema,
            splits,
            files.fingerprint(names, [summary.version for summary in summaries]),
            # A reader holds a page, a dictionary and a read buffer for each column.
            reader_bytes=min(2 * largest, len(schema) * 2 * MIB),
            rereads=8 if self.paths.is_local(names[0]) else 2,
            contents=self.paths.contents([file for file in found if file.name in kept], PROBED_BYTES),
        )

    def read(self, split: Split, schema: pa.Schema, batch_rows: int) -> Iterator[pa.RecordBatch]:
        group, version, constants = split.locator
        filesystem, path = self.paths.locate(split.file)
        with filesystem.open_input_file(path) as handle:
            if handle.size() <= TINY_FILE_BYTES:  # one request, and the footer is parsed once
                handle = pa.BufferReader(handle.read_buffer())
                reader = _open(split.file, handle)
                footer = _footer(reader, handle)
            else:
                footer = _cached_footer(self, split.file, handle.size(), filesystem.get_file_info(path).mtime_ns)
                reader = _open(split.file, handle, footer.metadata, 0 if batch_rows >= split.rows else MIB // 16)
            if footer.version != version:
                raise SourceError(f"{split.file} changed after the dataset was registered; register it again")
            try:
                stored = set(schema.names) - constants.keys()
                leaves = [leaf for leaf, steps in enumerate(reader.column_paths) if steps[0] in stored]
                for batch in reader.iter_batches(batch_rows, [group], leaves, use_threads=False):
                    for key in constants.keys() & schema.names:
                        value = pa.scalar(constants[key], schema.field(key).type)
                        batch = batch.append_column(key, pa.repeat(value, len(batch)))
                    yield batch
            except OSError as error:
                if _is_damage(error):
                    raise SourceError(f"{split.file} is corrupt in row group {group}: {error}") from error
                raise

    def read_footer(self, file: str) -> _Footer:
        filesystem, path = self.paths.locate(file)
        with filesystem.open_input_file(path) as handle:
            return _footer(_open(file, handle), handle)

    def _summarise(self, file: str) -> _Summary:
        metadata, version = self.read_footer(file)
        groups = [metadata.row_group(i) for i in range(metadata.num_row_groups)]
        return _Summary(
            _plain_schema(metadata.schema.to_arrow_schema().serialize().to_pybytes()),
            version,
            [group.num_rows for group in groups],
            [group.total_byte_size for group in groups],
        )


def _open(file: str, handle: pa.NativeFile, metadata: pq.FileMetaData | None = None, buffer: int = 0) -> Any:
    """The reader inside a `ParquetFile`, which itself adds a third to the cost of a tiny file."""
    reader = pq.ParquetReader()
    try:
        reader.open(
            handle,
            metadata=metadata,
            pre_buffer=False,
            buffer_size=buffer,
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
def _cached_footer(source: ParquetSource, file: str, size: int, modified: int) -> _Footer:
    """Parsing a footer costs as much as all its row groups, so it is not done for each of them."""
    return source.read_footer(file)


@functools.lru_cache(16)
def _plain_schema(serialized: bytes) -> pa.Schema:
    """Thousands of files usually share one schema, which is then converted once."""
    return plain_schema(pa.ipc.read_schema(pa.py_buffer(serialized)))


def _absent(keys: dict[str, Any], stored: pa.Schema) -> dict[str, Any]:
    """A partition key that the file also stores is read from the file."""
    return {key: value for key, value in keys.items() if key not in stored.names}


def _is_damage(error: OSError) -> bool:
    """Arrow reports a page that does not decode as an OSError too."""
    signs = ("thrift", "corrupt", "decompress", "crc", "page", "parquet", "end of stream")
    return error.errno is None and any(sign in str(error).lower().replace(".parquet", "") for sign in signs)
