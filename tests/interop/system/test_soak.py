"""A short soak on each protocol."""

import pytest

from tests.reliability.soak import FAULTS, soak


@pytest.mark.parametrize("protocol", ["shm", "tcp", "grpc"])
def test_real_processes_survive_each_kind_of_fault(tmp_path, protocol):
    assert set(soak(protocol, len(FAULTS), tmp_path)) == set(FAULTS)
