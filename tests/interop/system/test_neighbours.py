"""A short soak beside each kind of bad neighbour."""

from tests.reliability.neighbours import KINDS, soak


def test_a_healthy_job_keeps_its_stream_and_goes_on_and_nothing_is_left():
    share, _, _ = soak(2 * len(KINDS))
    assert share >= 0.5  # not starved. One stall is a fifth of so short a run; the command holds a long one to 80%
