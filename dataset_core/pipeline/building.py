"""Building pipelines. Each method checks its arguments and the order of stages, and returns a new one."""

import functools
import numbers
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn, TypeAlias, cast

import pyarrow as pa

from dataset_core import checks
from dataset_core.checkpoints.changes import Policy
from dataset_core.compute import local
from dataset_core.compute.batches import BATCH_FORMATS, Batch
from dataset_core.order.outline import Batching
from dataset_core.pipeline import showing, tracing
from dataset_core.pipeline.hints import NO_INDEX
from dataset_core.plan.levels import outline_of
from dataset_core.plan.plan import Plan, Written
from dataset_core.seeds import derive
from dataset_core.sources.base import Source
from dataset_core.stages.audio import DecodeAudio
from dataset_core.stages.base import Stage
from dataset_core.stages.bucketing import Bucket, checked_bucketing
from dataset_core.stages.builtin import HashFilter, Select, Shuffle
from dataset_core.stages.filling import FillNull
from dataset_core.stages.functions import Filter, FlatMap, Map, MapBatches, is_class
from dataset_core.stages.images import CHANNELS, INTERPOLATIONS, DecodeImage, Framing
from dataset_core.stages.packing import METHODS, OVERFLOWS, Pack
from dataset_core.stages.padding import Fit, Pad, Sizes, checked_sizes
from dataset_core.stages.sequences import Padding, checked_padding
from dataset_core.stages.steps import MapStep

Function = Callable[..., Any]
Declared: TypeAlias = Mapping[str, pa.DataType] | pa.Schema | None


@dataclass(frozen=True, eq=False, repr=False)
class Pipeline:
    """A source and its transforms. Pass it to `distribute`, or iterate it to run it in this process.

    A function may be a class (or a `functools.partial` of one), which is built once per process. One
    with an `rng` parameter is given a seeded `numpy.random.Generator`, and one with `epoch` the epoch's number.
    """

    plan: Plan

    @classmethod
    def from_source(cls, source: Source) -> "Pipeline":
        """Reads a `Source` of your own."""
        if not isinstance(source, Source):
            raise TypeError(f"expected a Source, got {type(source).__name__}")
        return cls(Plan(Written("source", source=source)))

    def select(self, columns: str | Iterable[str], *more: str) -> "Pipeline":
        """Keeps these columns, in this order."""
        names = checks.names("columns", [*checks.names("columns", columns), *more])
        if not names:
            raise ValueError("select needs at least one column")
        return self._then(Select(names))

    def with_origin(self) -> "Pipeline":
        """Adds `_file`, each row's file, and `_row`, its number there from 0. Order and checkpoints stay the same."""
        return self._with(root=tracing.with_origin(self.plan.root))

    def fill_null(self, value: Any) -> "Pipeline":
        """Puts `value` in each null, at any depth, whose type can hold it. `{column: value}` fills those columns."""
        return self._then(FillNull.of(value))

    def map(self, function: Function, *, schema: Declared = None) -> "Pipeline":
        """Replaces each row, a dict, with `function(row)`. `schema` declares some columns' Arrow types.

        After `batch`, it replaces each consumer's batch, and may return arrays of any shape.
        """
        return self._then(Map(_checked(function), _declared(schema)))

    def map_batches(
        self,
        function: Function,
        *,
        batch_format: str = "numpy",
        batch_size: int | None = None,
        schema: Declared = None,
    ) -> "Pipeline":
        """Replaces groups of up to `batch_size` rows with `function(batch)`, which may have any length."""
        arrow = checks.choice("batch_format", batch_format, BATCH_FORMATS) == "arrow"
        size = None if batch_size is None else checks.integer("batch_size", batch_size, 1)
        return self._then(MapBatches(_checked(function), _declared(schema), size, arrow))

    def filter(self, function: Function) -> "Pipeline":
        """Keeps the rows for which `function(row)` is true."""
        return self._then(Filter(_checked(function)))

    def flat_map(self, function: Function, *, schema: Declared = None) -> "Pipeline":
        """Replaces each row with the rows that `function(row)` returns or yields."""
        return self._then(FlatMap(_checked(function), _declared(schema)))

    def decode_image(
        self,
        column: str = "image",
        size: int | tuple[int, int] | None = None,
        *,
        crop: str = "center",
        resize: int | None = None,
        scale: tuple[float, float] = (0.08, 1.0),
        ratio: tuple[float, float] = (3 / 4, 4 / 3),
        flip: bool = False,
        mode: str = "RGB",
        interpolation: str | None = None,
        mask: str | Iterable[str] = (),
        to: str | None = None,
    ) -> "Pipeline":
        """Replaces a column of image files or arrays with upright uint8 pixels, (height, width, channels), named `to`.

        `crop` is the part that is scaled to `size`: "center", after scaling the shorter side to `resize` if that is
        given; "random", with an area in `scale` and an aspect in `ratio`; or "none". `flip` mirrors half of them.
        A column in `mask` gets the same crop and flip, and keeps its palette indices, as (height, width).
        """
        source, target = checks.text("column", column), checks.text("to", column if to is None else to)
        framing, masks = Framing.of(size, crop, resize, scale, ratio), checks.names("mask", mask)
        if source in masks:
            raise ValueError(f'{source!r} cannot be its own mask. To keep its palette indices, pass mode="P".')
        ways = ("nearest",) if checks.choice("mode", mode, CHANNELS) == "P" else INTERPOLATIONS
        way = checks.choice(f"interpolation, with mode={mode!r},", interpolation or ways[0], ways)
        return self._then(DecodeImage(source, target, framing, bool(flip), mode, way, masks))

    def decode_audio(
        self, column: str = "audio", sample_rate: int | None = None, *, mono: bool = True, to: str | None = None
    ) -> "Pipeline":
        """Replaces a column of WAV, FLAC, MP3 or Ogg files with float32 samples, named `to`.

        They are (time,) if `mono`, the mean of the channels, and else (time, channels). They are resampled to
        `sample_rate`; without one, the column `<to>_rate` has each file's own.
        """
        source, target = checks.text("column", column), checks.text("to", column if to is None else to)
        rate = None if sample_rate is None else checks.integer("sample_rate", sample_rate, 1)
        return self._then(DecodeAudio(source, target, rate, bool(mono)))

    def pack(
        self,
        length: int,
        columns: str | Iterable[str] | None = None,
        *,
        method: str | None = None,
        pad: Padding = 0,
        segments: bool = True,
        overflow: str = "split",
        keep: str | Iterable[str] = (),
    ) -> "Pipeline":
        """Packs lists of tokens into rows of `length`, with `segment_ids` (0 for padding) and `positions`.

        "join" lays documents end to end; "best_fit" fits them together, and cuts only those that are longer than a
        row. With `overflow` "truncate", "drop" or "error" for those, no document is split, and "best_fit" is the
        default. `columns` are packed alike, by default all. A column in `keep` becomes a list with its value for each
        of the row's documents. Any others are dropped.
        """
        names, kept = None if columns is None else _columns(columns), checks.names("keep", keep)
        if both := set(names or ()) & set(kept):
            raise ValueError(f"{min(both)!r} is in both columns and keep; a column is either packed or kept")
        length, overflow = checks.integer("length", length, 1), checks.choice("overflow", overflow, OVERFLOWS)
        method = ("join" if overflow == "split" else "best_fit") if method is None else method
        method = checks.choice("method", method, METHODS)
        return self._then(Pack(length, names, method, checked_padding(pad), bool(segments), overflow, kept))

    def bucket_by_length(
        self,
        columns: str | Iterable[str] | Mapping[str, Iterable[int]],
        lengths: Iterable[int] | None = None,
        *,
        pad: Padding = 0,
        truncate: bool = False,
    ) -> "Pipeline":
        """Groups rows of like length for the `batch` that follows, and pads each step to one of `lengths`.

        `{column: lengths}` gives each column its own length in each bucket. Adds `<column>_length`. A row beyond the
        last bucket is an error, unless `truncate` cuts it.
        """
        bucketing = checked_bucketing(_columns(columns), columns, lengths, checked_padding(pad))
        staged = self._then(Bucket(bucketing, bool(truncate)))
        return staged._call("buckets", len(bucketing.lengths))._with(bucketing=bucketing)

    def split(self, fraction: float, *, key: str, seed: int = 0) -> tuple["Pipeline", "Pipeline"]:
        """About `fraction` of the rows, and the rest. Rows with equal `key` stay together in every epoch."""
        if not isinstance(fraction, numbers.Real) or not 0 < fraction < 1:
            raise ValueError(f"fraction must lie between 0 and 1, got {fraction!r}")
        # Without its own salt, a second split on the same key would repeat the first.
        earlier = _splits_in(self.plan.root)
        side = HashFilter(checks.text("key", key), float(fraction), derive(checks.integer("seed", seed), earlier), True)
        return self._then(side), self._then(replace(side, below=False))

    def shuffle(self, seed: int = 0, *, window_rows: int | None = None) -> "Pipeline":
        """Gives each epoch its own order. `window_rows` is how many rows are mixed at a time."""
        window = None if window_rows is None else checks.integer("window_rows", window_rows, 1)
        return self._then(Shuffle(checks.integer("seed", seed), window))

    def take(self, count: int) -> "Pipeline":
        """The first `count` rows of the whole stream; after `batch`, steps."""
        return self._call("take", checks.integer("count", count))

    def skip(self, count: int) -> "Pipeline":
        """All but the first `count` rows of the whole stream; after `batch`, steps."""
        return self._call("skip", checks.integer("count", count))

    def repeat(self, count: int | None = None) -> "Pipeline":
        """`count` passes, or endless ones, each with its own shuffle and random draws."""
        return self._call("repeat", None if count is None else checks.integer("count", count))

    def window(self, size: int, shift: int = 1, *, key: str | None = None) -> "Pipeline":
        """A row for every `size` rows in turn, starting every `shift` rows. Each column gains a first dimension.

        With `key`, they start afresh wherever that column changes, and never cross a change. No short one is given.
        """
        sizes = {"count": checks.integer("size", size, 1), "shift": checks.integer("shift", shift, 1)}
        return self._of_rows("window", **sizes, key="" if key is None else checks.text("key", key))

    def enumerate(self, column: str = "index") -> "Pipeline":
        """Adds a column with each row's place in the whole stream, from 0."""
        return self._of_rows("enumerate", key=checks.text("column", column))

    def shard(self, n: int, index: int) -> "Pipeline":
        """Every `n`-th row, from row `index` on."""
        if checks.integer("index", index) >= checks.integer("n", n, 1):
            raise ValueError(f"index must be below n={n}, got {index}")
        return self._of_rows("shard", shift=int(n), start=int(index))

    def cache(self, folder: str | os.PathLike[str] | None = None) -> "Pipeline":
        """Runs what comes before once for all epochs and passes of a job, and keeps its rows on the workers.

        They lie in the stores, or in files under `folder` until the job ends. What does not fit is computed again.
        """
        if self._endless:
            raise ValueError("`cache` cannot follow an endless `repeat`. Write `.cache().repeat()`.")
        if folder is not None and "://" in (path := checks.text("folder", os.fspath(folder))):
            raise ValueError(f"folder must be a path on the workers, got {path!r}. For a bucket, use `save`.")
        return self._of_rows("cache", cache="" if folder is None else os.path.abspath(folder))

    def skip_errors(self, budget: int) -> "Pipeline":
        """Drops up to `budget` rows an epoch that do not parse, or on which a function raises; one more is an error."""
        return self._with(skip_budget=checks.integer("budget", budget))

    def batch(
        self,
        n: int | None = None,
        remainder: str = "keep",
        *,
        global_size: int | None = None,
        tokens: int | None = None,
    ) -> "Pipeline":
        """Batches of `n` rows for each consumer, or of `global_size` for all together.

        After `bucket_by_length`, `tokens` instead gives each consumer as many rows as fit in that many, with their
        padding. A short batch is kept, dropped, or padded; "pad" adds a boolean column `_valid`.
        """
        if self.plan.batching:
            raise ValueError("`batch` cannot follow `batch`, as it would change the number of steps. Keep one of them.")
        if [n, global_size, tokens].count(None) != 2:
            raise ValueError(f"batch takes either n or global_size or tokens, got {n=}, {global_size=} and {tokens=}")
        if tokens is not None:
            return self._by_tokens(checks.integer("tokens", tokens, 1), remainder)
        size = checks.integer("global_size", global_size, 1) if n is None else checks.integer("n", n, 1)
        rule = checks.choice("remainder", remainder, ("keep", "drop", "pad"))
        return self._call("batch")._with(batching=Batching(size, n is None, rule))

    def padded_batch(
        self,
        n: int | None = None,
        remainder: str = "keep",
        *,
        shapes: Sizes = None,
        multiple: Sizes = None,
        pad: Padding = 0,
        global_size: int | None = None,
        tokens: int | None = None,
    ) -> "Pipeline":
        """`batch`, with each column whose rows differ in shape padded to one array, and a `<column>_length` for it.

        An axis is padded to its size in `shapes`, such as `{"boxes": (100, 4)}`. Where that has none, it is padded to
        the batch's longest, rounded up to `multiple`. One number stands for the first axis.
        """
        bucketed = self.plan.bucketing.columns if self.plan.bucketing else ()
        how = checked_sizes("shapes", shapes), checked_sizes("multiple", multiple), checked_padding(pad), bucketed
        fitting = self._before_buckets(Fit(*how)) if any(map(any, how[0].values())) else self
        return fitting.batch(n, remainder, global_size=global_size, tokens=tokens)._call("stage", stage=Pad(*how))

    @property
    def files(self) -> list[str]:
        """The files that the paths name now. Read this list to pin a folder that grows."""
        return sorted(file for source in self.plan.sources for file in source.files())

    @property
    def schema(self) -> pa.Schema:
        """The columns and their Arrow types. It lists the input, and runs the functions on a few rows, here."""
        schema = showing.schema_of(self.plan)
        return self.head(1).schema if schema is None else schema

    def head(self, n: int = 5) -> pa.Table:
        """The first `n` rows of epoch 0, computed in this process. After `batch`, those of the first batches."""
        rows = showing.first_rows(self.iterate(batch_format="arrow"), checks.integer("n", n))
        return (showing.schema_of(self.plan) or pa.schema([])).empty_table() if rows is None else rows

    def iterate(
        self,
        *,
        epoch: int = 0,
        batch_format: str = "numpy",
        state: Mapping[str, Any] | None = None,
        changed: Policy = None,
    ) -> Generator[Batch, None, None]:
        """Runs in this process, giving the batches that the service gives in that epoch, or after that checkpoint."""
        if state is not None and epoch:
            raise ValueError(f"iterate takes either epoch or state, which has its own; got epoch={epoch} as well")
        start = None if state is None else tracing.start_at(self.plan, state, changed)
        checks.choice("batch_format", batch_format, BATCH_FORMATS)
        return local.iterate(self.plan, checks.integer("epoch", epoch), batch_format, start)

    def __iter__(self) -> Iterator[Batch]:
        return self.iterate()

    def __getitem__(self, index: object) -> NoReturn:
        raise TypeError(f"a pipeline cannot be indexed: {NO_INDEX}")

    def __len__(self) -> int:
        raise TypeError(f"a pipeline has no length, though distribute(pipeline) may: {NO_INDEX}")

    def __bool__(self) -> bool:
        return True

    @property
    def _endless(self) -> bool:
        return outline_of(self.plan).root.endless

    def __repr__(self) -> str:
        return f"<Pipeline {showing.calls(self.plan)}>"

    def _with(self, **changes: Any) -> "Pipeline":
        return Pipeline(replace(self.plan, **changes))

    def _by_tokens(self, tokens: int, remainder: str) -> "Pipeline":
        root, how = self.plan.root, self.plan.bucketing
        if how is None or root.op != "buckets":
            raise ValueError("batch(tokens=...) must come straight after `bucket_by_length`, which gives the lengths")
        if tokens < how.lengths[-1]:
            raise ValueError(f"tokens={tokens} has no room for one row of the longest bucket, {how.lengths[-1]}")
        if remainder == "drop":
            raise ValueError(
                'batch(tokens=...) has a short step in each window of rows that it sorts, so remainder="drop" would '
                'lose rows all through the epoch. Use remainder="pad".'
            )
        how, (staged,) = replace(how, tokens=tokens), root.inputs
        staged = replace(staged, stage=replace(cast(Bucket, staged.stage), bucketing=how))
        budgeted = self._with(root=replace(root, inputs=(staged,)), bucketing=how)
        return budgeted.batch(tokens // how.lengths[0], remainder)

    def _before_buckets(self, stage: Stage) -> "Pipeline":
        """Adds a stage on rows, which nothing may touch between `bucket_by_length` and `batch`."""
        if self.plan.batching:
            return self
        if not self.plan.bucketing:
            return self._then(stage)
        return self._with(root=_before(self.plan.root, stage, lambda written: isinstance(written.stage, Bucket)))

    def _of_rows(self, op: str, **options: Any) -> "Pipeline":
        if self.plan.batching:
            raise ValueError(f"`{op}` works on rows, so it cannot follow `batch`. Write `.{op}(...).batch(n)`.")
        return self._with(root=replace(self._call(op).plan.root, options=tuple(options.items())))

    def _call(self, op: str, count: int | None = None, stage: Stage | None = None) -> "Pipeline":
        name = stage.structure.partition("(")[0] if stage else op
        if self.plan.bucketing and not self.plan.batching and op not in ("batch", "take", "skip"):
            raise ValueError(
                f"`{name}` cannot come between `bucket_by_length` and the `batch` that it sorts rows for. "
                f"Write `.{name}(...).bucket_by_length(...)`."
            )
        return self._with(root=Written(op, (self.plan.root,), stage=stage, count=count))

    def _then(self, stage: Stage) -> "Pipeline":
        batching, name = self.plan.batching, stage.structure.partition("(")[0]
        if batching is None or isinstance(stage, Shuffle):
            return self._call("stage", stage=stage)
        if isinstance(stage, Map | MapBatches):
            return self._call("stage", stage=MapStep(stage))
        if not stage.keeps_count or isinstance(stage, Bucket):
            raise ValueError(
                f"`{name}` cannot follow `batch`, as it would change the number of steps, which all consumers must "
                f"agree on. Write `.{name}(...).batch(n)`."
            )
        remade = self.plan.bucketing or any(isinstance(each, MapStep | Pad) for each in self.plan.stages)
        if isinstance(stage, Select) and (remade or batching.remainder == "pad"):
            return self.map(functools.partial(_selected, stage.columns))
        if remade:
            raise ValueError(f"`{name}` works on rows, and these batches are no longer rows. Write it before `batch`.")
        return self._with(root=_before(self.plan.root, stage, lambda written: written.op == "batch"))


def _before(written: Written, stage: Stage, is_it: Callable[[Written], bool]) -> Written:
    """Puts a stage before an earlier call. One that keeps each row in place gives the same batches there."""
    below = written.inputs[0]
    below = Written("stage", (below,), stage=stage) if is_it(written) else _before(below, stage, is_it)
    return replace(written, inputs=(below,))


def _selected(columns: tuple[str, ...], batch: Mapping[str, Any]) -> dict[str, Any]:
    return {name: batch[name] for name in columns}


def _splits_in(written: Written) -> int:
    return isinstance(written.stage, HashFilter) + max(map(_splits_in, written.inputs), default=0)


def _columns(columns: str | Iterable[str]) -> tuple[str, ...]:
    if not (names := checks.names("columns", columns)):
        raise ValueError("columns must name at least one column")
    return names


def _checked(function: Function) -> Function:
    if not callable(function):
        raise TypeError(f"expected a function or a callable class, got {function!r}")
    kind: Any = getattr(function, "func", function)
    if is_class(function) and not any("__call__" in vars(base) for base in kind.__mro__):
        raise TypeError(f"the class {kind.__name__} has no __call__ method")
    return function


def _declared(schema: Declared) -> dict[str, pa.DataType]:
    if schema is None:
        return {}
    try:
        return {field.name: field.type for field in pa.schema(schema)}
    except (TypeError, ValueError) as error:
        raise TypeError(f"schema must map column names to pyarrow types, got {schema!r}") from error
