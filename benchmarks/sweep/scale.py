"""One epoch of a pipeline, and one over ten times the data, each in a new trainer with a new cluster."""

import functools
import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, wait
from pathlib import Path

import dataset_client as dc
from benchmarks.formats import data as formats_data
from benchmarks.harness.isolation import tree_pss
from benchmarks.harness.measure import touch_pages
from benchmarks.harness.rates import warm
from benchmarks.harness.report import figure, table
from benchmarks.sweep import data as sweep_data
from benchmarks.sweep import functions as user

_SAMPLE_SECONDS = 0.25


def _repeated(source: Path, count: int, cache: Path) -> Path:
    """A folder that holds the file `count` times."""
    make = functools.partial(sweep_data.linked, source, count=count)
    return formats_data.cached(cache / "sweep" / f"{source.parent.name}-times-{count}", make)


def _parquet(times: int, cache: Path) -> dc.Pipeline:
    files = _repeated(min(sweep_data.folder_of("table", cache).iterdir()), 30 * times, cache)
    return dc.read_parquet(files).map_batches(user.features).shuffle()


def _json_lines(times: int, cache: Path) -> dc.Pipeline:
    write = formats_data.WRITERS["jsonl"]
    folder = formats_data.cached(cache / "sweep" / "jsonl", lambda at: write(at / "first.jsonl"))
    return dc.read_json(_repeated(warm(folder) / "first.jsonl", 10 * times, cache), ["text"]).map(user.clean)


def _ids(times: int, cache: Path) -> dc.Pipeline:
    return dc.range(30_000_000 * times).shuffle()


PIPELINES: dict[str, Callable[[int, Path], dc.Pipeline]] = {
    "Parquet, `map_batches`, `shuffle`": _parquet,
    "JSON Lines, `map`": _json_lines,
    "`range`, `shuffle`": _ids,
}


def _epoch(name: str, times: int, cache: Path) -> tuple[int, float]:
    """The rows, and the seconds from registering the pipeline to its last batch."""
    with dc.distribute(dc.range(64).map(lambda row: row)) as warm_up:
        list(warm_up)
    rows, began = 0, time.perf_counter()
    with dc.distribute(PIPELINES[name](times, cache).batch(4096)) as dataset:
        for batch in dataset:
            touch_pages(batch)
            rows += len(next(iter(batch.values())))
        seconds = time.perf_counter() - began
    dc.shutdown()
    return rows, seconds


def _measure(name: str, times: int, cache: Path) -> tuple[int, float, int]:
    PIPELINES[name](times, cache)  # writes its input
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        trainer = pool.submit(os.getpid).result()
        epoch, peak = pool.submit(_epoch, name, times, cache), 0
        while not wait([epoch], _SAMPLE_SECONDS).done:
            peak = max(peak, tree_pss(trainer))
        return *epoch.result(), peak


def scale(cache: Path) -> str:
    lines = []
    for name in PIPELINES:
        (rows, seconds, peak), (more_rows, more_seconds, more_peak) = (_measure(name, n, cache) for n in (1, 10))
        if more_rows != 10 * rows:
            raise ValueError(f"{name} gave {rows:,} rows, and {more_rows:,} from ten times the data")
        times = [figure(seconds), figure(more_seconds), f"{more_seconds / seconds:.1f}x"]
        peaks = [figure(peak / 1e6), figure(more_peak / 1e6), f"{more_peak / peak:.2f}x"]
        lines.append([name, f"{rows:,}", *times, *peaks])
    ten_times = ["At ten times", "Ratio"]
    return table(["Pipeline", "Rows", "Seconds", *ten_times, "Peak PSS (MB)", *ten_times], lines)
