"""Rows that the user's own Python objects make: indexable datasets and generators."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dataset_core.arrays.collecting import Collector, RowError
from dataset_core.arrays.objects import is_plain, to_pickles
from dataset_core.arrays.to_arrow import OPEN
from dataset_core.arrays.to_numpy import as_dicts
from dataset_core.arrays.types import PickledType, is_settled
from dataset_core.errors import SchemaError, SourceError
from dataset_core.seeds import Owned, borrowed_globals, derive
from dataset_core.sources.base import PATIENCE_ROWS, IndexedSource, Listing, Source, Split
from dataset_core.sources.memory import RangeSource
from dataset_core.stages.base import BlockRun, Stage, reaches_row_function
from dataset_core.stages.builtin import HashFilter
from dataset_core.stages.functions import Map, Tool
from dataset_core.stages.held import HELD
from dataset_core.stages.own_generators import survey
from dataset_core.stages.results import Misfit, Results

GROUP_ROWS = 64  # fixed, so that a generator's random draws do not depend on the size of blocks


# Snapshots hold a digest of `get_item` and `as_row` as they are. An edit to either would make saves start again.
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

    def set_up(self) -> Tool:
        assert isinstance(self.function, functools.partial)
        return Tool.of(functools.partial(_checked_item, *self.function.args))


def _checked_item(dataset: Any, columns: tuple[str, ...] | None, index: dict[str, int]) -> dict[str, Any]:
    if (item := dataset[index["id"]]) is None:
        raise ValueError(f"it returned None for index {index['id']}. To leave such items out, add .skip_errors(n).")
    return _as_row(item, columns)


def _as_row(item: Any, columns: tuple[str, ...] | None) -> dict[str, Any]:
    """For a caller that takes its own copy."""
    return item if type(item) is dict and columns is None else as_row(item, columns)


def get_item(dataset: Any, columns: tuple[str, ...] | None, index: dict[str, int]) -> dict[str, Any]:
    return as_row(dataset[index["id"]], columns)


@dataclass(frozen=True, eq=False)
class GeneratorSource(Source):
    """A split is a shard. Without shards, the function takes no argument."""

    name = "from_generator"
    counted = False
    shareable = False

    function: Callable[..., Iterable[Any]]
    shards: tuple[Any, ...] | None
    shard_rows: int
    columns: tuple[str, ...] | None
    declared: Mapping[str, pa.DataType]
    version: str  # of the function and the shards, which stand where other sources have files
    keeps_objects: bool = False  # for a row function, in all columns but the `keys` of a `split` on the way there
    keys: tuple[str, ...] = ()

    def inspect(self) -> Listing:
        count = 1 if self.shards is None else len(self.shards)
        splits = [Split(self.shard_rows, f"shard {number}", number) for number in range(count)]
        sample, schema = Collector(), None
        for split in splits:
            with contextlib.closing(self._runs(split, [GROUP_ROWS])) as groups:
                for start, group in groups:
                    with self._placed(split, range(start, start + len(group))):
                        sample.extend(as_dicts(group.columns, list(group.columns.values())))
                    schema = self._batch(sample, range(len(sample)), None, split, 0).schema
                    if len(sample) >= PATIENCE_ROWS or (len(sample) >= 8 and all(map(is_settled, schema.types))):
                        return self._listing(schema, splits)
        if schema is None and not self.declared:
            raise SourceError("the generator yields no rows, so its columns are unknown. Pass schema=.")
        return self._listing(schema or pa.schema(self.declared), splits)

    def read(self, split: Split, schema: pa.Schema, batch_rows: int) -> Iterator[pa.RecordBatch]:
        # A block's first group comes alone, as a reader asks for it to learn whether the block before is the last.
        sizes = [GROUP_ROWS, batch_rows - GROUP_ROWS] if batch_rows > GROUP_ROWS else [GROUP_ROWS]
        with contextlib.closing(self._runs(split, sizes)) as runs:
            for start, rows in runs:
                every = range(len(rows))
                try:
                    batches: Iterable[pa.RecordBatch] = [self._batch(rows, every, schema, split, start)]
                except SchemaError:  # let the groups before the one at fault through
                    groups = (every[at : at + GROUP_ROWS] for at in every[::GROUP_ROWS])
                    batches = (self._batch(rows, group, schema, split, start) for group in groups)
                yield from batches

    def _listing(self, schema: pa.Schema, splits: list[Split]) -> Listing:
        return Listing(schema, splits, f"{derive(self.version, self.shard_rows):016x}")

    def _items(self, number: int) -> Generator[Any, None, None]:
        yield from self.function() if self.shards is None else self.function(self.shards[number])

    def _runs(self, split: Split, sizes: list[int]) -> Generator[tuple[int, Collector], None, None]:
        """Runs of whole groups, of each of these sizes in turn, with their places in the shard."""
        start, (owned, may_draw) = 0, survey(self.function)
        may_draw = may_draw or (self.shards is not None and survey(self.shards[split.locator])[1])
        with contextlib.closing(self._items(split.locator)) as items:
            for size in itertools.cycle(sizes):
                rows = Collector(as_row=functools.partial(_as_row, columns=None))
                try:
                    self._draw(items, split, range(start, start + size, GROUP_ROWS), rows, owned, may_draw)
                except Exception as cause:
                    place = f"row {start + len(rows)} of {split.file}"
                    rows.cut(len(rows) - len(rows) % GROUP_ROWS)
                    if rows:
                        yield start, rows
                    if isinstance(cause, RowError):
                        raise SchemaError(f"{self.name} on {place}: {cause}") from None
                    raise BlockRun(split.file, place, skip_errors=False).blame(cause, self.name) from cause
                if not rows:
                    return
                yield start, rows
                start += len(rows)

    def _draw(
        self, items: Iterator[Any], split: Split, groups: range, rows: Collector, owned: Owned, seeded: bool
    ) -> None:
        named = None if self.columns is None else functools.partial(as_row, columns=self.columns)
        with borrowed_globals(owned) as reseed:
            for start in groups:
                if seeded:
                    reseed(derive("generator", split.locator, start))
                rows.extend(itertools.islice(items, GROUP_ROWS), named)
                if len(rows) < start + GROUP_ROWS - groups.start:
                    break

    @contextlib.contextmanager
    def _placed(self, split: Split, rows: range) -> Iterator[None]:
        try:
            yield
        except SchemaError as error:
            raise SchemaError(f"{self.name} on rows {rows[0]} to {rows[-1]} of {split.file}: {error}") from None

    def _batch(
        self, rows: Collector, some: range, schema: pa.Schema | None, split: Split, start: int
    ) -> pa.RecordBatch:
        with self._placed(split, range(start + some.start, start + some.stop)):
            results, arrays = Results(self.declared, schema), {}
            for name, kind in results.kinds(rows.columns).items():
                arrays[name] = self._column(rows.columns[name][some.start : some.stop], name, kind, results)
            return results.batch(arrays)

    def _column(self, values: list[Any], name: str, kind: pa.DataType | None, results: Results) -> "pa.Array | Misfit":
        if kind is None and self.keeps_objects and name not in self.keys and not is_plain(values, OPEN):
            kind = PickledType(HELD)
            with contextlib.suppress(SchemaError):
                kind = PickledType(results.column(values, name, None).type)
        try:
            return (
                to_pickles(values, name, kind) if isinstance(kind, PickledType) else results.column(values, name, kind)
            )
        except Misfit as misfit:
            return misfit


def feeding(source: Source, stages: Sequence[Stage]) -> Source:
    """The source as it suits the stages after it. A generator keeps its objects only for a row function."""
    if not isinstance(source, GeneratorSource):
        return source
    before = itertools.takewhile(lambda stage: not stage.takes_objects, stages)
    keys = tuple(stage.key for stage in before if isinstance(stage, HashFilter))
    return replace(source, keeps_objects=reaches_row_function("", stages), keys=keys)
