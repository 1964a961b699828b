"""Large blocks reach a private job's trainer without a copy, and its batches are still its own."""

import itertools
import os

import numpy as np
import psutil
import pytest

import dataset_client as dc
from dataset_core.limits import MIB
from tests.support import ids

ROWS = 256  # in a block of 8 MiB


def wide(batch):
    return {"id": batch["id"], "x": np.repeat(batch["id"][:, None], 4096, axis=1)}


PIPELINE = dc.range(128 * ROWS).map_batches(wide, batch_size=ROWS).batch(ROWS // 2)


def in_store(batch):
    maps = [each for each in psutil.Process().memory_maps(grouped=False) if "dataset-service-store" in each.path]
    spans = [range(*(int(edge, 16) for edge in each.addr.split("-"))) for each in maps]
    return any(batch["x"].ctypes.data in span for span in spans)


def intact(batch):
    return (batch["x"] == batch["id"][:, None]).all()


def test_they_are_lent_up_to_a_quarter_of_the_store_and_again_once_freed(cluster):
    cluster.worker(store_bytes=128 * MIB)
    batches = iter(cluster.read(PIPELINE, max_outstanding_requests=1))
    kept = list(itertools.islice(batches, 40))
    assert 2 <= sum(map(in_store, kept)) <= 8
    assert ids(kept) == list(range(20 * ROWS)) and all(map(intact, kept))
    assert all(batch["x"].flags.writeable and not batch["x"].ctypes.data % 64 for batch in kept)
    del kept
    assert any(map(in_store, itertools.islice(batches, 12)))


@pytest.mark.parametrize("ending", ["close", "worker", "dispatcher"])
def test_a_kept_batch_outlasts_whatever_lent_it(cluster, ending):
    worker = cluster.worker(store_bytes=64 * MIB)
    dataset = cluster.read(PIPELINE, max_outstanding_requests=1)
    batch = next(iter(dataset))
    assert in_store(batch)
    batch["x"] += 7
    if ending == "worker":
        worker.kill()
        cluster.worker(store_bytes=64 * MIB)
    else:
        dataset.close() if ending == "close" else cluster.restart()
    assert all(map(intact, itertools.islice(cluster.read(PIPELINE), 40)))
    assert (batch["x"] == np.arange(ROWS // 2)[:, None] + 7).all()


def test_a_job_with_other_readers_gets_copies(cluster):
    cluster.worker()
    first, second = (cluster.read(PIPELINE, job_name="twins", consumer_index=0, num_consumers=1) for _ in range(2))
    batch = next(iter(first))
    batch["x"][:] = -1
    assert not in_store(batch) and intact(next(iter(second)))


def test_a_forked_child_keeps_the_batch_that_its_parent_lets_go(cluster):
    cluster.worker(store_bytes=64 * MIB)
    batches = iter(cluster.read(PIPELINE, max_outstanding_requests=1))
    batch, (wait, go) = next(batches), os.pipe()
    assert in_store(batch)
    if not (child := os.fork()):
        os.read(wait, 1)
        os._exit(int(batch["x"][:, 0].tolist() != list(range(ROWS // 2))))
    del batch
    try:
        assert all(map(intact, itertools.islice(batches, 40)))
    finally:
        os.write(go, b".")
        status = os.waitpid(child, 0)[1]
        os.close(wait), os.close(go)
    assert status == 0
