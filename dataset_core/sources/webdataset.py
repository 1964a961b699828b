"""WebDataset shards: tar files in which neighbours with the same stem make one sample."""

import io
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import pyarrow as pa

from dataset_core.errors import SchemaError, SourceError
from dataset_core.sources import schemas
from dataset_core.sources.bad_records import BadRecords, failing
from dataset_core.sources.base import Split
from dataset_core.sources.streams import Opened, StreamSource
from dataset_core.sources.tar_names import Grouping

KEY = "__key__"
_TYPES = {KEY: pa.string(), "cls": pa.int64(), "txt": pa.string(), "text": pa.string(), "json": pa.string()}


class _Forward:
    """Lets `tarfile` seek in a stream. Its own stream mode copies every byte several times."""

    def __init__(self, stream: io.BufferedReader) -> None:
        self.read, self.tell = stream.read, stream.tell

    def seek(self, position: int) -> None:
        self.read(position - self.tell())


class _Member(tarfile.TarInfo):
    """`tarfile` takes a damaged or missing header for the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(str(error)) from error


@dataclass(frozen=True, eq=False)
class WebDatasetSource(StreamSource):
    name = "read_webdataset"

    split_at: str | None = None

    def options(self) -> dict[str, object]:
        return {name: value for name, value in super().options().items() if name != "split_at" or value == "last"}

    def records(self, opened: Opened) -> Iterator[pa.RecordBatch]:
        samples: list[dict[str, bytes]] = []
        start = 0
        for sample in self._samples(opened):
            samples.append(sample)
            if opened.stream.tell() - start >= opened.chunk_bytes:
                yield _batch(samples)
                samples, start = [], opened.stream.tell()
        if samples:
            yield _batch(samples)

    def learn(self, samples: dict[str, pa.RecordBatch]) -> pa.Schema:
        found = {
            file: pa.schema((name, _TYPES.get(name.rpartition(".")[2], pa.binary())) for name in batch.schema.names)
            for file, batch in samples.items()
        }
        return schemas.settle(found, self.columns, self.declared)

    def decode(self, batch: pa.RecordBatch, split: Split, row: int, schema: pa.Schema) -> pa.RecordBatch:
        if self.columns is None:
            schemas.refuse_new(batch.schema.names, schema, f"{split.label}, after sample {row},")
        columns = []
        for field in schema:
            values = batch[field.name] if field.name in batch.schema.names else pa.nulls(len(batch), pa.binary())
            try:
                columns.append(_convert(values, field.type))
            except ValueError:
                bad = failing(values, lambda some: _convert(some, field.type))  # noqa: B023
                message = (
                    f"{batch[KEY][bad[0]].as_py().decode()}.{field.name} in {split.label} is not {field.type}: "
                    f"{values[bad[0]].as_py()[:60]!r}. Pass schema={{{field.name!r}: pa.binary()}} for its bytes."
                )
                raise BadRecords(bad, message, SchemaError) from None
        return pa.RecordBatch.from_arrays(columns, schema=schema)

    def _samples(self, opened: Opened) -> Iterator[dict[str, bytes]]:
        sample: dict[str, bytes] = {}
        grouping = Grouping(opened.split.label, self.split_at, {*(self.columns or ()), *self.declared})
        for name, content in _members(opened):
            if not (parts := grouping.add(name)):
                continue
            key, suffix = parts[0].encode(errors="backslashreplace"), parts[1]
            if key != sample.get(KEY):
                if sample:
                    yield sample
                sample = {KEY: key}
            if self.columns is None or suffix in self.columns:
                sample[suffix] = content
        if sample:
            grouping.finish()
            yield sample


def _members(opened: Opened) -> Iterator[tuple[str, bytes]]:
    stream: Any = _Forward(opened.stream)
    place = "at its start (if it is compressed, pass compression=)"
    try:
        archive: Any = tarfile.TarFile(fileobj=stream, tarinfo=_Member)
        while member := archive.next():
            archive.members.clear()
            place = f"at or after {member.name}"
            if member.issparse() or member.islnk() or member.issym():
                raise SourceError(
                    f"{member.name} in {opened.split.label} is a link or a sparse file. Pack its content instead, "
                    "as `tar --dereference --hard-dereference` does."
                )
            if member.isreg():
                if len(content := stream.read(member.size)) < member.size:
                    raise tarfile.ReadError("unexpected end of data")
                yield member.name, content
        # Reading on also makes a decompressor verify its checksum.
        if stream.read().strip(b"\0"):
            raise tarfile.ReadError("data follows the end of the archive")
    except tarfile.TarError as error:
        raise SourceError(f"{opened.split.label} is not tar, or is truncated or corrupt {place}: {error}") from error


def _batch(samples: list[dict[str, bytes]]) -> pa.RecordBatch:
    names = [KEY, *sorted(set().union(*samples) - {KEY})]
    return pa.RecordBatch.from_struct_array(pa.array(samples, pa.struct((name, pa.binary()) for name in names)))


def _convert(values: pa.Array, kind: pa.DataType) -> pa.Array:
    if pa.types.is_primitive(kind):
        import pyarrow.compute as pc

        values = pc.ascii_trim_whitespace(values.cast(pa.string()))
    return values.cast(kind)
