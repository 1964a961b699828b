"""Reads from real server processes while they are killed, frozen, drained and replaced at random.

python -m tests.reliability.soak 200        # faults, on each protocol
"""

import collections
import contextlib
import gc
import itertools
import os
import random
import secrets
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil

import dataset_client as dc
from tests.support import DEADLINE, command, plain, write_ids

FAULTS = ["kill", "freeze", "drain", "join", "kill an executor", "restart the dispatcher"]


class Servers:
    def __init__(self, rng, work_dir):
        self.rng, self.work_dir = rng, work_dir
        self.started, self.workers, self.frozen = [], [], []
        self.port = 0
        self.start_dispatcher()
        self.join(), self.join()

    def start(self, name, *flags):
        line = [command(name), "--log-level=error", *flags]
        self.started.append(subprocess.Popen(line, stdout=subprocess.PIPE, text=True))
        return self.started[-1]

    def start_dispatcher(self):
        flags = [
            f"--port={self.port}",
            "--worker-timeout=1.5",
            *([f"--work-dir={self.work_dir}"] if self.work_dir else []),
        ]
        self.dispatcher = self.start("dataset-dispatcher", *flags)
        self.target = self.dispatcher.stdout.readline().split()[-1]
        self.port = int(self.target.rpartition(":")[2])

    def join(self):
        flags = [f"--dispatcher={self.target}", "--processes=1", "--connect-timeout=60", "--drain-seconds=2"]
        flags += ["--store-bytes=300000"] * (self.rng.random() < 0.3)  # half a window
        self.workers.append(self.start("dataset-worker", *flags))

    def inflict(self, fault):
        if len(self.frozen) > 1 or (self.frozen and self.rng.random() < 0.3):
            self.workers.append(self.frozen.pop(0))
            self.workers[-1].send_signal(signal.SIGCONT)
        victim = self.rng.choice(self.workers)
        if fault == "restart the dispatcher":
            self.dispatcher.kill(), self.dispatcher.wait()
            self.start_dispatcher()
        elif fault == "kill an executor":
            for executor in psutil.Process(victim.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    executor.kill()
        elif fault == "join" and len(self.workers) < 4:
            self.join()
        else:
            self.workers.remove(victim)
            self.frozen += [victim] * (fault == "freeze")
            victim.send_signal({"freeze": signal.SIGSTOP, "drain": signal.SIGTERM}.get(fault, signal.SIGKILL))
        if len(self.workers) < 2:
            self.join()

    def close(self):
        executors = [
            child
            for each in self.started
            if each.poll() is None
            for child in psutil.Process(each.pid).children(recursive=True)
        ]
        for process in self.started:
            with process:
                process.kill()
        psutil.wait_procs(executors, DEADLINE)


def traces():
    """Descriptors and shared memory in this process, and any process that has this run's token."""
    process = psutil.Process()
    stores = [each for each in process.memory_maps() if "dataset-service-store" in each.path]
    return process.num_fds(), stores, set(os.listdir("/dev/shm"))


def survivors(token):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            found += [process] * (
                process.environ().get("DATASET_SERVICE_TOKEN") == token and process.pid != os.getpid()
            )
    return psutil.wait_procs(found, DEADLINE)[1]


def soak(protocol, faults, folder, seed=0):
    """Returns how many faults of each kind the run went through."""
    rng, token, usual = (
        random.Random(f"{protocol} {seed}"),
        secrets.token_hex(),
        os.environ.get("DATASET_SERVICE_TOKEN"),
    )
    source = dc.read_parquet(write_ids(folder / "data", [1500, 700, 1800], 500)).filter(lambda row: row["id"] % 7)
    noisy = source.map(lambda row: {**row, "noise": np.random.rand(64), "tail": np.arange(row["id"] % 5)})
    # Three levels: reading, the functions before the shuffle, and the one of each batch.
    shuffled = noisy.map_batches(lambda batch: batch).shuffle(window_rows=1000).repeat().batch(50)
    pipeline = shuffled.map(lambda batch, rng: {**batch, "draw": rng.random(3)})
    schedule = rng.sample(FAULTS * -(-faults // len(FAULTS)), faults)
    os.environ["DATASET_SERVICE_TOKEN"] = token
    try:
        dc.distribute(dc.range(1)).close()  # gRPC opens some descriptors once, and keeps them
        dc.shutdown()
        before = traces()
        with contextlib.closing(Servers(rng, folder / "state" if protocol != "tcp" else None)) as servers:  # noqa: SIM117
            with dc.distribute(pipeline, servers.target, data_transfer_protocol=protocol, timeout=DEADLINE) as dataset:
                pairs = zip(dataset, pipeline, strict=True)
                for fault in [*schedule, None]:
                    for got, expected in itertools.islice(pairs, rng.randint(30, 90)):
                        assert plain(got) == plain(expected)
                    if fault:
                        servers.inflict(fault)
    finally:
        os.environ["DATASET_SERVICE_TOKEN"] = usual or ""
    del dataset, pairs
    gc.collect()
    assert not survivors(token)
    after = traces()
    assert after[0] <= before[0] and after[1:] == before[1:], (before, after)
    return collections.Counter(schedule)


if __name__ == "__main__":
    for name in sys.argv[2:] or ("shm", "tcp", "grpc"):
        with tempfile.TemporaryDirectory() as scratch:
            print(name, dict(soak(name, int(sys.argv[1]), Path(scratch))), flush=True)
