"""A function that takes its whole worker down, as a container's memory limit does, with real processes."""

import os
import signal
import subprocess
import threading

import pytest

import dataset_client as dc
from tests.support import command, ids, side_by_side


def test_a_block_that_kills_its_worker_fails_its_own_job_only(cluster, tmp_path):
    started, done, pid_file = [], threading.Event(), tmp_path / "pid"

    def keep_a_worker():
        while not done.is_set():
            line = [command("dataset-worker"), f"--dispatcher={cluster.target}", "--processes=2"]
            started.append(worker := subprocess.Popen(line))
            pid_file.write_text(str(worker.pid))
            worker.wait()

    def kill(row):
        if row["id"] == 700:
            os.kill(int(pid_file.read_text()), signal.SIGKILL)
            threading.Event().wait()
        return row

    def guilty():
        with pytest.raises(dc.ExecutorCrashError, match=r"3 times.*whole worker.*map\(kill\)"):
            list(cluster.read(dc.range(1000).map(kill).batch(10)))

    def innocent():
        assert ids(cluster.read(dc.range(50_000).map(lambda row: row).batch(100))) == list(range(50_000))

    (keeper := threading.Thread(target=keep_a_worker)).start()
    try:
        side_by_side(lambda job: job(), [guilty, innocent])
        assert len(started) <= 6  # a death counts against no block if the one that ran had been called back
    finally:
        done.set()
        while keeper.is_alive():
            started[-1].kill()
            keeper.join(0.1)
