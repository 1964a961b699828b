"""The order of checkpoint format 3. Once that is released, a seed must give these rows for good.

To write order-3.json again: python -m tests.golden.order
"""

import functools
import itertools
import json
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa

import dataset_client as dc
from dataset_client import snapshots
from dispatcher import DispatchServer
from tests.core.sources import writers
from tests.golden.inputs import GOLDEN, write_inputs
from tests.golden.pipelines import batch_draws, batched, coin, digests, draws, pipelines, reverse, tokens
from worker import WorkerServer

FILE = GOLDEN / "order-3.json"
#: Their stream stages are pinned by others, or by the tests' model.
LEFT_OUT = ("mix", "narrowed by a filter", "skip_errors in a mix", "large rows, mapped", "buckets after mix")
LEFT_OUT += ("nested mix", "take of a mix in a concat", "map_batches after mix", "map after take", "skip_errors")
WITH_STATE = ("random filter", "shuffle after mix", "buckets", "concat", "tiny repeat", "after batch")


@functools.cache
def pinned():
    return json.loads(FILE.read_text())


def all_pipelines(folder, service):
    """By name. It adds some inputs to the folder."""
    for number in range(3):
        ids = range(300 * number, 300 * number + 300)
        records = (writers.example({"id": [i]}) for i in ids)
        writers.write(folder / f"tfrecord/{number}.tfrecord", writers.tfrecord(records))
        writers.write(folder / f"arrow/{number}.arrow", writers.arrow(pa.table({"id": ids}), rows=50))
    parquet = dc.read_parquet(folder / "groups")
    # An order belongs to its files, and the one pinned here to snapshots with a file for each row group.
    with mock.patch.object(snapshots, "_as_one_stream", lambda plan: plan.root):
        for file_format in ("parquet", "arrow"):
            dc.save(parquet, folder / f"{file_format} snapshot", service, format=file_format, progress=False)
    many = dc.from_numpy({"id": np.arange(100_000)})
    rows = {
        **{name: each for name, each in pipelines(folder).items() if name not in LEFT_OUT},
        "tfrecord": dc.read_tfrecord(folder / "tfrecord").shuffle(19),
        "arrow": dc.read_arrow(folder / "arrow").shuffle(20),
        "parquet snapshot": dc.load(folder / "parquet snapshot").shuffle(21),
        "arrow snapshot": dc.load(folder / "arrow snapshot").shuffle(22),
        "default window": parquet.shuffle(23),
        "shuffle after mix": dc.mix([parquet, dc.range(5000, 5600)], [3, 1]).shuffle(24, window_rows=500).filter(coin),
        "pack after take": parquet.shuffle(25).take(700).map(tokens).pack(32),
        "tiny repeat": dc.range(5).shuffle(26).map(draws).repeat(60),
        "large rows": dc.read_parquet(folder / "large").shuffle(2).select("id"),
        "many rows": many.map_batches(reverse).shuffle(27).take(500).map(draws),
    }
    steps = parquet.shuffle(28).batch(48).map(batch_draws).shuffle(29)
    return {name: batched(each, name) for name, each in rows.items()} | {"after batch": steps}


def observe(name, pipeline, service):
    """The first steps of epochs 0 and 1. For some, the state after two steps too."""
    heavy = name in ("large rows", "tiny counted files", "tiny uncounted files", "many rows")
    found = {"steps": " ".join(digests(itertools.islice(pipeline, 1 if heavy else 20)))}
    if not heavy:
        found["next epoch"] = digests(itertools.islice(pipeline.iterate(epoch=1), 1))[0]
    if name in WITH_STATE:
        with dc.distribute(pipeline, service) as dataset:
            assert digests(itertools.islice(dataset, 2)) == found["steps"].split()[:2]
            found["state"] = json.loads(json.dumps(dataset.state_dict()))
    return found


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, DispatchServer() as dispatcher:  # noqa: SIM117
        with WorkerServer(dispatcher.target, processes=0):
            found = all_pipelines(write_inputs(Path(scratch)), dispatcher.target)
            found = {name: observe(name, pipeline, dispatcher.target) for name, pipeline in found.items()}
    lines = (f"{json.dumps(name)}: {json.dumps(each)}" for name, each in found.items())
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
