"""No row is stranded or doubled, whoever calls `next` and whenever that is interrupted."""

import contextlib
import dis
import itertools
import sys

import pytest

import dataset_client as dc
from tests.support import Cluster, ids, side_by_side, write_ids

Policy = dc.ShardingPolicy


@pytest.mark.parametrize("options", [{}, {"job_name": "j"}], ids=str)
def test_threads_share_an_iterator(cluster, options):
    cluster.worker()
    dataset = cluster.read(dc.range(3000).map(lambda row: row).batch(7), **options)
    assert sorted(itertools.chain(*side_by_side(ids, [iter(dataset)] * 4))) == list(range(3000))
    assert dataset.iteration_counter.value == 1


def interrupted(call, count, check):
    """Raises KeyboardInterrupt at this many-th place in the client where Python looks for signals, if there is one."""
    places, last = itertools.count(), {}

    def trace(frame, event, _):
        if "dataset_client" not in frame.f_code.co_filename:
            return None
        frame.f_trace_opcodes = True
        if event == "opcode":
            name, last[frame] = last.get(frame), dis.opname[frame.f_code.co_code[frame.f_lasti]]
            # After the call in a `return`, it would be raised outside the `with` blocks that a signal is inside.
            looks = name in (None, "CALL", "JUMP_BACKWARD") and last[frame] != "SWAP"
            if not returned.pop(frame, False) and looks and next(places) == count:
                check()  # as a signal handler would
                raise KeyboardInterrupt
        elif event == "return":  # none is looked for when a function of Python's returns
            returned[frame.f_back] = True
        return trace

    returned, before = {}, sys.gettrace()
    sys.settrace(trace)
    try:
        return call()
    except KeyboardInterrupt:
        return None
    finally:
        sys.settrace(before)


@pytest.mark.parametrize("start", [0, 3])
def test_ctrl_c_at_any_moment_leaves_the_position_right_and_the_iterator_whole(cluster, tmp_path, start):
    cluster.worker()
    pipeline = dc.read_parquet(write_ids(tmp_path, [4, 4, 4])).batch(2)
    dataset, batches = cluster.read(pipeline), [ids([batch]) for batch in pipeline]
    states = [dataset.state_dict(), *(dataset.state_dict() for _ in dataset)]
    for count in itertools.count():
        dataset.set_epoch(0)
        if start:
            dataset.load_state_dict(states[start])
        hit = False
        with iter(dataset) as iterator:
            for step in range(start, start + 3):

                def check(step=step):
                    assert dataset.state_dict() in states[step : step + 2]

                if (batch := interrupted(iterator.__next__, count, check)) is None:
                    assert dataset.state_dict() == states[step]
                    hit, batch = True, next(iterator)
                assert (ids([batch]), dataset.state_dict()) == (batches[step], states[step + 1])
        if not hit:
            break
    assert count > 20


@pytest.mark.parametrize("remainder", ["keep", "drop"])
def test_a_consumer_with_nothing_left_takes_over_from_one_that_has_stalled(cluster, remainder):
    cluster.worker()
    pipeline = dc.range(20_003).shuffle().batch(10, remainder)
    slow, quick = (cluster.read(pipeline, job_name="j") for _ in range(2))
    stalled = iter(slow)
    seen = ids(itertools.islice(stalled, 100))
    assert sorted(seen + ids(quick)) == sorted(ids(pipeline))
    assert not list(stalled)
    assert (slow.stats()["rows"], cluster.dispatcher.status().jobs[0].recomputed) == (1000, 0)


def test_a_worker_adds_a_copy_however_far_the_client_has_read_ahead(cluster):
    cluster.worker()
    rows = iter(cluster.read(dc.range(20), processing_mode="parallel_epochs"))
    seen = ids(itertools.islice(rows, 19))
    cluster.until(lambda status: status.jobs[0].readers[0].rows == 19)
    cluster.worker()
    assert seen + ids(rows) == list(range(20)) * 2


@pytest.fixture
def hosts(monkeypatch):
    """Gives a dataset on host "a", which has two of the roster's three workers, and one on host "b"."""

    def read(pipeline, mode, names="ab", **options):
        for name in names:
            monkeypatch.setenv("DATASET_SERVICE_HOST_ID", name)
            yield cluster.read(pipeline, processing_mode=mode, target_workers="LOCAL", **options)

    with contextlib.closing(Cluster(worker_addresses=["127.0.0.1"] * 3)) as cluster:
        for name in "abac":  # the last is a spare
            cluster.worker(host_id=name)
        yield read


@pytest.mark.parametrize("options", [{}, {"job_name": "j"}], ids=str)
def test_each_host_reads_its_own_files(hosts, tmp_path, options):
    pipeline = dc.read_parquet(write_ids(tmp_path, [10] * 5, 4)).shuffle().batch(3)
    a, b = (list(dataset) for dataset in list(hosts(pipeline, Policy.FILE, **options)))
    assert (set(ids(a, "file")), set(ids(b, "file"))) == ({0, 2, 3}, {1, 4})
    assert sorted(ids(a) + ids(b)) == list(range(50))


def test_tiny_files_that_are_read_together_leave_no_host_without_any(hosts, tmp_path, monkeypatch):
    monkeypatch.setattr("dataset_core.compute.describe.bundle_size", lambda *_: 6)
    a, b = map(ids, list(hosts(dc.read_parquet(write_ids(tmp_path, [1] * 6)), Policy.FILE)))
    assert (a, b) == ([0, 1, 4, 5], [2, 3])


@pytest.mark.parametrize("mode", [Policy.DATA, Policy.FILE_OR_DATA])
def test_each_host_reads_its_own_rows_and_resumes_in_them(hosts, tmp_path, mode):
    for source in (dc.range(30), dc.read_parquet(write_ids(tmp_path, [17, 13], 7))):
        a, b, again = hosts(source.map(lambda row: row).shuffle(), mode, "abb")
        head = ids(itertools.islice(b, 4))
        again.load_state_dict(b.state_dict())
        assert (len(a), sorted(ids(a))) == (20, [*range(10), *range(20, 30)])
        assert sorted(head + ids(again)) == list(range(10, 20))


def test_a_host_that_is_not_on_the_roster_has_no_shard(hosts):
    with pytest.raises(dc.ConflictError, match="roster"):
        next(hosts(dc.range(30), Policy.DATA, "c", connect_timeout=0.5))
