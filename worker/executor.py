"""An executor: it loads plans, computes blocks and writes each one once into the store.

`main` runs one in a process of its own, taking jobs from the worker over a socket.
"""

import math
import mmap
import sys
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import NamedTuple

import pyarrow as pa

from dataset_core.compute.runner import Runner
from dataset_core.errors import DataServiceError, to_failure
from dataset_core.order.blocks import Known
from dataset_core.order.outline import Share
from dataset_core.plan import shipping
from dataset_core.processes import exit_with_stdin
from dataset_core.protos import service_pb2 as pb
from dataset_core.seeds import disown_globals
from worker.inputs import Access, Inputs

#: Such a block travels with its report, which costs less than asking for a place in the store.
SMALL_BLOCK_BYTES = 128 * 1024


class Job(NamedTuple):
    """Messages are serialised by hand, as pickling them is several times slower."""

    assignment: bytes = b""
    dataset: bytes = b""  # if this executor has not had it yet
    forget: Sequence[str] = ()
    name_only: bool = False  # say what the assignment is, without running it
    local: Mapping[int, tuple[int, int]] = {}  # the offsets and sizes of its inputs in this worker's store
    access: Access | None = None  # if some are elsewhere


class Executor:
    def __init__(self, reserve: Callable[[int], memoryview], store: memoryview) -> None:
        self._reserve, self._inputs = reserve, Inputs(store)
        self._runners: dict[str, Runner | DataServiceError] = {}

    def run(self, job: Job) -> pb.Report:
        self.forget(job.forget)
        if not job.assignment:
            return pb.Report()
        task = pb.Assignment.FromString(job.assignment)
        try:
            runner = self._runner(task.dataset_uid, job.dataset)
            if not task.HasField("block"):
                return pb.Report(description=runner.describe(task.start.size))
            start, block = task.start, Known.from_wire(task.blocks).parse(task.block)
            computer = runner.computer(start.outline, Share(start.size, start.remainder, 0, start.consumers))
            if job.name_only:
                return pb.Report(crash=computer.places.of_block(block))
            with self._inputs.of(task, job.local, job.access) as fetch:
                computed = computer.compute(block, fetch, math.inf if block.outcome else task.seconds)
            began = time.perf_counter()
            computed.outcome.bytes = self._write(computed.batch) if len(computed.batch) else 0
            return pb.Report(outcome=computed.outcome, seconds=[*computed.seconds, time.perf_counter() - began])
        except DataServiceError as error:
            return pb.Report(failure=to_failure(error))
        except Exception:
            return pb.Report(failure=to_failure(DataServiceError(f"the pipeline failed:\n{traceback.format_exc()}")))

    def forget(self, uids: Sequence[str] | None = None) -> None:
        for uid in list(self._runners) if uids is None else uids:
            if isinstance(runner := self._runners.pop(uid, None), Runner):
                runner.close()
                self._inputs.close()

    def _runner(self, uid: str, record: bytes) -> Runner:
        dataset = pb.Dataset.FromString(record)
        if uid not in self._runners:
            try:
                self._runners[uid] = Runner(shipping.originals.get(uid) or shipping.unpack(dataset))
            except DataServiceError as error:
                self._runners[uid] = error
        runner = self._runners[uid]
        if isinstance(runner, DataServiceError):
            raise runner.with_traceback(None)
        if dataset.description.outline:
            runner.adopt(dataset.description)
        elif dataset.HasField("description"):
            runner.earlier = dataset.description
        return runner

    def _write(self, batch: pa.RecordBatch) -> int:
        def write(sink: pa.NativeFile) -> None:
            with pa.ipc.new_stream(sink, batch.schema, options=pa.ipc.IpcWriteOptions(allow_64bit=True)) as writer:
                writer.write_batch(batch)

        write(measure := pa.MockOutputStream())
        size: int = measure.size()
        write(pa.FixedSizeBufferWriter(pa.py_buffer(self._reserve(size))))
        return size


def main() -> None:
    exit_with_stdin()
    link, store, *search_path = sys.argv[1:]
    sys.path += search_path
    pa.set_cpu_count(1)
    pa.enable_signal_handlers(False)  # Arrow would set one up for each CSV or JSON chunk
    disown_globals()
    memory, small = memoryview(mmap.mmap(int(store), 0)), bytearray()
    with Connection(int(link)) as worker:

        def reserve(size: int) -> memoryview:
            nonlocal small
            if size <= SMALL_BLOCK_BYTES:
                small = bytearray(size)
                return memoryview(small)
            worker.send(size)
            offset: int = worker.recv()
            return memory[offset : offset + size]

        executor = Executor(reserve, memory)
        try:
            while True:
                small = bytearray()
                report = executor.run(Job(*worker.recv()))
                sys.stdout.flush()  # what a function printed would be lost when the process is killed
                worker.send((report.SerializeToString(), small))
        except (EOFError, ConnectionError):
            pass
