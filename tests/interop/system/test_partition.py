"""A real network partition, between namespaces that the test makes. It needs Linux, `unshare` and `ip`."""

import contextlib
import itertools
import subprocess
import sys

import numpy as np
import pytest

import dataset_client as dc
from dispatcher import DispatchServer
from tests.support import ROOT, command, plain
from worker import WorkerServer


@pytest.mark.parametrize("protocol", ["tcp", "grpc"])
def test_a_partitioned_worker_is_dropped_and_comes_back(protocol):
    inside = ["unshare", "--net", "--map-root-user", sys.executable, "-m", __name__, protocol]
    assert subprocess.run(inside, cwd=ROOT, timeout=100).returncode == 0


def ip(line, *prefix):
    subprocess.run([*prefix, "ip", *line.split()], check=True)


def partition(protocol):
    """Runs in a new namespace, and puts one worker in another."""
    pipeline = dc.range(20_000).map(lambda row: {**row, "u": np.random.rand(8)}).shuffle().repeat().batch(100)
    hold = ["unshare", "--net", "sh", "-c", "echo; read _"]
    with contextlib.ExitStack() as stack:
        far = stack.enter_context(subprocess.Popen(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        far.stdout.readline()
        there = ["nsenter", f"--net=/proc/{far.pid}/ns/net"]
        for line in ("link set lo up", f"link add near type veth peer name far netns {far.pid}"):
            ip(line)
        for name, number, prefix in (("near", 1, []), ("far", 2, there)):
            ip(f"address add 10.9.0.{number}/24 dev {name}", *prefix)
            ip(f"link set {name} up", *prefix)
        dispatcher = stack.enter_context(DispatchServer(host="10.9.0.1", plaintext=True, worker_timeout=3))
        stack.enter_context(WorkerServer(dispatcher.target, processes=1))
        flags = [f"--dispatcher={dispatcher.address}", "--host=0.0.0.0", "--plaintext", "--processes=1"]
        worker = stack.enter_context(subprocess.Popen([*there, command("dataset-worker"), *flags]))
        stack.callback(worker.kill)
        dispatcher.wait_for(lambda status: len(status.workers) == 2)
        dataset = stack.enter_context(dc.distribute(pipeline, dispatcher.target, data_transfer_protocol=protocol))
        pairs = zip(dataset, pipeline, strict=True)
        # With a wrong hardware address, packets vanish and neither side is told.
        for change, workers in [(None, 2), ("replace 10.9.0.2 lladdr 02:00:00:00:00:99", 1), ("delete 10.9.0.2", 2)]:
            if change:
                ip(f"neighbour {change} dev near")
            assert all(plain(got) == plain(expected) for got, expected in itertools.islice(pairs, 300))
            dispatcher.wait_for(lambda status, workers=workers: len(status.workers) == workers)
        while len(dataset.stats()["protocols"]) < 2:  # until it has read from the worker that came back
            assert all(plain(got) == plain(expected) for got, expected in itertools.islice(pairs, 300))


if __name__ == "__main__":
    partition(sys.argv[1])
