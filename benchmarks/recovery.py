"""Times recovery from worker faults and from a checkpoint, and watches memory while a trainer pauses."""

import itertools
import os
import signal
import tempfile
import time
from pathlib import Path

import psutil

import dataset_client as dc
from benchmarks.harness import functions
from benchmarks.harness.inputs import make_parquet
from benchmarks.harness.isolation import tree_pss
from benchmarks.harness.pipelines import PIPELINES
from benchmarks.harness.servers import Servers, print_table, spread
from benchmarks.harness.workloads import DEFAULT_CACHE, input_files, multiplied

REPEATS = 3
STORE_BYTES = 128 << 20


def longest_wait(fault: signal.Signals, protocol: str) -> float:
    """The longest wait for a batch after one of two workers is hit. Settings are the defaults."""
    with Servers(2, "--processes=1") as servers:
        pipeline = PIPELINES["clicks"](DEFAULT_CACHE)
        with dc.distribute(pipeline, servers.target, data_transfer_protocol=protocol) as dataset:
            batches = iter(dataset)
            for _ in itertools.islice(batches, 900):
                pass
            servers.workers[0].send_signal(fault)
            times = [time.perf_counter(), *(time.perf_counter() for _ in itertools.islice(batches, 1500))]
    return max(after - before for before, after in itertools.pairwise(times))


def resume_seconds(scratch: Path) -> dict[int, list[float]]:
    """From loading a state to the first batch, by percent of the epoch. The input is the clicks ten times over."""
    source = dc.read_parquet(input_files("clicks", multiplied("clicks", DEFAULT_CACHE, 10, scratch)))
    seconds: dict[int, list[float]] = {10: [], 90: []}
    with dc.distribute(source.map_batches(functions.featurize).shuffle().batch(4096)) as dataset:
        steps = sum(1 for _ in dataset)
        marks = {steps * percent // 100: percent for percent in seconds}
        states = {marks[step]: dataset.state_dict() for step, _ in enumerate(dataset) if step in marks}
        for _, (percent, state) in itertools.product(range(REPEATS), states.items()):
            time.sleep(0.5)  # the last iterator's work has stopped by then
            began = time.perf_counter()
            dataset.load_state_dict(state)
            with iter(dataset) as batches:
                next(batches)
                seconds[percent].append(time.perf_counter() - began)
    dc.shutdown()
    return seconds


def paused_memory() -> list[list[object]]:
    """An endless stream of tensors over tcp, so that the trainer's memory includes none of the store."""
    rows: list[list[object]] = []
    with Servers(1, f"--store-bytes={STORE_BYTES}") as servers:
        pipeline = PIPELINES["tensors"](DEFAULT_CACHE)
        with dc.distribute(pipeline, servers.target, data_transfer_protocol="tcp") as dataset:
            batches = iter(dataset)
            for _ in itertools.islice(batches, 500):
                pass
            for before, paused in itertools.pairwise((0, 1, 5, 20)):
                time.sleep(paused - before)
                sizes = servers.status().workers[0].stored_bytes, tree_pss(servers.workers[0].pid)
                rows.append(
                    [paused, *(size >> 20 for size in (*sizes, psutil.Process(os.getpid()).memory_full_info().pss))]
                )
    return rows


def main() -> None:
    make_parquet("clicks", DEFAULT_CACHE)
    print_table(["Seconds paused", "Store (MiB)", "Worker, all processes (MiB)", "Trainer (MiB)"], paused_memory())
    faults = {"SIGKILL": signal.SIGKILL, "SIGSTOP": signal.SIGSTOP, "SIGTERM": signal.SIGTERM}
    protocols = ("shm", "tcp", "grpc")
    print_table(
        ["Longest wait (s) after", *protocols],
        ([name, *(f"{longest_wait(fault, protocol):.2f}" for protocol in protocols)] for name, fault in faults.items()),
    )
    with tempfile.TemporaryDirectory() as scratch:
        resumed = resume_seconds(Path(scratch))
    print_table(
        ["Resumed at", "Seconds to the first batch"], ([f"{at}%", spread(each)] for at, each in resumed.items())
    )


if __name__ == "__main__":
    main()
