"""Times the first batch of a mix of many tokenised corpora, and its resume, against one corpus.

python -m benchmarks.mixes [--corpora 100] [--megabytes 160] [--folder DIR]
"""

import argparse
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import dataset_client as dc
from benchmarks.harness.servers import Servers, print_table

LENGTH, BATCH, FILES, STEPS = 2048, 32, 4, 200
KINDS: dict[str, Callable[[Path], Any]] = {
    "Parquet documents, packed": lambda folder: dc.read_parquet(folder / "*.parquet").shuffle().pack(LENGTH),
    "read_tokens": lambda folder: dc.read_tokens(folder / "*.bin", LENGTH, dtype="int32").shuffle(),
}


def write_corpora(root: Path, count: int, megabytes: int) -> list[Path]:
    """All are links to the same files, so every read is from the page cache."""
    rng, folders = np.random.default_rng(0), [root / f"corpus-{number}" for number in range(count)]
    folders[0].mkdir()
    for number in range(FILES):
        ends = np.append(0, rng.integers(1, 1000, megabytes * 500 // FILES).cumsum()).astype(np.int32)
        tokens = rng.integers(0, 50_000, ends[-1], np.int32)
        tokens.tofile(folders[0] / f"{number}.bin")
        table = pa.table({"tokens": pa.ListArray.from_arrays(ends, tokens)})
        pq.write_table(table, folders[0] / f"{number}.parquet", row_group_size=1000)
    for folder in folders[1:]:
        folder.mkdir()
        for file in folders[0].iterdir():
            os.link(file, folder / file.name)
    return folders


def timed(target: str, pipeline: Any, state: dict[str, Any] | None) -> tuple[float, dict[str, Any], int]:
    """From `distribute` to the first batch; then the state some steps on, and the blocks that were computed twice."""
    began = time.perf_counter()
    with dc.distribute(pipeline, target) as dataset:
        if state:
            dataset.load_state_dict(state)
        next(batches := iter(dataset))
        seconds = time.perf_counter() - began
        for _ in itertools.islice(batches, STEPS):
            pass
        return seconds, dataset.state_dict(), dataset.stats()["job"]["recomputed_blocks"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpora", type=int, default=100)
    parser.add_argument("--megabytes", type=int, default=160, help="of each corpus")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", help="where to write them")
    flags, rows = parser.parse_args(), list[list[object]]()
    with tempfile.TemporaryDirectory(dir=flags.folder) as scratch, Servers(1) as servers:
        folders = write_corpora(Path(scratch), flags.corpora, flags.megabytes)
        list(dc.distribute(dc.range(10_000).batch(10), servers.target))  # the executors have started by then
        for (kind, read), count in itertools.product(KINDS.items(), (1, flags.corpora)):
            pipeline = dc.mix({each.name: read(each).repeat() for each in folders[:count]}).batch(BATCH)
            firsts = [timed(servers.target, pipeline, None) for _ in range(flags.repeats)]
            resumes = [timed(servers.target, pipeline, state) for _, state, _ in firsts]
            medians = [f"{statistics.median(run[0] for run in runs):.2f}" for runs in (firsts, resumes)]
            rows.append([kind, count, *medians, sum(run[2] for run in firsts + resumes)])
    print_table(["Input", "Corpora", "First batch, s", "Resume, s", "Recomputed blocks"], rows)


if __name__ == "__main__":
    main()
