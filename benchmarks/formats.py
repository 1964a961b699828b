"""Measures the sources: `python -m benchmarks.formats [rates] [large] [small]`.

rates: each format through a local cluster, beside its library in a process for each core, which delivers nothing.
large: memory, use of cores and time to resume, on a file that cannot be cut.
small: time to the first batch of 10,000 files, including the start of the cluster.
"""

import argparse
import functools
import itertools
import mmap
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa

import dataset_client as dc
from benchmarks import formats_bare as bare
from benchmarks import formats_data as data
from benchmarks.environments import python_for
from benchmarks.isolation import tree_pss
from benchmarks.rates import on_every_core, steady_rate, warm
from benchmarks.report import figure, table
from benchmarks.workloads import CORES, DEFAULT_CACHE

# The reader, the library, and how it reads a file.
FORMATS = {
    "parquet": (dc.read_parquet, "pyarrow.parquet", bare.parquet),
    "arrow": (dc.read_arrow, "pyarrow.ipc", bare.arrow),
    "csv": (dc.read_csv, "pyarrow.csv", bare.csv),
    "jsonl": (dc.read_json, "pyarrow.json", bare.json_lines),
    "jsonl.gz": (dc.read_json, "pyarrow.json", bare.json_lines),
    "txt": (dc.read_text, "readlines", bare.text),
    "tar": (dc.read_webdataset, "tarfile", bare.tar),
    "folder": (dc.read_files, "read_bytes", bare.folder),
    "npy": (dc.read_numpy, "numpy.load", bare.npy),
    "tfrecord": (functools.partial(dc.read_tfrecord, raw=True), "tf.data", "raw"),
    "tf.Example": (dc.read_tfrecord, "tf.data, parse_example", "parse"),
}
MAP_SECONDS = 6


def _bare_rate(core: int, read: Callable[[Path], int], folder: Path, seconds: float) -> float:
    paths = sorted(folder.iterdir())
    return steady_rate(map(read, itertools.cycle(paths[core % len(paths) :: CORES])), seconds)


def _touched(batches: Iterable[pa.RecordBatch]) -> Iterator[int]:
    """Their lengths, after reading from every page. Batches that are views of the same buffers read them once."""
    touched = None  # keeping it stops its address from being used again
    for batch in batches:
        last = batch.column(batch.num_columns - 1).buffers()[-1]
        if touched is None or last.address != touched.address:
            touched = last
            for buffer in filter(None, itertools.chain.from_iterable(map(pa.Array.buffers, batch.columns))):
                np.frombuffer(buffer, np.uint8)[:: mmap.PAGESIZE].tobytes()
        yield len(batch)


def _served_rate(pipeline: dc.Pipeline, batch_rows: int, seconds: float) -> float:
    with dc.distribute(pipeline.repeat().batch(batch_rows), batch_format="arrow") as dataset:
        return steady_rate(_touched(dataset), seconds)


def _tensorflow(flags: argparse.Namespace, action: str, path: Path) -> str:
    python = flags.tensorflow or python_for("tensorflow", flags.cache)
    quiet = {**os.environ, "NO_GCE_CHECK": "true", "TF_CPP_MIN_LOG_LEVEL": "3", "TF_ENABLE_ONEDNN_OPTS": "0"}
    command = [python, "-m", "benchmarks.formats_tensorflow", action, path.absolute(), str(flags.seconds)]
    checkout = Path(__file__).parent.parent
    return subprocess.run(command, cwd=checkout, env=quiet, check=True, stdout=subprocess.PIPE, text=True).stdout


def rates(flags: argparse.Namespace) -> str:
    rows = []
    for name in flags.formats:
        read, library, read_bare = FORMATS[name]
        suffix = name if name in data.WRITERS else "tfrecord"
        write = data.WRITERS.get(name) or functools.partial(_tensorflow, flags, "write")
        folder = warm(data.cached(flags.cache / "formats" / suffix, functools.partial(data.copies, suffix, write)))
        if isinstance(read_bare, str):
            theirs = float(_tensorflow(flags, read_bare, folder))
        else:
            theirs = on_every_core(_bare_rate, read_bare, folder, flags.seconds)
        ours = _served_rate(read(folder), 256 if name in ("tar", "folder", "npy") else 4096, flags.seconds)
        rows.append([name, figure(ours), library, figure(theirs), f"{ours / theirs:.0%}"])
    dc.shutdown()
    return table(["Format", "Service, rows/s", "Library", "Bare, rows/s", "Share"], rows)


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
        folder = data.cached(flags.cache / "formats" / f"small-{suffix}", functools.partial(data.small_files, suffix))
        pipelines = (read(warm(folder)), read(folder).shuffle())
        rows.append([suffix, *(figure(_first_batch_seconds(each.batch(256))) for each in pipelines)])
    return table([f"{data.SMALL_FILES:,} files", "First batch, s", "Shuffled, s"], rows)


def main() -> None:
    parts = {"rates": rates, "large": large, "small": small}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: all three")
    parser.add_argument("--formats", nargs="+", choices=list(FORMATS), default=list(FORMATS))
    parser.add_argument("--seconds", type=float, default=5.0, help="of each rate, after a third as long to warm up")
    parser.add_argument("--cache", type=Path, default=DEFAULT_CACHE, help="for about 8 GB of inputs")
    parser.add_argument("--tensorflow", metavar="PYTHON", help="an interpreter that has it (default: install one)")
    flags = parser.parse_args()
    if unknown := set(flags.parts) - set(parts):
        parser.error(f"the parts are {', '.join(parts)}, not {min(unknown)}")
    os.environ.pop("DATASET_SERVICE_ADDRESS", None)
    for name in flags.parts or parts:
        print(parts[name](flags), end="\n\n")
        sys.stdout.flush()


if __name__ == "__main__":
    main()
