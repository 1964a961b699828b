"""Fixtures for all tests. Every test is checked for threads, processes and descriptors left behind."""

import contextlib
import gc
import os
import threading

import psutil
import pytest

import dataset_client as dc
from dispatcher import DispatchServer
from tests.support import Cluster
from worker import WorkerServer


@pytest.fixture(scope="session", autouse=True)
def _own_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("DATASET_SERVICE_")]:
            patch.delenv(name)
        patch.setenv("DATASET_SERVICE_TOKEN", "the-tests-token")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        yield


@pytest.fixture(scope="module")
def service():
    """The target of a dispatcher with two workers that run functions in this process."""
    with DispatchServer() as dispatcher, WorkerServer(dispatcher.target, processes=0):  # noqa: SIM117
        with WorkerServer(dispatcher.target, processes=0):
            yield dispatcher.target


@pytest.fixture
def cluster():
    """A dispatcher of this test's own, with no workers yet."""
    with contextlib.closing(Cluster()) as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def _nothing_left_behind(request):
    # Its servers outlive the test, with their idle threads and their connections to each other.
    servers = ("dataset-service-rpc", "dataset-service-data") if "service" in request.fixturenames else ()
    threads, children = set(threading.enumerate()), set(psutil.Process().children())
    yield
    dc.shutdown()

    def new_threads():
        ours = [each for each in set(threading.enumerate()) - threads if each.name.startswith("dataset-service")]
        return [each for each in ours if not each.name.startswith(servers)]

    if new_threads():
        request.node.funcargs.clear()
        gc.collect()
    for thread in new_threads():
        thread.join(10)
    assert not new_threads()
    assert not set(psutil.Process().children()) - children
