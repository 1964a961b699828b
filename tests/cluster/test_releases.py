"""A worker or client of a release that cannot work with the dispatcher is refused when it connects."""

import tomllib

import pytest

import dataset_client as dc
from dataset_core.net.rpc import Credentials
from dataset_core.release import HEADER, RELEASE
from tests.support import ROOT, ids


def state_release(monkeypatch, release):
    stated = () if release is None else ((HEADER, release),)
    monkeypatch.setattr(Credentials, "metadata", property(lambda c: (("authorization", f"Bearer {c.token}"), *stated)))


def test_the_release_is_the_packages():
    assert tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"] == RELEASE


@pytest.mark.parametrize(("release", "named"), [(None, "states no release"), ("9.1.0", "'9.1.0'")])
def test_other_releases_are_refused_by_name(cluster, monkeypatch, release, named):
    state_release(monkeypatch, release)
    for connect in cluster.worker, lambda: cluster.read(dc.range(3)):
        with pytest.raises(dc.ConflictError, match=f"{named}.*{RELEASE}"):
            connect()
    assert not cluster.dispatcher.status().workers


def test_a_release_that_differs_in_its_last_number_is_served(cluster, monkeypatch):
    state_release(monkeypatch, ".".join([*RELEASE.split(".")[:2], "99"]))
    cluster.worker()
    assert ids(cluster.read(dc.range(3))) == [0, 1, 2]
