"""A job's processes: what they share, when they are replaced, and that they end. And workers under `ulimit`."""

import contextlib
import ctypes
import os
import resource
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pyarrow as pa
import pytest

import dataset_client as dc
from tests.support import DEADLINE, command, ids, run_script

MIB = 1 << 20


def until(condition):
    deadline = time.monotonic() + DEADLINE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def descendants():
    return psutil.Process().children(recursive=True)


def with_pid(row):
    return {**row, "pid": os.getpid()}


def test_jobs_that_alternate_keep_an_executor_each_which_ends_with_its_job(cluster):
    cluster.worker(1)
    datasets = [cluster.read(dc.range(5000).map(with_pid).batch(50)) for _ in range(3)]
    pids = [set(ids(batches, "pid")) for batches in zip(*zip(*datasets, strict=True), strict=True)]
    assert list(map(len, pids)) == [1, 1, 1] and len(set.union(*pids)) == 3
    datasets[0].close()
    until(lambda: gone(*pids[0]))
    assert set(ids(datasets[1], "pid")) == pids[1]


@pytest.mark.parametrize("end", ["job", "executor", "its template", "the root", "worker"])
def test_no_child_outlives_a_job_or_wedges_its_executor(cluster, tmp_path, end):
    def spawn(row):
        if row["id"] == 420 and not (tmp_path / "pids").exists():
            escaped = subprocess.Popen(["sleep", "1000"], start_new_session=True)
            if child := ctypes.PyDLL(None).fork():  # past Python's hooks, so it keeps every socket
                (tmp_path / "draft").write_text(f"{os.getpid()} {escaped.pid} {child}")
                (tmp_path / "draft").rename(tmp_path / "pids")
            time.sleep(1000)
        return row

    worker = cluster.worker(1)
    (root,) = psutil.Process().children()
    dataset = cluster.read(dc.range(1000).map(spawn).batch(10))
    got = ids([next(batches := iter(dataset))])
    while not (tmp_path / "pids").exists() and len(got) < 100:
        got += ids([next(batches)])
    reader = threading.Thread(target=lambda: read_on(batches, got))
    reader.start()
    until((tmp_path / "pids").exists)
    pids = list(map(int, (tmp_path / "pids").read_text().split()))
    if end in ("executor", "its template"):
        os.kill(pids[0] if end == "executor" else psutil.Process(pids[0]).ppid(), signal.SIGKILL)
        reader.join()
        assert got == list(range(1000))
    elif end == "the root":
        root.kill()
    elif end == "worker":
        worker.stop()
    dataset.close()
    reader.join()
    until(lambda: all(map(gone, pids)))
    assert end == "worker" or ids(cluster.read(dc.range(5))) == list(range(5))


def read_on(batches, got):
    with contextlib.suppress(dc.DataServiceError):
        for batch in batches:
            got += ids([batch])


def test_executors_that_died_while_idle_count_against_no_block(cluster, caplog):
    cluster.worker(4)
    dataset = cluster.read(dc.range(400).map(lambda row: time.sleep(0.005) or with_pid(row)))
    pids = set(ids(dataset, "pid"))
    psutil.Process(min(pids)).parent().kill()
    until(lambda: all(map(gone, pids)))
    assert ids(dataset) == list(range(400)) and "died" not in caplog.text


def test_a_module_whose_import_hangs_once_is_imported_again(cluster, tmp_path):
    (tmp_path / "slow.py").write_text(
        "import os, time\n"
        f"if not os.environ.get('TRAINER') and not os.path.exists(mark := {str(tmp_path / 'hung')!r}):\n"
        "    open(mark, 'w').close(), time.sleep(1000)\ndef f(row): return row"
    )
    cluster.worker(1)
    script = f"import slow, dataset_client as dc\nprint(*dc.distribute(dc.range(1).map(slow.f), {cluster.target!r}))"
    assert run_script(tmp_path, script, env={**os.environ, "TRAINER": "1"}).stdout == "{'id': 0}\n"


def test_a_trainer_that_exits_without_tidying_up_hears_of_no_loss(tmp_path):
    script = """import os, psutil, dataset_client as dc
list(dc.distribute(dc.range(1)))
(dispatcher,) = (each for each in psutil.Process().children() if "dispatcher.cli" in each.cmdline())
dc.launch.embedded.local_cluster()._lock.acquire()  # so that it is not started again
dispatcher.kill()  # the two end at once, in either order
__import__("time").sleep(0.2)
os._exit(0)
"""
    assert run_script(tmp_path, script).stderr == ""


def test_a_worker_that_stops_is_not_lost_and_one_that_is_killed_is(cluster):
    stopped, killed = cluster.workers(2)
    stopped.stop()
    killed.kill()
    left = cluster.until(lambda status: len(status.left_workers) == 2).left_workers
    assert {each.info.address: each.end.fault for each in left} == {stopped.address: False, killed.address: True}


def test_an_aborted_block_is_stopped_while_its_job_goes_on(cluster, tmp_path):
    def stall(row):
        if row["id"] == 420 and not os.listdir(tmp_path):
            (tmp_path / str(os.getpid())).touch()
            time.sleep(1000)
        return row

    cluster.worker(1)
    dataset = cluster.read(dc.range(1000).map(stall))
    batches = iter(dataset)
    while not os.listdir(tmp_path) and next(batches)["id"] < 50:
        pass
    until(lambda: os.listdir(tmp_path))
    batches.close()
    until(lambda: gone(int(os.listdir(tmp_path)[0])))
    assert ids(dataset) == list(range(1000))


@pytest.mark.parametrize("kind", ["leak", "model", "readers"])
def test_only_an_executor_that_keeps_growing_is_replaced(cluster, kind):
    kept = []

    def grow(row):
        if kind == "readers":  # as the engine holds them
            kept.append(pa.repeat(1, 3 * MIB // 8))
        else:
            kept.append(b"x" * (8 * MIB if kind == "leak" else 400 * MIB * (len(kept) == 60)))
        time.sleep(0.01)
        return with_pid(row)

    cluster.worker(1)
    rows = list(cluster.read(dc.range(200).map(grow)))
    assert ids(rows) == list(range(200)) and (len(set(ids(rows, "pid"))) > 1) == (kind == "leak")


def test_a_captured_table_is_held_once_and_each_executor_may_write_to_its_own(cluster):
    table = np.ones(200 * MIB // 8)

    def use(row):
        table[0] = os.getpid()
        time.sleep(0.01)
        return {"pid": os.getpid(), "right": table[1:].sum() == len(table) - 1 and table[0] == os.getpid()}

    cluster.worker(4)
    pids = set()
    for row in (batches := iter(cluster.read(dc.range(10).repeat().map(use)))):
        assert row["right"]
        if len(pids := pids | {row["pid"]}) == 4:
            break
    assert sum(each.memory_full_info().pss for each in descendants()) < 2 * table.nbytes
    batches.close()


def test_a_module_that_starts_a_thread_is_imported_by_each_executor(cluster, tmp_path):
    (tmp_path / "pooled.py").write_text(
        "import concurrent.futures\nPOOL = concurrent.futures.ThreadPoolExecutor(1)\n"
        "POOL.submit(int).result()\ndef f(row): return {'id': POOL.submit(int, row['id']).result(30)}"
    )
    cluster.worker(2)
    script = f"""import pooled, dataset_client as dc
print(len(list(dc.distribute(dc.range(500).map(pooled.f), {cluster.target!r}))))"""
    assert run_script(tmp_path, script).stdout == "500\n"


def test_a_library_is_imported_once_for_jobs_in_a_row(cluster, tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "heavy.py").write_text("import os\nsum(range(10**7))\nPID = os.getpid()\ndef f(row): return {'pid': PID}")
    monkeypatch.syspath_prepend(folder)
    cluster.worker(1)
    try:
        pipeline, pids = dc.range(1).map(__import__("heavy").f), []
        for _ in range(2):
            with cluster.read(pipeline) as dataset:
                pids += ids(dataset, "pid")
    finally:
        del sys.modules["heavy"]
    assert pids[0] == pids[1] != os.getpid()


@pytest.mark.parametrize("which", ["worker", "dispatcher"])
def test_the_local_cluster_restarts_a_server_that_died(which):
    got = []
    with dc.distribute(dc.range(3000).map(lambda row: time.sleep(0.001) or row).batch(10), timeout=DEADLINE) as dataset:
        for batch in dataset:
            got += ids([batch])
            if len(got) == 50:
                next(each for each in psutil.Process().children() if f"{which}.cli" in each.cmdline()).kill()
    assert got == list(range(3000))


@contextlib.contextmanager
def limited_worker(cluster, kind, limit):
    line = [command("dataset-worker"), f"--dispatcher={cluster.target}", "--processes=2"]
    limit = f"--{kind}={limit}"
    with subprocess.Popen(["prlimit", limit, *line], stderr=subprocess.PIPE, text=True) as worker:
        try:
            yield worker
        finally:
            worker.terminate()


@pytest.mark.parametrize(("kind", "limit"), [("as", 8 << 30), ("fsize", 64 * MIB), ("nofile", 64)])
def test_a_worker_serves_under_a_limit(cluster, kind, limit):
    wide = dc.range(2000).shuffle(seed=0).map(lambda row: {**row, "x": np.zeros(100_000, np.uint8)}).batch(50)
    with limited_worker(cluster, kind, limit):
        assert sorted(ids(cluster.read(wide))) == list(range(2000))


def test_a_limit_that_is_in_the_way_is_named(cluster):
    with limited_worker(cluster, "fsize", MIB), pytest.raises(dc.LimitError, match="ulimit -f"):
        list(cluster.read(dc.range(1).map(lambda row: {"x": np.zeros(MIB)})))
    with limited_worker(cluster, "nofile", 1024) as worker:
        cluster.until(lambda status: any(not each.draining for each in status.workers))
        resource.prlimit(worker.pid, resource.RLIMIT_NOFILE, (3, 3))
        with pytest.raises(dc.LimitError, match=r"run out of file descriptors.*ulimit -n"):
            list(cluster.read(dc.range(1)))
