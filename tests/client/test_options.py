"""Registration, metadata and the options of DataServiceDataset that concern one consumer."""

import gc
import itertools
import os
import pickle
import threading

import numpy as np
import pyarrow as pa
import pytest

import dataset_client as dc
from dataset_core.transfer import frames, transports
from dispatcher import DispatchServer
from tests.support import Gate, ids, run_script, side_by_side, write_ids
from worker import WorkerServer

EPOCH = "distributed_epoch"


def test_a_trainer_needs_only_the_id(cluster, tmp_path):
    cluster.worker(1)
    pipeline = dc.read_parquet(write_ids(tmp_path / "data", [9])).map(lambda row: {"id": -row["id"]}).batch(4)
    assert dc.register_dataset(cluster.target, pipeline, dataset_id=7) == "7"
    script = f"""
import pickle, dataset_client as dc
pickle.loads = None
dataset = dc.DataServiceDataset(7, "distributed_epoch", "{cluster.dispatcher.address}")
print(len(dataset), [batch["id"].tolist() for batch in dataset])
"""
    assert run_script(tmp_path, script).stdout == "3 [[0, -1, -2, -3], [-4, -5, -6, -7], [-8]]\n"


def test_service_spellings_and_ids(service, monkeypatch):
    address = service.removeprefix("grpc://")
    first, second = (dc.register_dataset(service, dc.range(3)) for _ in range(2))
    assert first != second
    monkeypatch.setenv("DATASET_SERVICE_ADDRESS", address)
    for spelling, identity in [(service, first), (address, second), (("grpc", address), first.encode()), (None, first)]:
        with dc.from_dataset_id(EPOCH, spelling, identity) as dataset:
            assert ids(dataset) == [0, 1, 2]


def test_an_id_keeps_its_pipeline_until_it_is_deleted(service):
    def scaled(factor, size=3):
        return dc.range(size).map(lambda row: {"id": row["id"] * factor})

    assert dc.register_dataset(service, scaled(2), "d") == dc.register_dataset(service, scaled(2), "d") == "d"
    for other, difference in [(scaled(3), "function code"), (scaled(2, 4), "input"), (scaled(2).batch(2), "batching")]:
        with pytest.raises(dc.ConflictError, match=difference):
            dc.register_dataset(service, other, "d")
    with dc.from_dataset_id(EPOCH, service, "d") as dataset:
        dc.delete_dataset(service, "d")
        assert ids(dataset) == [0, 2, 4]
    for gone in (lambda: dc.from_dataset_id(EPOCH, service, "d"), lambda: dc.delete_dataset(service, "d")):
        with pytest.raises(dc.NotFoundError, match="'d'"):
            gone()
    dc.register_dataset(service, scaled(3), "d")
    assert ids(dc.from_dataset_id(EPOCH, service, "d")) == [0, 3, 6]


def test_a_failed_registration_frees_its_id(service, tmp_path):
    with pytest.raises(dc.SourceError):
        dc.register_dataset(service, dc.read_parquet(tmp_path / "late"), "late")
    assert dc.register_dataset(service, dc.read_parquet(write_ids(tmp_path / "late", [2])), "late") == "late"


@pytest.mark.parametrize(
    "options",
    [
        {"processing_mode": "DYNAMIC"},
        {"processing_mode": 1},
        {"service": ""},
        {"service": 5050},
        {"service": "grpc://grpc://localhost:1"},
        {"service": "http://localhost:1"},
        {"service": "localhost"},
        {"job_name": ""},
        {"job_name": 3},
        {"compression": "SNAPPY"},
        {"data_transfer_protocol": "local"},
        {"max_outstanding_requests": 0},
        {"max_outstanding_requests": -2},
        {"task_refresh_interval_hint_ms": 0},
        {"target_workers": "NEAR"},
        {"worker_tags": [""]},
        {"batch_format": "pandas"},
        {"iteration_counter": 3},
        {"timeout": 0},
        {"tls": True},
        {"output_types": "int64"},
        {"output_types": ["no such type"]},
        {"output_shapes": [3]},
        {"cross_trainer_cache_options": "a"},
        {"job_name": "j", "cross_trainer_cache_options": ""},
        {"num_consumers": 2, "consumer_index": 0},
        {"job_name": "j", "consumer_index": 0},
        {"job_name": "j", "num_consumers": 2},
        {"job_name": "j", "num_consumers": 2, "consumer_index": 2},
        {"job_name": "j", "num_consumers": 2, "consumer_index": -1},
        {"job_name": "j", "num_consumers": 0, "consumer_index": 0},
        {"job_name": "j", "num_consumers": 2, "consumer_index": 0, "target_workers": "local"},
        {"job_name": "j", "num_consumers": 2, "consumer_index": 0, "cross_trainer_cache_options": "a"},
        {"job_name": "j", "num_consumers": 2, "consumer_index": 0, "pipeline": dc.range(9).batch(2)},
        {"job_name": "j", "num_consumers": 2, "consumer_index": 0, "pipeline": dc.range(9)},
        {
            "job_name": "j",
            "num_consumers": 2,
            "consumer_index": 0,
            "pipeline": dc.range(9).batch(global_size=3, remainder="pad"),
        },
        {"service": None, "job_name": "j"},
        {"pipeline": [1, 2]},
        {"cross_trainer_cache": "misspelt"},
    ],
    ids=str,
)
def test_bad_options_raise_when_passed(cluster, options):
    with pytest.raises((ValueError, TypeError)):
        dc.distribute(**{"pipeline": dc.range(9).batch(2, "drop"), "service": cluster.target, **options})
    assert not cluster.dispatcher.status().jobs


@pytest.mark.parametrize(
    "start",
    [
        lambda target: dc.DataServiceDataset("d", EPOCH, ""),
        lambda target: dc.DataServiceDataset("d", EPOCH, target, protocol=""),
        lambda target: dc.DataServiceDataset("", EPOCH, target),
        lambda target: dc.DataServiceDataset(1.5, EPOCH, target),
        lambda target: dc.DataServiceDataset("unknown", EPOCH, target),
        lambda target: WorkerServer(None),
        lambda target: WorkerServer(target, tags=[""]),
        lambda target: WorkerServer(target, processes=-1),
        lambda target: WorkerServer(target, protocols=["udp"]),
        lambda target: DispatchServer(worker_addresses=["a b"]),
        lambda target: DispatchServer(70000),
    ],
)
def test_bad_arguments_of_the_class_and_the_servers(cluster, start):
    with pytest.raises((ValueError, TypeError)):
        start(cluster.target)


def test_each_iteration_is_a_complete_epoch_of_its_own(service):
    pipeline = dc.range(300).shuffle().batch(7)
    expected = [ids(pipeline.iterate(epoch=epoch)) for epoch in range(4)]
    with dc.distribute(pipeline, service) as dataset:
        unstarted = iter(dataset)
        assert ids(dataset) == expected[0]
        second, third = zip(*zip(iter(dataset), iter(dataset), strict=True), strict=True)
        assert [ids(second), ids(third), ids(unstarted)] == expected[1:]
        dataset.set_epoch(2)
        assert ids(dataset) == expected[2]


def test_datasets_can_share_a_counter(service):
    pipeline, counter = dc.range(50).shuffle(), dc.IterationCounter(5)
    with dc.distribute(pipeline, service, iteration_counter=counter) as one:
        with dc.distribute(pipeline, service, iteration_counter=counter) as other:
            assert [ids(one), ids(other)] == [ids(pipeline.iterate(epoch=epoch)) for epoch in (5, 6)]
        assert one.iteration_counter is counter and counter.value == 7


def test_empty_results_end_cleanly(service):
    for pipeline in (dc.range(0), dc.range(3).batch(4, "drop"), dc.range(9).filter(lambda row: False).map(lambda r: r)):
        assert list(dc.distribute(pipeline, service)) == []


def test_a_function_can_read_another_dataset(cluster, service):
    cluster.worker(1)
    inner = dc.register_dataset(service, dc.range(3))
    outer = dc.range(2).flat_map(lambda row: list(dc.from_dataset_id(EPOCH, service, inner)))
    assert ids(cluster.read(outer)) == [0, 1, 2] * 2


@pytest.mark.parametrize("cap", [1, 2, 5])
def test_max_outstanding_requests_caps_fetches(cluster, monkeypatch, cap):
    cluster.workers(3)
    fetched, consumed, worst, lock = [], [], [], threading.Lock()
    send = transports.ShmTransport.send

    def counting(self, wanted):
        with lock:
            fetched.append(wanted)
            worst.append(len(fetched) - len(consumed))
        send(self, wanted)

    monkeypatch.setattr(transports.ShmTransport, "send", counting)
    monkeypatch.setattr("dataset_core.order.cutting.Cost.block_rows", lambda *_: 1)  # a block and a fetch for each row
    dataset = cluster.read(dc.range(128).map(lambda row: row), max_outstanding_requests=cap)
    for row in dataset:
        consumed.append(row["id"])
        cluster.until(lambda status: status.jobs[0].blocks >= min(128, len(consumed) + 8))  # a slow trainer
    assert consumed == list(range(128))
    assert max(worst) <= cap + 1  # the row being handed over is not yet in `consumed`
    assert dataset.stats()["most_outstanding_requests"] == cap


def test_the_default_prefetch_grows_only_within_its_budget(cluster, monkeypatch):
    cluster.worker()
    monkeypatch.setattr("dataset_client.fetch.prefetcher.BUDGET_BYTES", 1)
    dataset = cluster.read(dc.range(128).map(lambda row: row), max_outstanding_requests=-1)
    assert len(list(dataset)) == 128
    assert dataset.stats()["most_outstanding_requests"] <= 3


def test_the_task_list_is_refreshed_at_the_hint_and_pushed_regardless(cluster):
    first = cluster.worker()
    pipeline = dc.range(500).map(lambda row: row).batch(10)
    with cluster.read(pipeline, task_refresh_interval_hint_ms=5):
        cluster.until(lambda status: status.jobs[0].refreshes >= 5)
    dataset = cluster.read(pipeline, task_refresh_interval_hint_ms=3_600_000)
    batches = iter(dataset)
    head = next(batches)
    second = cluster.worker()
    first.kill()
    assert ids([head, *batches]) == list(range(500))  # neither the new worker nor the end waited an hour
    assert dataset.stats()["workers"] == [second.address]
    assert cluster.dispatcher.status().jobs[0].refreshes == 0


@pytest.mark.parametrize(
    ("worker", "default"),
    [({}, "shm"), ({"host_id": "far"}, "tcp"), ({"protocols": ["grpc"]}, "grpc"), ({"protocols": ["tcp"]}, "tcp")],
)
def test_only_the_default_protocol_falls_back(cluster, worker, default):
    address = cluster.worker(**worker).address
    for asked in (None, "shm", "tcp", "grpc"):
        if asked and (asked not in worker.get("protocols", frames.PROTOCOLS) or (asked == "shm" and worker)):
            with pytest.raises(dc.ConflictError, match=f"'{asked}'.*{address}"):
                cluster.read(dc.range(3), data_transfer_protocol=asked)
        else:
            dataset = cluster.read(dc.range(3), data_transfer_protocol=asked)
            assert ids(dataset) == [0, 1, 2]
            assert dataset.stats()["protocols"] == {address: asked or default}


@pytest.mark.parametrize("protocol", ["tcp", "grpc"])
def test_compression_shrinks_what_is_sent(service, monkeypatch, protocol):
    sizes, decode = {}, transports._decode
    for codec in (None, "lz4", "zstd"):

        def measuring(header, stream, codec=codec):
            sizes[codec] = sizes.get(codec, 0) + header.stream_bytes
            return decode(header, stream)

        monkeypatch.setattr(transports, "_decode", measuring)
        pipeline = dc.from_numpy({"id": np.arange(500), "zeros": np.zeros((500, 100))}).batch(100)
        assert ids(dc.distribute(pipeline, service, data_transfer_protocol=protocol, compression=codec)) == list(
            range(500)
        )
    assert sizes["zstd"] < sizes["lz4"] < sizes[None] / 10


def test_output_types_and_shapes_are_checked_before_any_batch(service):
    source = dc.from_numpy({"x": np.zeros((10, 3), np.float32), "s": ["a"] * 10, "r": {"n": np.arange(10)}})
    for expected in [
        {"output_types": [np.float32, str, "int64"], "output_shapes": [(None, 3), (None,), None]},
        {"output_types": {"x": pa.float32(), "r": {"n": np.int64}}, "output_shapes": {"x": [-1, None]}},
    ]:
        assert len(list(dc.distribute(source.batch(4), service, **expected))) == 3
    dc.distribute(source.batch(4, "drop"), service, output_shapes={"x": (4, 3)}).close()
    for expected, message in [
        ({"output_types": {"x": np.float64}}, "float64 for column 'x', which is float32"),
        ({"output_types": [np.float32]}, "1 entries"),
        ({"output_types": {"y": np.float32}}, "'y'"),
        ({"output_shapes": {"x": (None, 4)}}, r"\(None, 4\) for column 'x'"),
        ({"output_shapes": {"x": (4, 3)}}, "last batch"),
    ]:
        with pytest.raises(dc.SchemaError, match=message):
            dc.distribute(source.batch(4), service, **expected)


def test_element_spec_and_batch_format(service):
    with dc.distribute(dc.range(5).batch(2, "pad"), service, batch_format="arrow") as dataset:
        assert dataset.element_spec == {
            "id": dc.ArraySpec((2,), np.dtype(np.int64)),
            "_valid": dc.ArraySpec((2,), np.dtype(bool)),
        }
        assert list(dataset)[-1].to_pydict() == {"id": [4, 0], "_valid": [True, False]}


def test_len_wherever_the_count_is_known(service, tmp_path):
    files = dc.read_parquet(write_ids(tmp_path, [6, 5]))
    known = [dc.range(0), files, files.map(lambda row: row).shuffle().repeat(2).skip(3).batch(4, "drop")]
    for pipeline in [*known, files.repeat().take(13).batch(4)]:
        with dc.distribute(pipeline, service) as dataset:
            assert len(dataset) == sum(1 for _ in dataset)
    for pipeline, options in [
        (files.filter(lambda row: True), {}),
        (files.repeat(), {}),
        (files, {"job_name": "shared"}),
        (files, {"processing_mode": "parallel_epochs"}),
    ]:
        with dc.distribute(pipeline, service, **options) as dataset, pytest.raises(TypeError, match="length"):
            len(dataset)


def test_an_abandoned_job_is_collected_and_its_memory_freed(cluster):
    cluster.worker()
    dataset = dc.distribute(dc.range(10**7).repeat().batch(10), cluster.target, job_name="left")
    batches = iter(dataset)
    next(batches)
    cluster.until(lambda status: status.workers[0].stored_bytes > 0)
    del dataset
    assert ids(itertools.islice(batches, 1)) == list(range(10, 20))  # the iterator keeps it open
    del batches
    gc.collect()
    cluster.until(lambda status: not status.jobs and status.workers[0].stored_bytes == 0)


def test_closing_an_iterator_stops_a_stuck_function(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr("dataset_core.order.cutting.Cost.block_rows", lambda *_: 4)  # the first ends before row 8
    os.mkfifo(fifo := tmp_path / "fifo")
    cluster.worker(1)
    dataset = cluster.read(dc.range(1000).map(lambda row: (row["id"] == 8 and fifo.read_bytes()) or row))
    with iter(dataset) as batches:
        next(batches)
        writer = fifo.open("wb")  # returns once the function is reading
    with writer:
        cluster.until(lambda status: status.workers[0].running == 0)
    assert list(batches) == []
    assert ids(cluster.read(dc.range(3))) == [0, 1, 2]


def test_closing_a_dataset_wakes_a_waiting_trainer(cluster):
    gate = Gate()
    cluster.worker()
    dataset = cluster.read(dc.range(1000).map(lambda row: (row["id"] == 8 and gate.hold()) or row).batch(100))

    def read():
        with pytest.raises(dc.DataServiceError, match="closed"):
            list(dataset)

    side_by_side(lambda step: step(), [read, lambda: gate.reached.wait() and dataset.close()])
    gate.open()


def test_other_processes_get_a_clear_refusal(service, tmp_path):
    with dc.distribute(dc.range(3), service) as dataset, pytest.raises(TypeError, match="num_workers=0"):
        pickle.dumps(dataset)
    script = f"""
import os, dataset_client as dc
dataset = dc.distribute(dc.range(3), "{service}")
list(dataset)
if os.fork() == 0:
    try:
        list(dataset)
    except dc.DataServiceError as error:
        print("forked" in str(error), flush=True)
    os._exit(0)
os.wait()
print(len(list(dataset)))
"""
    assert run_script(tmp_path, script).stdout == "True\n3\n"


def test_registering_again_accepts_files_that_were_touched(service, tmp_path):
    pipeline = dc.read_parquet(write_ids(tmp_path, [5]))
    for date in (1_000_000, 2_000_000):
        os.utime(tmp_path / "000.parquet", (date, date))
        dc.register_dataset(service, pipeline, "touched")
        with dc.from_dataset_id("distributed_epoch", service, "touched") as dataset:
            assert ids(dataset) == list(range(5))
