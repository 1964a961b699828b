"""Workers start on the next epoch of a trainer that goes straight from one to the next."""

import pytest

import dataset_client as dc
from dataset_client.control import session
from tests.support import ids, side_by_side

ROWS = 600
PIPELINE = dc.range(ROWS).map_batches(lambda batch: batch).shuffle(3).batch(10, remainder="drop")


def expected(epoch):
    return ids(PIPELINE.iterate(epoch=epoch))


def idle_and_empty(status):
    return not any(worker.stored_bytes or worker.running for worker in status.workers)


@pytest.fixture
def dataset(cluster, monkeypatch):
    """After two epochs, with the third computed."""
    monkeypatch.setattr(session, "PROMPT_SECONDS", 1000)
    cluster.worker()
    dataset = cluster.read(PIPELINE)
    assert ids(dataset) == expected(0)
    assert cluster.until(idle_and_empty).jobs[0].rows == ROWS  # one pass computes nothing more
    assert ids(dataset) == expected(1)
    cluster.until(lambda status: status.jobs[0].rows == 3 * ROWS and not status.jobs[0].readers)
    return dataset


def test_the_early_blocks_are_the_ones_delivered(cluster, dataset):
    assert dataset.state_dict()["epoch"] == 2
    assert ids(dataset) == expected(2)
    assert cluster.until(lambda status: status.jobs[0].rows >= 4 * ROWS).jobs[0].rows == 4 * ROWS
    dataset.close()
    cluster.until(idle_and_empty)


def test_another_epoch_or_position_is_read_when_asked_for(dataset):
    dataset.set_epoch(7)
    assert ids(dataset) == expected(7)
    dataset.set_epoch(8)
    with iter(dataset) as batches:
        next(batches)
        state = dataset.state_dict()
    dataset.set_epoch(7)
    assert ids(dataset) == expected(7)
    dataset.load_state_dict(state)
    assert ids(dataset) == expected(8)[10:]


def test_early_blocks_survive_a_restarted_dispatcher(cluster, dataset):
    cluster.restart()
    assert ids(dataset) == expected(2)


def test_a_trainer_that_turns_to_something_else_leaves_the_store_empty(cluster, dataset, monkeypatch):
    monkeypatch.setattr(session, "PROMPT_SECONDS", 0)
    assert ids(dataset) == expected(2)
    made = cluster.until(idle_and_empty).jobs[0].rows
    assert ids(dataset) == expected(3)
    assert cluster.until(idle_and_empty).jobs[0].rows == made + ROWS


def test_coordinated_consumers_keep_their_shares(cluster):
    cluster.workers(2)
    consumers = [cluster.read(PIPELINE, job_name="job", consumer_index=i, num_consumers=2) for i in range(2)]
    shares = side_by_side(lambda each: [ids(each) for _ in range(4)], consumers)
    for epoch in range(4):
        batches = list(PIPELINE.iterate(epoch=epoch))
        assert [share[epoch] for share in shares] == [ids(batches[0::2]), ids(batches[1::2])]
