"""Time to the first batch and between epochs, on a running cluster and on the local one that a script starts."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import dataset_client as dc
from benchmarks.harness.servers import Servers, print_table, spread

ROWS, REPEATS, EPOCHS = 10_000, 7, 4
STEP_SECONDS = 0.001
PIPELINES = {
    "integers": "dc.range(rows).batch(32)",
    "Parquet": "dc.read_parquet(path).batch(32)",
    "Parquet, shuffled": "dc.read_parquet(path).shuffle().batch(32)",
    "Parquet, map_batches": "dc.read_parquet(path).map_batches(lambda b: {'x': b['x'] * 2}).batch(32)",
    "Parquet, map, shuffled": "dc.read_parquet(path).map(lambda row: {'x': row['x'] * 2}).shuffle().batch(32)",
}
SCRIPT = """import dataset_client as dc
path, rows = {path!r}, {rows}
next(iter(dc.distribute({pipeline})))
print(flush=True)
"""


def on_cluster(pipeline: dc.Pipeline, service: str, step: float = 0) -> list[float]:
    """Milliseconds to each epoch's first batch: from `distribute`, then from the end of the last step."""
    waits, last = [], time.perf_counter()
    with dc.distribute(pipeline, service) as dataset:
        for _ in range(EPOCHS):
            for number, _ in enumerate(dataset):
                if not number:
                    waits.append(1e3 * (time.perf_counter() - last))
                if step:
                    time.sleep(step)
                last = time.perf_counter()
    return waits


def embedded(script: str) -> float:
    """Seconds from starting the interpreter."""
    began = time.perf_counter()
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as process:
        assert process.stdout is not None and process.stdout.readline(), "the script failed"
        return time.perf_counter() - began


def main() -> None:
    os.environ.pop("DATASET_SERVICE_ADDRESS", None)
    table = []
    with tempfile.TemporaryDirectory() as folder, Servers(1) as servers:
        path = str(Path(folder) / "small.parquet")
        pq.write_table(pa.table({"id": np.arange(ROWS), "x": np.random.default_rng(0).random(ROWS)}), path)
        for name, text in PIPELINES.items():
            pipeline = eval(text, {"dc": dc, "path": path, "rows": ROWS})
            runs = [on_cluster(pipeline, servers.target) for _ in range(REPEATS)]
            starts = [embedded(SCRIPT.format(path=path, rows=ROWS, pipeline=text)) for _ in range(3)]
            stepped = [on_cluster(pipeline, servers.target, STEP_SECONDS) for _ in range(3)]
            gaps = [[wait for waits in runs for wait in waits[1:]], [wait for waits in stepped for wait in waits[2:]]]
            firsts = spread([waits[0] for waits in runs], 0)
            table.append([name, firsts, *(spread(each, 1) for each in gaps), spread(starts)])
    later = f"Later epochs, with steps of {1e3 * STEP_SECONDS:g} ms"
    print_table([f"{ROWS:,} rows", "First batch (ms)", "Next epoch (ms)", later, "From a script's start (s)"], table)


if __name__ == "__main__":
    main()
