"""Describing a plan: its sources' splits, the schema after each stage, and the sizes that fix its order."""

import contextlib
import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import cloudpickle
import numpy as np
import pyarrow as pa

from dataset_core import limits
from dataset_core.arrays import picks, surprises
from dataset_core.compute import folding, origins, sizes
from dataset_core.compute.batches import filler_row, with_valid
from dataset_core.compute.bundles import FEWEST_BUNDLES, bundle_size, bundled
from dataset_core.compute.chain import Chain
from dataset_core.compute.gathering import in_order_of
from dataset_core.compute.samples import Sample, Trial, read_samples
from dataset_core.compute.sizes import Measures, SourceSizes
from dataset_core.errors import DataServiceError, LimitError, SchemaError, SourceError
from dataset_core.order.blocks import Spans
from dataset_core.order.folds import FOLDS
from dataset_core.order.outline import Node, Outline
from dataset_core.plan import catalog, names
from dataset_core.plan.levels import outline_of, topped
from dataset_core.plan.plan import ORIGIN_COLUMNS, Plan
from dataset_core.protos import service_pb2 as pb
from dataset_core.snapshots.writer import Write
from dataset_core.sources import retries
from dataset_core.sources.base import Listing, Source, Split
from dataset_core.sources.files import is_remote
from dataset_core.stages import packing, sequences
from dataset_core.stages.bucketing import as_steps
from dataset_core.stages.builtin import Select, Shuffle


@dataclass(frozen=True)
class Prepared:
    """What every executor needs, besides the plan, to compute any block."""

    splits: list[Sequence[Split]]  # by source
    read: list[pa.Schema]  # the columns to read of each
    learned: dict[int, pa.Schema | None]  # by stage
    starts: dict[int, origins.Starts] = field(default_factory=dict)  # by source, for `with_origin`


def check_row_size(size: float, where: str) -> None:
    if size > limits.ROW_BYTES:
        raise LimitError(
            f"{where} hold {size:,.0f} bytes each; the limit on a row is {limits.ROW_BYTES:,}. Cut them smaller."
        )


def common_schema(schemas: list[pa.Schema]) -> pa.Schema:
    """That of all inputs, in the first one's order. One whose function no row reaches has no say."""
    if len(schemas) == 1:
        return schemas[0]
    hidden, schemas = surprises.hidden(*schemas), list(map(surprises.visible, schemas))
    known = [(number, dict(zip(s.names, s.types, strict=True))) for number, s in enumerate(schemas) if len(s)]
    first, kinds = known[0] if known else (0, {})
    for number, other in known:
        if name := next((name for name in {**kinds, **other} if kinds.get(name) != other.get(name)), None):
            raise SchemaError(
                f"the sources of `mix` and `concat` must give the same columns, but {name!r} is "
                f"{kinds.get(name, 'missing')} in source {first} and {other.get(name, 'missing')} in source {number}. "
                "Make them agree with `select`, or with `map_batches` and its schema=."
            )
    return pa.schema([*kinds.items(), *hidden])


def list_sources(sources: Sequence[Source]) -> list[Listing]:
    return retries.each(_list_source, sources, _are_local(sources))


def _are_local(sources: Sequence[Source]) -> bool:
    """If not, they are asked side by side, so that a mix of many waits for the store no longer than a few."""
    return not all(map(is_remote, sources))


def _list_source(source: Source) -> Listing:
    try:
        return source.inspect()
    except DataServiceError:
        raise
    except Exception as error:
        raise SourceError(f"{source.name} cannot list its input: {type(error).__name__}: {error}") from error


class _Begun(NamedTuple):
    """A source whose first sample has been read."""

    info: pb.ScanInfo
    needed: pa.Schema
    samples: Iterator[Sample]


class Describer:
    """`batch_rows` is the size of the batch that a function after `batch` is tried on."""

    def __init__(self, plan: Plan, listings: list[Listing], chain_of: Callable[[Node], Chain], batch_rows: int) -> None:
        self._plan, self._stages, self._sources = plan, plan.stages, plan.sources
        self._listings, self._chain_of, self._batch_rows = listings, chain_of, batch_rows
        self._names = names.of_stages(self._stages)
        self._scans: list[pb.ScanInfo] = []
        self._source_sizes: list[SourceSizes] = []
        self._prepared = Prepared([listing.splits for listing in listings], [], {})
        self.measures: dict[int, Measures] = {}
        self._pads: dict[str, float] = {}
        self._filler = filler_row(pa.schema([]), {})
        self._open = contextlib.ExitStack()
        self._begun: dict[Node, _Begun] = {}

    def describe(self) -> pb.Description:
        outline = outline_of(self._plan)
        outline = outline.with_root(outline.root.changed(self._bundled))
        with self._open:
            scans = [node for node in outline.nodes if node.op == "scan"]
            begun = retries.each(functools.partial(self._begin, outline=outline), scans, _are_local(self._sources))
            self._begun = dict(zip(scans, begun, strict=True))
            schema, _ = self._visit(outline.root, outline)
        if outline.root.counts == "rows":
            self._filler = filler_row(schema, self._pads)
            schema = with_valid(schema) if outline.bucketing and len(schema) else schema
        outline = topped(sizes.settle(outline, self._stages, self._scans, self._source_sizes, self.measures))
        outline = outline.with_root(outline.root.changed(self._measured))
        with pa.ipc.new_stream(filler := pa.BufferOutputStream(), self._filler.schema) as writer:
            writer.write_batch(self._filler)
        return pb.Description(
            schema=schema.serialize().to_pybytes(),
            scans=self._scans,
            prepared=cloudpickle.dumps(self._prepared),
            outline=outline.to_json(),
            structure=self._plan.structure,
            filler=filler.getvalue().to_pybytes(),
            catalog=catalog.serialized(self._plan, self._listings),
        )

    def _bundled(self, node: Node) -> Node:
        if node.op != "scan":
            return node
        listing, fewest = self._listings[node.count or 0], FEWEST_BUNDLES if node.shuffled else sizes.PLACES
        shareable = self._sources[node.count or 0].shareable
        return replace(node, sizes=sizes.unsettled(bundle_size(listing, fewest) * shareable))

    def _measured(self, node: Node) -> Node:
        if node.op not in ("scan", "level", "passes"):
            return node
        own = self.measures.get(node.number) or Measures(work_bytes=self.measures[len(self.measures) - 1].row_bytes)
        reads = node if node.op == "scan" or node.inputs[0].stored else node.inputs[0]
        first = self._sources[reads.count or 0].name if reads.op == "scan" else "gather"
        labels = [first, *map(self._names.__getitem__, node.stages), "store"]
        size = own.work_bytes * (sizes.DRAW_ROWS if node.op == "passes" else 1)
        return replace(node, row_bytes=size, row_seconds=own.seconds, labels=tuple(labels))

    def _visit(self, node: Node, outline: Outline) -> tuple[pa.Schema, Iterator[Sample]]:
        """The schema of a node's stream, and samples of it."""
        if node.op == "scan":
            schema, samples = self._scan(node)
        elif node.op in FOLDS:
            schemas, each = zip(*(self._visit(inner, outline) for inner in node.inputs), strict=True)
            schema, size = folding.schema_of(node, schemas), sum(self.measures[n.number].row_bytes for n in node.inputs)
            size *= node.count or 1
            check_row_size(size, f"the rows of `{node.op}`")
            self.measures[node.number] = Measures(size, size)
            return schema, folding.samples_of(node, each)
        else:
            inputs = [self._visit(each, outline) for each in node.inputs]
            schema = common_schema([each for each, _ in inputs])
            samples = inputs[0][1] if len(inputs) == 1 else _merged([each for _, each in inputs], schema)
        if node.op == "steps" and len(schema):
            self._filler = filler_row(schema, self._pads)
            schema, samples = with_valid(schema), self._steps(samples, outline)
        if not node.stages:
            below = max((self.measures[each.number].row_bytes for each in node.inputs), default=0)
            size = below or self._scans[-1].row_bytes
            self.measures[node.number] = Measures(size, size)
            return schema, samples
        if isinstance(write := self._stages[node.stages[0]], Write):
            size = self.measures[node.inputs[0].number].row_bytes
            self.measures[node.number] = Measures(128, size)
            read = list(map(surprises.visible, self._prepared.read))
            schema = write.receipts(surprises.visible(schema), self._sources, self._listings, read)
            self._prepared.learned[node.stages[0]] = schema
            return schema, iter(())
        trial = Trial(self._chain_of(node), schema, samples, self._plan.skip_budget, real=not node.uses(*FOLDS))
        self._prepared.learned.update(zip(node.stages, trial.learned, strict=True))
        measures = self.measures[node.number] = trial.measures()
        check_row_size(0 if node.wrapped else measures.row_bytes, "the first rows")
        for number, made in zip(node.stages, trial.learned, strict=True):
            if isinstance(stage := self._stages[number], packing.Pack) and made:
                padded = set(made.names) - set(packing.ADDED_COLUMNS if stage.segments else ())
                self._pads = {name: sequences.pad_of(stage.pad, name) for name in padded} | self._pads
        return trial.schema, trial.samples()

    def _steps(self, samples: Iterator[Sample], outline: Outline) -> Iterator[Sample]:
        for batch, file in samples:
            if len(batch):
                rows = picks.take(batch, np.arange(self._batch_rows) % len(batch))
                widest = len(outline.bucketing.lengths) - 1 if outline.bucketing else 0
                yield as_steps(rows, np.ones(len(rows), bool), np.full(len(rows), widest), outline.bucketing), file

    def _begin(self, node: Node, outline: Outline) -> _Begun:
        source, listing = self._sources[node.count or 0], self._listings[node.count or 0]
        files = {file: number for number, file in enumerate(dict.fromkeys(s.file for s in listing.splits if s.file))}
        sized = source.counted and all(split.size or not split.rows for split in listing.splits)
        info = pb.ScanInfo(
            split_rows=[split.rows for split in listing.splits],
            split_files=[files.get(split.file, 0) for split in listing.splits if files],
            split_bytes=[split.size for split in listing.splits if sized],
            files=map(names.printable, files),
            split_first_rows=[split.first_row for split in listing.splits if files and source.counted],
            counted=source.counted,
            fingerprint=listing.fingerprint,
            contents=listing.contents,
            single_reader=not source.shareable,
            density=listing.density,
            split_stored=_stored_bytes(listing) if listing.files and not source.counted else [],
        )
        spans = Spans(node, info)
        info.summary = f"{'' if source.counted else 'about '}{spans.rows:,} rows"
        info.summary += f" in {len(files):,} files from {next(iter(files))}" if files else ""
        needed = self._needed(node, outline, listing.schema) if source.columnar else listing.schema
        places = [(bundled([listing.splits[i] for i in span.splits]), span.start, span.rows) for span in spans.spans]
        # The order must not change with the columns that are selected, so a window is sized by them all.
        samples = read_samples(source, needed if node.indexed else listing.schema, places, self._plan.skip_budget)
        first = list(itertools.islice(self._open.enter_context(contextlib.closing(samples)), 1))
        info.row_bytes = first[0][0].nbytes / len(first[0][0]) if first else 1
        check_row_size(info.row_bytes, "the first rows")
        return _Begun(info, needed, itertools.chain(first, samples))

    def _scan(self, node: Node) -> tuple[pa.Schema, Iterator[Sample]]:
        listing, (info, needed, samples) = self._listings[node.count or 0], self._begun[node]
        self._scans.append(info)
        self._source_sizes.append(_source_sizes(info, listing, node))
        self._prepared.read.append(needed)
        found = (
            (batch if batch.schema.names == needed.names else batch.select(needed.names), file)
            for batch, file in samples
        )
        if not node.origin:
            return needed, found
        self._prepared.starts[node.count or 0] = origins.starts_of(listing)
        return origins.added_to(needed), (
            (origins.appended(batch, pa.repeat(names.printable(file), len(batch)), np.arange(len(batch))), file)
            for batch, file in found
        )

    def _needed(self, node: Node, outline: Outline, schema: pa.Schema) -> pa.Schema:
        """The columns to read, which are fewer if a `select` comes before any stage that looks at them."""
        above = next((each.stages for each in outline.nodes if each.op == "level" and each.inputs[0] is node), ())
        stages = (self._stages[number] for number in (*node.stages, *above))
        first = next((stage for stage in stages if not isinstance(stage, Shuffle)), None)
        if not isinstance(first, Select):
            return schema
        stored = tuple(name for name in first.columns if not (node.origin and name in ORIGIN_COLUMNS))
        return Select(stored or tuple(schema.names[:1])).output_schema(schema)


def _stored_bytes(listing: Listing) -> list[float]:
    """Each split's equal share of its file."""
    splits, sizes = Counter(split.file for split in listing.splits), {file.name: file.size for file in listing.files}
    return [sizes[split.file] / splits[split.file] for split in listing.splits]


def _source_sizes(info: pb.ScanInfo, listing: Listing, node: Node) -> SourceSizes:
    """Metadata understates what a dictionary encodes, by a factor that the first rows show."""
    each = [size / rows for size, rows in zip(info.split_bytes, info.split_rows, strict=False) if rows]
    if not each:
        return SourceSizes(info.row_bytes, 1, node.sizes.bundle, listing.reader_bytes)
    sampled = each[0] if len(each) < 4 else sum(each[(len(each) - 1) * i // 3] for i in range(4)) / 4
    scale = 1 if node.indexed else 2 ** round(math.log2(max(1, info.row_bytes / sampled)))
    return SourceSizes(
        scale * sum(info.split_bytes) / sum(info.split_rows), scale, node.sizes.bundle, listing.reader_bytes
    )


def _merged(inputs: list[Iterator[Sample]], schema: pa.Schema) -> Iterator[Sample]:
    for samples in itertools.zip_longest(*inputs):
        found = [sample for sample in samples if sample and len(sample[0].schema)]
        if found:
            yield pa.concat_batches([in_order_of(schema, batch) for batch, _ in found]), found[0][1]
