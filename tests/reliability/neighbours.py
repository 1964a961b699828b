"""Reads a healthy job from real servers, beside jobs that hang, leak, fork, crash and come and go.

python -m tests.reliability.neighbours 200        # neighbours, three at a time

The healthy job sleeps where another would compute, so its rate is its part of the executors, whatever cores there are.
"""

import contextlib
import itertools
import os
import random
import secrets
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

import dataset_client as dc
from benchmarks.harness.servers import Servers
from tests.support import DEADLINE, plain

MIB = 1 << 20
WORKERS, PROCESSES, AT_A_TIME = 2, 2, 3
ROW_SECONDS, BATCH = 0.004, 10
STAY_SECONDS = 3
SLACK_BYTES = 48 * MIB  # for each worker: what its allocator and gRPC keep


def healthy(pause):
    def work(row, rng):
        time.sleep(pause)
        return {"id": row["id"], "draw": rng.random()}

    return dc.range(5000).shuffle(seed=1).repeat().map(work).batch(BATCH)


def neighbour(kind):
    kept = []

    def work(row):
        time.sleep(ROW_SECONDS)
        if kind == "hang" and row["id"] % 100 == 50:
            time.sleep(1e6)
        if kind == "crash" and row["id"] % 100 == 50:
            os.kill(os.getpid(), 9)
        if kind == "leak":
            kept.extend([b"x" * (MIB // 2), *(open(os.devnull) for _ in range(row["id"] % 10 == 0))])  # noqa: SIM115
        if kind == "fork" and not kept:
            kept.append(subprocess.Popen(["sleep", "1000"], start_new_session=True))
            if not os.fork():
                time.sleep(1000)
                os._exit(0)
        return row

    return dc.range(20 if kind == "brief" else 10**6).map(work).batch(BATCH)


KINDS = ["hang", "leak", "fork", "crash", "brief"]


def footprint(workers):
    """Of the workers and their descendants. Memory is what they have allocated, and what their stores hold."""
    found = dict.fromkeys(["processes", "descriptors", "bytes"], 0)
    for worker in map(psutil.Process, (each.pid for each in workers)):
        for process in (worker, *worker.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                memory = process.memory_info()
                found["processes"] += 1
                found["descriptors"] += process.num_fds()
                found["bytes"] += memory.rss - memory.shared
        for fd in os.scandir(f"/proc/{worker.pid}/fd"):
            with contextlib.suppress(OSError):
                found["bytes"] += os.stat(fd).st_blocks * 512 if "memfd:" in os.readlink(fd) else 0
    return found


def settled(workers, condition):
    deadline = time.monotonic() + DEADLINE
    while not condition(found := footprint(workers)):
        assert time.monotonic() < deadline, found
        time.sleep(0.2)
    return found


class Fairness:
    """The seconds that the healthy job is owed: each second divided by the jobs that there were."""

    def __init__(self):
        self._lock, self._jobs, self._since, self.owed = threading.Lock(), 1, time.monotonic(), 0.0

    def change(self, jobs):
        with self._lock:
            now = time.monotonic()
            self.owed += (now - self._since) / self._jobs
            self._jobs, self._since = self._jobs + jobs, now


def visit(kind, target, fairness):
    fairness.change(+1)
    endings = {"hang": dc.DeadlineError, "crash": (dc.ExecutorCrashError, dc.DeadlineError)}.get(kind, ())
    timeout, leaves = STAY_SECONDS if endings else DEADLINE, time.monotonic() + STAY_SECONDS
    try:
        with contextlib.suppress(endings), dc.distribute(neighbour(kind), target, timeout=timeout) as dataset:
            for number, batch in enumerate(dataset):
                assert batch["id"].tolist() == list(range(number * BATCH, (number + 1) * BATCH))
                if time.monotonic() > leaves:
                    break
    finally:
        fairness.change(-1)


def soak(visits, seed=0):
    """Returns the part of its fair share that the healthy job had, and the workers' footprints."""
    kinds = list(itertools.islice(itertools.cycle(KINDS), visits))
    random.Random(seed).shuffle(kinds)
    with Servers(WORKERS, f"--processes={PROCESSES}") as servers:
        with dc.distribute(healthy(0), servers.target) as dataset:
            list(itertools.islice(dataset, 1000))
        before = settled(servers.workers, lambda found: found["processes"] == 2 * WORKERS)
        with dc.distribute(healthy(ROW_SECONDS), servers.target, timeout=DEADLINE) as dataset:
            batches = iter(dataset)
            got, began = list(itertools.islice(batches, 100)), time.monotonic()
            got += itertools.islice(batches, 300)
            alone, count, fairness = 300 / (time.monotonic() - began), len(got), Fairness()
            with ThreadPoolExecutor(AT_A_TIME) as pool:
                futures = [pool.submit(visit, kind, servers.target, fairness) for kind in kinds]
                while not all(future.done() for future in futures[-AT_A_TIME:]):
                    got.append(next(batches))
                fairness.change(0)
                share = (len(got) - count) / (alone * fairness.owed)
                for future in futures:
                    future.result()
        assert plain(got) == plain(list(itertools.islice(healthy(0), len(got))))
        most = {**before, "bytes": before["bytes"] + WORKERS * SLACK_BYTES}
        after = settled(servers.workers, lambda found: all(found[name] <= most[name] for name in most))
    return share, before, after


if __name__ == "__main__":
    os.environ.setdefault("DATASET_SERVICE_TOKEN", secrets.token_hex(16))
    share, before, after = soak(int(sys.argv[1]))
    print(f"The stream was unchanged, at {share:.0%} of its fair share.\nBefore: {before}\nAfter:  {after}")
    sys.exit(share < 0.8)
