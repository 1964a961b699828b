"""Reading many tiny splits as fewer, since a block costs more to schedule than a tiny file costs to read."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from dataset_core.execution.reading import SplitReader
from dataset_core.limits import MIB
from dataset_core.sources.base import Listing, Source, Split

FEWEST_BUNDLES = 512  # two of the widest default shuffle windows, so a first batch does not wait for every file
BUNDLE_BYTES = 2 * MIB


@dataclass(frozen=True)
class Bundle(Split):
    """Counted splits, end to end."""

    members: Sequence[Split] = ()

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


def bundled(source: Source, listing: Listing) -> Sequence[Split]:
    """It depends on the listing alone, so that the order does not change with the stages."""
    splits = listing.splits
    size = min(len(splits) // FEWEST_BUNDLES, BUNDLE_BYTES // max(1, listing.reader_bytes))
    if size < 4 or not source.counted:
        return splits
    groups = (splits[start : start + size] for start in range(0, len(splits), size))
    return [Bundle(sum(each.rows for each in group), group[0].file, members=group) for group in groups]


def open_split(source: Source, split: Split, schema: pa.Schema, batch_rows: int) -> SplitReader:
    return SplitReader(_Members(source) if isinstance(split, Bundle) else source, split, schema, batch_rows)


@dataclass(frozen=True)
class _Members(Source):
    name = "bundle"

    source: Source

    def inspect(self) -> Listing:
        return self.source.inspect()

    def read(self, split: Split, schema: pa.Schema, batch_rows: int) -> Iterator[pa.RecordBatch]:
        assert isinstance(split, Bundle)
        for member in split.members:
            with contextlib.closing(SplitReader(self.source, member, schema, batch_rows)) as reader:
                for start in range(0, member.rows, batch_rows):
                    read = reader.read(start, min(start + batch_rows, member.rows))
                    yield read.batch
                    if read.failure:
                        raise read.failure
