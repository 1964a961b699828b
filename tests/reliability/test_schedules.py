"""A short run of the simulation."""

from tests.reliability.simulation import simulate


def test_simulated_schedules_keep_the_guarantees():
    simulate(range(150))
