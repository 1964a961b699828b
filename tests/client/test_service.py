"""Pipelines through a dispatcher and workers: the same batches as in-process, and clear errors."""

import contextlib
import itertools
import os
import random
import socket
import sys
import threading
import types

import grpc
import numpy as np
import pyarrow as pa
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import dataset_client as dc
from dataset_core.limits import MIB
from dataset_core.plan import shipping
from dataset_core.protos import service_pb2 as pb
from dispatcher import DispatchServer
from tests.support import Cluster, Gate, ids, plain, side_by_side, write_ids
from worker import WorkerServer, resources
from worker.executor import Executor
from worker.serving import encode
from worker.store import Store

PROTOCOLS = ["shm", "tcp", "grpc"]


def random_pipeline(rng, folder):
    sizes = [rng.choice([0, 1, 17, 120, 400]) for _ in range(rng.randint(1, 5))]
    pipeline = rng.choice(
        [
            lambda: dc.read_parquet(write_ids(folder, sizes, rng.choice([7, 50, None]))),
            lambda: dc.read_parquet(write_ids(folder, sizes, 30)).skip(rng.randrange(40)).take(300),
            lambda: dc.range(sum(sizes)),
            lambda: dc.from_numpy({"id": np.arange(sum(sizes)), "x": np.ones((sum(sizes), 3))}),
        ]
    )()
    block_stages = [
        lambda p: p.map(lambda row, rng: {**row, "noise": rng.random(2), "tail": [1] * (row["id"] % 3)}),
        lambda p: p.filter(lambda row: random.random() < 0.7),
        lambda p: p.flat_map(lambda row: [row] * (row["id"] % 3)),
        lambda p: p.map_batches(lambda batch: {"id": batch["id"][::-1], "u": np.random.rand(len(batch["id"]))}),
        lambda p: p.shuffle(rng.randrange(9), window_rows=rng.choice([None, 20, 150])),
        lambda p: p.shuffle(),
        lambda p: p.split(0.8, key="id")[0],
        lambda p: p.select("id"),
    ]
    stream_stages = [
        lambda p: p.repeat(2),
        lambda p: p.skip(rng.randrange(50)),
        lambda p: p.take(rng.randrange(500)),
        lambda p: (p.repeat() if any(p) else p).take(rng.randrange(100)),
    ]
    for stage in rng.sample(block_stages, rng.randint(0, 4)) + rng.sample(stream_stages, rng.randint(0, 2)):
        pipeline = stage(pipeline)
    return pipeline.batch(rng.choice([1, 3, 32, 1000]), rng.choice(["keep", "drop", "pad"]))


@pytest.mark.parametrize("processes", [[0], [2], [0, 1, 0]], ids=str)
def test_the_service_gives_what_the_pipeline_gives(cluster, tmp_path, processes):
    for count in processes:
        cluster.worker(count)
    for case in range(24):
        rng = random.Random(f"{processes} {case}")
        pipeline = random_pipeline(rng, tmp_path / str(case))
        with cluster.read(pipeline, data_transfer_protocol=PROTOCOLS[case % 3]) as dataset:
            dataset.set_epoch(case % 2)
            assert plain(list(dataset)) == plain(list(pipeline.iterate(epoch=case % 2))), (case, pipeline)


def wide(batch):
    return {"id": batch["id"], "x": np.repeat(batch["id"][:, None], 4096, axis=1)}


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_keeping_every_batch_neither_blocks_nor_changes_any(cluster, protocol):
    cluster.worker(store_bytes=2 * MIB)
    batches = list(cluster.read(dc.range(2000).map_batches(wide).batch(10), data_transfer_protocol=protocol))
    assert ids(batches) == list(range(2000))
    assert all((batch["x"] == batch["id"][:, None]).all() for batch in batches)


def test_a_window_larger_than_the_store_still_finishes(cluster, caplog):
    cluster.worker(store_bytes=MIB)
    pipeline = dc.range(200).map_batches(wide).shuffle().batch(50)
    assert plain(list(cluster.read(pipeline))) == plain(list(pipeline))
    assert "--store-bytes" in caplog.text


def test_a_paused_consumer_holds_memory_to_the_budget_and_another_job_keeps_moving(cluster):
    budget, calls = 8 * MIB, []
    cluster.worker(store_bytes=budget)
    endless = dc.range(2000).map_batches(lambda batch: calls.append(1) or wide(batch)).repeat().batch(16)
    paused = iter(cluster.read(endless))
    next(paused)
    other = iter(cluster.read(dc.range(2000).map_batches(wide).batch(16)))
    for _ in other:
        assert cluster.dispatcher.status().workers[0].stored_bytes <= budget + MIB
    assert len(calls) < 100
    assert ids(itertools.islice(paused, 3)) == list(range(16, 64))


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_large_batches_rows_and_closures(cluster, protocol):
    cluster.worker(1)
    closure = np.arange(10 * MIB // 8)
    pipeline = dc.range(4).map(lambda row: {"x": np.concatenate([closure, closure]) + row["id"]}).batch(4)
    (batch,) = cluster.read(pipeline, data_transfer_protocol=protocol)
    assert batch["x"].nbytes == 80 * MIB
    assert batch["x"][:, -1].tolist() == [closure[-1] + n for n in range(4)]


def test_functions_run_in_other_processes_and_a_class_is_built_once_in_each(cluster):
    class Tag:
        def __init__(self):
            self.instance = os.urandom(4)

        def __call__(self, row):
            return {
                "pid": os.getpid(),
                "instance": self.instance,
                "loaded": {"jax", "torch", "tensorflow"} & set(sys.modules) != set(),
            }

    cluster.worker(2)
    seen = {tuple(row.values()) for row in cluster.read(dc.range(3000).map(Tag))}
    assert len(seen) == len({pid for pid, _, _ in seen} - {os.getpid()})
    assert not any(loaded for _, _, loaded in seen)


def test_without_processes_functions_share_the_tests_objects(cluster):
    cluster.worker(0)
    seen = set()
    list(cluster.read(dc.range(50).map(lambda row: seen.add(row["id"]) or row)))
    assert seen == set(range(50))


def test_an_exception_arrives_after_the_good_batches_with_its_origin(cluster, tmp_path):
    def explode(row):
        if row["id"] == 757:
            raise KeyError("no such thing")
        return row

    cluster.worker(1)
    batches = iter(cluster.read(dc.read_parquet(write_ids(tmp_path, [500, 500])).map(explode).batch(1)))
    assert ids(itertools.islice(batches, 757)) == list(range(757))
    for _ in range(2):
        with pytest.raises(dc.UserFunctionError, match="row 257 of") as caught:
            next(batches)
    error = caught.value
    assert (error.type_name, error.stage, error.file) == ("KeyError", "map(explode)", str(tmp_path / "001.parquet"))
    assert 'raise KeyError("no such thing")' in str(error)


def test_bad_input_is_named_at_registration(service, tmp_path):
    good = write_ids(tmp_path / "good", [5])
    (tmp_path / "empty").mkdir()
    (tmp_path / "cut.parquet").write_bytes((good / "000.parquet").read_bytes()[:-20])
    lock = threading.Lock()
    for pipeline, error, message in [
        (dc.read_parquet(tmp_path / "absent"), dc.SourceError, "absent does not exist"),
        (dc.read_parquet(tmp_path / "*.orc"), dc.SourceError, r"no file matches .*\*\.orc"),
        (dc.read_parquet(tmp_path / "empty"), dc.SourceError, "empty holds no"),
        (dc.read_parquet([good, tmp_path / "cut.parquet"]), dc.SourceError, "cut.parquet"),
        (dc.read_parquet(good, columns=["idd"]), dc.SchemaError, "'idd'"),
        (dc.read_parquet(good).select("idd"), dc.SchemaError, "'idd'.*'id', 'file'"),
        (dc.range(5).map(lambda row: row).split(0.5, key="user")[0], dc.SchemaError, "'user'"),
        (dc.range(5).map(lambda row: lock and row), dc.ShippingError, r"map\(<lambda>\) cannot be sent.*lock"),
    ]:
        with pytest.raises(error, match=message):
            dc.distribute(pipeline, service)


def test_a_file_damaged_inside_or_replaced_is_named(service, tmp_path):
    last = write_ids(tmp_path, [1000, 1000]) / "001.parquet"
    content = last.read_bytes()
    last.write_bytes(content[:4] + bytes(200) + content[204:])
    with dc.distribute(dc.read_parquet(tmp_path).batch(100), service) as dataset:
        batches = iter(dataset)
        assert ids(itertools.islice(batches, 10)) == list(range(1000))
        with pytest.raises(dc.SourceError, match=r"001\.parquet"):
            next(batches)
        write_ids(tmp_path, [1000, 999])
        with pytest.raises(dc.SourceError, match=r"001\.parquet changed"):
            list(dataset)


def test_a_module_missing_on_the_worker_is_named(cluster, monkeypatch):
    module = types.ModuleType("only_on_the_trainer")
    exec("def keep(row): return row", vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    cluster.worker(1)
    with pytest.raises(dc.ShippingError, match=r"'only_on_the_trainer'.*register_pickle_by_value"):
        cluster.read(dc.range(3).map(module.keep))
    module.__file__ = "/home/user/project/only_on_the_trainer.py"  # now it is the user's own
    assert ids(cluster.read(dc.range(3).map(module.keep))) == [0, 1, 2]


def test_another_python_is_refused_before_unpickling(cluster, monkeypatch, tmp_path):
    class Trap:
        def __call__(self, row):
            return row

        def __reduce__(self):
            return open, (tmp_path / "unpickled", "w")

    cluster.worker(1)
    with monkeypatch.context() as patch:
        patch.setattr(shipping, "PYTHON_VERSION", "3.99")
        with pytest.raises(dc.ShippingError, match=rf"Python 3\.99.*Python 3\.{sys.version_info.minor}"):
            cluster.read(dc.range(3).map(Trap()))
    assert not (tmp_path / "unpickled").exists()
    assert ids(cluster.read(dc.range(3))) == [0, 1, 2]


@contextlib.contextmanager
def silent_port(listening):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        if listening:
            held.listen()
        yield held


def test_a_wrong_address_is_named(cluster):
    with silent_port(listening=False) as held:
        address = f"127.0.0.1:{held.getsockname()[1]}"
        with pytest.raises(dc.UnavailableError, match=address):
            dc.distribute(dc.range(3), address, connect_timeout=0.2)
        with pytest.raises(dc.UnavailableError, match=address):
            WorkerServer(address, processes=0, connect_timeout=0.2)
    with pytest.raises(dc.DataServiceError, match="address is right"):
        dc.distribute(dc.range(3), cluster.worker().address)


def test_a_port_in_use_is_named(cluster):
    port = cluster.dispatcher.port
    for start in (
        lambda: DispatchServer(port),
        lambda: WorkerServer(cluster.target, processes=0, port=port),
        lambda: WorkerServer(cluster.target, processes=0, tcp_port=port),
    ):
        with pytest.raises(dc.UnavailableError, match=f"{port}.*in use"):
            start()


def test_both_servers_answer_health_checks(cluster):
    for address in (cluster.dispatcher.address, cluster.worker().address):
        with grpc.insecure_channel(address) as channel:
            reply = health_pb2_grpc.HealthStub(channel).Check(
                health_pb2.HealthCheckRequest(), metadata=[("authorization", "Bearer the-tests-token")]
            )
        assert reply.status == health_pb2.HealthCheckResponse.SERVING


def test_proxy_variables_are_ignored(monkeypatch):
    with silent_port(listening=True) as proxy:
        for name in ("grpc_proxy", "https_proxy", "http_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        with contextlib.closing(Cluster()) as cluster:
            cluster.worker()
            assert ids(cluster.read(dc.range(3), data_transfer_protocol="grpc")) == [0, 1, 2]
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()


def test_many_waiting_readers_starve_nobody(cluster):
    gate = Gate()
    cluster.worker()
    stuck = dc.range(1000).map(lambda row: (row["id"] == 100 and gate.hold()) or row).batch(1000)
    identity = dc.register_dataset(cluster.target, stuck)
    datasets = [
        dc.from_dataset_id(
            "distributed_epoch", cluster.target, identity, job_name="j", consumer_index=0, num_consumers=1
        )
        for _ in range(40)
    ]

    def work(dataset):
        if dataset is None:
            cluster.until(lambda status: len(status.jobs[0].readers) == 40)
            with dc.registration.connect(cluster.target) as connection:
                assert len(connection.status().workers) == 1
            return gate.open()
        with dataset:
            assert len(list(dataset)) == 1

    side_by_side(work, [*datasets, None])


def test_wire_size_follows_the_slice():
    with contextlib.closing(Store(MIB)) as store:
        written = []
        batch = pa.record_batch({"s": ["x" * 100] * 10_000, "l": [[1, 2]] * 10_000, "b": [True] * 10_000})
        Executor(lambda size: written.append(store.reserve(size)) or store.view(written[0]), memoryview(b""))._write(
            batch
        )
        store.publish(1, written[0])
        with encode(store, pb.FetchRequest(pieces=[pb.Piece(ticket=1, start=5003, stop=5006)])) as (header, parts):
            assert header.stream_bytes < 2000
            assert pa.ipc.open_stream(b"".join(parts)).read_next_batch().equals(batch.slice(5003, 3))


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/pod/box", {"pod/cpu.max": "50000 100000", "pod/box/cpu.max": "max 100000", "pod/box/memory.max": "4096"}),
        (
            "3:cpu,cpuacct:/box\n2:memory:/box",
            {
                "cpu/cpu.cfs_quota_us": "100000",
                "cpu/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "4096",
            },
        ),
    ],
)
def test_cgroup_limits_are_respected(tmp_path, groups, files):
    for name, content in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{n}": c for n, c in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert (resources.usable_cores(tmp_path), resources.usable_memory(tmp_path)) == (1, 4096)
    assert resources.usable_cores(tmp_path / "none") == len(os.sched_getaffinity(0))
