"""Parquet files. A split is a row group."""

import functools
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from dataset_core.arrays.types import plain_schema
from dataset_core.errors import SourceError
from dataset_core.limits import MIB
from dataset_core.sources import files
from dataset_core.sources.base import Listing, Source, Split

_NOT_DATA = (".crc", ".csv", ".json", ".log", ".md", ".py", ".txt", ".yaml", ".yml")


class _Footer(NamedTuple):
    metadata: pq.FileMetaData
    version: str


class _Summary(NamedTuple):
    schema: pa.Schema
    version: str
    group_rows: list[int]
    largest_group: int


@dataclass(frozen=True, eq=False)
class ParquetSource(Source):
    name = "read_parquet"

    paths: files.FileSet
    columns: tuple[str, ...] | None

    def files(self) -> list[str]:
        return self.paths.find(lambda name: not name.lower().endswith(_NOT_DATA))

    def inspect(self) -> Listing:
        names = self.files()
        summaries = files.inspect_each(names, self._summarise)
        found = list(zip(names, summaries, strict=True))
        # A file without rows often has other types, or no columns at all.
        schemas = {name: s.schema for name, s in found if any(s.group_rows)} or {names[0]: summaries[0].schema}
        schema = files.unify(schemas, self.columns)
        splits = []
        for name, summary in found:
            first_row = 0
            for group, rows in enumerate(summary.group_rows):
                splits.append(Split(rows, name, (group, summary.version), first_row))
                first_row += rows
        return Listing(
            schema,
            splits,
            files.fingerprint(names, [summary.version for summary in summaries]),
            # A reader holds a page, a dictionary and a read buffer for each column.
            reader_bytes=min(2 * max(summary.largest_group for summary in summaries), len(schema) * 2 * MIB),
            rereads=8 if self.paths.is_local(names[0]) else 2,
        )

    def read(self, split: Split, schema: pa.Schema, batch_rows: int) -> Iterator[pa.RecordBatch]:
        group, version = split.locator
        filesystem, path = self.paths.locate(split.file)
        info = filesystem.get_file_info(path)
        footer = _cached_footer(self, split.file, info.size, info.mtime_ns)
        if footer.version != version:
            raise SourceError(f"{split.file} changed after the dataset was registered; register it again")
        with filesystem.open_input_file(path) as handle:
            reader = pq.ParquetFile(
                handle,
                metadata=footer.metadata,
                pre_buffer=False,
                buffer_size=0 if batch_rows >= split.rows else MIB // 16,
                page_checksum_verification=True,
            )
            try:
                yield from reader.iter_batches(batch_rows, [group], schema.names, use_threads=False)
            except OSError as error:
                if _is_damage(error):
                    raise SourceError(f"{split.file} is corrupt in row group {group}: {error}") from error
                raise

    def read_footer(self, file: str) -> _Footer:
        filesystem, path = self.paths.locate(file)
        with filesystem.open_input_file(path) as handle:
            try:
                metadata = pq.read_metadata(handle)
            except (pa.ArrowInvalid, OSError) as error:
                if isinstance(error, OSError) and not _is_damage(error):
                    raise
                raise SourceError(f"{file} is not Parquet, or is truncated or corrupt: {error}") from error
            size = metadata.serialized_size + 8
            return _Footer(metadata, hashlib.sha256(handle.read_at(size, handle.size() - size)).hexdigest()[:16])

    def _summarise(self, file: str) -> _Summary:
        metadata, version = self.read_footer(file)
        groups = [metadata.row_group(i) for i in range(metadata.num_row_groups)]
        return _Summary(
            plain_schema(metadata.schema.to_arrow_schema()),
            version,
            [group.num_rows for group in groups],
            max((group.total_byte_size for group in groups), default=0),
        )


@functools.lru_cache(64)
def _cached_footer(source: ParquetSource, file: str, size: int, modified: int) -> _Footer:
    """Parsing a footer costs as much as all its row groups, so it is not done for each of them."""
    return source.read_footer(file)


def _is_damage(error: OSError) -> bool:
    """Arrow reports a page that does not decode as an OSError too."""
    signs = ("thrift", "corrupt", "decompress", "crc", "page", "parquet", "end of stream")
    return error.errno is None and any(sign in str(error).lower().replace(".parquet", "") for sign in signs)
