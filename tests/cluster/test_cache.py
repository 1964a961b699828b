"""`cache`: what comes before it runs once, and what comes after differs from epoch to epoch."""

import collections

import numpy as np
import pytest

import dataset_client as dc
from tests.support import ids, write_ids

ROWS = 600


class Counted:
    """A function that draws, and counts its calls for each row."""

    def __init__(self, width=1):
        self.calls, self._width = collections.Counter(), width

    def __call__(self, row, rng, epoch):
        self.calls[int(row["id"])] += 1
        return {"id": row["id"], "draw": np.full(self._width, rng.random() + epoch)}


def draws(batches, column="draw"):
    return {int(i): float(np.ravel(x)[0]) for batch in batches for i, x in zip(batch["id"], batch[column], strict=True)}


@pytest.mark.parametrize("in_files", [False, True])
def test_later_epochs_compute_nothing_before_it_and_differ_after_it(cluster, tmp_path, in_files):
    cluster.workers(2)
    first, second, folder = Counted(), Counted(), tmp_path / "cache"
    rows = dc.read_parquet(write_ids(tmp_path / "in", [200] * 3, 50)).map(first).take(ROWS).map(second)
    rows = rows.cache(folder if in_files else None).shuffle(1).map(lambda row, rng: row | {"later": rng.random()})
    dataset = cluster.read(rows.batch(50))
    epochs = [list(dataset)]
    calls = first.calls.copy(), second.calls.copy()
    for batch in epochs[0]:
        batch["draw"][:], batch["kept"] = -1, batch["draw"].copy()
    epochs += [list(dataset), list(dataset)]

    assert (first.calls, second.calls) == calls
    assert draws(epochs[0], "kept") == draws(epochs[1]) == draws(epochs[2])
    assert sorted(ids(epochs[0])) == list(range(ROWS))
    assert ids(epochs[0]) != ids(epochs[1]) != ids(epochs[2])
    assert draws(epochs[1], "later") != draws(epochs[2], "later")
    assert draws(epochs[2], "later") == draws(rows.batch(50).iterate(epoch=2), "later")
    assert any(folder.rglob("*.arrow")) == in_files
    dataset.close()
    cluster.until(lambda status: not any(worker.stored_bytes for worker in status.workers))
    cluster.close()
    assert not list(folder.glob("*"))


def test_the_passes_of_a_repeat_share_it(service):
    function = Counted()
    pipeline = dc.range(ROWS).map(function).cache().repeat(4).batch(ROWS)
    with dc.distribute(pipeline, service) as dataset:
        for batches in (dataset, pipeline):
            function.calls.clear()
            passes = [draws([batch]) for batch in batches]
            assert passes == [passes[0]] * 4
            assert collections.Counter(function.calls.values())[1] > 0.9 * ROWS  # a few are sampled first


def test_what_does_not_fit_or_is_lost_is_computed_again(cluster):
    worker, function = cluster.worker(store_bytes=4_000_000), Counted(width=1000)
    dataset = cluster.read(dc.range(ROWS).map(function).cache().batch(10))
    expected = draws(dataset)
    function.calls.clear()
    assert draws(dataset) == expected
    assert 0 not in function.calls
    assert function.calls  # which ones depends on the sizes of the blocks

    cluster.worker()
    worker.stop()
    assert draws(dataset) == expected
    assert 0 in function.calls


def test_files_that_are_gone_are_computed_again(cluster, tmp_path):
    cluster.worker()
    dataset = cluster.read(dc.range(ROWS).map(Counted()).cache(tmp_path).batch(50))
    expected = draws(dataset)
    for file in tmp_path.rglob("*.arrow"):
        file.write_bytes(file.read_bytes()[:100])
    assert draws(dataset) == expected


def test_mistakes_are_named(service, tmp_path):
    with pytest.raises(ValueError, match=r"Write `.cache\(\).repeat\(\)`"):
        dc.range(5).repeat().cache()
    with pytest.raises(ValueError, match="For a bucket, use `save`"):
        dc.range(5).cache("s3://bucket/cache")
    (tmp_path / "file").touch()
    with pytest.raises(dc.DataServiceError, match=r"`cache` cannot write in .*file"):
        list(dc.distribute(dc.range(5).cache(tmp_path / "file"), service))


def test_a_source_that_is_cached_as_it_is_can_be_shuffled():
    assert sorted(ids(dc.range(50).skip(10).cache().shuffle())) == list(range(10, 50))
