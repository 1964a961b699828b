"""Times every mode on the clicks workload, and four trainers on the cache against one."""

import collections
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import dataset_client as dc
from benchmarks.harness import functions
from benchmarks.harness.inputs import make_parquet
from benchmarks.harness.measure import consume
from benchmarks.harness.servers import Servers, print_table, spread
from benchmarks.harness.workloads import DEFAULT_CACHE, WORKLOADS, input_files

REPEATS = 3
POLICY = dc.ShardingPolicy
MODES: dict[str, list[dict[str, Any]]] = {
    "private": [{}],
    "parallel_epochs": [{"processing_mode": POLICY.OFF}],
    **{name: [{"processing_mode": POLICY[name]}] for name in ("FILE", "DATA", "FILE_OR_DATA", "HINT")},
    "shared, 2 consumers": [{"job_name": "j"}] * 2,
    "coordinated, 2 consumers": [{"job_name": "j", "consumer_index": i, "num_consumers": 2} for i in range(2)],
    "cache, 2 trainers": [{"job_name": "j", "cross_trainer_cache_options": name} for name in "ab"],
}
HEAVY_ROWS = 8000


def _rate(target: str, options: dict[str, Any], barrier: Any) -> float:
    options, workload = {"processing_mode": POLICY.DYNAMIC, **options}, WORKLOADS["clicks"]
    with dc.from_dataset_id(service=target, dataset_id="clicks", **options) as dataset:
        barrier.wait()
        batches = iter(dataset)
        next(batches)
        consume(batches, workload, 2)
        return consume(batches, workload, 5).batches_per_second * workload.units_per_batch


def _epoch_seconds(target: str, trainer: str, batch_size: int, log: Path, barrier: Any) -> float:
    def heavy(row: dict[str, int]) -> dict[str, int]:
        with log.open("ab") as calls:
            calls.write(b".")
        return {"id": row["id"], "sum": sum(range(100_000))}

    pipeline = dc.range(HEAVY_ROWS).shuffle().map(heavy).batch(batch_size)
    with dc.distribute(pipeline, target, job_name="sweep", cross_trainer_cache_options=trainer) as dataset:
        barrier.wait()
        began = time.perf_counter()
        assert sum(len(batch["id"]) for batch in dataset) == HEAVY_ROWS
        return time.perf_counter() - began


def main() -> None:
    make_parquet("clicks", DEFAULT_CACHE)
    clicks = dc.read_parquet(input_files("clicks", DEFAULT_CACHE)).map_batches(functions.featurize).shuffle()
    spawn = multiprocessing.get_context("spawn")
    rates, seconds, calls = collections.defaultdict(list), collections.defaultdict(list), {}
    with (
        Servers(2, "--processes=1", roster=True) as servers,
        ProcessPoolExecutor(4, spawn) as pool,
        spawn.Manager() as manager,
    ):
        dc.register_dataset(servers.target, clicks.repeat().batch(4096, "drop"), "clicks")
        for _ in range(REPEATS):
            for mode, consumers in MODES.items():
                barrier = manager.Barrier(len(consumers))
                running = [pool.submit(_rate, servers.target, options, barrier) for options in consumers]
                rates[mode].append(sum(each.result() for each in running))
            for count in (1, 4):
                with tempfile.NamedTemporaryFile() as file:
                    barrier, log = manager.Barrier(count), Path(file.name)
                    running = [
                        pool.submit(_epoch_seconds, servers.target, f"t{i}", 16 << i, log, barrier)
                        for i in range(count)
                    ]
                    seconds[count].append(max(each.result() for each in running))
                    calls[count] = log.stat().st_size / HEAVY_ROWS
    private, alone = statistics.median(rates["private"]), statistics.median(seconds[1])
    print_table(
        ["Mode", "M rows/s, all consumers", "Of private"],
        ([mode, spread(found), f"{statistics.median(found) / private:.0%}"] for mode, found in rates.items()),
    )
    print_table(
        ["Trainers on the cache", "Seconds an epoch", "Of one trainer", "Function calls a row"],
        (
            [n, spread(found), f"{statistics.median(found) / alone:.2f}", f"{calls[n]:.3f}"]
            for n, found in seconds.items()
        ),
    )


if __name__ == "__main__":
    main()
