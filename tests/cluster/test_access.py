"""The token, TLS, limits and malformed input, on the test's own servers."""

import contextlib
import datetime
import ipaddress
import logging
import random
import socket
import stat

import grpc
import numpy as np
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

import dataset_client as dc
from dataset_core import limits
from dataset_core.net import addresses
from dataset_core.net.rpc import Credentials
from dataset_core.net.security import resolve_token
from dataset_core.protos import service_pb2 as pb
from dataset_core.transfer import frames
from dataset_core.transfer.transports import GrpcTransport, ShmTransport, TcpTransport
from dispatcher import DispatchServer
from tests.support import DEADLINE, Cluster, ids
from worker import WorkerServer

TOKEN = "the-tests-token"


def info_of(cluster):
    return cluster.dispatcher.status().workers[0].info


def connect(info, protocol):
    if protocol == "tcp":
        return socket.create_connection(addresses.split(info.tcp_address), DEADLINE)
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(DEADLINE)
    connection.connect("\0" + info.shm_address)
    return connection


@pytest.mark.parametrize("metadata", [(), [("authorization", "Bearer wrong")], [("authorization", TOKEN)]], ids=str)
def test_every_call_needs_the_token(cluster, metadata):
    servers = {"Dispatcher": cluster.dispatcher.address, "Worker": cluster.worker().address}
    for name, address in servers.items():
        service = pb.DESCRIPTOR.services_by_name[name]
        methods = [f"/{service.full_name}/{method.name}" for method in service.methods]
        with grpc.insecure_channel(address) as channel:
            for method in [*methods, "/grpc.health.v1.Health/Check", "/grpc.health.v1.Health/Watch"]:
                with pytest.raises(grpc.RpcError) as caught:
                    list(channel.stream_stream(method)(iter([b""]), metadata=metadata))
                assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED


@pytest.mark.parametrize("token", ["", "wrong", TOKEN[:-1]])
def test_every_data_connection_needs_the_token(cluster, token):
    cluster.worker()
    info, wrong = info_of(cluster), Credentials(token, None)
    with pytest.raises(dc.AuthenticationError):
        ShmTransport(info.shm_address, token, [])
    with pytest.raises(dc.AuthenticationError):
        TcpTransport(info.tcp_address, wrong, "")
    with contextlib.closing(GrpcTransport(info.address, wrong, "")) as transport, pytest.raises(dc.AuthenticationError):
        transport.send([(1, range(1))])
        transport.receive([(1, range(1))])


def test_a_wrong_token_runs_no_code_and_no_token_is_shown(cluster, caplog):
    caplog.set_level(logging.DEBUG)
    cluster.worker()
    calls = []
    with pytest.raises(dc.AuthenticationError, match="DATASET_SERVICE_TOKEN") as client:
        cluster.read(dc.range(3).map(calls.append), token="a-wrong-secret")
    with pytest.raises(dc.AuthenticationError) as worker:
        cluster.worker(token="a-wrong-secret")
    dataset = cluster.read(dc.range(3))
    assert (ids(dataset), calls) == ([0, 1, 2], [])
    shown = f"{[caplog.text, client.value, worker.value, dataset, Credentials.of(None, None), info_of(cluster)]}"
    assert TOKEN not in shown and "a-wrong-secret" not in shown


def test_the_default_token_is_made_once_for_the_user_alone(monkeypatch, tmp_path):
    monkeypatch.delenv("DATASET_SERVICE_TOKEN")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    assert resolve_token(None) == resolve_token(None)
    (file,) = (tmp_path / "dataset-service").iterdir()
    assert (stat.S_IMODE(file.stat().st_mode), len(file.read_text()) > 40) == (0o600, True)


def test_beyond_loopback_needs_tls_or_consent(cluster):
    for start in (lambda: DispatchServer(host="0.0.0.0"), lambda: WorkerServer(cluster.target, host="0.0.0.0")):
        with pytest.raises(ValueError, match="--plaintext"):
            start()


@pytest.mark.parametrize("protocol", ["tcp", "shm"])
def test_malformed_frames_neither_crash_nor_hang_a_worker(cluster, protocol):
    worker = cluster.worker()
    batches = iter(cluster.read(dc.range(10**7).batch(1000)))
    head = next(batches)
    cluster.until(lambda status: status.workers[0].stored_bytes)
    info, rng, ticket = info_of(cluster), random.Random(0), max(worker._store._blocks)
    pieces = [{"start": -1, "stop": 2}, {"start": 5, "stop": 2}, {"stop": 2**40}, {"rows": b"odd"}]
    pieces += [{"rows": np.int32([row]).tobytes()} for row in (-1, 2**31 - 1)]
    requests = [pb.FetchRequest(pieces=[pb.Piece(ticket=ticket, **piece)]) for piece in pieces]
    bodies = [each.SerializeToString() for each in [*requests, pb.FetchRequest(compression="rar")]]
    bodies += [rng.randbytes(rng.randrange(1, 200)) for _ in range(20)]
    junk = [
        b"",
        b"\x01",
        b"\xff\xff\xff\xff",
        b"\x10\0\0\0short",
        *(len(body).to_bytes(4, "little") + body for body in bodies),
    ]
    with connect(info, protocol):  # and one that never says anything
        for data in junk:
            for greeted in (False, True):
                with connect(info, protocol) as connection, contextlib.suppress(ConnectionError):
                    if greeted:
                        frames.send(connection, pb.Greeting(token=TOKEN))
                    connection.sendall(data)
                    with contextlib.suppress(OSError):
                        connection.shutdown(socket.SHUT_WR)
                    while connection.recv(1 << 16):
                        pass
        assert ids([head, next(batches)]) == list(range(2000))
        assert ids(cluster.read(dc.range(3), data_transfer_protocol=protocol)) == [0, 1, 2]


def test_limits_are_named(cluster, monkeypatch):
    cluster.worker()
    monkeypatch.setattr(limits, "PLAN_BYTES", 100_000)
    monkeypatch.setattr(limits, "ROW_BYTES", 1000)
    monkeypatch.setattr(limits, "OPEN_JOBS", 2)
    with pytest.raises(dc.LimitError, match="limit on a plan is 100,000"):
        cluster.read(dc.from_numpy(np.zeros(100_000)))
    with pytest.raises(dc.LimitError, match="limit on a row is 1,000"):
        cluster.read(dc.range(3).map(lambda row: {"x": bytes(2000)}))
    first, _ = cluster.read(dc.range(3)), cluster.read(dc.range(3))
    with pytest.raises(dc.LimitError, match="2 open jobs"):
        cluster.read(dc.range(3))
    first.close()
    assert ids(cluster.read(dc.range(3))) == [0, 1, 2]


def certify(folder, name):
    """A self-signed certificate for the loopback address, as TLS(ca, cert, key)."""
    key, subject = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string(f"CN={name}")
    now = datetime.datetime.now(datetime.UTC)
    names = [x509.IPAddress(ipaddress.ip_address("127.0.0.1")), x509.DNSName("data.test")]
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), 1, now - (day := datetime.timedelta(1)), now + day)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=True)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    (folder / f"{name}.crt").write_bytes(certificate.public_bytes(pem))
    (folder / f"{name}.key").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return folder / f"{name}.crt", folder / f"{name}.crt", folder / f"{name}.key"


@pytest.mark.parametrize("mutual", [False, True])
def test_tls_leaves_no_plaintext_path(tmp_path, mutual):
    files, stranger = certify(tmp_path, "cluster"), certify(tmp_path, "stranger")
    tls = dc.TLS(*files, mutual=mutual)
    good = dc.TLS(*files, server_name="data.test") if mutual else dc.TLS(files[0])
    refused = [None, dc.TLS(stranger[0]), *([dc.TLS(files[0]), dc.TLS(files[0], *stranger[1:])] if mutual else [])]
    with contextlib.closing(Cluster(tls=tls)) as cluster:
        cluster.worker(tls=tls)
        info = info_of(cluster)
        assert not info.shm_address
        for protocol in (None, "tcp", "grpc"):
            dataset = cluster.read(dc.range(10**5).batch(10**4), tls=good, data_transfer_protocol=protocol)
            assert ids(dataset) == list(range(10**5))
        with pytest.raises(dc.ConflictError, match="TLS"):
            cluster.read(dc.range(3), tls=good, data_transfer_protocol="shm")
        for other in refused:
            with pytest.raises(dc.UnavailableError):
                cluster.read(dc.range(3), tls=other, connect_timeout=0.1)
            with pytest.raises(OSError):
                TcpTransport(info.tcp_address, Credentials(TOKEN, other), "")
            with contextlib.closing(GrpcTransport(info.address, Credentials(TOKEN, other), "")) as transport:
                transport.send([(1, range(1))])
                with pytest.raises(OSError):
                    transport.receive([(1, range(1))])
