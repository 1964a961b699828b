"""Hosts, played by threads, that meet at a dispatcher."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from dataset_client import tpu
from dataset_core.errors import DataServiceError
from dispatcher import DispatchServer
from tests.tpu.helpers import column

CONFIG = tpu.EmbeddingConfig([tpu.TableConfig("item", 13, 3)])


@pytest.fixture
def on_hosts():
    """Runs a function of a HostGroup on hosts with the given indices, and returns what each raised."""
    with DispatchServer() as dispatcher, ThreadPoolExecutor(2) as pool:

        def run(function, indices=(0, 1), size=2, timeout=30):
            groups = [
                tpu.HostGroup(service=dispatcher.target, index=index, size=size, host=host, timeout=timeout)
                for index, host in zip(indices, ["ash", "birch"], strict=False)
            ]
            return [future.exception() for future in [pool.submit(function, group) for group in groups]]

        yield run


def collate(hosts, budget=None):
    return tpu.collate_embedding_memory(tpu.configure_embedding_memory(tpu.plan_embeddings(CONFIG), budget), hosts)


def compile_for(hosts, batch_size, **options):
    return tpu.compile_step(
        lambda batch: batch["x"] + 1, {"x": column((batch_size,), np.int32)}, hosts=hosts, **options
    )


def assert_all(errors, kind, *words):
    for error in errors:
        assert isinstance(error, kind)
        assert all(word in str(error) for word in words), error


def test_a_missing_host(on_hosts):
    assert_all(on_hosts(collate, indices=[0], timeout=0.3), DataServiceError, "ash")


def test_an_index_claimed_twice(on_hosts):
    assert_all(on_hosts(collate, indices=(0, 0)), DataServiceError, "ash", "birch")


def test_one_host_without_room_for_the_tables(on_hosts):
    errors = on_hosts(lambda hosts: collate(hosts, [None, 100][hosts.index]))
    assert_all(errors, tpu.EmbeddingMemoryError, "host 1 (birch) has 100")


def test_one_host_without_room_for_the_step(on_hosts):
    errors = on_hosts(lambda hosts: compile_for(hosts, 4, memory_budget_bytes=[None, 1][hosts.index]))
    assert_all(errors, tpu.CompilationError, "host 1 (birch)")
    assert [(error.result.out_of_memory, error.result.failed_hosts) for error in errors] == [(True, (1,))] * 2


def test_steps_compiled_for_different_shapes(on_hosts):
    errors = on_hosts(lambda hosts: compile_for(hosts, 4 + hosts.index))
    assert_all(errors, tpu.HostMismatchError, "['x'] is int32[4] on host 0 (ash); int32[5] on host 1 (birch)")


def test_a_bad_argument_on_one_host_stops_the_other(on_hosts):
    first, second = on_hosts(lambda hosts: compile_for(hosts, [4, None][hosts.index]))
    assert_all([first], tpu.HostFailedError, "host 1 (birch)", "no fixed batch size")
    assert_all([second], ValueError, "no fixed batch size")
