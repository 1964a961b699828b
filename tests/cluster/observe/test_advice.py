"""The verdict and the recommended number of workers, from made-up measurements."""

import pytest

from dispatcher.observe.advice import MOST_WAIT, Capacity, Tally, diagnose, recommend

COST = 0.01  # executor seconds for a row


def run(appetite, executors, trainers=1, seconds=10.0):
    """What is measured when each trainer could take `appetite` rows a second."""
    rows = round(seconds * min(trainers * appetite, executors / COST))
    stages = {"read": 0.1 * rows * COST, "map(slow)": 0.9 * rows * COST}
    tally = Tally(rows, 8 * rows, trainers * seconds - rows / appetite, trainers * seconds, rows, stages)
    return tally, rows * COST / executors / seconds


def judge(appetite, workers, size=1, trainers=1):
    tally, busy = run(appetite, workers * size, trainers)
    capacity = Capacity(workers, workers * size, busy)
    diagnosis = diagnose(tally, tally, trainers, capacity, 0)
    return diagnosis, *recommend([diagnosis], capacity, False)


def test_a_starved_trainer_gets_the_stage_and_a_number():
    diagnosis, count, verdict = judge(320, workers=1)
    assert (count, verdict) == (4, "input-bound: add 3 workers")
    assert diagnosis.slowest_stage == "map(slow)"
    assert diagnosis.verdict == (
        "input-bound: add 3 workers; trainers wait 69% of the time; the slowest stage is map(slow) (90%)"
    )


@pytest.mark.parametrize("trainers", [1, 3])
@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("workers", [2, 7, 40])
@pytest.mark.parametrize("appetite", [10, 130, 500])
def test_following_the_advice_ends_the_wait_and_then_the_advice_stands(appetite, workers, size, trainers):
    _, count, _ = judge(appetite, workers, size, trainers)
    assert run(appetite, count * size, trainers)[0].wait_share < MOST_WAIT
    diagnosis, again, _ = judge(appetite, count, size, trainers)
    assert (diagnosis.bound, again) == ("trainer", count)
    assert (count - 1) * size / COST < 1.25 * appetite * trainers


def test_a_slow_trainer_needs_fewer():
    assert judge(120, workers=8)[1:] == (2, "trainer-bound: remove 6 workers")


def test_a_loop_that_does_nothing_gets_a_bounded_answer():
    diagnosis, count, _ = judge(1e12, workers=2)
    assert count == 20
    assert "add at least 18 workers" in diagnosis.verdict


def test_waiting_beside_idle_executors_asks_for_no_more():
    tally, capacity = run(1000, executors=1)[0], Capacity(8, 8, 1 / 8)
    diagnosis = diagnose(tally, tally, 1, capacity, 0)
    assert recommend([diagnosis], capacity, False) == (8, "delivery-bound: more workers will not help")


def test_blocks_longer_than_the_window_are_judged_by_the_whole_job():
    blocked = Tally(wait_seconds=10, seconds=10)
    diagnosis = diagnose(blocked, run(320, 1)[0], 1, Capacity(1, 1, 1), 0)
    assert (diagnosis.needed_executors, diagnosis.slowest_stage) == (pytest.approx(4), "map(slow)")


def test_the_last_estimate_stands_while_there_is_little_to_judge_by():
    whole, capacity = run(320, 1)[0], Capacity(2, 2, 1)
    assert recommend([diagnose(Tally(), whole, 1, capacity, 4)], capacity, False) == (4, "measuring")
    new = diagnose(Tally(), Tally(), 1, capacity, 0)
    assert recommend([new, new, new], capacity, False) == (2, "measuring")


def test_jobs_add_up_and_idle_ones_need_nothing():
    tally, capacity = run(200, 10)[0], Capacity(10, 10, 0.4)
    busy, idle = (diagnose(tally, tally, streams, capacity, 0) for streams in (1, 0))
    assert recommend([busy, busy, idle], capacity, False)[0] == 5
    assert recommend([idle], capacity, False) == (1, "idle: no epoch is being read")
    assert recommend([], capacity, False)[0] == 0


def test_an_empty_cluster_asks_for_a_worker_only_when_there_is_work():
    assert recommend([], Capacity(), True) == (1, "no workers: start one with dataset-worker")
    assert recommend([], Capacity(), False)[0] == 0
