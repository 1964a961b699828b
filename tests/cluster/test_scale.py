"""What keeps a large cluster cheap for the dispatcher, and the benchmark that measures it."""

import collections
import subprocess
import sys

import pytest

import dataset_client as dc
from dataset_client.registration import connect
from dataset_core.order.blocks import BlockId
from dataset_core.order.outline import Node, Outline
from dataset_core.protos import service_pb2 as pb
from dispatcher.observe.monitor import Monitor
from dispatcher.outbox import BURST_SECONDS, NEWS_PER_SECOND, Outbox
from dispatcher.state.machine import State
from tests.support import DEADLINE, ROOT, ids

CUT = pb.Cut(block_rows=1)
SCAN = pb.ScanInfo(split_rows=[10**6], counted=True, row_bytes=1, expansion=1, cut=CUT)
OUTLINE = Outline(Node("scan", 0), None)
RECORD = pb.Dataset(uid="dataset", outline=OUTLINE.to_json(), description=pb.Description(scans=[SCAN]))


def state_with(workers):
    state = State(0)
    state.datasets.register(RECORD, 0)
    for number in range(workers):
        state.worker_joined(pb.WorkerInfo(id=f"worker {number}", executors=1, store_bytes=10**9))
    return state


def open_job(state, client, blocks):
    settings = pb.JobSettings(processing_mode=pb.DYNAMIC)
    state.client_opened(pb.Open(client=client, dataset_uid=RECORD.uid, settings=settings))
    wanted = [BlockId(0, 0, 0, 0, part).key for part in range(blocks)]
    state.client_said(client, pb.ClientMessage(demands=[pb.Demand(cuts=[CUT], wanted=wanted, whole=True)]))
    state.schedule()


def finish_one(state, worker, seconds):
    ticket = state.cluster.workers[worker].slots[0].queue[0].ticket
    report = pb.Report(ticket=ticket, outcome=pb.Outcome(rows=1, bytes=1), seconds=[seconds])
    state.worker_said(worker, pb.WorkerMessage(reports=[report]))
    state.schedule()


def test_a_new_job_takes_turns_with_one_that_keeps_the_queues_long():
    state = state_with(workers=1)
    open_job(state, "early", 1000)
    finish_one(state, "worker 0", 0.001)
    queue = state.cluster.workers["worker 0"].slots[0].queue
    assert len(queue) > 20
    open_job(state, "late", 1000)
    for _ in range(20):
        finish_one(state, "worker 0", 0.001)
    assert list(collections.Counter(attempt.subject.ledger for attempt in queue[-20:]).values()) == [10, 10]


def test_jobs_ask_ahead_for_a_share_of_the_executors_which_grows_with_their_use():
    state = state_with(workers=128)
    for number in range(15):
        open_job(state, f"idle {number}", 0)
    open_job(state, "busy", 32)
    assert state.take_update("busy").share == 8
    state.tick(1)
    assert (state.take_update("busy").share, state.take_update("idle 0").share) == (64, 8)


@pytest.mark.parametrize(("workers", "lingers"), [(2, False), (500, True)])
def test_only_many_workers_with_long_queues_are_asked_to_collect_their_reports(workers, lingers):
    state = state_with(workers)
    open_job(state, "client", 5000)
    assert not state.outbox.orders.pop("worker 0").linger_seconds
    finish_one(state, "worker 0", 0.25)
    assert bool(state.outbox.orders.pop("worker 0").linger_seconds) == lingers
    assert len(state.cluster.workers["worker 0"].slots[0].queue) == (4 if lingers else 2)


@pytest.mark.parametrize(("wanted", "lingers"), [(1000, True), (4, False)])
def test_reports_of_a_stream_under_way_wait_only_while_the_queue_lasts(wanted, lingers):
    state = state_with(workers=1)
    open_job(state, "client", wanted)
    finish_one(state, "worker 0", 0.04)
    assert not state.outbox.orders.pop("worker 0").linger_seconds
    state.tick(2)
    finish_one(state, "worker 0", 0.04)
    queue, linger = state.cluster.workers["worker 0"].slots[0].queue, state.outbox.orders["worker 0"].linger_seconds
    assert bool(linger) == lingers and linger < 0.04 * (len(queue) - 1)


def test_a_client_is_told_only_the_changes_to_the_workers():
    state = state_with(workers=100)
    open_job(state, "client", 0)
    assert len(state.take_update("client").workers.workers) == 100
    state.worker_joined(new := pb.WorkerInfo(id="new", executors=1))
    state.worker_left("worker 7", "killed")
    assert state.take_update("client").workers == pb.WorkerList(workers=[new], left=["worker 7"])


def test_mail_that_can_wait_goes_in_turn_at_a_bounded_rate_and_urgent_mail_at_once():
    outbox, clients = Outbox(), [str(number) for number in range(1000)]
    for client in clients:
        outbox.to_client(client, urgent=False)
    outbox.to_client(clients[-1])
    sent = outbox.due(0)
    assert len(sent) == pytest.approx(1 + BURST_SECONDS * NEWS_PER_SECOND, abs=1)
    while len(sent) < len(clients):
        now = outbox.next_due
        sent += outbox.due(now)
    assert sent == [clients[-1], *clients[:-1]]
    assert now == pytest.approx(998 / NEWS_PER_SECOND - BURST_SECONDS)


def test_the_idle_time_before_a_job_does_not_lower_the_clusters_rate():
    state = state_with(workers=1)
    monitor = Monitor(state)
    for second in range(1, 8):
        if second == 6:
            open_job(state, "client", 0)
        if second >= 6:
            message = pb.ClientMessage(demands=[pb.Demand(stats=pb.ReaderStats(rows=100 * (second - 5)))])
            monitor.client_said("client", message)
            state.client_said("client", message)
        state.tick(second)
        monitor.tick()
    assert monitor.summary.rates.rows_per_second == 100


def test_a_malformed_demand_ends_only_its_own_stream(cluster, caplog):
    cluster.worker()
    with connect(cluster.target) as connection:
        connection.register(RECORD)
        opening = pb.Open(client="bad", dataset_uid=RECORD.uid, settings=pb.JobSettings(processing_mode=pb.DYNAMIC))
        messages = [pb.ClientMessage(open=opening), pb.ClientMessage(demands=[pb.Demand(cuts=[CUT], wanted=[b"?"])])]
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
    rows = benchmark("dispatcher", "--simulated=4", "--consumers=3", "--offered=400")
    assert [(row["Jobs"], row["Dropped"]) for row in rows] == [("private", "0"), ("coordinated", "0")]


def test_the_benchmark_reads_from_real_workers():
    (row,) = benchmark("workers", "--workers", "2")
    assert row["Workers"] == "2" and not row["Rows/s"].startswith("0")
