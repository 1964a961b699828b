"""Workers, executors, dispatchers and consumers that fail, on in-process servers."""

import contextlib
import itertools
import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

import dataset_client as dc
from dataset_core import waiting
from dataset_core.limits import MIB
from dataset_core.transfer.routes import Routes
from tests.support import Cluster, Gate, ids, plain, side_by_side, write_ids

EPOCH = "distributed_epoch"


def noisy(source):
    """Enough blocks that most are computed after the first batch."""
    return source.map(lambda row: {**row, "u": np.random.rand()}).shuffle(window_rows=150).batch(10, "pad")


@pytest.mark.parametrize("protocol", ["shm", "tcp", "grpc"])
@pytest.mark.parametrize("end", ["kill", "drain"])
def test_workers_come_and_go_unnoticed(cluster, tmp_path, protocol, end):
    pipeline, worker, batches = noisy(dc.read_parquet(write_ids(tmp_path, [600, 600], 200))), cluster.worker(), []
    for step, batch in enumerate(cluster.read(pipeline, data_transfer_protocol=protocol)):
        batches.append(batch)
        if step % 40 == 3:
            worker.kill() if end == "kill" else worker.drain(0.05)
            worker = cluster.worker()
    assert plain(batches) == plain(list(pipeline))


def test_a_draining_worker_serves_what_it_has_and_takes_no_more(cluster):
    leaving = cluster.worker()
    batches = iter(cluster.read(dc.range(2000).map(lambda row: row).batch(10)))
    head = next(batches)
    cluster.worker()

    def read():
        cluster.until(lambda status: status.workers[0].draining)
        assert ids([head, *batches]) == list(range(2000))

    side_by_side(lambda step: step(), [lambda: leaving.drain(3600), read])
    assert cluster.until(lambda status: len(status.workers) == 1).jobs[0].recomputed == 0


def test_a_worker_that_only_the_client_cannot_reach_is_left_out(cluster, monkeypatch):
    hidden, _ = cluster.workers(2)
    connect = Routes._open

    def blocked(self, route, *rest):
        if route.info.address == hidden.address:
            raise ConnectionRefusedError("no route")
        return connect(self, route, *rest)

    monkeypatch.setattr(Routes, "_open", blocked)
    pipeline = noisy(dc.range(1000))
    assert plain(list(cluster.read(pipeline))) == plain(list(pipeline))
    assert len(cluster.dispatcher.status().workers) == 2


def test_a_stuck_worker_does_not_set_the_pace(cluster, tmp_path):
    os.mkfifo(never := tmp_path / "never")

    def first_to_get_here_hangs(row):
        if row["id"] == 200:
            with contextlib.suppress(FileExistsError):
                (tmp_path / "claimed").touch(exist_ok=False)
                never.read_bytes()
        return row

    cluster.workers(2, processes=1)
    assert ids(cluster.read(dc.range(1000).map(first_to_get_here_hangs))) == list(range(1000))
    assert (tmp_path / "claimed").exists()


def test_a_slow_function_and_a_paused_trainer_expire_nothing():
    gate = Gate()
    with contextlib.closing(Cluster(worker_timeout=2)) as cluster:
        cluster.worker()
        pipeline = dc.range(1000).map(lambda row: (row["id"] == 900 and gate.hold()) or row)
        rows = iter(cluster.read(pipeline, job_name="j", timeout=2, task_refresh_interval_hint_ms=100))
        head = next(rows)
        before = cluster.dispatcher.status().workers[0].info.id
        status = cluster.until(lambda status: status.jobs[0].refreshes > 25)  # longer than either timeout
        gate.open()
        assert [worker.info.id for worker in status.workers] == [before]
        assert ids([head, *rows]) == list(range(1000))


def test_a_function_that_hangs_at_registration_does_not_keep_its_executor(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr("dispatcher.datasets.UNUSED_SECONDS", 1.5)
    os.mkfifo(never := tmp_path / "never")
    cluster.worker(1)
    with pytest.raises(dc.DeadlineError, match="on a few rows"):
        cluster.read(dc.range(3).map(lambda row: never.read_bytes()), timeout=0.5)
    assert ids(cluster.read(dc.range(3))) == [0, 1, 2]


def test_a_crashed_executor_is_replaced(cluster, tmp_path):
    def crash_once(row):
        if row["id"] == 200 and not (tmp_path / "crashed").exists():
            (tmp_path / "crashed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return row

    cluster.worker(1)
    assert ids(cluster.read(dc.range(1000).map(crash_once))) == list(range(1000))


def test_a_block_that_keeps_killing_executors_fails_its_own_job_only(cluster, tmp_path):
    cluster.worker(1)
    source = dc.read_parquet(write_ids(tmp_path, [500, 500]))
    healthy = iter(cluster.read(source.map(lambda row: row)))
    head = next(healthy)
    with pytest.raises(dc.ExecutorCrashError, match=r"3 times.*status 7 on rows \d+ to \d+ of .*001\.parquet"):
        list(cluster.read(source.map(lambda row: os._exit(7) if row["id"] == 600 else row)))
    assert ids([head, *healthy]) == list(range(1000))


def lose_a_block_half_way(cluster, pipeline, **options):
    worker = cluster.worker()
    rows = iter(cluster.read(pipeline.shuffle(window_rows=20_000).batch(10), max_outstanding_requests=1, **options))
    head = next(rows)
    worker.kill()
    cluster.worker()
    return ids([head, *rows])


def bulky(batch):
    return {"id": batch["id"], "x": np.zeros((len(batch["id"]), 40 * MIB // 4000), np.uint8)}


@pytest.mark.parametrize("options", [{}, {"job_name": "j", "consumer_index": 0, "num_consumers": 1}], ids=str)
def test_a_recomputed_block_with_other_rows_raises(cluster, options):
    with pytest.raises(dc.NondeterminismError, match="filter"):
        lose_a_block_half_way(
            cluster, dc.range(4000).filter(lambda row: os.urandom(1)[0] > 9).map_batches(bulky), **options
        )


def test_a_recomputed_block_with_other_values_does_not(cluster):
    pipeline = dc.range(4000).map_batches(bulky).map(lambda row: {**row, "salt": os.urandom(4)})
    assert sorted(lose_a_block_half_way(cluster, pipeline)) == list(range(4000))
    assert cluster.dispatcher.status().jobs[0].recomputed


# ---- The dispatcher


@pytest.mark.parametrize("mode", [EPOCH, "parallel_epochs"])
def test_private_and_coordinated_jobs_survive_a_dispatcher_that_forgets_everything(cluster, mode):
    cluster.workers(3)
    pipeline = noisy(dc.range(800).map_batches(lambda batch: batch))
    identity = dc.register_dataset(cluster.target, pipeline)
    with dc.from_dataset_id(mode, cluster.target, identity) as private:
        pair = [cluster.read(pipeline, job_name="j", consumer_index=i, num_consumers=2) for i in range(2)]
        alone, together = iter(private), []
        head = [next(alone)]
        for step, batches in enumerate(zip(*pair, strict=True)):
            together += batches
            if step in (1, 20):
                cluster.restart()
                cluster.until(lambda status: len(status.workers) == 3)
        assert plain(together) == plain(list(pipeline))
        assert sorted(ids([*head, *alone])) == sorted(list(range(800)) * (1 if mode == EPOCH else 3))


def test_a_shared_job_and_its_dataset_survive_with_a_work_dir(cluster, tmp_path):
    cluster.restart(work_dir=tmp_path)
    cluster.workers(2)
    dc.register_dataset(cluster.target, noisy(dc.range(1500)), "kept")
    dc.register_dataset(cluster.target, dc.range(1), "deleted")
    dc.delete_dataset(cluster.target, "deleted")
    with contextlib.ExitStack() as stack:
        pair = [stack.enter_context(dc.from_dataset_id(EPOCH, cluster.target, "kept", job_name="j")) for _ in range(2)]
        for _ in range(2):
            seen = []
            for step, batches in enumerate(itertools.zip_longest(*pair)):
                seen += ids(filter(None, batches))
                if step in (0, 30):
                    cluster.restart()
            assert sorted(seen) == list(range(1500))
        cluster.restart()
        cluster.until(lambda status: status.workers)
        with pytest.raises(dc.ConflictError, match="target_workers"):
            dc.from_dataset_id(EPOCH, cluster.target, "kept", job_name="j", target_workers="ANY")
    cluster.until(lambda status: not status.jobs)
    cluster.restart()
    status = cluster.dispatcher.status()
    assert (list(status.datasets), list(status.jobs)) == (["kept"], [])


def test_a_shared_job_does_not_pretend_to_survive_without_one(cluster):
    cluster.worker()
    batches = iter(cluster.read(noisy(dc.range(1500)), job_name="j"))
    next(batches)
    cluster.restart()
    with pytest.raises(dc.ConflictError, match="--work-dir"):
        list(batches)


def test_a_client_may_start_before_the_dispatcher_and_the_workers(cluster, caplog, monkeypatch):
    monkeypatch.setattr(waiting, "FIRST_LOG_SECONDS", 0)
    logged = {"the dispatcher at": threading.Event(), "a worker to join": threading.Event()}
    caplog.handler.addFilter(lambda record: [logged[cause].set() for cause in logged if cause in record.getMessage()])
    cluster.dispatcher.kill()

    def start_late():
        logged["the dispatcher at"].wait()
        cluster.restart()
        logged["a worker to join"].wait()
        cluster.worker()

    try:
        found = side_by_side(lambda step: step(), [lambda: ids(cluster.read(dc.range(3))), start_late])
    finally:
        caplog.handler.filters.clear()
    assert found[0] == [0, 1, 2]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("worker", "a worker that this client may read"),
        ("dispatcher", "the dispatcher at"),
        ("function", r"block.*map\(<lambda>\)"),
    ],
)
def test_a_wait_ends_at_the_deadline_and_names_its_cause(cluster, fault, cause):
    gate, worker = Gate(), cluster.worker()
    dataset = cluster.read(dc.range(1000).map(lambda row: (row["id"] == 900 and gate.hold()) or row), timeout=1.5)
    rows = iter(dataset)
    next(rows)
    {"worker": worker.kill, "dispatcher": cluster.dispatcher.kill, "function": gate.reached.wait}[fault]()
    with pytest.raises(dc.DeadlineError, match=cause):
        list(rows)
    gate.open()
    assert dataset.state_dict()["position"]["row"] <= 900


def test_a_consumer_that_dies_loses_no_row(cluster):
    cluster.worker()
    dc.register_dataset(cluster.target, dc.range(4000).batch(4), "d")
    script = f"""
import dataset_client as dc, sys
batches = iter(dc.from_dataset_id("{EPOCH}", "{cluster.target}", "d", job_name="j"))
print(*[n for _ in range(50) for n in next(batches)["id"]], flush=True)
sys.stdin.read()
"""
    with dc.from_dataset_id(EPOCH, cluster.target, "d", job_name="j") as survivor:
        with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as victim:
            theirs = [int(word) for word in victim.stdout.readline().split()]
            victim.kill()
        cluster.until(lambda status: status.jobs[0].clients == 1)
        ours = ids(survivor)
    assert set(theirs + ours) == set(range(4000))
    assert len(theirs + ours) - 4000 <= 2 * 4000 // 32  # at most the fetch that it was in, and one unreported
