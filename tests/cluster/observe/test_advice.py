"""The verdict and the recommended number of workers, from made-up measurements."""

from dataclasses import replace

import pytest

from dispatcher.observe.advice import MOST_WAIT, Adviser, Capacity, Measures, diagnose
from dispatcher.observe.tallies import Tally

COST = 0.01  # executor seconds for a row


def run(appetite, executors, trainers=1, seconds=10.0):
    """What is measured when each trainer could take `appetite` rows a second."""
    rows = round(seconds * min(trainers * appetite, executors / COST))
    stages = {"read": 0.1 * rows * COST, "map(slow)": 0.9 * rows * COST}
    tally = Tally(rows, 8 * rows, trainers * seconds - rows / appetite, trainers * seconds, rows, rows * COST, stages)
    return tally, rows * COST / executors / seconds


def advise(*jobs, capacity=None, adviser=None):
    judged = [(job, diagnose(job)) for job in jobs]
    return judged[0][1] if jobs else None, *(adviser or Adviser()).advise(judged, capacity or jobs[0].capacity)


def measures(tally, capacity, **others):
    return Measures(capacity, **{"recent": tally, "longer": tally, "whole": tally, **others})


def judge(appetite, workers, size=1, trainers=1):
    tally, busy = run(appetite, workers * size, trainers)
    return advise(measures(tally, Capacity(workers, workers * size, busy), streams=trainers))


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
    job = measures(run(1000, executors=1)[0], Capacity(8, 8, 1 / 8))
    assert advise(job)[1:] == (8, "delivery-bound: more workers will not help")


def test_blocks_longer_than_the_window_are_judged_by_the_whole_job():
    diagnosis = diagnose(measures(Tally(wait_seconds=10, seconds=10), Capacity(1, 1, 1), whole=run(320, 1)[0]))
    assert (diagnosis.needed_executors, diagnosis.slowest_stage) == (pytest.approx(4), "map(slow)")


def test_the_last_estimate_stands_while_there_is_little_to_judge_by():
    adviser, tally, capacity = Adviser(), run(320, 1)[0], Capacity(2, 2, 1)
    assert advise(measures(tally, Capacity(1, 1, 1)), adviser=adviser)[1] == 4
    assert advise(measures(tally, capacity, recent=Tally(), held=4), adviser=adviser)[1:] == (4, "measuring")
    assert advise(*[Measures(capacity)] * 3)[1:] == (2, "measuring")


def test_jobs_add_up_and_idle_ones_need_nothing():
    tally, capacity = run(200, 10)[0], Capacity(10, 10, 0.4)
    busy, idle = (measures(tally, capacity, streams=streams) for streams in (1, 0))
    assert advise(busy, busy, idle)[1] == 5
    assert advise(idle)[1:] == (1, "idle: no epoch is being read")
    assert advise(capacity=capacity)[1] == 0


def test_an_empty_cluster_asks_for_a_worker_only_when_there_is_work():
    assert advise(Measures(Capacity()))[1:] == (1, "no workers: start one with dataset-worker")
    assert advise(capacity=Capacity())[1] == 0


def test_a_job_that_waits_while_others_work_ahead_asks_for_no_more():
    capacity, fed = Capacity(5, 5, 1), run(80, 5)[0]
    ahead = replace(fed, rows_made=2200, useful_seconds=22, stage_seconds={"map(slow)": 22})
    jobs = [measures(tally, capacity, settled=True) for tally in (run(80, 0.6)[0], ahead, ahead)]
    assert advise(*jobs)[1:] == (3, "input-bound: the workers should soon catch up")


def test_a_wait_that_the_estimate_does_not_explain_gets_one_more_worker_in_the_end():
    job = measures(run(100, 0.5)[0], Capacity(4, 4, 1))
    assert [advise(replace(job, settled=settled))[1] for settled in (False, True)] == [4, 5]


def test_a_job_that_is_short_of_tagged_workers_names_the_tag():
    job = measures(run(320, 1)[0], Capacity(1, 1, 1, " with the tag ssd"))
    assert advise(job, capacity=Capacity(9, 9, 0.1))[1:] == (4, "input-bound: add 3 workers with the tag ssd")


def test_a_job_that_hangs_stops_asking_for_workers():
    stalled = Tally(wait_seconds=10, seconds=10)
    job = measures(run(900, 3)[0], Capacity(3, 3, 1), title="train", recent=stalled, waiting_for="row 7", occupied=2)
    assert diagnose(replace(job, held=11)).needed_executors == 11
    assert advise(replace(job, held=11, longer=stalled))[1:] == (2, "waiting: train waits for row 7")


def test_noise_does_not_move_a_large_number():
    adviser, capacity = Adviser(), Capacity(200, 200, 0.4)
    jobs = [measures(run(appetite, 200)[0], capacity) for appetite in (8000, 8300, 7700, 8100, 4000)]
    assert [advise(job, adviser=adviser)[1] for job in jobs] == [100, 100, 100, 100, 50]
