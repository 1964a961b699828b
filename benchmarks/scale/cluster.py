"""Real workers and a real client: how throughput grows with workers, and what a delayed link costs."""

import json
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import dataset_client as dc
from benchmarks.harness.isolation import run_isolated
from benchmarks.harness.servers import Servers
from benchmarks.scale.network import network
from dataset_core.net import addresses

ROW_SECONDS = 0.0002  # that the sleeping function takes for each row
SLEEPING_ROWS = 1 << 15  # in an epoch


def sleeping() -> dc.Pipeline:
    def sleep(batch: dict[str, Any]) -> dict[str, Any]:
        time.sleep(ROW_SECONDS * len(batch["id"]))
        return batch

    return dc.range(SLEEPING_ROWS).map_batches(sleep)


def wide(row_bytes: int, rows: int) -> dc.Pipeline:
    return dc.range(rows).map_batches(lambda batch: {**batch, "x": np.ones((len(batch["id"]), row_bytes), np.uint8)})


#: Each with its options. All are endless.
WORKLOADS: dict[str, Callable[[], tuple[dc.Pipeline, dict[str, Any]]]] = {
    "sleeping function": lambda: (sleeping().repeat().batch(32), {}),
    "small batches": lambda: (dc.range(1 << 30).repeat().batch(32), {}),
    "160-byte rows, shuffled": lambda: (wide(152, 1 << 26).shuffle().repeat().batch(4096), {}),
    "150 kB rows": lambda: (wide(150_528, 1 << 20).repeat().batch(64), {}),
    "150 kB rows, grpc": lambda: (wide(150_528, 1 << 20).repeat().batch(64), {"data_transfer_protocol": "grpc"}),
    "small batches, shared job": lambda: (dc.range(1 << 30).repeat().batch(32), {"job_name": "shared"}),
}


def read(target: str, workload: str, warm_up: float, seconds: float) -> tuple[float, float]:
    """The seconds from `distribute` to the first batch, and the rows a second after `warm_up`."""
    pipeline, options = WORKLOADS[workload]()
    began = time.monotonic()
    with dc.distribute(pipeline, target, **options) as dataset, iter(dataset) as batches:
        next(batches)
        first = time.monotonic() - began

        def rate(seconds: float) -> float:
            rows, start = 0, time.monotonic()
            while not rows or time.monotonic() - start < seconds:
                rows += len(next(batches)["id"])
            return rows / (time.monotonic() - start)

        rate(warm_up)
        return first, rate(seconds)


def with_workers(count: int, warm_up: float, seconds: float) -> float:
    """Rows a second of the sleeping function, from workers with one executor each."""
    with Servers(count, "--processes=1") as servers:
        with dc.distribute(sleeping().take(512 * count), servers.target) as dataset:
            for _ in dataset:  # every executor has started by its end
                pass
        return read(servers.target, "sleeping function", warm_up, seconds)[1]


def over_link(delay: float, workloads: list[str], warm_up: float, seconds: float) -> dict[str, Any]:
    """The trainer, the dispatcher and two workers are on three hosts. Gives `round_trip` and what `read` gives."""
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder) / "result.json"
        request = json.dumps([delay, workloads, warm_up, seconds])
        limit = 60 + 2 * len(workloads) * (warm_up + seconds)
        run_isolated([sys.executable, "-m", "benchmarks.scale.cluster", request, result], limit)
        return dict(json.loads(result.read_text()))


def _in_namespace(delay: float, workloads: list[str], warm_up: float, seconds: float) -> dict[str, Any]:
    with (
        network(3, delay) as (_, middle, far),
        Servers(
            2,
            *("--processes=1", f"--host={far.address}", "--plaintext"),
            dispatcher_flags=[f"--host={middle.address}", "--plaintext"],
            dispatcher_prefix=middle.prefix,
            worker_prefix=[*far.prefix, "env", "DATASET_SERVICE_HOST_ID=far"],
        ) as servers,
    ):
        read(servers.target, "sleeping function", 0, 0.3)  # the executors have started by its end
        round_trip = min(_round_trip(addresses.of_service(servers.target)) for _ in range(5))
        return {"round_trip": round_trip} | {name: read(servers.target, name, warm_up, seconds) for name in workloads}


def _round_trip(address: str) -> float:
    with socket.socket() as probe:
        began = time.monotonic()
        probe.connect(addresses.split(address))
        return time.monotonic() - began


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(_in_namespace(*json.loads(sys.argv[1]))))
