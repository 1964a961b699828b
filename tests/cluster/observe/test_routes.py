"""What a connection trusts, and what is said when it is not the fastest."""

import contextlib
import logging
import shutil
import socket
import subprocess

import pytest

import dataset_client as dc
from dataset_core.protos import service_pb2 as pb
from dataset_core.transfer.routes import Routes
from tests.cluster.test_access import certify
from tests.support import Cluster, ids


def warnings(caplog):
    return [each.message for each in caplog.records if each.levelno >= logging.WARNING and "slower" in each.message]


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "SSL_CERT_DIR"])
def test_without_ca_every_protocol_trusts_the_systems_authorities(tmp_path, monkeypatch, variable):
    files, stranger = certify(tmp_path, "cluster"), certify(tmp_path, "stranger")
    monkeypatch.setenv("SSL_CERT_FILE", str(stranger[0]))
    with contextlib.closing(Cluster(tls=dc.TLS(*files))) as cluster:
        cluster.worker(tls=dc.TLS(*files))
        with pytest.raises(dc.UnavailableError):
            cluster.read(dc.range(3), tls=dc.TLS(), connect_timeout=0.1)
        if variable == "SSL_CERT_DIR":
            if not shutil.which("openssl"):
                pytest.skip("it takes openssl to name a certificate for a folder")
            name = subprocess.check_output(["openssl", "x509", "-hash", "-noout", "-in", files[0]], text=True)
            shutil.copy(files[0], tmp_path / f"{name.strip()}.0")
        monkeypatch.setenv(variable, str(tmp_path if variable == "SSL_CERT_DIR" else files[0]))
        for protocol in ("tcp", "grpc"):
            assert ids(cluster.read(dc.range(3), tls=dc.TLS(), data_transfer_protocol=protocol)) == [0, 1, 2]


def test_a_fall_back_is_logged_once_with_its_causes(cluster, monkeypatch, caplog):
    cluster.workers(2)
    update = Routes.update
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))

        def blocked(info):
            info = pb.WorkerInfo.FromString(info.SerializeToString())
            info.shm_address, info.tcp_address = f"{info.shm_address}-gone", f"127.0.0.1:{closed.getsockname()[1]}"
            return info

        monkeypatch.setattr(Routes, "update", lambda self, all: update(self, {id: blocked(all[id]) for id in all}))
        assert sum(len(batch["id"]) for batch in cluster.read(dc.range(10**6).batch(1000))) == 10**6
    (message,) = warnings(caplog)
    assert "over grpc" in message and "shm failed" in message and "tcp failed" in message


def test_a_worker_that_dies_is_no_fall_back(cluster, caplog):
    dying = cluster.worker()
    batches = iter(cluster.read(dc.range(10**7).batch(10**5)))
    next(batches)
    cluster.worker()
    dying.kill()
    assert len(list(batches)) == 99 and not warnings(caplog)
