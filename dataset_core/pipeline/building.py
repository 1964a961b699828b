"""Building pipelines. Each method checks its arguments and the order of stages, and returns a new one."""

import numbers
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import pyarrow as pa

from dataset_core import checks
from dataset_core.compute import local
from dataset_core.compute.batches import BATCH_FORMATS, Batch
from dataset_core.order.buckets import MOST_BUCKETS
from dataset_core.order.outline import Batching, Bucketing, Node, Outline
from dataset_core.plan.plan import Plan, Scan
from dataset_core.seeds import derive
from dataset_core.sources.base import Source
from dataset_core.stages.base import Stage
from dataset_core.stages.bucketing import Bucket
from dataset_core.stages.builtin import HashFilter, Select, Shuffle
from dataset_core.stages.filling import FillNull
from dataset_core.stages.functions import Filter, FlatMap, Map, MapBatches, is_class
from dataset_core.stages.images import CHANNELS, DecodeImage, Framing
from dataset_core.stages.packing import METHODS, Pack
from dataset_core.stages.sequences import Padding, checked_padding

Function = Callable[..., Any]
Declared: TypeAlias = Mapping[str, pa.DataType] | pa.Schema | None


@dataclass(frozen=True, eq=False, repr=False)
class Pipeline:
    """A source and its transforms. Pass it to `distribute`, or iterate it to run it in this process.

    A function may be a class (or a `functools.partial` of one), which is built once per process. One
    with an `rng` parameter is given a seeded `numpy.random.Generator`.
    """

    plan: Plan

    @classmethod
    def from_source(cls, source: Source) -> "Pipeline":
        if not isinstance(source, Source):
            raise TypeError(f"expected a Source, got {type(source).__name__}")
        return cls(Plan((Scan(source),), Outline(Node("scan", 0))))

    def select(self, columns: str | Iterable[str], *more: str) -> "Pipeline":
        """Keeps these columns, in this order."""
        names = checks.names("columns", [*checks.names("columns", columns), *more])
        if not names:
            raise ValueError("select needs at least one column")
        return self._then(Select(names))

    def fill_null(self, value: Any) -> "Pipeline":
        """Puts `value` in each null, at any depth, whose type can hold it. `{column: value}` fills those columns."""
        return self._then(FillNull.of(value))

    def map(self, function: Function, *, schema: Declared = None) -> "Pipeline":
        """Replaces each row, a dict, with `function(row)`. `schema` declares some columns' Arrow types."""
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
        same_rows = self.plan.outline.root.uses("take", "skip", "mix") and self._narrowed() is None
        return self._then(MapBatches(_checked(function), _declared(schema), size, arrow, same_rows))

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
        to: str | None = None,
    ) -> "Pipeline":
        """Replaces a column of image files with upright uint8 pixels, (height, width, channels), named `to`.

        `crop` is the part that is scaled to `size`: "center", after scaling the shorter side to `resize` if that is
        given; "random", with an area in `scale` and an aspect in `ratio`; or "none". `flip` mirrors half of them.
        """
        source, target = checks.text("column", column), checks.text("to", column if to is None else to)
        framing = Framing.of(size, crop, resize, scale, ratio)
        return self._then(DecodeImage(source, target, framing, bool(flip), checks.choice("mode", mode, CHANNELS)))

    def pack(
        self,
        length: int,
        columns: str | Iterable[str] | None = None,
        *,
        method: str = "join",
        pad: Padding = 0,
        segments: bool = True,
    ) -> "Pipeline":
        """Packs lists of tokens into rows of `length`, with `segment_ids` (0 for padding) and `positions`.

        "join" lays documents end to end and cuts; "best_fit" cuts only those that are longer than a row. Every
        token is kept. `columns` are packed alike, and any others dropped; by default all are packed.
        """
        names = None if columns is None else _columns(columns)
        length, method = checks.integer("length", length, 1), checks.choice("method", method, METHODS)
        return self._then(Pack(length, names, method, checked_padding(pad), bool(segments)))

    def bucket_by_length(
        self, columns: str | Iterable[str], lengths: Iterable[int], *, pad: Padding = 0, truncate: bool = False
    ) -> "Pipeline":
        """Groups rows of like length for the `batch` that follows, and pads each step to one of `lengths`.

        Adds `<column>_length`. A row beyond the last of `lengths` is an error, unless `truncate` cuts it.
        """
        if not isinstance(lengths, Iterable):
            raise TypeError(f"lengths must be a list such as [64, 128, 256], got {lengths!r}")
        limits = [checks.integer("each of lengths", each, 1) for each in lengths]
        if limits != sorted(set(limits)) or not 0 < len(limits) <= MOST_BUCKETS:
            raise ValueError(f"lengths must be 1 to {MOST_BUCKETS} rising numbers, got {limits}")
        bucketing = Bucketing(_columns(columns), tuple(limits), checked_padding(pad))
        sorted_blocks = self._then(Bucket(bucketing, bool(truncate)))
        root = Node("buckets", len(limits), (sorted_blocks.plan.outline.root,))
        return sorted_blocks._outline(root=root, bucketing=bucketing)

    def split(self, fraction: float, *, key: str, seed: int = 0) -> tuple["Pipeline", "Pipeline"]:
        """About `fraction` of the rows, and the rest. Rows with equal `key` stay together in every epoch."""
        if not isinstance(fraction, numbers.Real) or not 0 < fraction < 1:
            raise ValueError(f"fraction must lie between 0 and 1, got {fraction!r}")
        # Without its own salt, a second split on the same key would repeat the first.
        earlier = max(sum(isinstance(stage, HashFilter) for stage in scan.stages) for scan in self.plan.scans)
        side = HashFilter(checks.text("key", key), float(fraction), derive(checks.integer("seed", seed), earlier), True)
        return self._then(side), self._then(replace(side, below=False))

    def shuffle(self, seed: int = 0, *, window_rows: int | None = None) -> "Pipeline":
        """Gives each epoch its own order. `window_rows` is how many rows are mixed at a time."""
        window = None if window_rows is None else checks.integer("window_rows", window_rows, 1)
        return self._then(Shuffle(checks.integer("seed", seed), window))

    def take(self, count: int) -> "Pipeline":
        """The first `count` rows of the whole stream."""
        return self._stream("take", checks.integer("count", count))

    def skip(self, count: int) -> "Pipeline":
        """All but the first `count` rows of the whole stream."""
        return self._stream("skip", checks.integer("count", count))

    def repeat(self, count: int | None = None) -> "Pipeline":
        """`count` passes, or endless ones, each with its own shuffle and random draws."""
        return self._stream("repeat", None if count is None else checks.integer("count", count))

    def skip_errors(self, budget: int) -> "Pipeline":
        """Drops up to `budget` rows an epoch that do not parse, or on which a function raises; one more is an error."""
        return self._outline(skip_budget=checks.integer("budget", budget))

    def batch(self, n: int | None = None, remainder: str = "keep", *, global_size: int | None = None) -> "Pipeline":
        """Batches of `n` rows for each consumer, or of `global_size` for all together.

        The last, short batch is kept, dropped, or padded; "pad" adds a boolean column `_valid`.
        """
        self._refuse_after_batch("batch")
        if (n is None) == (global_size is None):
            raise ValueError(f"batch takes either n or global_size, got n={n} and global_size={global_size}")
        size = checks.integer("global_size", global_size, 1) if n is None else checks.integer("n", n, 1)
        rule = checks.choice("remainder", remainder, ("keep", "drop", "pad"))
        return self._outline(batching=Batching(size, n is None, rule))

    @property
    def files(self) -> list[str]:
        """The files that the paths name now. Read this list to pin a folder that grows."""
        return sorted(file for scan in self.plan.scans for file in scan.source.files())

    def iterate(self, *, epoch: int = 0, batch_format: str = "numpy") -> Generator[Batch, None, None]:
        """Runs in this process, giving the batches that the service gives in that epoch."""
        checks.choice("batch_format", batch_format, BATCH_FORMATS)
        return local.iterate(self.plan, checks.integer("epoch", epoch), batch_format)

    def __iter__(self) -> Iterator[Batch]:
        return self.iterate()

    def __repr__(self) -> str:
        batching = self.plan.outline.batching
        return f"<Pipeline {self.plan.structure}{f'.{batching}' if batching else ''}>"

    def _outline(self, **changes: Any) -> "Pipeline":
        return Pipeline(replace(self.plan, outline=replace(self.plan.outline, **changes)))

    def _refuse_after_batch(self, name: str) -> None:
        if self.plan.outline.batching:
            advice = {
                "batch": "Keep one of them",
                "map": "Write `.map_batches(f).batch(n)` for a function of many rows, or `.map(f).batch(n)`",
                "take": "Write `.take(k * n).batch(n)` for k batches",
                "skip": "Write `.skip(k * n).batch(n)` for k batches",
            }.get(name, f"Write `.{name}(...).batch(n)`")
            raise ValueError(f"`{name}` cannot follow `batch`, which comes last. {advice}.")
        if self.plan.outline.bucketing and name not in ("batch", "take", "skip"):
            raise ValueError(f"`{name}` cannot follow `bucket_by_length`. Write `.{name}(...).bucket_by_length(...)`.")

    def _stream(self, op: str, count: int | None) -> "Pipeline":
        self._refuse_after_batch(op)
        result = self._outline(root=Node(op, count, (self.plan.outline.root,)))
        # With a function before it, a narrower source would cut other blocks and change its random draws.
        plain = all(isinstance(stage, Select) for stage in self.plan.scans[0].stages)
        return (plain and result._narrowed()) or result

    def _narrowed(self) -> "Pipeline | None":
        """The same rows with the innermost `take` and `skip` moved into the source, if all can be."""
        scan, *others = self.plan.scans
        if others or not scan.source.counted or not all(stage.keeps_count for stage in scan.stages):
            return None

        def absorb(node: Node) -> tuple[Node, Scan]:
            if node.op == "scan":
                return node, scan
            inner, rows = absorb(node.inputs[0])
            if inner.op != "scan" or node.op not in ("take", "skip"):
                return replace(node, inputs=(inner,)), rows
            edge = rows.start + (node.count or 0)
            edge = edge if rows.stop is None else min(edge, rows.stop)
            return inner, replace(rows, stop=edge) if node.op == "take" else replace(rows, start=edge)

        root, narrow = absorb(self.plan.outline.root)
        return None if root.uses("take", "skip") else Pipeline(Plan((narrow,), replace(self.plan.outline, root=root)))

    def _then(self, stage: Stage) -> "Pipeline":
        """Adds a block stage, moving it ahead of the stream stages where the result is the same."""
        name = stage.structure.partition("(")[0]
        self._refuse_after_batch(name)
        if self.plan.outline.root.uses("mix") and not (stage.keeps_count or isinstance(stage, Bucket)):
            raise ValueError(
                f"`{name}` cannot follow `mix`, whose weights are shares of the rows that it is given. "
                f"Write `mix([a.{name}(...), b.{name}(...)])`."
            )
        base: Pipeline | None = self
        if self.plan.outline.root.uses("take", "skip") and not stage.keeps_count:
            base = self._narrowed()
        if base is None:
            counts_known = all(scan.source.counted for scan in self.plan.scans)
            otherwise = ", or put `take` and `skip` straight after the source" if counts_known else ""
            raise ValueError(
                f"`{name}` cannot follow this `take` or `skip`, which counts rows across all workers. Write "
                f"`.{name}(...).take(n)`{otherwise}."
            )
        if isinstance(stage, Shuffle) and base.plan.outline.root.op != "scan":
            op = base.plan.outline.root.op
            raise ValueError(f"`shuffle` cannot follow `{op}`. Write `.shuffle(...)` before `{op}`.")
        counted = base.plan.outline.root.scans_under("take", "skip")
        scans = tuple(_extended(scan, stage, number in counted) for number, scan in enumerate(base.plan.scans))
        return Pipeline(replace(base.plan, scans=scans))


def _extended(scan: Scan, stage: Stage, after_take: bool) -> Scan:
    """A stage written after `take` or `skip` must not change which rows they pick."""
    depends_on_cut = any(each.code for each in scan.stages) or (scan.shuffles and not scan.fully_permuted)
    if after_take and depends_on_cut and scan.cut_by is None:
        scan = replace(scan, cut_by=len(scan.stages))
    return replace(scan, stages=(*scan.stages, stage))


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
