"""Short runs of the simulation and the soak."""

import pytest

from tests.reliability.simulation import simulate
from tests.reliability.soak import FAULTS, soak


def test_simulated_schedules_keep_the_guarantees():
    simulate(range(150))


@pytest.mark.parametrize("protocol", ["shm", "tcp", "grpc"])
def test_real_processes_survive_each_kind_of_fault(tmp_path, protocol):
    assert set(soak(protocol, len(FAULTS), tmp_path)) == set(FAULTS)
