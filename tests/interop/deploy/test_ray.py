"""The service on a real Ray cluster. Ray listens on every interface, so it gets a namespace with only loopback."""

import sys

import pytest

from benchmarks.harness.isolation import run_isolated


@pytest.mark.timeout(240)
def test_an_epoch_is_whole_while_ray_restarts_a_killed_worker(tmp_path):
    run_isolated([sys.executable, "-m", "tests.interop.deploy.ray_program", tmp_path], timeout=200)
    assert (tmp_path / "finished").exists()
