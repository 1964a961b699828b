"""Jobs that hang, crawl, fail on one worker or kill workers, and their neighbours. Time is made up, so it is exact."""

import pytest

from dataset_core.protos import service_pb2 as pb
from tests.reliability.clockwork import DESCRIBING, HANGS, KILLS, Clockwork

QUICK = 0.3
NO_MOUNT = pb.Report(failure=pb.Failure(kind="SourceError", message="/data does not exist"))
NO_MODULE = pb.Report(outcome=pb.Outcome(failure=pb.Failure(kind="UserFunctionError", message="no module")))
ALL_SKIPPED = pb.Report(outcome=pb.Outcome(skipped=1, first_skipped="no module"))


def at(bad_row, result):
    return lambda row, worker: result if row == bad_row else QUICK


def skipping(why):
    return pb.Report(outcome=pb.Outcome(rows=1, bytes=1, skipped=1, first_skipped=why))


def barred(cluster, job):
    return sorted(worker.id for worker in cluster.state.jobs[job.name].tenant.barred)


# ---- Hangs and shares


@pytest.mark.parametrize("bad_row", [DESCRIBING, 0, 9])
@pytest.mark.parametrize(("executors", "neighbours"), [([1], 0), ([2], 0), ([1, 1], 0), ([2], 1)], ids=str)
def test_what_hangs_once_is_run_again_and_the_loser_is_stopped(executors, neighbours, bad_row):
    cluster = Clockwork(*executors)
    for _ in range(neighbours):
        cluster.start(QUICK)
    job = cluster.start(lambda row, _: HANGS if row == bad_row and job.runs[row] == 1 else QUICK, rows=20)
    assert cluster.finish(job, 25) and (job.rows, job.runs[bad_row]) == (20, 2)
    cluster.run(5)
    assert job.name not in [task.dataset_uid for task in cluster.running()]


@pytest.mark.parametrize("executors", [[1], [2], [2, 2]], ids=str)
@pytest.mark.parametrize(
    "hog",
    [at(DESCRIBING, HANGS), at(5, HANGS), lambda row, _: HANGS if row > 5 else QUICK, 4.0],
    ids=["describing hangs", "one block hangs", "all hang", "slow"],
)
def test_a_neighbour_gets_its_first_row_soon_and_keeps_its_share(executors, hog):
    cluster = Clockwork(*executors)
    cluster.start(hog)
    cluster.run(40)
    healthy = cluster.start(QUICK)
    cluster.run(10)
    assert healthy.rows
    assert cluster.run(40)[healthy] * QUICK >= 0.8 * sum(executors) / 2


@pytest.mark.parametrize("executors", [1, 2])
def test_a_slow_job_gets_its_share_too_and_loses_little_work(executors):
    cluster = Clockwork(executors)
    cluster.start(QUICK)
    slow = cluster.start(lambda row, _: 15.0)
    cluster.run(60)
    before = slow.runs.total()
    assert cluster.run(120)[slow] * 15 >= 0.75 * executors / 2
    assert slow.runs.total() - before <= 4 * executors + 1


def test_a_slow_job_has_the_executors_that_a_light_one_leaves():
    cluster = Clockwork(4, 4)
    light, slow = cluster.start(0.05, pause=0.5), cluster.start(3.0)
    cluster.run(20)
    rates = cluster.run(30)
    assert rates[light] == pytest.approx(2, rel=0.05) and rates[slow] * 3 >= 6


def test_jobs_share_time_and_not_blocks():
    cluster = Clockwork(2)
    small, large = cluster.start(0.05), cluster.start(0.3)
    cluster.run(2)
    rates = cluster.run(10)
    assert (rates[small] * 0.05, rates[large] * 0.3) == pytest.approx((1, 1), rel=0.15)


def test_a_share_is_of_the_workers_that_a_job_may_use():
    cluster = Clockwork(10)
    cluster.add_worker("tagged", 1, tags=["gpu"])
    cluster.start(lambda row, _: HANGS if row > 0 else QUICK, tags=["gpu"])
    cluster.run(60)
    assert cluster.finish(cluster.start(QUICK, rows=3, tags=["gpu"]), 20)


def test_a_waiting_job_gets_on_while_another_keeps_the_store_and_the_queue_full():
    cluster = Clockwork()
    cluster.add_worker("small", 1, store_bytes=100)
    cluster.start(QUICK)
    large = pb.Report(outcome=pb.Outcome(rows=1, bytes=1000), seconds=[0.01])
    job = cluster.start(lambda row, _: QUICK if row == DESCRIBING else large, rows=5, row_bytes=1000)
    assert cluster.finish(job, 20)


# ---- Bad workers


@pytest.mark.parametrize("result", [NO_MOUNT, NO_MODULE, ALL_SKIPPED], ids=["failure", "outcome", "skipped"])
def test_workers_that_fail_where_another_does_not_are_kept_from_the_job(result):
    cluster, mended = Clockwork(1), []
    job = cluster.start(lambda row, worker: QUICK if worker == "a" or worker in mended else result)
    cluster.run(1)
    for name in "xyz":
        cluster.add_worker(name, 1)
    cluster.run(5)
    assert barred(cluster, job) == ["x", "y", "z"]
    assert cluster.run(10)[job] * QUICK == pytest.approx(1, rel=0.1) and not job.failure
    mended.append("y")
    cluster.run(55)
    assert barred(cluster, job) == ["x", "z"]


def test_workers_that_skip_the_same_rows_are_all_sound():
    cluster = Clockwork(1, 1, 1)
    job = cluster.start(lambda row, worker: QUICK if row < 0 else skipping(f"bad row on {worker}"), rows=30, skips=30)
    assert cluster.finish(job, 10) and not barred(cluster, job) and job.runs.total() < 40


def test_describing_is_tried_until_a_worker_can():
    cluster = Clockwork(1, 1, 1)
    job = cluster.start(lambda row, worker: QUICK if worker == "c" else NO_MOUNT, rows=5)
    assert cluster.finish(job, 5) and barred(cluster, job) == ["a", "b"]


@pytest.mark.parametrize(("bad_row", "runs"), [(DESCRIBING, 8), (30, 2)])
def test_a_fault_of_the_job_is_passed_on_and_bars_nobody(bad_row, runs):
    cluster = Clockwork(*[1] * 10)
    job = cluster.start(at(bad_row, NO_MOUNT))
    cluster.finish(job, 10)
    assert "/data does not exist" in job.failure.message and job.runs[bad_row] == runs
    assert not any(each.tenant.barred for each in cluster.state.jobs.values())


def test_a_fault_is_passed_on_while_a_neighbour_hangs_on_the_only_other_worker():
    cluster = Clockwork(1, 1)
    cluster.start(at(2, HANGS))
    cluster.run(5)
    job = cluster.start(at(5, NO_MOUNT))
    cluster.finish(job, 30)
    assert job.failure.kind == "SourceError" and job.runs[5] <= 3


def test_the_failure_that_is_passed_on_is_the_sound_workers():
    cluster = Clockwork(1)
    job = cluster.start(lambda row, worker: NO_MODULE if worker == "x" else NO_MOUNT if row == 0 else QUICK)
    cluster.run(0.005)
    cluster.add_worker("x", 1)
    cluster.finish(job, 10)
    assert job.failure.kind == "SourceError"


# ---- Lost workers


@pytest.mark.parametrize("executors", [[1], [4], [2, 2, 2]], ids=str)
@pytest.mark.parametrize("bad_row", [DESCRIBING, 7])
def test_a_block_that_kills_workers_fails_its_own_job_only(executors, bad_row):
    cluster = Clockwork(*executors)
    innocent, killer = cluster.start(QUICK, rows=80), cluster.start(at(bad_row, KILLS))
    cluster.finish(killer, 60)
    assert killer.failure.kind == "ExecutorCrashError" and "whole worker" in killer.failure.message
    assert cluster.finish(innocent, 60) and cluster.deaths == 3


def test_a_wave_of_preemptions_blames_no_block():
    cluster = Clockwork(*[1] * 6)
    job = cluster.start(at(0, 1.5), rows=1)
    for _ in range(5):
        cluster.run(0.3)
        cluster.kill(max(cluster.workers, key=lambda name: bool(cluster.workers[name][0].running)))
    assert cluster.finish(job, 20)


def test_workers_that_say_they_are_leaving_blame_no_block():
    cluster = Clockwork(1)
    job = cluster.start(at(0, 8.0), rows=1)
    for _ in range(5):
        cluster.run(7)
        cluster.kill("a", drains=True)
    assert cluster.finish(job, 20)


def test_a_jobs_processes_end_with_it():
    cluster = Clockwork(1)
    job = cluster.start(QUICK, rows=2)
    cluster.finish(job, 5)
    cluster.close(job)
    assert cluster.state.outbox.orders["a"].forget == [job.name]
