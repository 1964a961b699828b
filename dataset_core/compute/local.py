"""Running a plan in the calling process, through the same cursors, blocks and batching as the service."""

import contextlib
from collections.abc import Callable, Generator, Iterator

import pyarrow as pa

from dataset_core.arrays import picks
from dataset_core.compute.batches import Batch, BatchMaker
from dataset_core.compute.on_demand import OnDemand
from dataset_core.compute.runner import Runner
from dataset_core.order.blocks import State
from dataset_core.order.cursor import Cursor, Sink, tally
from dataset_core.order.outline import Outline, Share
from dataset_core.order.permutations import ROW_BITS
from dataset_core.order.stream import Stream
from dataset_core.plan.plan import Plan
from dataset_core.protos import service_pb2 as pb

#: Finds a checkpoint's epoch, stream and cursor, once the plan is described.
Start = Callable[[pb.Description, Share], tuple[int, Stream, State | None]]


def iterate(plan: Plan, epoch: int, batch_format: str, start: Start | None = None) -> Generator[Batch, None, None]:
    with contextlib.closing(Runner(plan)) as runner:
        description, share = runner.describe(), Share.of(plan.batching)
        runner.adopt(description)
        outline, state = Outline.from_json(description.outline), None
        if start:
            epoch, stream, state = start(description, share)
            outline = stream.outline
        computer = runner.computer(outline.to_json(), share, epoch)
        maker, ledger = BatchMaker.of(outline, share, batch_format, description), OnDemand(computer)
        cursor, size = computer.stream.cursor(epoch, state, ledger), share.in_rows_of(outline.root).size
        waiting: list[pa.RecordBatch] = []
        for piece in _pieces(cursor, ledger):
            waiting.append(piece)
            if (rows := sum(map(len, waiting))) >= size:
                whole = len(piece) - rows % size
                yield from maker.split(maker.gather([*waiting[:-1], piece[:whole]], rows // size))
                waiting = [piece[whole:]]
        if failure := cursor.context.failure:
            original = ledger.original(failure)
            raise original from original.__cause__
        if sum(map(len, waiting)) and share.remainder != "drop":
            yield from maker.split(maker.gather(waiting, 1))


def _pieces(cursor: Cursor, ledger: OnDemand) -> Iterator[pa.RecordBatch]:
    """The stream, a block at a time."""
    context = cursor.context
    while not context.blocked and cursor.advance(1, sink := Sink(listed=False)):
        (block,), first = sink.blocks, int(sink.parts[0][0]) % (1 << ROW_BITS)
        assert block.outcome is not None
        rows = 1 + cursor.advance(block.outcome.rows - first - 1, sink)
        if context.stream.outline.skip_budget and not context.charge(
            tally(cursor.state(), "skipped"), ledger.first_skipped
        ):
            return
        ranges = [(list(sink.blocks)[part[0] >> ROW_BITS], part[0] % (1 << ROW_BITS), len(part)) for part in sink.parts]
        parts = ledger.fetch([(each, range(start, start + count)) for each, start, count in ranges])
        yield from (picks.cut(*part) for part in parts if part and rows)
        ledger.keep_only([ranges[-1][0]])
        context.seen.clear()
    if context.stream.outline.skip_budget and not context.blocked:
        context.charge(tally(cursor.state(), "skipped"), ledger.first_skipped)
