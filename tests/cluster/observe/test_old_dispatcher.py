"""A dispatcher from before 0.3 refuses nobody, so workers and clients refuse it."""

import contextlib

import pytest

import dataset_client as dc
from dataset_core import release
from tests.support import Cluster


def test_neither_a_worker_nor_a_client_joins_it(monkeypatch):
    with monkeypatch.context() as before:
        before.setattr(release, "HEADER", "unheard-of")
        cluster = Cluster()
    with contextlib.closing(cluster):
        for connect in cluster.worker, lambda: cluster.read(dc.range(3)):
            with pytest.raises(dc.ConflictError, match=f"the dispatcher at .* states no release.*{release.RELEASE}"):
                connect()
        assert not cluster.dispatcher.status().workers
