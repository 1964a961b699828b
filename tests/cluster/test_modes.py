"""Sharding policies, target workers, shared jobs, coordinated reads and the cross-trainer cache."""

import collections
import contextlib
import itertools
import os
import random
import threading

import numpy as np
import pytest

import dataset_client as dc
from dataset_core.compute import describe
from dataset_core.limits import MIB
from tests.support import DEADLINE, Cluster, ids, plain, side_by_side, write_ids

Policy = dc.ShardingPolicy
EPOCH = "distributed_epoch"


def tagged(pipeline):
    """Adds the executor thread that computed each row, which tells in-process workers apart."""
    return pipeline.map(lambda row: {**row, "by": threading.get_ident()})


def by_worker(rows, column="id"):
    found = collections.defaultdict(list)
    for row in rows:
        found[row["by"]].append(row[column])
    return sorted(found.values())


def same(row):
    return row


# ---- Sharding


@pytest.mark.parametrize("mode", ["parallel_epochs", Policy.OFF])
def test_each_worker_makes_its_own_differently_shuffled_copy(cluster, mode):
    cluster.workers(3)
    copies = by_worker(cluster.read(tagged(dc.range(60).shuffle()), processing_mode=mode))
    assert [sorted(copy) for copy in copies] == [list(range(60))] * 3
    assert len(set(map(tuple, copies))) == 3


def test_a_joining_worker_adds_a_copy_and_a_replacement_does_not(cluster):
    first = cluster.worker()
    pipeline = dc.range(200).map(same).batch(7)
    batches = iter(cluster.read(pipeline, processing_mode="parallel_epochs"))
    head = next(batches)
    first.kill()
    cluster.until(lambda status: not status.workers)
    cluster.worker()
    assert ids([head, *batches]) == list(range(200))
    batches = iter(cluster.read(pipeline, processing_mode="parallel_epochs"))
    head = next(batches)
    cluster.worker()
    assert ids([head, *batches]) == list(range(200)) * 2


def test_copies_can_be_shared_and_coordinated(cluster):
    cluster.workers(2)
    pipeline = dc.range(50).map(same).batch(4, "pad")
    for each in ([{}, {}], [{"consumer_index": index, "num_consumers": 2} for index in range(2)]):
        datasets = [cluster.read(pipeline, processing_mode=Policy.OFF, job_name=str(each), **own) for own in each]
        assert sorted(itertools.chain(*side_by_side(ids, datasets))) == sorted(list(range(50)) * 2)


@pytest.mark.parametrize("mode", [EPOCH, Policy.DYNAMIC])
def test_dynamic_sharding_spreads_even_one_row_group(cluster, tmp_path, mode):
    cluster.workers(3)
    rows = list(cluster.read(tagged(dc.read_parquet(write_ids(tmp_path, [600]))), processing_mode=mode))
    assert ids(rows) == list(range(600))
    assert len(by_worker(rows)) == 3


def test_an_endless_stream_of_one_row_outlives_most_workers(cluster):
    workers = cluster.workers(5)
    rows = iter(cluster.read(dc.range(1).repeat(), max_outstanding_requests=1))
    assert ids(itertools.islice(rows, 20)) == [0] * 20
    for worker in workers[1:]:
        worker.kill()
    assert ids(itertools.islice(rows, 200)) == [0] * 200


@pytest.fixture
def roster():
    with contextlib.closing(Cluster(worker_addresses=["localhost", "127.0.0.1:%port%", "127.0.0.1"])) as cluster:
        yield cluster


@pytest.mark.parametrize("mode", [Policy.FILE, Policy.FILE_OR_DATA, Policy.HINT])
def test_files_stay_on_their_worker(roster, tmp_path, mode):
    roster.workers(4)  # one is a spare
    pipeline = tagged(dc.read_parquet(write_ids(tmp_path, [20] * 7, 8)))
    rows = list(roster.read(pipeline, processing_mode=mode))
    assert ids(rows) == ids(pipeline)
    assert sorted(sorted(set(files)) for files in by_worker(rows, "file")) == [[0, 3, 6], [1, 4], [2, 5]]


def test_tiny_files_that_are_read_together_reach_every_worker(roster, tmp_path, monkeypatch):
    monkeypatch.setattr(describe, "bundle_size", lambda *_: 3)
    roster.workers(3)
    rows = roster.read(tagged(dc.read_parquet(write_ids(tmp_path, [1] * 9))), processing_mode=Policy.FILE)
    assert by_worker(rows, "file") == [[0, 1, 2], [3, 4, 5], [6, 7, 8]]


@pytest.mark.parametrize("mode", [Policy.DATA, Policy.FILE_OR_DATA, Policy.HINT])
def test_blocks_are_dealt_out_where_files_are_too_few(roster, tmp_path, mode):
    roster.workers(3)
    rows = roster.read(tagged(dc.read_parquet(write_ids(tmp_path, [30], 1))), processing_mode=mode)
    assert by_worker(rows) == [list(range(first, 30, 3)) for first in range(3)]
    shares = by_worker(roster.read(tagged(dc.range(30)), processing_mode=mode))
    assert len(shares) == 3 and sorted(itertools.chain(*shares)) == list(range(30))


def test_an_absent_workers_shard_moves(roster):
    workers = roster.workers(2)
    rows = iter(roster.read(dc.range(500).map(same), processing_mode=Policy.DATA))
    head = list(itertools.islice(rows, 50))
    workers[0].kill()
    roster.worker()
    assert ids([*head, *rows]) == list(range(500))


def test_static_policies_refuse_what_they_cannot_do(cluster, roster, tmp_path):
    cluster.worker(), roster.worker()
    with pytest.raises(dc.ConflictError, match="--worker-addresses"):
        cluster.read(dc.range(9), processing_mode=Policy.DATA)
    for source in (dc.range(9), dc.read_parquet(write_ids(tmp_path, [5, 5]))):
        with pytest.raises(dc.ConflictError, match="FILE_OR_DATA"):
            roster.read(source, processing_mode=Policy.FILE)


# ---- Target workers


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"target_workers": "any"}, {"near", "near colocated", "far", "far colocated"}),
        ({"target_workers": "Local"}, {"near", "near colocated"}),
        ({"target_workers": "auto"}, {"near", "near colocated", "far"}),
        ({"target_workers": None, "job_name": "j"}, {"near", "near colocated", "far"}),
        ({"worker_tags": ["BIG"]}, {"far"}),
        (
            {"job_name": "j", "consumer_index": 0, "num_consumers": 1},
            {"near", "near colocated", "far", "far colocated"},
        ),
    ],
)
def test_target_workers(cluster, options, expected):
    names = {
        cluster.worker().address: "near",
        cluster.worker(tags=["COLOCATED"]).address: "near colocated",
        cluster.worker(host_id="far", tags=["big"]).address: "far",
        cluster.worker(host_id="far", tags=["colocated"]).address: "far colocated",
    }
    dataset = cluster.read(dc.range(100).map(same), **options)
    assert ids(dataset) == list(range(100))
    assert {names[address] for address in dataset.stats()["protocols"]} == expected
    copies = cluster.read(dc.range(5), processing_mode="parallel_epochs", **{**options, "job_name": "other"})
    assert len(list(copies)) == 5 * len(expected)


def test_local_means_the_same_host_in_any_process(cluster):
    cluster.worker(host_id="far")
    with pytest.raises(dc.ConflictError, match="on this host"):
        cluster.read(dc.range(3), target_workers="LOCAL", connect_timeout=0.5)
    cluster.worker(1)
    pids = ids(cluster.read(dc.range(50).map(lambda row: {"id": os.getpid()}), target_workers="LOCAL"))
    assert len(set(pids) - {os.getpid()}) == len(set(pids)) == 1


def test_hosts_share_a_job_on_their_own_workers(cluster, monkeypatch):
    calls, datasets = [], []
    pipeline = tagged(dc.range(4096).map(lambda row: calls.append(1) or row)).batch(32)
    identity = dc.register_dataset(cluster.target, pipeline)
    for host in ("a", "b"):
        cluster.worker(host_id=host)
        monkeypatch.setenv("DATASET_SERVICE_HOST_ID", host)
        datasets.append(dc.from_dataset_id(EPOCH, cluster.target, identity, job_name="j", target_workers="LOCAL"))
    with datasets[0], datasets[1]:
        shares = [list(filter(None, share)) for share in zip(*itertools.zip_longest(*datasets), strict=True)]
    assert sorted(ids(shares[0]) + ids(shares[1])) == list(range(4096))
    assert not set(ids(shares[0], "by")) & set(ids(shares[1], "by"))
    assert len(calls) < 1.5 * 4096  # blocks at the edges of leases are computed on both


# ---- Shared jobs


@pytest.mark.parametrize("remainder", ["keep", "drop", "pad"])
def test_consumers_of_one_name_share_each_epoch(cluster, tmp_path, remainder):
    cluster.workers(2)
    source = dc.read_parquet(write_ids(tmp_path, [400, 300], 64)).filter(lambda row: row["id"] % 7)
    pipeline = source.shuffle(window_rows=100).repeat(2).skip(3).batch(8, remainder)
    datasets = [cluster.read(pipeline, job_name="shared") for _ in range(3)]
    for epoch in range(2):
        turns = list(itertools.zip_longest(*datasets))
        assert all(turns[0])
        batches = [batch["id"].tolist() for turn in turns for batch in turn if batch]
        assert sorted(batches) == sorted(batch["id"].tolist() for batch in pipeline.iterate(epoch=epoch))


def test_iterations_are_numbered_by_each_consumer(cluster):
    cluster.worker()
    rows = list(range(10))
    one, other = (cluster.read(dc.range(10), job_name="j") for _ in range(2))
    assert [ids(one), ids(other), ids(other), ids(one)] == [rows, [], rows, []]
    late = cluster.read(dc.range(10), job_name="j")
    assert [ids(late) for _ in range(3)] == [[], [], rows]
    late.set_epoch(9)
    one.set_epoch(9)
    assert [ids(late), ids(one)] == [rows, []]
    assert ids(cluster.read(dc.range(10), job_name="another")) == rows


def test_a_rerun_under_the_same_name_starts_afresh(service):
    for size in (10, 10, 12):
        with dc.distribute(dc.range(size), service, job_name="rerun") as dataset:
            assert ids(dataset) == list(range(size))


def test_one_name_on_two_ids_is_two_jobs(service):
    datasets = [
        dc.from_dataset_id(EPOCH, service, dc.register_dataset(service, dc.range(5)), job_name="j") for _ in "ab"
    ]
    assert [ids(dataset) for dataset in datasets] == [list(range(5))] * 2


def test_joining_with_anything_else_is_refused_with_the_difference(cluster, tmp_path):
    def build(offset=1, files=tmp_path / "a", seed=0, size=2):
        return dc.read_parquet(files).map(lambda row: {"id": row["id"] + offset}).shuffle(seed).batch(size, "drop")

    cluster.worker()
    write_ids(tmp_path / "a", [8]), write_ids(tmp_path / "b", [9])
    cluster.read(build(), job_name="j")
    for pipeline, options, difference in [
        (build(offset=2), {}, "function code"),
        (build(files=tmp_path / "b"), {}, "input is 8 rows.*yours is 9 rows"),
        (build(seed=1), {}, "seed=0.*seed=1"),
        (build(size=4), {}, "batch is 2.*yours is 4"),
        (build(), {"processing_mode": "parallel_epochs"}, "processing_mode is DYNAMIC, yours is OFF"),
        (build(), {"target_workers": "ANY"}, "target_workers is AUTO, yours is ANY"),
        (build(), {"cross_trainer_cache_options": "t"}, "cross_trainer_cache"),
        (build(), {"consumer_index": 0, "num_consumers": 2}, "num_consumers is 0, yours is 2"),
    ]:
        with pytest.raises(dc.ConflictError, match=difference):
            cluster.read(pipeline, job_name="j", **options)
    assert len(list(cluster.read(build(), job_name="j"))) == 4


@pytest.mark.parametrize("taken", [1, 2, 9, 40])
def test_a_consumer_that_closes_hands_back_exactly_its_undelivered_rows(cluster, taken):
    cluster.worker()
    pipeline = dc.range(2000).filter(lambda row: row["id"] % 5).shuffle().batch(4)
    leaver, stayer = (iter(cluster.read(pipeline, job_name="j")) for _ in range(2))
    seen = ids(itertools.islice(leaver, taken)) + ids(itertools.islice(stayer, 100))
    leaver.close()
    assert sorted(seen + ids(stayer)) == [n for n in range(2000) if n % 5]


def test_rows_handed_back_to_nobody_are_reported(cluster, caplog):
    cluster.worker()
    with cluster.read(dc.range(1000), job_name="j") as leaver:
        rows = iter(leaver)
        assert ids(itertools.islice(rows, 2)) == [0, 1]
    cluster.until(lambda status: not status.jobs)
    assert "rows handed back and undelivered" in caplog.text


# ---- Coordinated reads


def coordinated(cluster, pipeline, count, name="j", **options):
    return [
        cluster.read(pipeline, job_name=name, consumer_index=i, num_consumers=count, **options) for i in range(count)
    ]


@pytest.mark.parametrize("seed", range(10))
def test_every_consumer_count_gets_equal_steps_and_the_same_global_batches(cluster, tmp_path, seed):
    rng = random.Random(seed)
    sizes = [[1003], [3], [0, 5, 0]][seed] if seed < 3 else [rng.randrange(600) for _ in range(rng.randint(1, 9))]
    source = dc.read_parquet(write_ids(tmp_path, sizes, None if seed < 3 else rng.choice([10, 100])))
    modulus = rng.choice([0, 2, 9]) if seed > 1 else 0
    source = source.filter(lambda row: row["id"] % modulus) if modulus else source
    source = source.shuffle(seed, window_rows=rng.choice([None, 90])) if rng.random() < 0.7 else source
    stream = ids(source.batch(500))
    cluster.workers(rng.randint(1, 3))
    for count, remainder in zip(
        [8, *rng.sample(range(1, 8), 2)], ["pad", "drop", "pad", "drop"][seed % 2 :], strict=False
    ):
        size = rng.choice([1, 7, 64, 840] if sum(sizes) < 500 else [7, 64, 840])
        datasets = coordinated(cluster, source.batch(size, remainder), count, f"{count} {remainder}")
        shares = side_by_side(list, datasets)
        steps = len(stream) // (size * count) if remainder == "drop" else -(-len(stream) // (size * count))
        assert [len(share) for share in shares] == [steps] * count
        assert {len(batch["id"]) for share in shares for batch in share} <= {size}
        assert ids(itertools.chain(*zip(*shares, strict=True))) == stream[: steps * size * count]
        assert datasets[0].stats()["dropped_rows"] == max(0, len(stream) - steps * size * count)
        assert modulus or len(datasets[0]) == steps
        for dataset in datasets:
            dataset.close()


def test_no_consumer_waits_on_another_and_equal_indexes_get_equal_batches(cluster):
    cluster.workers(2)
    pipeline = (
        dc.range(500).map(lambda row, rng: {**row, "u": rng.random()}).shuffle().batch(global_size=8, remainder="pad")
    )
    first, twin = (cluster.read(pipeline, job_name="j", consumer_index=0, num_consumers=2) for _ in range(2))
    batches = list(first)
    assert plain(list(twin)) == plain(batches)
    late = cluster.read(pipeline, job_name="j", consumer_index=1, num_consumers=2)
    assert sorted(ids(batches) + ids(late)) == list(range(500))


def test_consumers_in_lockstep_finish_uneven_epochs_while_workers_change(cluster):
    workers, barrier, calls = cluster.workers(2), threading.Barrier(2, timeout=DEADLINE), []
    pipeline = dc.range(403).filter(lambda row: calls.append(1) or row["id"] % 3).shuffle().batch(16, "pad")
    identity = dc.register_dataset(cluster.target, pipeline)

    def train(index):
        options = {"job_name": "j", "consumer_index": index, "num_consumers": 2}
        seen = []
        with dc.from_dataset_id(EPOCH, cluster.target, identity, **options) as dataset:
            for epoch in range(3):
                for step, batch in enumerate(dataset):
                    seen += ids([batch])
                    if barrier.wait() == 0 and (epoch, step) == (1, 2):
                        workers[0].kill(), cluster.worker()
        return seen

    assert sorted(itertools.chain(*side_by_side(train, [0, 1]))) == sorted([n for n in range(403) if n % 3] * 3)
    # Not once for each consumer: once an epoch, once ahead for a fourth, and once more for what the worker held.
    assert len(calls) < 6 * 403


def test_coordinated_reads_of_endless_data(cluster):
    cluster.worker()
    for index, dataset in enumerate(coordinated(cluster, dc.range(10).repeat().batch(1, "drop"), 3)):
        assert ids(itertools.islice(dataset, 25)) == [n % 10 for n in range(index, 75, 3)]


# ---- Cross-trainer cache


def trainers(cluster, pipeline, *names):
    identity = dc.register_dataset(cluster.target, pipeline)
    return [
        dc.from_dataset_id(EPOCH, cluster.target, identity, job_name="j", cross_trainer_cache_options=name)
        for name in names
    ]


def test_trainers_each_see_the_whole_stream_computed_once(cluster):
    cluster.workers(2)
    calls = itertools.count()
    source = dc.range(1000).shuffle().map(lambda row: (next(calls), row)[1])
    datasets = [
        cluster.read(source.batch(size), job_name="sweep", cross_trainer_cache_options=dc.CrossTrainerCache(str(size)))
        for size in (1, 7, 64, 1000)
    ]
    for epoch in range(2):
        expected, before = ids(source.iterate(epoch=epoch)), next(calls)
        assert [*side_by_side(ids, datasets[:3]), ids(datasets[3])] == [expected] * 4
        assert 1000 < next(calls) - before < 1100
    assert len(datasets[1]) == 143


def test_a_trainer_behind_the_cache_misses_nothing(cluster):
    worker = cluster.worker(store_bytes=MIB)
    endless = dc.range(300).map(lambda row: {**row, "x": np.zeros(1000)}).repeat().batch(10)
    fast, slow = trainers(cluster, endless, "fast", "slow")
    with fast, slow:
        assert ids(itertools.islice(fast, 60)) == list(range(300)) * 2
        batches = iter(slow)
        head = ids(itertools.islice(batches, 30))
        worker.kill(), cluster.worker(store_bytes=MIB)
        assert head + ids(itertools.islice(batches, 30)) == list(range(300)) * 2
        assert cluster.dispatcher.status().jobs[0].recomputed


def test_equal_trainer_ids_divide_the_stream(cluster):
    cluster.worker()
    one, twin, other = trainers(cluster, dc.range(400).map(same).batch(4), "a", "a", "b")
    with one, twin, other:
        turns = list(itertools.zip_longest(one, twin))
        assert all(turns[0])
        assert sorted(ids(batch for turn in turns for batch in turn if batch)) == ids(other) == list(range(400))
    first, second = (cluster.read(dc.range(9).batch(n), job_name="k", cross_trainer_cache_options="a") for n in (2, 3))
    next(iter(first))
    with pytest.raises(dc.ConflictError, match="same batch size"):
        next(iter(second))


def test_job_names_have_separate_caches(cluster):
    cluster.worker()
    pipeline = dc.range(20).map(lambda row: {"id": os.urandom(8)})
    values = [ids(cluster.read(pipeline, job_name=job, cross_trainer_cache_options=t)) for job, t in ("ja", "jb", "ka")]
    assert values[0] == values[1] != values[2]
