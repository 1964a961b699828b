"""What a scheduler needs of the commands: probes, an exit when idle, and flags that explain themselves."""

import contextlib
import subprocess
import sys

import pytest

import dataset_client as dc
from dataset_core import health
from dataset_core.net import rpc
from tests.support import DEADLINE, command, ids, side_by_side
from worker import WorkerServer


def run(*arguments):
    return subprocess.run(arguments, capture_output=True, text=True, timeout=DEADLINE)


@contextlib.contextmanager
def running(name, *flags):
    with subprocess.Popen([command(name), *flags], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def test_the_probe_tells_alive_from_ready(cluster):
    worker, credentials = cluster.worker(), rpc.Credentials.of(None, None)
    probe = [sys.executable, "-X", "importtime", "-m", "dataset_core.health", "--ready"]
    for address in (cluster.dispatcher.address, worker.address):
        done = run(*probe, address)
        assert done.returncode == 0 and "pyarrow" not in done.stderr and "numpy" not in done.stderr
    with pytest.raises(dc.AuthenticationError):
        health.check(worker.address, rpc.Credentials.of("wrong", None), ready=False)

    cluster.dispatcher.stop()
    with pytest.raises(dc.UnavailableError, match="lost its dispatcher"):
        while True:
            health.check(worker.address, credentials, ready=True)
    health.check(worker.address, credentials, ready=False)
    done = run(*probe, cluster.dispatcher.address)
    assert done.returncode == 1 and f"no answer from the server at {cluster.dispatcher.address}" in done.stderr


def test_a_dispatcher_exits_when_idle_and_not_while_a_job_is_open():
    with running("dataset-dispatcher", "--port=0", "--exit-when-idle=2") as dispatcher:
        target = dispatcher.stdout.readline().split()[-1]
        with WorkerServer(target, processes=0), dc.distribute(dc.range(100).batch(10), target) as dataset:
            with pytest.raises(subprocess.TimeoutExpired):
                dispatcher.wait(2.5)
            assert ids(dataset) == list(range(100))
        assert dispatcher.wait(DEADLINE) == 0


def test_a_worker_exits_when_idle(cluster):
    done = run(command("dataset-worker"), f"--dispatcher={cluster.target}", "--processes=0", "--exit-when-idle=0.1")
    assert done.returncode == 0 and "Exiting after 0.1 s without work" in done.stderr


def test_each_command_has_help_and_a_version():
    def check(name):
        assert run(command(name), "--version").stdout.startswith(f"{name} 0.")
        assert "DATASET_SERVICE_" in run(command(name), "--help").stdout

    side_by_side(check, ["dataset-client", "dataset-dispatcher", "dataset-worker"])


@pytest.mark.parametrize("flag", ["--exit-when-idle=-1", "--http-port=web", "--log-level=loud"])
def test_a_bad_flag_is_named_with_its_value(flag):
    done = run(command("dataset-dispatcher"), "--port=0", flag)
    name, value = flag.split("=")
    assert done.returncode == 2 and f"{name}: expected" in done.stderr and repr(value) in done.stderr
