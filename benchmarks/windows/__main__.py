"""Sliding windows over time series, beside the DataLoader and tf.data service: `python -m benchmarks.windows`.

It needs PyTorch, and installs TensorFlow in the cache. The table gives windows a second.
"""

import argparse
import functools
import os
import statistics
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

import dataset_client as dc
from benchmarks.formats.data import cached
from benchmarks.harness.rates import warm
from benchmarks.harness.servers import print_table, spread
from benchmarks.harness.workloads import DEFAULT_CACHE
from benchmarks.sweep.hosts import Hosts
from benchmarks.sweep.trial import Trial, train
from benchmarks.windows import bare

FILES, SERIES = 16, 64


def write(folder: Path) -> None:
    for number in range(FILES):
        keys = np.repeat(np.arange(SERIES, dtype=np.int32) + number * SERIES, bare.SERIES_ROWS)
        values = np.random.default_rng(number).random(len(keys) * bare.FEATURES, np.float32)
        table = pa.table({"series": keys, "x": pa.FixedSizeListArray.from_arrays(values, bare.FEATURES)})
        with pa.ipc.new_file(folder / f"{number:02}.arrow", table.schema) as writer:
            writer.write_table(table)


def rates(trial: Trial, cache: Path) -> list[float]:
    rows = dc.read_arrow(trial.folder).window(bare.SIZE, key="series")
    with dc.distribute((rows.shuffle() if trial.name == "shuffled" else rows).repeat().batch(bare.BATCH)) as dataset:
        timings = [train(iter(dataset), trial.seconds)]
    with Hosts(cache) as hosts:
        timings.append(hosts.call(None, "benchmarks.sweep.dataloader:run", trial))
        timings.append(hosts.call("tensorflow", "benchmarks.windows.on_tensorflow:run", replace(trial, job=None)))
    if any(each.form != timings[0].form for each in timings):
        raise ValueError(f"not one job: the contenders give {[each.form for each in timings]}")
    return [each.rate for each in timings]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cache", type=Path, default=DEFAULT_CACHE)
    flags = parser.parse_args()
    os.environ.pop("DATASET_SERVICE_ADDRESS", None)
    folder, lines = warm(cached(flags.cache / "windows", write)), []
    for name in ("in order", "shuffled"):
        job = functools.partial(bare.windows, name == "shuffled")
        trial = Trial(name, folder, flags.seconds, bare.BATCH, job, sorted(folder.iterdir()), None, None, False)
        found = list(zip(*(rates(trial, flags.cache) for _ in range(flags.repeats)), strict=True))
        ours, *peers = map(statistics.median, found)
        lines.append([name, *(spread(each, 0) for each in found), f"{ours / max(peers):.2f}x"])
    dc.shutdown()
    print_table(["Windows", "dataset-service", "DataLoader", "tf.data service", "vs better peer"], lines)


if __name__ == "__main__":
    main()
