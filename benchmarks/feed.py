"""Measure the JAX feed and the embedding tables on the default devices, and print markdown. Takes about a minute."""

import argparse
import itertools
import os
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import dataset_client as dc
from benchmarks.harness.report import figure, table
from dataset_client import tpu

STEP_SECONDS = 0.020
WARM_UP_STEPS = 25
BATCH_SIZE, DIMENSION, MOST_IDS = 4096, 32, 6

Batch = dict[str, Any]


def clicks(batch: Batch, rng: np.random.Generator) -> Batch:
    rows = len(batch["id"])
    return {
        "dense": rng.random((rows, 13), np.float32),
        "sparse": rng.integers(1 << 20, size=(rows, 26)),  # int64, so the feed checks and narrows it
        "label": rng.random(rows) < 0.25,
    }


def images(batch: Batch, rng: np.random.Generator) -> Batch:
    pixels = rng.integers(1 << 63, size=(len(batch["id"]), 224, 224 * 3 // 8))
    return {"image": pixels.view(np.uint8).reshape(-1, 224, 224, 3), "label": batch["id"] % 1000}


def trainer_wait(name: str, function: Callable[..., Batch], batch_size: int, seconds: float) -> list[str]:
    """The step is a sleep: like a step on an accelerator, it leaves the cores to the workers."""
    pipeline = dc.range(1000 * batch_size).map_batches(function).repeat().batch(batch_size, "drop")
    waits = []
    with tpu.DeviceFeed(pipeline) as feed, iter(feed) as batches:
        for _ in range(WARM_UP_STEPS + round(seconds / STEP_SECONDS)):
            began = time.perf_counter()
            batch = next(batches)  # which also frees the last one
            for array in batch.values():
                array.block_until_ready()
            waits.append(time.perf_counter() - began)
            time.sleep(STEP_SECONDS)
    steady = np.array(waits[WARM_UP_STEPS:])
    return [
        f"{name}, {batch_size:,} rows",
        figure(sum(array.nbytes for array in batch.values()) / 1e6),
        f"{100 * steady.mean() / (steady.mean() + STEP_SECONDS):.2f}%",
        *(figure(1e3 * each) for each in np.percentile(steady, [50, 99])),
    ]


def embedding_steps(vocabulary: int) -> Iterator[float]:
    """The seconds of each step: prepare, lookup, accumulate and apply, on fresh uniform ids."""
    tables = tpu.configure_embeddings(tpu.EmbeddingConfig([tpu.TableConfig("ids", vocabulary, DIMENSION)]))
    rng = np.random.default_rng(0)
    while True:
        ends = rng.integers(1, MOST_IDS + 1, BATCH_SIZE).cumsum()
        rows = np.fromiter(np.split(rng.integers(vocabulary, size=ends[-1]), ends[:-1]), object)
        began = time.perf_counter()
        ids = tables.prepare({"ids": rows})
        tables.accumulate(ids, tables.lookup(ids))
        tables.apply()
        jax.block_until_ready(tables.state_dict(copy=False))  # type: ignore[no-untyped-call]
        yield time.perf_counter() - began


def step_costs(vocabulary: int, steps: int) -> list[list[str]]:
    """The vocabularies take turns, so that a change in the machine's load falls on all alike."""
    vocabularies = (vocabulary, 10 * vocabulary)
    turns = zip(*map(embedding_steps, vocabularies), strict=True)
    timings = zip(*itertools.islice(turns, WARM_UP_STEPS, WARM_UP_STEPS + steps), strict=True)
    medians = [statistics.median(each) for each in timings]
    return [
        [f"{size:,}", figure(1e3 * median), f"{median / medians[0]:.2f}x"]
        for size, median in zip(vocabularies, medians, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.feed", description=__doc__)
    parser.add_argument("--seconds", type=float, default=15.0, help="steady state timed for each feed (default: 15)")
    parser.add_argument("--steps", type=int, default=500, help="steps timed for each vocabulary (default: 500)")
    parser.add_argument("--vocabulary", type=int, default=100_000, help="the smaller one; a row takes 512 bytes")
    flags = parser.parse_args()
    if not flags.seconds >= STEP_SECONDS or min(flags.steps, flags.vocabulary) < 1:
        parser.error("--seconds must allow for a step, and --steps and --vocabulary must be positive")

    devices = f"{jax.device_count()} x {jax.devices()[0].device_kind}"
    print(f"JAX {jax.__version__}; devices: {devices}; cores: {len(os.sched_getaffinity(0))}.\n")
    print(f"Wait for batches on the devices, with a {1e3 * STEP_SECONDS:.0f} ms step:\n")
    waits = [
        trainer_wait("clicks", clicks, BATCH_SIZE, flags.seconds),
        trainer_wait("images", images, 32, flags.seconds),
    ]
    dc.shutdown()
    print(table(["Batch", "MB", "Share of time waiting", "Median wait (ms)", "p99 wait (ms)"], waits))
    print(f"\nEmbedding step for {BATCH_SIZE:,} rows of 1 to {MOST_IDS} ids, dimension {DIMENSION}:\n")
    print(table(["Vocabulary", "Median step (ms)", "Ratio"], step_costs(flags.vocabulary, flags.steps)))


if __name__ == "__main__":
    main()
