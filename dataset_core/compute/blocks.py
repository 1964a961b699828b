"""Computing one block, on any level."""

import functools
import json
import math
import operator
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dataset_core import limits
from dataset_core.arrays import picks
from dataset_core.arrays.bulky import BULKY_BYTES
from dataset_core.arrays.picks import Part
from dataset_core.arrays.types import fixed_shape
from dataset_core.compute import folding, origins, released
from dataset_core.compute.batches import with_valid
from dataset_core.compute.chain import Chain, Passage
from dataset_core.compute.describe import Prepared, check_row_size, common_schema
from dataset_core.compute.gathering import Fetch, Gathering, Piece, in_order_of
from dataset_core.compute.on_demand import OnDemand
from dataset_core.compute.places import Places
from dataset_core.compute.reading import no_rows
from dataset_core.compute.samples import schemas_after
from dataset_core.compute.scans import Scan
from dataset_core.compute.sizes import MOST_WINDOW_BYTES
from dataset_core.errors import DataServiceError, changed_rows, from_failure, to_failure
from dataset_core.order.blocks import Block, BlockId, handy_rows, is_same
from dataset_core.order.cursor import Context, Sink, tally
from dataset_core.order.cutting import OVERRUN
from dataset_core.order.folds import FOLDS, Folded, fold_in
from dataset_core.order.outline import Node
from dataset_core.order.stream import Stream, pass_lap
from dataset_core.plan.plan import Plan
from dataset_core.protos import service_pb2 as pb
from dataset_core.seeds import derive, scramble
from dataset_core.stages.base import BlockRun, Stage
from dataset_core.stages.builtin import Shuffle

SLICE_ROWS = 4096  # go through the stages at once, unless a group has more
_NOTHING = no_rows(pa.schema([]))


@dataclass(frozen=True)
class Computed:
    batch: pa.RecordBatch
    outcome: pb.Outcome
    seconds: list[float]  # getting the rows, then each stage
    error: DataServiceError | None  # the outcome's failure, with its cause


class _Output:
    """What the slices of an upper block have given so far."""

    def __init__(self, stages: Sequence[Stage], sample_bytes: float) -> None:
        self._stages, self._sample_bytes = stages, sample_bytes
        self._batches: list[pa.RecordBatch] = []
        self.origins, self.seconds, self.buckets = [np.arange(0)], [0.0] * len(stages), b""
        self.rows = self._bytes = 0

    @property
    def most_rows(self) -> float:
        return OVERRUN / 2 * handy_rows(self._bytes / self.rows if self.rows else self._sample_bytes)

    def next_slice(self, input_rows: int) -> float:
        """How many input rows to put through the stages at once. Few at first, as they may be unlike those measured."""
        rows = handy_rows(self._bytes / input_rows if input_rows else self._sample_bytes)
        rows = min(rows / 8, SLICE_ROWS) if any(stage.code for stage in self._stages) else rows
        return rows if input_rows else min(rows, SLICE_ROWS / 16)

    def add(self, passage: Passage, run: BlockRun, *, last: bool) -> None:
        self.seconds = list(map(operator.add, self.seconds, passage.seconds))
        if (batch := passage.batches[-1]) is not None and len(batch):
            # A function of many rows may use its memory again for the next slice.
            safe = last or all(stage.row_wise for stage in self._stages)
            self._batches.append(batch if safe else picks.copy(batch))
            self.origins.append(run.origins)
            self.rows, self._bytes = self.rows + len(batch), self._bytes + batch.nbytes
            self.buckets += b"" if run.buckets is None else run.buckets.tobytes()

    def batch(self) -> pa.RecordBatch:
        return pa.concat_batches(self._batches) if len(self._batches) > 1 else next(iter(self._batches), _NOTHING)


class Computer:
    """The blocks of one stream."""

    def __init__(
        self, stream: Stream, plan: Plan, prepared: Prepared, filler: pa.RecordBatch, chain_of: Callable[[Node], Chain]
    ) -> None:
        self.stream, self._nodes, self._filler, self._chain_of = stream, stream.outline.nodes, filler, chain_of
        self._stages, self._skips = plan.stages, plan.skip_budget > 0
        self.epoch = 0  # of the blocks that it is asked for; their laps do not tell it
        self._scans: dict[int, Scan] = {}
        self._schemas: dict[int, list[pa.Schema]] = {}  # of each node's input, then after each of its stages
        for node in self._nodes:
            if node.op == "scan":
                schema, number = prepared.read[node.count or 0], node.count or 0
                source, splits = plan.sources[number], prepared.splits[number]
                adding = origins.Origins(source, splits, schema, prepared.starts[number]) if node.origin else None
                self._scans[node.number] = Scan(node, stream.spans(node), source, splits, schema, self._skips, adding)
                schema = origins.added_to(schema) if adding else schema
            elif node.op in FOLDS:
                schema = folding.schema_of(node, [self._schemas[each.number][-1] for each in node.inputs])
            else:
                schema = common_schema([self._schemas[each.number][-1] for each in node.inputs])
                schema = with_valid(schema) if node.op == "steps" and len(schema) else schema
            learned = map(prepared.learned.get, node.stages)
            self._schemas[node.number] = [schema, *schemas_after(chain_of(node).stages, schema, learned)]
        self.places = Places(stream, self._scans, lambda node: chain_of(node).stages)
        self._wanted: dict[int, pa.Schema] = {}  # the columns, in the order that a node's reader has them
        self._note_reader(stream.outline.root, None)
        self._keys = {node.inputs[0].number: node.key for node in self._nodes if node.op == "window" and node.key}
        cached = (node for node in self._nodes if node.cache is not None)
        self._once = {each.number for node in cached for each in node.walk()}  # the nodes that serve every epoch
        # Bulky rows are stored as they were read. Gathering permutes them, at no further cost.
        self._unpermuted = {
            node.number
            for node in self._nodes
            if node.stored and node.sizes.window_blocks > 1 and not stream.outline.old
            if node.row_bytes >= BULKY_BYTES * len(self._schemas[node.number][0])
        }
        self._own: dict[tuple[BlockId, int, str], pa.RecordBatch] = {}  # inputs that it had to compute itself

    def compute(self, block: Block, fetch: Fetch, seconds: float = math.inf) -> Computed:
        """A block above level 0 stops after any group once it has taken far longer than `seconds`, or far more room."""
        node = self._nodes[block.id.node]
        if node.op == "scan":
            made = self._read(node, block.id)
        else:
            made = (
                self._passes(node, block, seconds) if node.op == "passes" else self._gather(node, block, fetch, seconds)
            )
        batch = in_order_of(self._wanted[node.number], made.batch) if len(made.batch) else made.batch
        made.outcome.rows, made.outcome.bytes = len(batch), batch.nbytes
        if not node.wrapped and made.outcome.bytes > limits.ROW_BYTES * len(batch) > 0:
            check_row_size(made.outcome.bytes / len(batch), self.places.of_block(block))
        if made.error:
            made.outcome.failure.CopyFrom(to_failure(made.error))
        return replace(made, batch=batch)

    def close(self) -> None:
        self._own = {}
        for scan in self._scans.values():
            scan.close()

    def _note_reader(self, node: Node, wanted: pa.Schema | None) -> None:
        schemas = self._schemas[node.number]
        self._wanted[node.number] = wanted = schemas[-1] if wanted is None else wanted
        for each in node.inputs:
            self._note_reader(each, None if node.op in ("steps", *FOLDS) else schemas[0] if node.stages else wanted)

    def _epoch_of(self, node: Node) -> int:
        return 0 if node.number in self._once else self.epoch

    def _seeds(self, node: Node, block: BlockId) -> Sequence[int | None]:
        stages = self._chain_of(node).stages
        if self.stream.outline.old:
            return released.seeds(node, stages, block)
        if node.op == "scan":
            seed, late = self._scans[node.number].shuffle_seed(block), node.number in self._unpermuted
            return [None if late and isinstance(stage, Shuffle) else seed for stage in stages]
        # Only functions are counted, so that a `select` before one leaves its draws as they are.
        below = node.inputs[0]
        codes = [bool(self._stages[number].code) for each in (*below.lineage(), node) for number in each.stages]
        seeds = [each.seed for each in below.lineage() if each.op in ("scan", "shuffle")]
        first = len(codes) - len(stages)
        return [derive(seeds, sum(codes[: first + i]), node.salt, block.copy, block.lap) for i in range(len(stages))]

    # ---- Level 0

    def _read(self, node: Node, block: BlockId) -> Computed:
        scan, began = self._scans[node.number], time.perf_counter()
        read, numbers = scan.read(block)
        run = BlockRun(
            scan.split(block).label, scan.place(block), self._skips, lambda row: scan.trace(block, int(numbers[row]))
        )
        run.epoch, run.failure, reading = self._epoch_of(node), read.failure, time.perf_counter() - began
        passage = self._chain_of(node).run(read.batch, run, self._seeds(node, block), self._schemas[node.number][1:])
        first_skipped = read.first_skipped or run.first_skipped
        outcome = pb.Outcome(
            last=read.last,
            first_row=int(numbers[0]) if len(numbers) and node.sizes.sequential else 0,
            skipped=read.skipped + len(run.skipped),
            first_skipped=to_failure(first_skipped).message if first_skipped else "",
            digest=run.notes.get(0, 0),
            buckets=b"" if run.buckets is None else run.buckets.tobytes(),
        )
        batch = passage.batches[-1]
        return Computed(_NOTHING if batch is None else batch, outcome, [reading, *passage.seconds], run.failure)

    # ---- Upper levels

    def _gather(self, node: Node, block: Block, fetch: Fetch, seconds: float) -> Computed:
        began, chain, group = time.perf_counter(), self._chain_of(node), self.stream.group_rows(node)
        below, seeds, inputs = node.inputs[0], self._seeds(node, block.id), self._inputs(node.inputs[0], block, fetch)
        run = BlockRun("", "", self._skips, functools.partial(self.places.of_row, inputs), block.id.part, group)
        run.epoch, run.most_seconds = self._epoch_of(node), OVERRUN * seconds
        run.draw_rows = node.sizes.draw_rows or group
        # The rows of a source with random access are read slice by slice, as their size is not known.
        whole = self._take(node, inputs, 0, block.input_rows) if below.has_blocks or below.sizes.sequential else None
        made, stop = _Output(chain.stages, node.row_bytes), 0
        deadline = (time.perf_counter() if below.has_only_blocks else began) + run.most_seconds
        even = all(pa.types.is_primitive(fixed_shape(kind)[1]) for kind in self._schemas[node.number][0].types)
        while stop < block.input_rows and run.stop is None:
            rows = made.next_slice(stop) if chain.stages or (whole is None and not even) else block.input_rows
            start, stop = stop, min(block.input_rows, stop + math.ceil(rows / group) * group)
            batch = self._take(node, inputs, start, stop) if whole is None else whole[start:stop]
            run.file, run.place = self.places.of_rows(node, inputs, start, stop)
            run.most_rows = made.most_rows if seconds < math.inf else math.inf
            if block.cut_short and stop == block.input_rows:
                run.failure, run.stop = from_failure(block.cut_short), stop - 1
            passage = chain.run(batch, run, seeds, self._schemas[node.number][1:], start, node.sizes.call_rows)
            made.add(passage, run, last=stop == block.input_rows)
            if seconds < math.inf and (made.rows > made.most_rows or time.perf_counter() > deadline):
                break
        done = block.input_rows if run.failure else stop if run.stop is None else run.stop
        outcome = self._outcome(node, run, sources := np.concatenate(made.origins), done)
        outcome.buckets, rows_made = made.buckets, made.batch()
        if (key := self._keys.get(node.number)) and len(rows_made):
            name, first = self.places.of_first_row(node, inputs)
            outcome.runs = folding.runs_of(rows_made[key], name, None if first is None else sources + first)
        return Computed(
            rows_made, outcome, [time.perf_counter() - began - sum(made.seconds), *made.seconds], run.failure
        )

    def _inputs(self, below: Node, block: Block, fetch: Fetch) -> Gathering:
        cursor, get = self.stream.below(block.id, block.anchor, block.known), functools.partial(self._get, fetch=fetch)
        sink = (Folded if (fold := fold_in(below)) else Sink)(listed=True)
        if cursor.advance(block.input_rows, sink) != block.input_rows:
            raise cursor.context.failure or DataServiceError("a block's anchor does not lead to its rows")
        self._own = {key: rows for key, rows in self._own.items() if self._is_still_of_use(key[0], sink)}
        if fold and isinstance(sink, Folded):
            return folding.Folding(fold, sink, get, block.id.part)
        return Gathering(sink, get, borrowed=below.has_blocks)

    def _take(self, node: Node, inputs: Gathering, start: int, stop: int) -> pa.RecordBatch:
        below = node.inputs[0]
        while below.op not in ("steps", "level") and below.counts == "steps":
            below = below.inputs[0]
        if below.op == "steps":
            return inputs.steps(start, stop, self._filler, self.stream.outline.bucketing)
        return inputs.rows(start, stop)

    def _outcome(self, node: Node, run: BlockRun, origins: NDArray[np.int64], input_rows: int) -> pb.Outcome:
        skipped = sorted(row for row in run.skipped if run.stop is None or row < run.stop)
        outcome = pb.Outcome(input_rows=input_rows, skipped=len(skipped), skipped_at=skipped)
        if skipped and run.first_skipped:
            outcome.first_skipped = to_failure(run.first_skipped).message
        if node.keeps_count and not (run.failure or node.wrapped):
            return outcome
        groups = (run.stop or 0) // run.group_rows + 1 if run.failure else -(-input_rows // run.group_rows)
        owners = origins // run.group_rows  # NumPy divides several times as fast as it finds a remainder
        counts = np.bincount(owners, minlength=groups)
        sums = np.append(np.uint64(0), scramble((origins - owners * run.group_rows).view(np.uint64)).cumsum())
        digests = np.diff(sums[np.append(0, counts.cumsum())])
        for group, note in run.notes.items():
            digests[group : group + 1] += np.uint64(note)
        outcome.group_counts, outcome.group_digests = counts.astype("<u4").tobytes(), digests.astype("<u4").tobytes()
        return outcome

    def _passes(self, node: Node, block: Block, seconds: float) -> Computed:
        began, ledger, outcome = time.perf_counter(), OnDemand(self), pb.Outcome()
        outputs, counts = list[pa.RecordBatch](), list[int]()
        plain = not any(each.shuffled or each.op == "shuffle" or self._has_code(each) for each in node.walk())
        for turn in range(block.id.part, block.stop):
            if not (plain and outputs and not outcome.skipped):  # else every pass is like the first
                context, sink = Context(self.stream, ledger), Sink(listed=True)
                cursor = self.stream.build(node.inputs[0], context, block.id.copy, pass_lap(node, block.id.lap, turn))
                count = cursor.advance(1 << 30, sink)
                rows = Gathering(sink, lambda pieces: self._get(pieces, ledger.fetch)).rows(0, count) if count else None
                outcome.skipped_at.extend([turn - block.id.part] * tally(cursor.state(), "skipped"))
                outcome.skipped = len(outcome.skipped_at)
            outputs += [] if rows is None else [rows]
            counts.append(count)
            if context.failure or time.perf_counter() - began > OVERRUN * seconds:
                break
        outcome.input_rows = block.input_rows if context.failure else len(counts)
        outcome.group_counts, outcome.first_skipped = np.array(counts, "<u4").tobytes(), ledger.first_skipped
        batch = pa.concat_batches(outputs) if outputs else _NOTHING
        return Computed(
            batch, outcome, [time.perf_counter() - began], context.failure and ledger.original(context.failure)
        )

    def _has_code(self, node: Node) -> bool:
        return any(self._stages[number].code for number in node.stages)

    # ---- Inputs

    def _get(self, pieces: Sequence[Piece], fetch: Fetch) -> list[Part]:
        pieces = [(block, self._stored_rows(block, rows)) for block, rows in pieces]
        found = iter(fetch([piece for piece in pieces if self._nodes[piece[0].id.node].stored]))
        parts = []
        for block, rows in pieces:
            if not self._nodes[block.id.node].stored:
                parts.append(Part.whole(self._from_source(block, rows)))
            else:
                parts.append(next(found) or Part.whole(picks.gather([Part(self._again(block, fetch), rows)], None)))
        return parts

    def _stored_rows(self, block: Block, rows: picks.Rows) -> picks.Rows:
        return self.places.before_shuffle(block, rows) if block.id.node in self._unpermuted else rows

    def _from_source(self, block: Block, rows: picks.Rows) -> pa.RecordBatch:
        node = self._nodes[block.id.node]
        if node.indexed:
            read = self._scans[node.number].take(block.id, rows)
            batch, error = read.batch, read.failure
        else:
            made = self._read(node, block.id)
            batch, error = picks.cut(made.batch, rows), made.error
        if error:
            raise error
        return in_order_of(self._wanted[node.number], batch)

    def _again(self, block: Block, fetch: Fetch) -> pa.RecordBatch:
        """An input that is not within reach. Some are kept, as the next blocks will want the same window."""
        key = (block.id, block.input_rows, json.dumps(block.anchor))
        if key in self._own:
            return self._own[key]
        made = self.compute(block, fetch)
        assert block.outcome is not None
        if not is_same(block.outcome, made.outcome):
            raise made.error or changed_rows(block.outcome.rows, made.outcome.rows)
        if sum(rows.get_total_buffer_size() for rows in self._own.values()) < MOST_WINDOW_BYTES / 2:
            self._own[key] = picks.copy(made.batch)
        return made.batch

    def _is_still_of_use(self, block: BlockId, sink: Sink) -> bool:
        same_level = [each.id for each in sink.blocks if each.id.node == block.node]
        return not same_level or block in same_level
