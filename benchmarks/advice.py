"""Follows the recommended number of workers on a real cluster, and prints what the trainer then waits.

    python -m benchmarks.advice

The function and the training step both sleep, so the result does not depend on the number of cores.
"""

import contextlib
import sys
import time
from collections.abc import Iterator
from typing import Any

import dataset_client as dc
from dispatcher import DispatchServer
from dispatcher.observe.advice import MOST_WAIT
from worker import WorkerServer

BATCH = 64
ROW_SECONDS = 0.002
STEP_SECONDS = 0.04
SLOW_STEP_SECONDS = 0.2
SETTLE_SECONDS = 24.0  # for new workers to start and get ahead of the trainer
PHASE_SECONDS = 8.0  # the two together outlast the dispatcher's window


def augment(row: dict[str, Any]) -> dict[str, Any]:
    time.sleep(ROW_SECONDS)
    return row


def train(batches: Iterator[object], step_seconds: float, seconds: float) -> float:
    """The share of the time spent in `next`, by the trainer's own clock."""
    began, waited = time.perf_counter(), 0.0
    while (asked := time.perf_counter()) - began < seconds:
        next(batches)
        waited += time.perf_counter() - asked
        time.sleep(step_seconds)
    return waited / (asked - began)


def main() -> None:
    print("| Workers | Step | Trainer wait | Recommended | Verdict |\n|---:|---:|---:|---:|---|")
    with DispatchServer() as dispatcher, contextlib.ExitStack() as stack:
        workers = [stack.enter_context(WorkerServer(dispatcher.target, processes=1))]
        pipeline = dc.range(2**15).map(augment).repeat().batch(BATCH)
        dataset = stack.enter_context(dc.distribute(pipeline, dispatcher.target))
        batches = iter(dataset)

        def phase(count: int, step_seconds: float) -> tuple[float, int, str]:
            while len(workers) < count:
                workers.append(stack.enter_context(WorkerServer(dispatcher.target, processes=1)))
            while len(workers) > count:
                workers.pop().stop()
            train(batches, step_seconds, SETTLE_SECONDS)
            wait, stats = train(batches, step_seconds, PHASE_SECONDS), dataset.stats()
            advised, verdict = stats["cluster"]["recommended_workers"], stats["job"]["verdict"]
            print(f"| {count} | {1000 * step_seconds:.0f} ms | {wait:.1%} | {advised} | {verdict} |", flush=True)
            return wait, advised, stats["job"]["slowest_stage"]

        _, more, stage = phase(1, STEP_SECONDS)
        fed_wait, _, _ = phase(more, STEP_SECONDS)
        _, fewer, _ = phase(more, SLOW_STEP_SECONDS)
        slow_wait, _, _ = phase(fewer, SLOW_STEP_SECONDS)
    checks = {
        "the verdict names the function that sleeps": "augment" in stage,
        f"with the recommended workers the trainer waits under {MOST_WAIT:.0%}": fed_wait < MOST_WAIT,
        "a slower trainer is told to use fewer, and those are enough": fewer < more and slow_wait < MOST_WAIT,
    }
    print("", *(f"- {claim}: {'yes' if holds else 'NO'}" for claim, holds in checks.items()), sep="\n")
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main()
