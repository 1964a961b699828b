"""Counts classes per batch on data sorted into 1,000 classes: our default shuffle against tf.data's usual recipe.

Both run on their service, with a dispatcher and a worker. Payloads are zeros, which keeps the files small
and changes neither the order of rows nor the memory that decoded rows take.
"""

import itertools
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness.workloads import DEFAULT_CACHE

CLASSES, FILES, BATCH, BATCHES = 1000, 100, 256, 100
#: Bytes in a row, rows in a class, and rows in a row group.
LAYOUTS = [(100, 100, 1000), (100, 5000, 50_000), (100_000, 30, 100), (100_000, 100, 100), (100_000, 100, 1000)]


def _labels(per_class: int) -> list[np.ndarray[Any, Any]]:
    return np.split(np.arange(CLASSES * per_class) // per_class, FILES)


def ours(folder: Path, row_bytes: int, per_class: int, group_rows: int, write: bool) -> Iterable[Any]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    import dataset_client as dc

    if write:
        for number, labels in enumerate(_labels(per_class)):
            table = pa.table({"label": labels, "data": pa.repeat(bytes(row_bytes), len(labels))})
            pq.write_table(table, folder / f"{number:03}", group_rows, use_dictionary=False, compression="zstd")
        return ()
    return (batch["label"] for batch in dc.distribute(dc.read_parquet(folder).shuffle().repeat().batch(BATCH)))


def theirs(folder: Path, row_bytes: int, per_class: int, group_rows: int, write: bool) -> Iterable[Any]:
    import tensorflow as tf

    if write:
        options = tf.io.TFRecordOptions("GZIP", compression_level=1)
        for number, labels in enumerate(_labels(per_class)):
            with tf.io.TFRecordWriter(str(folder / f"{number:03}"), options) as writer:
                for label in labels:
                    writer.write(label.tobytes() + bytes(row_bytes))
        return ()
    files = tf.data.Dataset.list_files(str(folder / "*"), shuffle=True, seed=0)
    records = files.interleave(lambda file: tf.data.TFRecordDataset(file, "GZIP"), cycle_length=16)
    batches = records.shuffle(10_000, seed=0).repeat().batch(BATCH)
    servers = subprocess.Popen([sys.executable, "-m", "benchmarks.peers.tf_servers"], stdout=subprocess.PIPE)
    assert servers.stdout is not None
    service = tf.data.experimental.service.distribute("parallel_epochs", servers.stdout.readline().decode().strip())
    return (tf.io.decode_raw(tf.strings.substr(batch, 0, 8), tf.int64).numpy() for batch in batches.apply(service))


def main() -> None:
    from benchmarks.harness.environments import python_for
    from benchmarks.harness.isolation import run_isolated
    from benchmarks.harness.servers import print_table

    rows = []
    for layout in LAYOUTS:
        row: list[object] = [f"{number:,}" for number in layout]
        for name, environment in (("ours", None), ("theirs", "tensorflow")):
            folder = DEFAULT_CACHE / "data" / "-".join(map(str, ("sorted", name, *layout[: 2 if environment else 3])))
            line = [python_for(environment, DEFAULT_CACHE), "-m", "benchmarks.shuffle", name, *map(str, layout)]
            if not folder.exists():
                (partial := folder.with_suffix(".partial")).mkdir(parents=True, exist_ok=True)
                run_isolated([*line, partial, ""], 1800)
                partial.rename(folder)
            with tempfile.NamedTemporaryFile("r") as result:
                peak = run_isolated([*line, folder, result.name], 600)
                row += [result.read(), f"{peak / 1e6:,.0f}"]
        rows.append(row)
    header = [
        "Row (bytes)",
        "Rows a class",
        "Rows a row group",
        "Our classes",
        "Our MB",
        "tf.data's classes",
        "tf.data's MB",
    ]
    print_table(header, rows)


def trial(name: str, row_bytes: str, per_class: str, group_rows: str, folder: str, result: str) -> None:
    """Writes the files if there is no `result` to write; else counts over the first batches."""
    batches = iter(globals()[name](Path(folder), int(row_bytes), int(per_class), int(group_rows), not result))
    if result:
        counts = [len(np.unique(labels)) for labels in itertools.islice(batches, BATCHES)]
        time.sleep(3)  # every buffer fills, and the memory is sampled
        Path(result).write_text(f"{np.mean(counts):.0f}")


if __name__ == "__main__":
    trial(*sys.argv[1:]) if sys.argv[1:] else main()
