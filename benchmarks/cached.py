"""Epochs of random crops when decoding is cached: `python -m benchmarks.cached`. The table gives images a second."""

import argparse
import os
import tempfile
import time
from pathlib import Path

import dataset_client as dc
from benchmarks.harness.inputs import make_parquet
from benchmarks.harness.measure import touch_pages
from benchmarks.harness.servers import print_table
from benchmarks.harness.workloads import DEFAULT_CACHE, IMAGE_SIDE, input_files

SIDE = 256  # 6,144 of them take 1.2 GB, which the default store has room for


def epoch_rates(pipeline: dc.Pipeline, epochs: int) -> list[float]:
    rates = []
    with dc.distribute(pipeline.batch(64)) as dataset:
        for _ in range(epochs):
            began, rows = time.perf_counter(), 0
            for batch in dataset:
                touch_pages(batch)
                rows += len(batch["label"])
            rates.append(rows / (time.perf_counter() - began))
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--cache", type=Path, default=DEFAULT_CACHE)
    flags = parser.parse_args()
    os.environ.pop("DATASET_SERVICE_ADDRESS", None)
    make_parquet("images", flags.cache)
    decoded, lines = dc.read_parquet(input_files("images", flags.cache)).decode_image(size=SIDE), []
    epoch_rates(decoded.take(64), 1)  # starts the cluster
    with tempfile.TemporaryDirectory(dir=flags.cache) as folder:
        for name, rows in {"cache()": decoded.cache(), "cache(folder)": decoded.cache(folder)}.items():
            first, *later = epoch_rates(rows.shuffle().decode_image(size=IMAGE_SIDE, crop="random"), flags.epochs)
            mean = len(later) / sum(1 / rate for rate in later)
            lines.append([name, f"{first:,.0f}", f"{mean:,.0f}", f"{mean / first:.1f}x"])
        dc.shutdown()
    print_table(["Kept by", "First epoch", "Later epochs", "Ratio"], lines)


if __name__ == "__main__":
    main()
