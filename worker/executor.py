"""An executor: it computes the blocks of one dataset, and writes each one once into the store.

`serve` runs one in a process of its own, taking jobs from the worker over a socket.
"""

import math
import os
import select
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import NamedTuple

import pyarrow as pa

from dataset_core import limits
from dataset_core.compute.runner import Runner
from dataset_core.errors import DataServiceError, to_failure
from dataset_core.order.blocks import Known
from dataset_core.order.outline import Share
from dataset_core.protos import service_pb2 as pb
from worker import growth
from worker.cache_files import CacheFiles
from worker.inputs import Access, Inputs
from worker.loading import Loader
from worker.store import STREAM_END_BYTES

#: Such a block travels with its report, which costs less than asking for a place in the store.
SMALL_BLOCK_BYTES = 128 * 1024
REST_SECONDS = 2.0  # with no block for this long, it gives back the memory that it kept for the next


class Job(NamedTuple):
    """Messages are serialised by hand, as pickling them is several times slower."""

    assignment: bytes = b""
    dataset: bytes = b""  # without its plan, if this executor has not had it yet
    name_only: bool = False  # say what the assignment is, without running it
    local: Mapping[int, tuple[int, int]] = {}  # the offsets and sizes of its inputs in this worker's store
    access: Access | None = None  # if some are elsewhere
    folders: Mapping[str, str] = {}  # this worker's, within those that a `cache` names


class _Lengths(list[int]):
    """A file that keeps only the length of each write."""

    closed = False

    def write(self, data: bytes) -> None:
        self.append(len(data))


class Executor:
    def __init__(self, reserve: Callable[[int], memoryview], store: memoryview) -> None:
        self._reserve, self._inputs = reserve, Inputs(store)
        self._runner: Runner | None = None
        self.ready = False  # if a job leaves it so, the dataset could not be loaded, and another executor should try

    def run(self, job: Job, loader: Loader) -> pb.Report:
        return loader.masked(self._report(job, loader))

    def close(self) -> None:
        if self._runner:
            self._runner.close()
        self._inputs.close()

    def _report(self, job: Job, loader: Loader) -> pb.Report:
        task = pb.Assignment.FromString(job.assignment)
        try:
            self.ready = False
            runner = self._runner = self._runner or Runner(loader.plan())
            if job.dataset:
                _adopt(runner, pb.Dataset.FromString(job.dataset))
            self.ready = True
            if not task.HasField("block"):
                return pb.Report(description=runner.describe(task.start.size))
            start, block = task.start, Known.from_wire(task.blocks).parse(task.block)
            share = Share(start.size, start.remainder, 0, start.consumers)
            computer = runner.computer(start.outline, share, start.epoch)
            if job.name_only:
                return pb.Report(crash=computer.places.of_block(block))
            files = CacheFiles(job.folders, start.outline, block)
            if (computed := files.read()) is None:
                with self._inputs.of(task, job.local, job.access) as fetch:
                    files.write(computed := computer.compute(block, fetch, math.inf if block.outcome else task.seconds))
            began = time.perf_counter()
            is_top = block.id.node in computer.stream.top_nodes
            computed.outcome.bytes = self._write(computed.batch, aligned=is_top) if len(computed.batch) else 0
            return pb.Report(outcome=computed.outcome, seconds=[*computed.seconds, time.perf_counter() - began])
        except DataServiceError as error:
            return pb.Report(failure=to_failure(error))
        except Exception:
            return pb.Report(failure=to_failure(DataServiceError(f"the pipeline failed:\n{traceback.format_exc()}")))

    def _write(self, batch: pa.RecordBatch, *, aligned: bool = False) -> int:
        """The store aligns a block's end, and a trainer that is lent one wants its largest buffer `aligned`."""

        def write(sink: pa.NativeFile) -> None:
            with pa.ipc.new_stream(sink, batch.schema, options=pa.ipc.IpcWriteOptions(allow_64bit=True)) as writer:
                writer.write_batch(batch)

        write(measure := pa.MockOutputStream())
        size: int = measure.size()
        if aligned and size >= limits.LENT_BYTES:
            write(pa.PythonFile(lengths := _Lengths(), "w"))
            size += (sum(lengths[: lengths.index(max(lengths))]) + STREAM_END_BYTES - size) % 64
        write(pa.FixedSizeBufferWriter(pa.py_buffer(self._reserve(size))))
        return size


def _adopt(runner: Runner, dataset: pb.Dataset) -> None:
    if dataset.description.outline:
        runner.adopt(dataset.description)
    elif dataset.HasField("description"):
        runner.earlier = dataset.description


def serve(link: int, store: memoryview, loader: Loader) -> None:
    """Each reply says whether this process should be replaced."""
    worker, small = Connection(link), bytearray()
    os.register_at_fork(after_in_child=worker.close)
    waiting = select.poll()
    waiting.register(link, select.POLLIN)

    def reserve(size: int) -> memoryview:
        nonlocal small
        if size <= SMALL_BLOCK_BYTES:
            small = bytearray(size)
            return memoryview(small)
        worker.send(size)
        offset: int = worker.recv()
        return store[offset : offset + size]

    executor, sizes = Executor(reserve, store), growth.Growth()
    try:
        while True:
            small = bytearray()
            if not waiting.poll(1000 * REST_SECONDS):
                growth.give_back()
            report = executor.run(Job(*worker.recv()), loader)
            sys.stdout.flush()  # what a function printed would be lost when the process is killed
            spent = not executor.ready or sizes.is_endless(growth.own_bytes())
            worker.send((report.SerializeToString(), small, spent))
    except (EOFError, OSError):
        pass
