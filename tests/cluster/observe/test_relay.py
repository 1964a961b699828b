"""The dispatcher as the last resort of a client that can reach no worker."""

import contextlib
import socket

import grpc
import pytest

import dataset_client as dc
from dataset_core.net import rpc
from dataset_core.protos import service_pb2 as pb
from dataset_core.protos.service_pb2_grpc import DispatcherStub
from dataset_core.transfer.routes import Routes
from tests.cluster.test_access import certify
from tests.support import Cluster, ids

PIPELINE = dc.range(300_000).shuffle(seed=1).batch(1000)


@pytest.fixture
def hidden(monkeypatch):
    """The addresses of workers that this process's datasets see at a port that refuses connections."""
    addresses, update = set(), Routes.update
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        nowhere = f"127.0.0.1:{closed.getsockname()[1]}"

        def disguise(info):
            return pb.WorkerInfo(id=info.id, address=nowhere, tcp_address=nowhere, grpc=True)

        def misled(routes, workers):
            update(routes, {id: disguise(w) if w.address in addresses else w for id, w in workers.items()})

        monkeypatch.setattr(Routes, "update", misled)
        yield addresses


@pytest.mark.parametrize("compression", [None, "lz4"])
def test_a_client_that_reaches_no_worker_gets_the_same_rows(cluster, hidden, compression):
    hidden.update(worker.address for worker in cluster.workers(2))
    dataset = cluster.read(PIPELINE, compression=compression)
    assert ids(dataset) == ids(PIPELINE)
    assert set(dataset.stats()["protocols"].values()) == {"relay"}


@pytest.mark.parametrize("protocols", [("shm",), ("tcp",), ("grpc",)])
def test_blocks_move_to_a_worker_that_can_be_reached(cluster, hidden, protocols):
    hidden.add(cluster.worker().address)
    cluster.worker(protocols=protocols)
    dataset = cluster.read(dc.range(3_000_000).batch(1000))
    assert sum(len(batch["id"]) for batch in dataset) == 3_000_000
    assert "relay" not in dataset.stats()["protocols"].values()
    assert protocols[0] in dataset.stats()["protocols"].values()


def test_the_relay_is_given_up_when_a_reachable_worker_joins(cluster, hidden):
    hidden.add(cluster.worker().address)
    dataset = cluster.read(dc.range(2**18).repeat().batch(2**18))
    batches = iter(dataset)
    next(batches)
    assert set(dataset.stats()["protocols"].values()) == {"relay"}
    direct = cluster.worker().address
    for batch in batches:
        assert batch["id"][-1] == 2**18 - 1
        if direct in (protocols := dataset.stats()["protocols"]) and "relay" not in protocols.values():
            break


def test_it_works_under_mutual_tls(hidden, tmp_path):
    tls = dc.TLS(*certify(tmp_path, "cluster"), mutual=True)
    with contextlib.closing(Cluster(tls=tls)) as cluster:
        hidden.add(cluster.worker(tls=tls).address)
        dataset = cluster.read(dc.range(1000).batch(100), tls=tls)
        assert ids(dataset) == list(range(1000))
        assert set(dataset.stats()["protocols"].values()) == {"relay"}


def test_a_named_protocol_never_falls_back(cluster, hidden):
    hidden.add(cluster.worker().address)
    with pytest.raises(dc.DeadlineError, match="worker"):
        list(cluster.read(PIPELINE, data_transfer_protocol="tcp", timeout=1))


def test_only_registered_workers_are_relayed_to_and_only_with_the_token(cluster):
    credentials = rpc.Credentials.of(None, None)
    request = pb.RelayRequest(worker=cluster.worker().address)  # an address, where its id belongs
    with contextlib.closing(credentials.channel(cluster.dispatcher.address)) as channel:
        with pytest.raises(grpc.RpcError, match="has left"):
            list(DispatcherStub(channel).Relay(request, metadata=credentials.metadata))
        with pytest.raises(grpc.RpcError, match="token"):
            list(DispatcherStub(channel).Relay(request))
