"""Rows that the user's own Python objects make: indexable datasets and generators."""

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dataset_core.arrays.to_arrow import columns_of, conform, make_batch, to_arrow
from dataset_core.arrays.types import is_settled
from dataset_core.errors import SchemaError, SourceError
from dataset_core.seeds import borrowed_globals, derive
from dataset_core.sources.base import IndexedSource, Listing, Source, Split
from dataset_core.sources.memory import RangeSource
from dataset_core.stages.base import BlockRun
from dataset_core.stages.functions import Map

GROUP_ROWS = 64  # fixed, so that a generator's random draws do not depend on the size of blocks
PATIENCE_ROWS = 20_000


def as_row(item: Any, columns: tuple[str, ...] | None) -> dict[str, Any]:
    """A new dict, since a generator may yield the same one again with other values."""
    if type(item) is dict and columns is None:  # ten times quicker than the next test
        return item.copy()
    if isinstance(item, Mapping):
        return dict(item) if columns is None else {name: item[name] for name in columns}
    if not isinstance(item, tuple):
        item, columns = (item,), columns or ("data",)
    names = columns or getattr(item, "_fields", None) or [f"item_{i}" for i in range(len(item))]
    if len(names) != len(item):
        raise ValueError(f"columns= has {len(names)} names, but the item has {len(item)} values")
    return dict(zip(names, item, strict=True))


@dataclass(frozen=True, eq=False)
class IndexSource(IndexedSource):
    """The indexes of a dataset. `GetItem` looks them up, so that happens like any `map`: seeded, and row by row."""

    name = "from_indexable"

    length: int
    version: str

    def inspect(self) -> Listing:
        indexes = RangeSource(range(self.length)).inspect()
        return Listing(indexes.schema, indexes.splits, f"{derive(self.length, self.version):016x}")

    def take(self, rows: range | NDArray[np.int64], schema: pa.Schema, split: Split) -> pa.RecordBatch:
        return RangeSource(range(self.length)).take(rows, schema, split)


class GetItem(Map):
    kind = "getitem"

    @property
    def label(self) -> str:
        return "from_indexable's __getitem__"


def get_item(dataset: Any, columns: tuple[str, ...] | None, index: dict[str, int]) -> dict[str, Any]:
    return as_row(dataset[index["id"]], columns)


@dataclass(frozen=True, eq=False)
class GeneratorSource(Source):
    """A split is a shard. Without shards, the function takes no argument."""

    name = "from_generator"
    counted = False
    shareable = False
    block_rows = range(GROUP_ROWS, 1024)

    function: Callable[..., Iterable[Any]]
    shards: tuple[Any, ...] | None
    shard_rows: int
    columns: tuple[str, ...] | None
    declared: Mapping[str, pa.DataType]
    version: str  # of the function and the shards, which stand where other sources have files

    def inspect(self) -> Listing:
        count = 1 if self.shards is None else len(self.shards)
        splits = [Split(self.shard_rows, f"shard {number}", number) for number in range(count)]
        rows: list[dict[str, Any]] = []
        schema = None
        for split in splits:
            with contextlib.closing(self._runs(split, [GROUP_ROWS])) as groups:
                for _, group in groups:
                    rows += group
                    schema = self._batch(rows, None, split, 0).schema
                    if len(rows) >= PATIENCE_ROWS or (len(rows) >= 8 and all(map(is_settled, schema.types))):
                        return self._listing(schema, splits)
        if schema is None and not self.declared:
            raise SourceError("the generator yields no rows, so its columns are unknown. Pass schema=.")
        return self._listing(schema or pa.schema(self.declared), splits)

    def read(self, split: Split, schema: pa.Schema, batch_rows: int) -> Iterator[pa.RecordBatch]:
        # A block's first group comes alone, as a reader asks for it to learn whether the block before is the last.
        sizes = [GROUP_ROWS, batch_rows - GROUP_ROWS] if batch_rows > GROUP_ROWS else [GROUP_ROWS]
        with contextlib.closing(self._runs(split, sizes)) as runs:
            for start, rows in runs:
                try:
                    batches: Iterable[pa.RecordBatch] = [self._batch(rows, schema, split, start)]
                except SchemaError:  # let the groups before the one at fault through
                    places = range(0, len(rows), GROUP_ROWS)
                    batches = (self._batch(rows[at : at + GROUP_ROWS], schema, split, start + at) for at in places)
                yield from batches

    def _listing(self, schema: pa.Schema, splits: list[Split]) -> Listing:
        return Listing(schema, splits, f"{derive(self.version, self.shard_rows):016x}")

    def _items(self, number: int) -> Generator[Any, None, None]:
        yield from self.function() if self.shards is None else self.function(self.shards[number])

    def _runs(self, split: Split, sizes: list[int]) -> Generator[tuple[int, list[dict[str, Any]]], None, None]:
        """Runs of whole groups, of each of these sizes in turn, with their places in the shard."""
        start = 0
        with contextlib.closing(self._items(split.locator)) as items:
            for size in itertools.cycle(sizes):
                rows: list[dict[str, Any]] = []
                try:
                    self._draw(items, split, range(start, start + size, GROUP_ROWS), rows)
                except Exception as cause:
                    if whole := len(rows) - len(rows) % GROUP_ROWS:
                        yield start, rows[:whole]
                    place = f"row {start + len(rows)} of {split.file}"
                    raise BlockRun(split.file, place, skip_errors=False).blame(cause, self.name) from cause
                if not rows:
                    return
                yield start, rows
                start += len(rows)

    def _draw(self, items: Iterator[Any], split: Split, groups: range, rows: list[dict[str, Any]]) -> None:
        with borrowed_globals() as reseed:
            for start in groups:
                reseed(derive("generator", split.locator, start))
                rows.extend(map(as_row, itertools.islice(items, GROUP_ROWS), itertools.repeat(self.columns)))
                if len(rows) < start + GROUP_ROWS - groups.start:
                    break

    def _batch(self, rows: list[dict[str, Any]], schema: pa.Schema | None, split: Split, start: int) -> pa.RecordBatch:
        try:
            columns = columns_of(rows)
            kinds = self.declared if schema is None else dict(zip(schema.names, schema.types, strict=True))
            if kinds.keys() - columns.keys() or (schema is not None and len(kinds) != len(columns)):
                raise SchemaError(f"the columns are {list(columns)} here, but {list(kinds)} in the schema")
            arrays = {name: to_arrow(columns[name], name, kinds.get(name)) for name in (kinds if schema else columns)}
            for name, kind in kinds.items():
                arrays[name] = conform(arrays[name], kind, name, declared=name in self.declared, rounding=False)
            return make_batch(arrays)
        except SchemaError as error:
            raise SchemaError(
                f"{self.name} on rows {start} to {start + len(rows) - 1} of {split.file}: {error}"
            ) from None
