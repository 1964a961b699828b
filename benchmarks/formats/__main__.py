"""Measures the sources on awkward inputs: `python -m benchmarks.formats [large] [small]`.

large: memory, use of cores and time to resume, on a file that cannot be cut.
small: time to the first batch of 10,000 files, including the start of the cluster.
"""

import argparse
import itertools
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
import pyarrow as pa

import dataset_client as dc
from benchmarks.formats import data
from benchmarks.harness.isolation import tree_pss
from benchmarks.harness.rates import warm
from benchmarks.harness.report import figure, table
from benchmarks.harness.workloads import CORES, DEFAULT_CACHE

MAP_SECONDS = 6


def _costly(row: dict) -> dict:
    return {**row, "cost": sum(range(10_000))}


def _cpu_seconds() -> float:
    return sum(sum(each.cpu_times()[:2]) for each in [psutil.Process(), *psutil.Process().children(recursive=True)])


def _first_batch_seconds(pipeline: dc.Pipeline, state: dict | None = None) -> float:
    began = time.perf_counter()
    with dc.distribute(pipeline, batch_format="arrow") as dataset:
        if state:
            dataset.load_state_dict(state)
        next(iter(dataset))
        seconds = time.perf_counter() - began
    dc.shutdown()
    return seconds


def _for_seconds(batches: Iterator[pa.RecordBatch], seconds: float) -> Iterator[pa.RecordBatch]:
    end = time.perf_counter() + seconds
    return itertools.takewhile(lambda _: time.perf_counter() < end, batches)


def _large_file(name: str, pipeline: dc.Pipeline) -> list[str]:
    states, peak, sampled, began = [], 0, 0.0, time.perf_counter()
    with dc.distribute(pipeline.batch(16384), batch_format="arrow") as dataset:
        for _ in dataset:
            states.append(dataset.state_dict())
            if time.perf_counter() - sampled > 0.5:
                peak, sampled = max(peak, tree_pss(os.getpid())), time.perf_counter()
    whole = time.perf_counter() - began
    dc.shutdown()
    resume = _first_batch_seconds(pipeline.batch(16384), states[len(states) // 2])
    with dc.distribute(pipeline.map(_costly).batch(256), batch_format="arrow") as dataset:
        next(batches := iter(dataset))
        cpu, began = _cpu_seconds(), time.perf_counter()
        sum(map(len, _for_seconds(batches, MAP_SECONDS)))
        cores = (_cpu_seconds() - cpu) / (time.perf_counter() - began)
    dc.shutdown()
    return [name, figure(whole), figure(peak / 1e6), figure(resume), f"{cores:.2f} of {CORES}"]


def large(flags: argparse.Namespace) -> str:
    gzipped = data.cached(flags.cache / "formats" / "large-gzip", data.large_gzip)
    grouped = data.cached(flags.cache / "formats" / "large-row-group", data.large_row_group)
    rows = [
        _large_file("2 GB of gzip JSON Lines", dc.read_json(gzipped)),
        _large_file("A 1 GB Parquet row group", dc.read_parquet(grouped)),
    ]
    headings = ["Read it all, s", "Peak PSS of all processes, MB", "Resume halfway, s", "Cores used by a costly map"]
    return table(["File", *headings], rows)


def small(flags: argparse.Namespace) -> str:
    rows = []
    for suffix, read in (("parquet", dc.read_parquet), ("csv", dc.read_csv), ("jsonl", dc.read_json)):
        folder = data.small_files_in(flags.cache, suffix)
        pipelines = (read(warm(folder)), read(folder).shuffle())
        rows.append([suffix, *(figure(_first_batch_seconds(each.batch(256))) for each in pipelines)])
    return table([f"{data.SMALL_FILES:,} files", "First batch, s", "Shuffled, s"], rows)


def main() -> None:
    parts = {"large": large, "small": small}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: both")
    parser.add_argument("--cache", type=Path, default=DEFAULT_CACHE, help="for about 3 GB of inputs")
    flags = parser.parse_args()
    if unknown := set(flags.parts) - set(parts):
        parser.error(f"the parts are {', '.join(parts)}, not {min(unknown)}")
    os.environ.pop("DATASET_SERVICE_ADDRESS", None)
    for name in flags.parts or parts:
        print(parts[name](flags), end="\n\n")
        sys.stdout.flush()


if __name__ == "__main__":
    main()
