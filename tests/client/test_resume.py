"""Saving and restoring a position, and the formats that are stored."""

import itertools
import json
import shutil
import sqlite3

import pytest

import dataset_client as dc
from dispatcher import DispatchServer
from tests.support import ids, plain, write_ids


def through_json(state):
    text = json.dumps(state)
    assert len(text) < 2000
    return json.loads(text)


def filtered(folder, modulus=5):
    source = dc.read_parquet(folder).filter(lambda row: row["id"] % modulus)
    return source.shuffle(3, window_rows=40).map(lambda row, rng: {**row, "u": rng.random()})


def test_resuming_from_every_batch_of_two_epochs_gives_exactly_the_rest(service, tmp_path):
    pipeline = filtered(write_ids(tmp_path, [50, 45], 16)).batch(8)
    batches, states = [], []
    with dc.distribute(pipeline, service) as dataset:
        for _ in range(2):
            states.append((len(batches), dataset.state_dict()))
            for batch in dataset:
                batches.append(batch)
                states.append((len(batches), dataset.state_dict()))
        states.append((len(batches), dataset.state_dict()))
    with dc.distribute(pipeline, service) as dataset:
        for done, state in states:
            dataset.load_state_dict(through_json(state))
            assert dataset.state_dict() == state
            rest = [batch for _ in range(state["epoch"], 2) for batch in dataset]
            assert plain(rest) == plain(batches[done:])


def test_stream_stages_resume_with_another_batch_size(service):
    stream = dc.range(40).shuffle().take(30).repeat(3).skip(4).take(70)
    with dc.distribute(stream.batch(3), service) as dataset, dc.distribute(stream.batch(5), service) as resumed:
        for step, _ in enumerate(dataset, 1):
            resumed.load_state_dict(through_json(dataset.state_dict()))
            assert ids(resumed) == ids(stream)[3 * step :]


@pytest.mark.parametrize("consumers", [2, 8])
def test_saved_on_four_consumers_and_resumed_on_a_new_cluster(service, cluster, tmp_path, consumers):
    pipeline = filtered(write_ids(tmp_path, [150, 153], 32)).batch(global_size=16, remainder="pad")
    states = []
    for index in range(4):
        with dc.distribute(pipeline, service, job_name="four", consumer_index=index, num_consumers=4) as dataset:
            states.append([dataset.state_dict() for _ in dataset])
    assert all(each == states[0] for each in states)
    cluster.workers(3)
    shares = []
    for index in range(consumers):
        dataset = cluster.read(pipeline, job_name="j", consumer_index=index, num_consumers=consumers)
        dataset.load_state_dict(through_json(states[0][4]))
        shares.append(list(dataset))
    assert [ids(step) for step in zip(*shares, strict=True)] == [ids([batch]) for batch in pipeline][5:]


def test_a_restarted_coordinated_consumer_rejoins(cluster):
    cluster.worker()
    pipeline = dc.range(400).map(lambda row: row).shuffle().batch(5, "drop")
    stayer, crasher = (cluster.read(pipeline, job_name="j", consumer_index=i, num_consumers=2) for i in range(2))
    head = ids(itertools.islice(crasher, 7))
    crasher.close()
    others = ids(stayer)
    restarted = cluster.read(pipeline, job_name="j", consumer_index=1, num_consumers=2)
    restarted.load_state_dict(crasher.state_dict())
    assert sorted(head + ids(restarted) + others) == list(range(400))


def test_resuming_redoes_about_one_window(cluster, tmp_path):
    cluster.worker()
    calls = []
    source = dc.read_parquet(write_ids(tmp_path, [1000] * 10, 50)).filter(lambda row: calls.append(1) or True)
    pipeline = source.shuffle(window_rows=500).batch(100)
    dataset, resumed = cluster.read(pipeline), cluster.read(pipeline)
    with iter(dataset) as batches:
        assert len(list(itertools.islice(batches, 91))) == 91
    cluster.until(lambda status: not status.workers[0].running)
    calls.clear()
    resumed.load_state_dict(dataset.state_dict())
    assert len(ids(resumed)) == 900
    assert len(calls) <= 900 + 600


def test_an_iterator_made_before_loading_starts_from_the_loaded_state(service):
    with dc.distribute(dc.range(10).batch(2), service) as dataset:
        next(iter(dataset))
        state, early = dataset.state_dict(), iter(dataset)
        dataset.load_state_dict(state)
        dataset.set_epoch(0)  # as a training loop does at the top of each epoch
        assert ids(early) == list(range(2, 10))
        assert ids(dataset) == list(range(10))


def test_a_mended_function_resumes_where_the_broken_one_stopped(service, tmp_path):
    source = dc.read_parquet(write_ids(tmp_path, [1000]))
    with dc.distribute(source.map(lambda row: {"id": row["id"] + 0 // (row["id"] - 611)}).batch(10), service) as broken:
        with pytest.raises(dc.UserFunctionError):
            list(broken)
        state = broken.state_dict()
    with dc.distribute(source.map(lambda row: {**row, "big": bytes(100_000)}).batch(10), service) as mended:
        mended.load_state_dict(state)
        assert ids(mended) == list(range(610, 1000))


def test_the_budget_of_bad_rows_carries_over(service):
    pipeline = dc.range(1000).map(lambda row: {"id": row["id"] + 0 // (row["id"] % 400)}).skip_errors(3).batch(10)
    with dc.distribute(pipeline, service) as dataset:
        head = ids(itertools.islice(dataset, 40))
        dataset.load_state_dict(dataset.state_dict())
        assert len(head + ids(dataset)) == 997
        assert dataset.stats()["skipped_rows"] == 3


def test_a_trainer_on_the_cache_resumes(service):
    def trainer(size):
        return dc.distribute(
            dc.range(100).shuffle().batch(size), service, job_name="c", cross_trainer_cache_options="t"
        )

    with trainer(7) as dataset:
        head = ids(itertools.islice(dataset, 5))
    with trainer(9) as resumed:
        resumed.load_state_dict(dataset.state_dict())
        assert head + ids(resumed) == ids(dc.range(100).shuffle())


def test_what_cannot_resume_exactly_is_refused(service, tmp_path):
    folder = write_ids(tmp_path / "data", [50, 45], 16)
    with dc.distribute(filtered(folder).batch(8), service) as dataset:
        next(iter(dataset))
        state = dataset.state_dict()

    def resume(pipeline, state=state, **options):
        with dc.distribute(pipeline.batch(8), service, **options) as dataset:
            dataset.load_state_dict(state)
            return list(dataset)

    assert resume(filtered(shutil.copytree(folder, tmp_path / "moved")))
    for attempt, message in [
        (lambda: resume(filtered(folder).repeat(2)), r"repeat\(2\) is new"),
        (lambda: resume(filtered(folder), {**state, "version": 4}), "format version 4"),
        (lambda: resume(filtered(folder), {**state, "position": {"row": 1}}), "damaged"),
        (lambda: resume(filtered(folder), {"version": 1}), "damaged"),
        (lambda: resume(filtered(folder), job_name="shared"), "consumer_index"),
        (lambda: resume(filtered(folder), processing_mode="parallel_epochs"), "distributed_epoch"),
        (lambda: resume(filtered(write_ids(folder, [50, 44], 16))), "input has changed: it had 95 rows in 2 files"),
    ]:
        with pytest.raises(dc.CheckpointError, match=message):
            attempt()


def test_a_filter_that_keeps_other_rows_around_the_position_is_noticed(service):
    with dc.distribute(dc.range(10_000).filter(lambda row: row["id"] % 2).batch(5), service) as dataset:
        next(iter(dataset))
        state = dataset.state_dict()
    with dc.distribute(dc.range(10_000).filter(lambda row: row["id"] % 3).batch(5), service) as dataset:
        dataset.load_state_dict(state)
        with pytest.raises(dc.CheckpointError, match=r"a filter.*has changed"):
            list(dataset)


def test_a_work_dir_from_a_later_release_or_in_use_is_refused(tmp_path):
    with DispatchServer(work_dir=tmp_path), pytest.raises(dc.UnavailableError, match="Another dispatcher"):
        DispatchServer(work_dir=tmp_path)
    database = sqlite3.connect(tmp_path / "dispatcher.sqlite")
    database.execute("PRAGMA user_version = 3")
    database.close()
    with pytest.raises(dc.UnavailableError, match="format version 3"):
        DispatchServer(work_dir=tmp_path)
