"""Clicks on file layouts drawn from a seed, in both orders of `shuffle` and the function, as a share of the ceiling.

python -m benchmarks.layouts [--seed 0] [--layouts 4]
"""

import argparse
import functools
import os
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.parquet as pq

import dataset_client as dc
from benchmarks.harness import inputs
from benchmarks.harness.functions import featurize
from benchmarks.harness.pieces import list_pieces, share_of
from benchmarks.harness.rates import on_every_core, steady_rate
from benchmarks.harness.report import figure, table
from benchmarks.harness.workloads import CORES, DEFAULT_CACHE, DENSE_COLUMNS, ID_COLUMNS, WORKLOADS, Batch, input_folder
from benchmarks.sweep.trial import consume

BATCH = WORKLOADS["clicks"].batch_size


class Layout(NamedTuple):
    files: int
    groups: int  # in each file
    group_rows: int
    dense: int
    ids: int

    @classmethod
    def drawn(cls, rng: random.Random) -> "Layout":
        rows, files = 10 ** rng.uniform(5.7, 6.7), round(2 ** rng.uniform(1, 6))
        group_rows = round(min(rows / files, 10 ** rng.uniform(4, 6)))
        sizes = (rng.randint(2, len(names)) for names in (DENSE_COLUMNS, ID_COLUMNS))
        return cls(files, round(rows / files / group_rows), group_rows, *sizes)

    def write(self, folder: Path) -> None:
        names = ["label", *DENSE_COLUMNS[: self.dense], *ID_COLUMNS[: self.ids]]
        folder.mkdir(parents=True)
        for number in range(self.files):
            rows = inputs.clicks(self.groups * self.group_rows, np.random.default_rng(number)).select(names)
            pq.write_table(rows, folder / f"{number:02}.parquet", row_group_size=self.group_rows)


def _bare(core: int, cache: Path, seconds: float) -> float:
    blocks: Iterator[Batch] = share_of("clicks", list_pieces("clicks", cache), core, CORES, whole=True)
    return steady_rate((len(block["label"]) for block in blocks), seconds)


def _served(pipeline: dc.Pipeline, seconds: float) -> float:
    with dc.distribute(pipeline.repeat().batch(BATCH)) as dataset:
        return steady_rate(map(consume, dataset), seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--layouts", type=int, default=4)
    parser.add_argument("--seconds", type=float, default=6, help="of each timing, after a third as long to warm up")
    flags = parser.parse_args()
    os.environ.pop("DATASET_SERVICE_ADDRESS", None)
    DEFAULT_CACHE.mkdir(parents=True, exist_ok=True)
    rng, lines, shares = random.Random(flags.seed), [], []
    for layout in (Layout.drawn(rng) for _ in range(flags.layouts)):
        with tempfile.TemporaryDirectory(dir=DEFAULT_CACHE) as cache:
            layout.write(folder := input_folder("clicks", Path(cache)))
            rows, timed = dc.read_parquet(folder), functools.partial(_served, seconds=flags.seconds)
            ours = [timed(rows.shuffle().map_batches(featurize)), timed(rows.map_batches(featurize).shuffle())]
            ceiling = sum(on_every_core(_bare, Path(cache), flags.seconds))
        shares += [rate / ceiling for rate in ours]
        sizes = [layout.files, layout.groups, layout.group_rows, 1 + layout.dense + layout.ids]
        lines.append([*map("{:,}".format, sizes), figure(ceiling / 1e6), *map("{:.0%}".format, shares[-2:])])
    dc.shutdown()
    headings = ["Files", "Row groups in each", "Rows in a group", "Columns", "Ceiling (M rows/s)"]
    print(
        table([*headings, "`shuffle` first", "Function first"], lines), f"The worst is {min(shares):.0%}.", sep="\n\n"
    )


if __name__ == "__main__":
    main()
