"""Computing the blocks of a plan. Executors and `list(pipeline)` both do it through this class."""

import dataclasses
import time
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dataset_core.arrays import surprises
from dataset_core.compute.bundles import bundled, open_split
from dataset_core.compute.chain import Chain
from dataset_core.compute.cut import check_inherited
from dataset_core.compute.describe import Prepared, Span, check_row_size, describe_scan
from dataset_core.compute.open_readers import OpenReaders
from dataset_core.compute.reading import Read, SpreadReader, no_rows, take_rows
from dataset_core.errors import DataServiceError, SchemaError, to_failure
from dataset_core.order.blocks import BlockId, count_parts, part_rows, run_stop
from dataset_core.order.permutations import permute_range, spread_range
from dataset_core.plan import pickles
from dataset_core.plan.plan import Plan
from dataset_core.protos import service_pb2 as pb
from dataset_core.seeds import derive
from dataset_core.snapshots.writer import Writer
from dataset_core.sources.base import IndexedSource
from dataset_core.stages.base import BlockRun


@dataclass(frozen=True)
class Computed:
    batch: pa.RecordBatch
    outcome: pb.Outcome
    seconds: list[float]  # reading, then each stage
    error: DataServiceError | None  # the outcome's failure, with its cause


def _common_schema(schemas: list[pa.Schema]) -> pa.Schema:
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


class Runner:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._chains = [Chain(scan.stages) for scan in plan.scans]
        self._prepared: list[Prepared] = []
        self._bundled: dict[tuple[int, int], list[Span]] = {}  # by scan and size
        self._schema = pa.schema([])
        self._readers = OpenReaders(0)
        self._writer: Writer | None = None

    def describe(self) -> pb.Description:
        description, saving = self._describe(bundles=True), self._plan.saving
        if not (saving and any(info.cut.bundle for info in description.scans)):
            return description
        if (found := saving.found_recipe()) in (None, saving.writer(description).manifest.recipe):
            return description
        # A snapshot that was begun with a block for each tiny file is finished, and recognised, that way.
        unbundled = self._describe(bundles=False)
        return unbundled if saving.writer(unbundled).manifest.recipe == found else description

    def _describe(self, *, bundles: bool) -> pb.Description:
        budget = self._plan.outline.skip_budget
        scans = [describe_scan(*pair, budget, bundles) for pair in zip(self._plan.scans, self._chains, strict=True)]
        for scan, (info, _) in zip(self._plan.scans, scans, strict=True):
            if scan.cut_by is not None:
                earlier = dataclasses.replace(scan, stages=scan.stages[: scan.cut_by])
                info.cut.CopyFrom(describe_scan(earlier, Chain(earlier.stages), budget, bundles)[0].cut)
                check_inherited(info.cut, info, scan.stages[-1].label)
        schema = _common_schema([prepared.schemas[-1] for _, prepared in scans])
        description = pb.Description(
            schema=schema.serialize().to_pybytes(),
            scans=[info for info, _ in scans],
            prepared=cloudpickle.dumps([prepared for _, prepared in scans]),
        )
        if self._plan.saving:
            self._plan.saving.describe(self._plan, description, [prepared.schemas[0] for _, prepared in scans])
        return description

    def adopt(self, description: pb.Description) -> None:
        """Takes the description, whichever process made it, as the basis of all blocks."""
        self._prepared, self._bundled = pickles.loads(description.prepared), {}
        self._schema = _common_schema([prepared.schemas[-1] for prepared in self._prepared])
        self._writer = self._plan.saving.writer(description) if self._plan.saving else None
        self._readers.close()
        self._readers = OpenReaders(sum(2 * info.cut.open_splits + 4 for info in description.scans))

    def close(self) -> None:
        self._readers.close()

    def compute(self, block: BlockId, cut: pb.Cut) -> Computed:
        if self._writer is None:
            return self._compute(block, cut)
        if receipt := self._writer.receipt(block):
            return Computed(*receipt, [0.0] * (1 + len(self._plan.scans[block.scan].stages)), None)
        made = self._compute(block, cut)
        return Computed(*self._writer.write(block, made.batch, made.outcome), made.seconds, made.error)

    def _compute(self, block: BlockId, cut: pb.Cut) -> Computed:
        scan, prepared = self._plan.scans[block.scan], self._prepared[block.scan]
        span, began = self._span(block, cut), time.perf_counter()
        rows = self._rows(block, cut)
        numbers = range(span.split.first_row + rows.start, span.split.first_row + rows.stop)
        place = self.place(block, cut)
        origins: Any = numbers

        def trace(row: int) -> tuple[str, str]:
            file, number = span.split.origin(int(origins[row]))
            return file, f"row {number}" + (f" of {file}" if file else "")

        run = BlockRun(span.split.label, place, self._plan.outline.skip_budget > 0, trace)
        alone = block._replace(scan=0)  # an input of `mix` has the order that it has alone
        if isinstance(scan.source, IndexedSource):
            if scan.fully_permuted:
                within = range(rows.start - span.start, rows.stop - span.start)
                origins = span.start + permute_range(within, span.rows, derive(scan.seed, *alone[:3]))
            read = take_rows(scan.source, origins, prepared.schemas[0], span.split)
        else:
            if not cut.sequential:
                origins = span.split.first_row + _spread(rows, span)
            read = self._read(block, rows, cut)
            if read.skipped:
                origins = np.delete(np.array(origins), np.subtract(read.skipped_rows, rows.start))
                run.first_skipped = read.first_skipped
        run.failure, reading = read.failure, time.perf_counter() - began
        seeds = [
            derive(
                derive(scan.seed, *alone), number, *([scan.salt] if scan.salt and stage not in scan.shuffles else [])
            )
            if not (scan.fully_permuted and stage in scan.shuffles)
            else None
            for number, stage in enumerate(scan.stages)
        ]
        passage = self._chains[block.scan].run(read.batch, run, seeds, prepared.schemas[1:])
        batch = passage.batches[-1] if passage.batches[-1] is not None else no_rows(self._schema)
        if len(self._prepared) > 1:
            batch = surprises.arranged(batch, self._schema)
        check_row_size(batch.nbytes / max(1, len(batch)), place)
        outcome = pb.Outcome(
            rows=len(batch),
            last=read.last,
            skipped=len(run.skipped) + read.skipped,
            first_skipped=to_failure(run.first_skipped).message if run.first_skipped else "",
            digest=run.notes.get(0, 0),
            bucket_rows=[] if run.buckets is None else np.bincount(run.buckets).tolist(),
            failure=to_failure(run.failure) if run.failure else None,
        )
        return Computed(batch, outcome, [reading, *passage.seconds], run.failure)

    def place(self, block: BlockId, cut: pb.Cut) -> str:
        """Names a block for people."""
        scan, split = self._plan.scans[block.scan], self._span(block, cut).split
        rows = self._rows(block, cut)
        if not (cut.sequential or isinstance(scan.source, IndexedSource)):
            return f"some of rows {split.first_row} to {split.first_row + split.rows - 1} of {split.label}"
        name = split.label or (f"the shuffled {scan.source.name}" if scan.fully_permuted else scan.source.name)
        return f"rows {split.first_row + rows.start} to {split.first_row + rows.stop - 1} of {name}"

    def _span(self, block: BlockId, cut: pb.Cut) -> Span:
        spans, key = self._prepared[block.scan].spans, (block.scan, cut.bundle)
        if cut.bundle and key not in self._bundled:
            self._bundled[key] = [Span(each, 0, each.rows) for each in bundled([s.split for s in spans], cut.bundle)]
        return self._bundled.get(key, spans)[block.split]

    def _rows(self, block: BlockId, cut: pb.Cut) -> range:
        if not self._plan.scans[block.scan].source.counted:
            return range(block.part * cut.block_rows, (block.part + 1) * cut.block_rows)
        span = self._span(block, cut)
        rows = part_rows(span.rows, cut.block_rows, block.part)
        return range(span.start + rows.start, span.start + rows.stop)

    def _read(self, block: BlockId, rows: range, cut: pb.Cut) -> Read:
        source, schema = self._plan.scans[block.scan].source, self._prepared[block.scan].schemas[0]
        span, name = self._span(block, cut), (*block.run(cut.run_blocks), cut.block_rows, cut.bundle, cut.run_blocks)
        ends = source.counted and rows.stop == span.start + span.rows
        reader = self._readers.take(name, rows.start)
        if cut.sequential:
            batch_rows = len(rows) if ends and not block.part else cut.block_rows
            reader = reader or open_split(source, span.split, schema, batch_rows, self._plan.outline.skip_budget > 0)
        else:
            stop = run_stop(count_parts(span.rows, cut.block_rows), cut.run_blocks or 1, block.part)
            parts = range(block.part, stop)
            ends = len(parts) == 1
            if not reader:
                run = [self._rows(block._replace(part=part), cut) for part in parts]
                blocks = {each.start: _spread(each, span) for each in run}
                reader = SpreadReader(open_split(source, span.split, schema, max(map(len, run))), blocks)
        read = reader.read(rows.start, rows.stop)
        if ends or read.failure:
            reader.close()
        else:  # also after the last block of an uncounted split: blocks beyond it may have been drawn
            self._readers.keep(name, reader)
        return read


def _spread(rows: range, span: Span) -> NDArray[np.int64]:
    return span.start + spread_range(range(rows.start - span.start, rows.stop - span.start), span.rows)
