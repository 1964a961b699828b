"""Reading many tiny splits as fewer, since a block costs more to schedule than a tiny file costs to read."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import pyarrow as pa

from dataset_core.arrays import surprises
from dataset_core.compute.reading import decoded, decoded_parts, reading
from dataset_core.errors import DataServiceError, SchemaError, SourceError
from dataset_core.limits import MIB
from dataset_core.sources.bad_records import BadRecords
from dataset_core.sources.base import Listing, Source, Split
from dataset_core.sources.files import is_remote
from dataset_core.sources.retries import THREADS, each, retry_transient

FEWEST_BUNDLES = 512  # two of the widest default shuffle windows, so a first batch does not wait for every file
BUNDLE_BYTES = 2 * MIB
_BAD = pa.schema({"\0message": pa.binary(), "\0of the schema": pa.bool_()})  # stands for a record that does not parse


@dataclass(frozen=True)
class Bundle(Split):
    """Splits, end to end. Reading one replaces its members' estimated sizes with the true ones."""

    members: list[Split] = field(default_factory=list)

    @property
    def label(self) -> str:
        last = self.members[-1].file
        return f"{self.file} from row {self.members[0].first_row}" + (f" on to {last}" if last != self.file else "")

    def origin(self, row: int) -> tuple[str, int]:
        for member in self.members:
            if row < member.rows:
                break
            row -= member.rows
        return member.origin(member.first_row + row)


def bundle_size(listing: Listing, fewest: int = FEWEST_BUNDLES) -> int:
    """How many splits to read as one; 0 if it is not worth it."""
    size = min(len(listing.splits) // fewest, BUNDLE_BYTES // max(1, listing.reader_bytes))
    return size if size > 1 and len(listing.splits) >= FEWEST_BUNDLES // 2 else 0  # a few cost little as they are


def bundled(splits: Sequence[Split]) -> Split:
    return splits[0] if len(splits) == 1 else Bundle(sum(s.rows for s in splits), splits[0].file, members=list(splits))


def source_of(source: Source, split: Split) -> Source:
    """What reads this split, which may be a bundle."""
    members = _Members(source) if source.counted else _UncountedMembers(source)
    return members if isinstance(split, Bundle) else source


class _Records(NamedTuple):
    batch: pa.RecordBatch
    member: Split
    row: int


@dataclass(frozen=True)
class _Members(Source):
    """Decodes the records of many members at once, as a call costs more than a tiny file's rows."""

    name = "bundle"

    source: Source

    def inspect(self) -> Listing:
        return self.source.inspect()

    def read(self, split: Split, schema: pa.Schema, batch_rows: int) -> Iterator[pa.RecordBatch]:
        assert isinstance(split, Bundle)
        waiting: list[_Records] = []
        rows = 0
        for number, found in enumerate(self._each_member(split, schema, batch_rows)):
            if isinstance(found, DataServiceError):
                yield from self._decode(waiting, schema)
                raise found
            waiting += found
            rows += split.members[number].rows
            if rows >= batch_rows:
                yield from self._decode(waiting, schema)
                waiting, rows = [], 0
        yield from self._decode(waiting, schema)

    def decode(self, batch: pa.RecordBatch, split: Split, row: int, schema: pa.Schema) -> pa.RecordBatch:
        if batch.schema.equals(_BAD):
            message = batch[0][0].as_py().decode(errors="surrogatepass")
            raise BadRecords([0], message, SchemaError if batch[1][0].as_py() else SourceError)
        return batch

    def _each_member(
        self, bundle: Bundle, schema: pa.Schema, batch_rows: int
    ) -> Iterator[list[_Records] | DataServiceError]:
        """Remote ones are read several at a time."""

        def attempt(number: int) -> list[_Records] | DataServiceError:
            try:
                return self._records(bundle, number, schema, batch_rows)
            except DataServiceError as error:
                return error

        numbers, size = range(len(bundle.members)), THREADS if is_remote(self.source) else 1
        for first in numbers[::size]:
            yield from each(attempt, numbers[first : first + size], local=False)

    def _records(self, bundle: Bundle, number: int, schema: pa.Schema, batch_rows: int) -> list[_Records]:
        member = bundle.members[number]
        size = min(batch_rows, member.rows) if self.counted else batch_rows
        with reading(member.label, member.first_row):
            batches = retry_transient(lambda: list(filter(len, self.source.read(member, schema, size))))
        *starts, rows = itertools.accumulate(map(len, batches), initial=0)
        if rows != member.rows:
            if self.counted:
                raise SourceError(f"{member.label} has {rows} rows, not {member.rows}")
            bundle.members[number] = replace(member, rows=rows)
        return list(map(_Records, batches, itertools.repeat(member), starts))

    def _decode(self, records: list[_Records], schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        if not records:
            return
        try:
            batch = decoded(self.source, pa.concat_batches(one.batch for one in records), *records[0][1:], schema)
        except (pa.ArrowException, DataServiceError):  # their columns differ, or one is at fault and must be named
            batch = None
        if batch is not None and not surprises.has_misfits(batch):  # a surprise names its file too
            yield batch
            return
        for one in records:
            yield from map(_as_batch, decoded_parts(self.source, *one, schema))


def _as_batch(part: pa.RecordBatch | DataServiceError) -> pa.RecordBatch:
    if not isinstance(part, DataServiceError):
        return part
    return pa.record_batch([[str(part).encode(errors="surrogatepass")], [isinstance(part, SchemaError)]], schema=_BAD)


class _UncountedMembers(_Members):
    counted = False
