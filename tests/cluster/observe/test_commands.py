"""What a scheduler needs of the commands: probes, an exit when idle, and flags that explain themselves."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

import dataset_client as dc
from dataset_core import health
from dataset_core.net import rpc
from tests.support import DEADLINE, command, side_by_side


def run(*arguments):
    return subprocess.run(arguments, capture_output=True, text=True, timeout=DEADLINE)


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


def test_servers_are_not_idle_while_a_trainer_is_slow(cluster):
    worker = cluster.worker()
    dataset = cluster.read(dc.range(2**20).repeat().batch(10))
    batches = iter(dataset)
    next(batches)
    with ThreadPoolExecutor(2) as pool:
        joins = [pool.submit(server.join, idle_seconds=0.3) for server in (cluster.dispatcher, worker)]
        done, _ = wait(joins, timeout=1)
        dataset.close()
        assert not done
        assert [join.result(DEADLINE) for join in joins] == [None, None]


def test_the_commands_exit_when_idle(cluster):
    commands = [
        [command("dataset-dispatcher"), "--port=0"],
        [command("dataset-worker"), f"--dispatcher={cluster.target}", "--processes=0"],
    ]
    for done in side_by_side(lambda words: run(*words, "--exit-when-idle=0.1"), commands):
        assert done.returncode == 0 and "Exiting after 0.1 s without" in done.stderr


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


def test_no_link_is_printed_to_a_dashboard_that_is_not_served(cluster):
    done = run(command("dataset-client"), "dashboard", f"--dispatcher={cluster.target}")
    assert (done.returncode, done.stdout) == (1, "") and "serves no dashboard" in done.stderr
