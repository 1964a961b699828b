"""Running a plan in the calling process, through the same blocks, order and batching as the service."""

import contextlib
from collections.abc import Generator, Iterator, Sequence

import pyarrow as pa

from dataset_core.arrays import picks
from dataset_core.compute.batches import Batch, BatchMaker
from dataset_core.compute.runner import Runner
from dataset_core.errors import DataServiceError
from dataset_core.order.blocks import BlockId
from dataset_core.order.chunks import Chunker, Deal
from dataset_core.plan.plan import Plan
from dataset_core.protos import service_pb2 as pb


class _LocalRun:
    """A ledger that computes each block when it is asked for, and keeps it while it is in use."""

    def __init__(self, plan: Plan, runner: Runner, epoch: int, batch_format: str) -> None:
        description = runner.describe()
        runner.adopt(description)
        self._runner, self._scans = runner, list(description.scans)
        deal, schema = Deal.of(plan.outline), pa.ipc.read_schema(pa.py_buffer(description.schema))
        self._maker = BatchMaker(schema, deal, plan.outline.batching is not None, batch_format, plan.outline.bucketing)
        self._chunker = Chunker(plan.outline, self._scans, self, deal, epoch, copies=False)
        self._batches: dict[BlockId, pa.RecordBatch] = {}
        self.errors: dict[str, DataServiceError] = {}

    def batches(self) -> Iterator[Batch]:
        while chunk := self._chunker.next():
            pieces = [picks.cut(self._batches[counted.block], rows) for counted, rows in chunk.pieces]
            yield from self._maker.split(self._maker.gather(chunk, pieces))

    def outcomes(self, blocks: Sequence[BlockId]) -> list[pb.Outcome]:
        self._batches = {block: self._batches[block] for block in self._chunker.in_use()}
        outcomes = []
        for block in blocks:
            computed = self._runner.compute(block, self._scans[block.scan].cut)
            # The copy stands in for the store: a function may reuse the buffer that it returned.
            self._batches[block] = picks.gather([computed.batch], None)
            if computed.error:
                self.errors[computed.outcome.failure.message] = computed.error
            outcomes.append(computed.outcome)
        return outcomes

    def peek(self, block: BlockId) -> pb.Outcome | None:
        return None

    def round_end(self, first_copy: int) -> int:
        return 1


def iterate(plan: Plan, epoch: int, batch_format: str) -> Generator[Batch, None, None]:
    with contextlib.closing(Runner(plan)) as runner:
        run = _LocalRun(plan, runner, epoch, batch_format)
        try:
            yield from run.batches()
        except DataServiceError as error:
            # The original has the user's own exception as its cause, for a debugger.
            original = run.errors.get(str(error), error)
            raise original from original.__cause__
