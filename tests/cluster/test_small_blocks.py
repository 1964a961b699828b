"""Tiny splits are read in bundles and batches may span blocks, with no effect on rows or errors."""

import itertools
import shutil

import pytest

import dataset_client as dc
from tests.support import ids, write_ids

FILES, ROWS = 210, 30  # in row groups of 3


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_ids(tmp_path_factory.mktemp("tiny"), [ROWS] * FILES, row_group_size=3)


def test_bundles_keep_every_row_and_resume(cluster, folder):
    cluster.worker()
    files = dc.read_parquet(folder)
    dataset = cluster.read(files.batch(100))
    assert ids(dataset) == list(range(FILES * ROWS))
    assert cluster.dispatcher.status().jobs[0].blocks <= FILES * ROWS // 3 // 4
    assert ids(files.skip(31).take(50)) == list(range(31, 81))
    shuffled = files.shuffle(1, window_rows=100).batch(100)
    order, dataset = ids(shuffled), cluster.read(shuffled)
    assert order[:2] == [5174, 4596] and sorted(order) == list(range(FILES * ROWS))  # checkpoints depend on it
    first = list(itertools.islice(dataset, 7))
    dataset.load_state_dict(dataset.state_dict())
    assert ids([*first, *dataset]) == order


def test_errors_in_a_bundle_name_the_file_and_its_row(folder, tmp_path):
    with pytest.raises(dc.UserFunctionError, match=r"row 4 of \S*051\.parquet:"):
        list(dc.read_parquet(folder).map(lambda row: {"x": 1 / (row["id"] - 51 * ROWS - 4)}))
    damaged = shutil.copytree(folder, tmp_path / "copy") / "051.parquet"
    damaged.write_bytes((content := damaged.read_bytes())[:4] + bytes(60) + content[64:])
    rows = iter(dc.read_parquet(damaged.parent))
    assert ids(itertools.islice(rows, 51 * ROWS)) == list(range(51 * ROWS))
    with pytest.raises(dc.SourceError, match=r"051\.parquet is corrupt"):
        next(rows)


def test_every_batch_resumes_when_blocks_are_smaller_than_batches(cluster, monkeypatch):
    cluster.worker()
    monkeypatch.setattr("dataset_core.order.cutting.Cost.block_rows", lambda *_: 4)
    pipeline = dc.range(512).filter(lambda row: row["id"] % 16 > 4).batch(5)
    dataset, states, batches = cluster.read(pipeline, max_outstanding_requests=1), [], []
    for batch in dataset:
        batches.append(batch)
        states.append(dataset.state_dict())
    assert ids(batches) == [i for i in range(512) if i % 16 > 4]
    for done in range(1, len(states), 17):
        dataset.load_state_dict(states[done - 1])
        assert ids(dataset) == ids(batches[done:])
