"""An autoscaler reads the recommended number of workers, so it must hold still. Time here is simulated."""

import time

import dataset_client as dc
from tests.cluster.observe.timed import Timed
from tests.support import write_ids

APPETITES = (50, 70, 100)  # rows a second, at 10 ms each: with the headroom, 2.75 executors


def slow(row):
    time.sleep(0.01)  # describing measures it, and sizes the first blocks by it
    return row


def cluster_of(workers, pipeline, costs):
    cluster = Timed()
    cluster.add_workers(workers)
    for appetite in APPETITES:
        cluster.add_job(pipeline.map(slow).repeat().batch(10), appetite, costs)
    return cluster


def test_three_jobs_that_need_three_of_five_workers_are_told_so_while_they_read_ahead(tmp_path):
    shuffled = dc.read_parquet(write_ids(tmp_path, [1000] * 20)).shuffle(window_rows=5000)
    cluster = cluster_of(5, shuffled, costs=(0.002, 0.008))
    counts = cluster.run(45)
    assert counts == sorted(counts, reverse=True) and counts[0] == 5 and set(counts[15:]) == {3}
    cluster.remove_workers(2)
    assert set(cluster.run(35)) <= {3, 4}


def test_the_advice_stands_once_it_is_followed():
    cluster = cluster_of(1, dc.range(10**7), costs=(0, 0.01))
    assert set(cluster.run(15)[5:]) == {3}
    cluster.add_workers(2, start_seconds=8)
    assert set(cluster.run(40)) == {3}
    assert cluster.monitor.summary().verdict == "trainer-bound: the input keeps up"
