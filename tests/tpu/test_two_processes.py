"""Two real `jax.distributed` processes with two devices each, over loopback, against one process."""

import pickle
import re

import numpy as np
import pytest

from dataset_client.tpu import configure_embeddings
from tests.tpu import host_program, ranks, recommender
from tests.tpu.helpers import whole


@pytest.fixture(scope="module")
def coordinator():
    return ranks.free_address()


@pytest.fixture(scope="module")
def hosts(coordinator, tmp_path_factory):
    """What each process of `host_program` saw."""
    folder = tmp_path_factory.mktemp("hosts")
    outputs = [folder / f"{index}.pickle" for index in range(2)]
    ranks.run([["-m", host_program.__name__, coordinator, index, output] for index, output in enumerate(outputs)])
    return [pickle.loads(output.read_bytes()) for output in outputs]


def test_hosts_share_one_local_cluster(hosts):
    assert hosts[0]["service"] == hosts[1]["service"] == hosts[1]["service again"]


@pytest.mark.parametrize(
    ("layout", "consumers", "order"),
    [
        ("split", [(0, 2), (1, 2)], [0, 1, 2, 3]),
        ("reversed", [(1, 2), (0, 2)], [0, 1, 2, 3]),
        ("shared", [(0, 1), (0, 1)], [0, 1, 2, 3]),
        ("interleaved", [(0, 2), (1, 2)], [0, 2, 1, 3]),
    ],
)
def test_feeds_of_all_hosts_make_the_global_batches(hosts, layout, consumers, order):
    assert [host[layout]["consumer"] for host in hosts] == consumers
    assert hosts[0][layout]["states"] == hosts[1][layout]["states"]
    expected = list(host_program.ROWS.batch(8, "pad"))
    for host in hosts:
        assert len(host[layout]["batches"]) == len(expected)
        for batch, rows in zip(host[layout]["batches"], expected, strict=True):
            for name, values in rows.items():
                np.testing.assert_array_equal(batch[name], values.reshape(4, 2)[order].ravel())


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
        ("private dataset", "ValueError: .*host 0 consumer 0 of 2", "ValueError: .*host 1 consumer 1 of 2"),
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
