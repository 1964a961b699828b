"""What keeps a large cluster cheap for the dispatcher, and the benchmark that measures it."""

import collections
import subprocess
import sys

import pytest

import dataset_client as dc
from benchmarks.scale import images
from benchmarks.scale.consumers import ranges_per_batch
from benchmarks.scale.workers import Work
from dataset_client.registration import connect
from dataset_core.order.outline import Node, Outline, Sizes
from dataset_core.protos import service_pb2 as pb
from dispatcher.observe.monitor import Monitor
from dispatcher.state.machine import State
from tests.support import DEADLINE, ROOT, ids


def rows_dataset(rows):
    """Each row is a block of level 0."""
    outline = Outline(Node("scan", 0, sizes=Sizes(block_rows=1), row_bytes=1)).to_json()
    description = pb.Description(scans=[pb.ScanInfo(split_rows=[rows], counted=True, row_bytes=1)], outline=outline)
    return pb.Dataset(uid=f"{rows} rows", outline=outline, description=description)


RECORD = rows_dataset(10**5)


def state_with(workers):
    state = State(0)
    for number in range(workers):
        state.worker_joined(pb.WorkerInfo(id=f"worker {number}", executors=1, store_bytes=10**9))
    return state


def open_job(state, client, record=RECORD, consumers=0):
    settings = pb.JobSettings(processing_mode=pb.DYNAMIC, num_consumers=consumers)
    state.register(record)
    state.client_opened(
        pb.Open(client=client, dataset_uid=record.uid, settings=settings, job_name="pod" if consumers else "")
    )


def read(state, client, record=RECORD, size=1, index=0, consumers=0):
    open_job(state, client, record, consumers)
    outline = record.description.outline
    start = pb.Start(outline=outline, size=size, remainder="drop", index=index, consumers=consumers or 1)
    state.client_said(client, pb.ClientMessage(demands=[pb.Demand(start=start)]))
    state.schedule()


def queue_of(state, worker):
    return state.cluster.workers[worker].slots[0].queue


def finish_one(state, worker, seconds):
    report = pb.Report(ticket=queue_of(state, worker)[0].ticket, outcome=pb.Outcome(rows=1, bytes=1), seconds=[seconds])
    state.worker_said(worker, pb.WorkerMessage(reports=[report]))
    state.schedule()


def pass_time(state, now):
    state.tick(now)
    state.schedule()


def test_a_new_job_takes_turns_with_one_that_keeps_the_queues_long():
    state = state_with(workers=1)
    read(state, "early", size=500)
    finish_one(state, "worker 0", 0.001)
    queue = queue_of(state, "worker 0")
    assert len(queue) > 20
    read(state, "late", size=500)
    for _ in range(100):
        finish_one(state, "worker 0", 0.001)
    assert list(collections.Counter(attempt.subject.ledger for attempt in queue[-20:]).values()) == [10, 10]


def test_jobs_look_ahead_for_a_share_of_the_executors_which_grows_with_their_use():
    state = state_with(workers=128)
    for number in range(15):
        open_job(state, f"idle {number}")
    read(state, "busy")
    running = len(state.cluster.attempts)
    assert state.jobs["busy"].executors == 8 and running == 32
    pass_time(state, 1)
    pass_time(state, 2)
    assert state.jobs["idle 0"].executors == 8
    assert state.jobs["busy"].executors >= 2 * running and len(state.cluster.attempts) > 2 * running


def test_many_workers_collect_their_reports_for_longer_and_have_deeper_queues():
    lingers, depths = [], []
    for workers in (2, 500):
        state = state_with(workers)
        read(state, "client")
        finish_one(state, "worker 0", 0.1)
        assert not state.outbox.orders.pop("worker 0").linger_seconds
        state.tick(6)
        finish_one(state, "worker 0", 0.1)
        lingers.append(max(orders.linger_seconds for orders in state.outbox.orders.values()))
        depths.append(max(len(queue_of(state, worker)) for worker in state.cluster.workers))
    assert lingers == pytest.approx([0.1, 0.5])
    assert depths == [3, 7]


@pytest.mark.parametrize(("blocks", "lingers"), [(1000, True), (3, False)])
def test_reports_of_a_stream_under_way_wait_only_while_the_queue_lasts(blocks, lingers):
    state = state_with(workers=1)
    read(state, "client", rows_dataset(blocks), size=100)
    finish_one(state, "worker 0", 0.04)
    assert not state.outbox.orders.pop("worker 0").linger_seconds
    state.tick(2)
    finish_one(state, "worker 0", 0.04)
    queue, linger = queue_of(state, "worker 0"), state.outbox.orders["worker 0"].linger_seconds
    assert bool(linger) == lingers and linger < 0.04 * (len(queue) - 1)


def test_a_client_is_told_only_the_changes_to_the_workers():
    state = state_with(workers=100)
    open_job(state, "client")
    assert len(state.outbox.updates.pop("client").workers.workers) == 100
    state.worker_joined(new := pb.WorkerInfo(id="new", executors=1))
    state.worker_left("worker 7", "killed")
    assert state.outbox.updates.pop("client").workers == pb.WorkerList(workers=[new], left=["worker 7"])


@pytest.mark.parametrize("image_seconds", [0.0002, 0.001, 0.01])
def test_a_coordinated_consumer_is_told_only_of_its_own_batches_and_each_is_at_most_two_ranges(image_seconds):
    consumers, size, steps = 16, images.BATCH_ROWS, 16
    state, record, work = state_with(workers=4), images.described(), Work(image_seconds)
    work.load(record)
    for index in range(consumers):
        read(state, str(index), record, size, index, consumers)
    first_rows, told = {}, {index: [] for index in range(consumers)}  # each block's place in the stream, by ticket
    for _ in range(1000):
        if all(sum(each.steps for each in deliveries) >= steps for deliveries in told.values()):
            break
        first_rows |= {ticket: attempt.subject.id.part for ticket, attempt in state.cluster.attempts.items()}
        for worker in state.cluster.workers:
            reports = map(work.report, state.outbox.orders.pop(worker, pb.Orders()).assignments)
            state.worker_said(worker, pb.WorkerMessage(reports=reports))
        for index, deliveries in told.items():
            deliveries += state.outbox.updates.pop(str(index), pb.ClientUpdate()).readers[0].deliveries
            demand = pb.Demand(row=deliveries[-1].stop if deliveries else 0)
            state.client_said(str(index), pb.ClientMessage(demands=[demand]))
        state.schedule()
    for index, deliveries in told.items():
        rows = [
            first_rows[part.ticket] + part.start + step * size * consumers + row
            for each in deliveries
            for part in each.ranges
            for step in range(part.count)
            for row in range(part.rows)
        ]
        assert rows == [row for row in range(deliveries[-1].stop) if row // size % consumers == index]
        ranges = [count for each in deliveries for count in ranges_per_batch(each, size)]
        # The first blocks were cut before any had been measured, and are smaller if the sample was slow.
        assert len(ranges) >= steps and max(ranges[steps // 2 :]) <= 2


def test_the_idle_time_before_a_job_does_not_lower_the_clusters_rate():
    state = state_with(workers=1)
    monitor = Monitor(state)
    for second in range(1, 8):
        if second == 6:
            read(state, "client")
        if second >= 6:
            message = pb.ClientMessage(demands=[pb.Demand(stats=pb.ReaderStats(rows=100 * (second - 5)))])
            monitor.client_said("client", message)
            state.client_said("client", message)
        state.tick(second)
        monitor.tick()
    assert monitor.summary().rates.rows_per_second == 100


def test_a_malformed_demand_ends_only_its_own_stream(cluster, caplog):
    cluster.worker()
    with connect(cluster.target) as connection:
        connection.register(RECORD)
        opening = pb.Open(client="bad", dataset_uid=RECORD.uid, settings=pb.JobSettings(processing_mode=pb.DYNAMIC))
        messages = [pb.ClientMessage(open=opening), pb.ClientMessage(demands=[pb.Demand(start=pb.Start(outline="?"))])]
        list(connection.stub.Read(iter(messages), metadata=connection.credentials.metadata, timeout=DEADLINE))
    assert "Ending the stream of bad" in caplog.text
    assert ids(cluster.read(dc.range(10).batch(4))) == list(range(10))


def benchmark(*arguments):
    """The lines of its one table."""
    line = [sys.executable, "-m", "benchmarks.scale", "--seconds=0.5", "--warm-up=0", "--repeats=1", *arguments]
    done = subprocess.run(line, cwd=ROOT, capture_output=True, text=True, timeout=DEADLINE)
    assert done.returncode == 0, done.stderr
    header, _, *rows = (text.strip("| ").split(" | ") for text in done.stdout.splitlines() if text.startswith("|"))
    return [dict(zip(header, row, strict=True)) for row in rows]


@pytest.mark.skipif(sys.platform != "linux", reason="it holds processes to cores")
def test_the_benchmark_drives_the_dispatcher():
    rows = benchmark("dispatcher", "--simulated=4", "--executors=2", "--consumers=3")
    assert [(row["Jobs"], row["Dropped"]) for row in rows] == [("private", "0"), ("coordinated", "0")]


def test_the_benchmark_reads_from_real_workers():
    (row,) = benchmark("workers", "--workers", "2")
    assert row["Workers"] == "2" and not row["Rows/s"].startswith("0")
