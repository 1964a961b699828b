"""Two real `jax.distributed` processes with two devices each, over loopback, against one process."""

import os
import pickle
import re
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

from dataset_client.tpu import configure_embeddings
from dispatcher import DispatchServer
from tests.tpu import recommender
from tests.tpu.helpers import whole


@pytest.fixture(scope="module")
def coordinator():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


@pytest.fixture(scope="module")
def hosts(coordinator, tmp_path_factory):
    """What each process of `host_program` saw."""
    folder = tmp_path_factory.mktemp("hosts")
    outputs = [folder / f"{index}.pickle" for index in range(2)]
    with ExitStack() as stack:
        dispatcher = stack.enter_context(DispatchServer())
        environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        environment |= {"JAX_PLATFORMS": "cpu", "DATASET_SERVICE_ADDRESS": dispatcher.target}
        processes = []
        for index, output in enumerate(outputs):
            command = [sys.executable, "-m", "tests.tpu.host_program", coordinator, str(index), output]
            process = stack.enter_context(subprocess.Popen(command, env=environment, cwd=Path(__file__).parents[2]))
            stack.callback(process.kill)
            processes.append(process)
        assert [process.wait(timeout=100) for process in processes] == [0, 0]
    return [pickle.loads(output.read_bytes()) for output in outputs]


def test_pieces_of_all_hosts_make_one_array(hosts):
    for host in hosts:
        np.testing.assert_array_equal(host["gathered"], np.arange(16))


def test_network_configs(hosts, coordinator):
    assert [host["network"] for host in hosts] == [(0, coordinator), (1, coordinator)]


def test_training_matches_one_process_and_resumes_on_one(hosts):
    alone = configure_embeddings(recommender.CONFIG)
    losses = recommender.train(alone, 4)
    assert losses[-1] < losses[0]
    resumed = configure_embeddings(recommender.CONFIG)
    resumed.load([host["shard"] for host in hosts], table_name="item", step=4)
    np.testing.assert_allclose(whole(resumed, "item"), whole(alone, "item"), atol=1e-6)
    later = recommender.train(resumed, 2)
    for host in hosts:
        np.testing.assert_allclose(host["losses"] + host["later losses"], losses + later, atol=1e-6)


@pytest.mark.parametrize(
    ("case", "on_first", "on_second"),
    [
        ("no global shape", "ValueError: .*global_shape", None),
        ("short pieces", "no failure", r"ValueError: .*host 1 .*\(12,\), not global_shape=\(16,\)"),
        ("other config", "HostMismatchError: .*seed is 0 on host 0 .*; 1 on host 1", None),
        ("failed compile", "CompilationError: .*on host 1 .*KeyError: 'typo'", None),
        ("bad id", "HostFailedError: .*host 1 .*'item' has the id 13", "ValueError: .*'item' has the id 13"),
        ("other batch size", "HostMismatchError: .* 1 on host 0 .*; 2 on host 1", None),
        ("other retrieve", "HostMismatchError: .*num_shards is 2 on host 0 .*; 3 on host 1", None),
    ],
)
def test_failures_name_the_host(hosts, case, on_first, on_second):
    assert re.match(on_first, hosts[0][case])
    assert re.match(on_second or on_first, hosts[1][case])
