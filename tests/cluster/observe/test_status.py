"""One snapshot behind stats(), the status command, the metrics and the dashboard's figures."""

import contextlib
import json
import re
import subprocess
import time
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from urllib.parse import urlsplit

import pytest
from prometheus_client.parser import text_string_to_metric_families

import dataset_client as dc
from dataset_client.cli.status import render
from dispatcher import DispatchServer
from dispatcher.observe import past
from tests.cluster.test_access import certify
from tests.support import DEADLINE, Cluster, Gate, command, ids, side_by_side, write_ids

NAME = 'a "job"\n<b>\\ \x1b[2J'
KEPT = 2


@pytest.fixture
def cluster():
    with contextlib.closing(Cluster(http_port=0)) as cluster:
        yield cluster


def get(cluster, path, token="the-tests-token", tls=None):
    place = urlsplit(cluster.dispatcher.url).netloc
    connection = HTTPSConnection(place, context=tls.context(server=False)) if tls else HTTPConnection(place)
    with contextlib.closing(connection):
        connection.request("GET", path, headers={"Authorization": f"Bearer {token}"} if token else {})
        reply = connection.getresponse()
        return reply.status, reply.read().decode()


def overview(cluster):
    return json.loads(get(cluster, "/status.json")[1])


def metrics(cluster):
    families = text_string_to_metric_families(get(cluster, "/metrics")[1])
    return {sample.name.removeprefix("dataset_service_"): sample for each in families for sample in each.samples}


def status_command(cluster, *flags):
    return [command("dataset-client"), "status", f"--dispatcher={cluster.target}", *flags]


def costly(row):
    time.sleep(0.004)  # the cost under study
    return row


def test_every_view_shows_the_same_figures_while_the_trainer_is_idle(cluster):
    cluster.worker()
    pipeline = dc.range(1000).batch(100, remainder="drop")
    dataset = cluster.read(pipeline, job_name=NAME, consumer_index=0, num_consumers=1)
    assert len(list(dataset)) == 10
    batches = iter(dataset)
    for _ in range(3):
        next(batches)
    cluster.until(lambda status: status.jobs[0].delivered.rows == 1300)

    stats = dataset.stats()
    assert (stats["rows"], stats["bytes"], stats["job"]["rows"], stats["cluster"]["rows"]) == (300, 2400, 1300, 1300)
    for text in (subprocess.check_output(status_command(cluster, "--json")), get(cluster, "/status.json")[1]):
        (job,) = json.loads(text)["jobs"]
        assert (job["name"], job["rows"], job["epoch"], job["progress"]) == (NAME, 1300, 1, 0.3)
        assert job["stage_seconds"]["range"] >= stats["job"]["stage_seconds"]["range"] > 0  # it may still read ahead
    samples = metrics(cluster)
    assert (samples["job_rows_total"].value, samples["job_rows_total"].labels["name"]) == (1300, NAME)
    assert (samples["job_progress_ratio"].value, samples["worker_executors"].value) == (0.3, 1)
    table = subprocess.check_output(status_command(cluster), text=True)
    assert "30%" in table and "1,300" in table and "\x1b" not in table
    assert 'a "job"\\n<b>\\ \\x1b[2J' in table

    dataset.close()
    assert dataset.stats()["job"] is None
    assert cluster.until(lambda status: not status.jobs).summary.delivered.rows == 1300
    (ended,) = overview(cluster)["ended_jobs"]
    assert (ended["name"], ended["state"], ended["rows"], ended["failure"]) == (NAME, "finished", 1300, None)


def test_a_function_that_sleeps_is_named_and_more_workers_are_asked_for(cluster):
    cluster.worker()
    dataset = cluster.read(dc.range(4096).map(costly).repeat().batch(32))
    for _ in dataset:
        if (stats := dataset.stats())["job"]["bound"] == "input":
            break
    assert "costly" in stats["job"]["slowest_stage"] in stats["job"]["verdict"]
    assert stats["cluster"]["verdict"].startswith("input-bound: add")
    assert stats["cluster"]["recommended_workers"] > 1


def test_a_trainer_that_takes_its_time_needs_fewer_workers(cluster):
    cluster.workers(3)
    batches = iter(cluster.read(dc.range(100_000).batch(10)))
    next(batches)
    status = cluster.until(lambda status: status.jobs[0].diagnosis.bound == "trainer")
    assert (status.summary.recommended_workers, status.summary.verdict) == (1, "trainer-bound: remove 2 workers")


def test_a_wait_counts_while_it_lasts(cluster, request):
    gate = Gate()
    request.addfinalizer(gate.open)
    cluster.worker()
    armed = []
    dataset = cluster.read(dc.range(10).map(lambda row: (gate.hold() if armed else None) or row).batch(10))
    armed.append(True)

    def watch():
        cluster.until(lambda status: status.jobs[0].delivered.wait_seconds > 0.5 and not status.jobs[0].delivered.rows)
        gate.open()

    assert len(side_by_side(lambda step: step(), [lambda: list(dataset), watch])[0]) == 1


@pytest.mark.parametrize("bad_row", [0, 777])  # among the first rows, before there is a job, or later
def test_a_failed_job_stays_at_the_top_whatever_follows_it(cluster, bad_row, monkeypatch):
    monkeypatch.setattr(past, "KEPT", KEPT)
    cluster.restart()
    cluster.worker()
    pipeline = dc.range(1000).map(lambda row: int("<i>") if row["id"] == bad_row else row).batch(100)
    with pytest.raises(dc.UserFunctionError), dc.distribute(pipeline, cluster.target, job_name="train") as dataset:
        list(dataset)
    for number in range(KEPT + 1):
        skipping = dc.range(9).map(lambda row, n=number: int(f"x{n}") if row["id"] == 8 else row).skip_errors(1)
        with dc.distribute(skipping.batch(8), cluster.target) as dataset:
            assert len(list(dataset)) == 1
    cluster.until(lambda status: not status.jobs)

    found = overview(cluster)
    assert [job["state"] for job in found["ended_jobs"]] == ["failed"] + KEPT * ["finished"]
    assert "'<i>'" in found["ended_jobs"][0]["failure"]["reason"] and "'<i>'" in found["problems"][0]["message"]
    assert len(found["skips"]) == KEPT and metrics(cluster)["failed_jobs_total"].value == 1
    assert re.match(r"train failed \d+ s ago: UserFunctionError: .*'<i>'", render(found))
    assert cluster.read(dc.range(1)).stats()["cluster"]["alert"].startswith("train failed")


def test_each_named_input_of_a_mix_is_shown(cluster):
    cluster.worker()
    mixed = dc.mix({"web": dc.range(1000), "code": dc.range(20).repeat()}, weights={"web": 3, "code": 1})
    batches = iter(cluster.read(mixed.batch(100)))
    next(batches), next(batches)
    cluster.until(lambda status: any(sum(e.rows for e in r.inputs.values()) == 200 for r in status.jobs[0].readers))
    found = overview(cluster)
    assert found["jobs"][0]["inputs"] == {"code": {"rows": 50, "passes": 2}, "web": {"rows": 150, "passes": 0}}
    assert "input code: 50 rows, 2 passes" in render(found)
    assert re.search(r'job_input_rows{id="\w+",input="web",name=""} 150', get(cluster, "/metrics")[1])


def test_a_worker_that_was_lost_is_told_from_one_that_was_stopped(cluster):
    stopped, lost = cluster.workers(2)
    stopped.drain()
    lost.kill()
    cluster.until(lambda status: not status.workers)
    states = {worker["address"]: worker["state"] for worker in overview(cluster)["left_workers"]}
    assert states == {stopped.address: "left", lost.address: "lost"}
    assert metrics(cluster)["lost_workers_total"].value == 1
    assert re.search(rf"{lost.address} +lost +\d+ s ago +its connection closed", render(overview(cluster)))


def test_each_job_that_is_stuck_says_what_it_waits_for(cluster, request, tmp_path):
    gate, files = Gate(), dc.read_parquet(write_ids(tmp_path, [1000, 1000], row_group_size=500))
    request.addfinalizer(gate.open)
    for tag in ("a", "b"):
        cluster.worker(tags=tag)

    def stuck_at(number):
        return files.map(lambda row: (gate.hold() if row["id"] == number else None) or row).batch(100)

    def watch():
        try:
            cluster.until(lambda s: sum(job.diagnosis.bound == "waiting" for job in (*s.jobs, *s.starting_jobs)) == 3)
            return overview(cluster)
        finally:
            gate.open()
            cluster.worker(tags="gpu")

    found, *_ = side_by_side(
        lambda step: step(),
        [
            watch,
            lambda: gate.reached.wait(DEADLINE) and list(cluster.read(stuck_at(0), job_name="first", worker_tags="a")),
            lambda: list(cluster.read(stuck_at(1777), job_name="later", worker_tags="b")),
            lambda: list(cluster.read(files.batch(100), job_name="tagged", worker_tags="gpu")),
        ],
    )
    waits = {job["name"]: job["waiting_for"] for job in found["jobs"]}
    assert re.match("waiting: (first|later) waits for ", found["cluster"]["verdict"])
    assert waits["tagged"] == "a worker with the tag GPU"
    assert waits["first"].startswith(f"the first rows of read_parquet({tmp_path}) through map(<lambda>) at test_status")
    first, last = re.match(rf"rows (\d+) to (\d+) of {tmp_path}/001.parquet through map", waits["later"]).groups()
    assert int(first) <= 777 <= int(last)


def test_functions_are_told_apart_and_a_checkpoint_does_not_care_where_they_are(cluster):
    def build(blank_lines):
        text = "\n" * blank_lines + "(dc.range(8).map(lambda r: r)\n.map(lambda r: r).map(lambda r: r).map(costly))"
        return cluster.read(eval(compile(text, "/a/train.py", "eval")).batch(4))

    cluster.worker()
    dataset, moved = build(0), build(5)
    next(batches := iter(dataset))
    assert [stage for stage in dataset.stats()["job"]["stage_seconds"] if stage.startswith("map")] == [
        "map(<lambda>) at train.py:1",
        "map(<lambda>) at train.py:2",
        "map(<lambda>) at train.py:2 #2",
        "map(costly)",
    ]
    moved.load_state_dict(dataset.state_dict())
    assert ids(moved) == ids(batches) == [4, 5, 6, 7]


@pytest.mark.parametrize("path", ["/", "/status.json", "/metrics", "/other"])
def test_every_path_needs_the_token(cluster, path):
    cluster.worker(tags="secret-tag")
    for token in (None, "wrong", "é"):
        code, body = get(cluster, path, token)
        assert code == 401 and "secret-tag" not in body
    assert get(cluster, path)[0] == (404 if path == "/other" else 200)


def test_under_mutual_tls_http_needs_a_certificate_too(tmp_path):
    tls = dc.TLS(*certify(tmp_path, "cluster"), mutual=True)
    with contextlib.closing(Cluster(http_port=0, tls=tls)) as cluster:
        assert cluster.dispatcher.url.startswith("https://")
        for refused in (None, dc.TLS(tls.ca)):
            with pytest.raises((OSError, HTTPException)):
                get(cluster, "/metrics", tls=refused)
        assert get(cluster, "/metrics", tls=tls)[0] == 200


def test_a_taken_http_port_is_named(cluster):
    with pytest.raises(dc.UnavailableError, match="--http-port"):
        DispatchServer(http_port=urlsplit(cluster.dispatcher.url).port)


def test_watch_prints_snapshots_as_the_cluster_changes(cluster):
    arguments = status_command(cluster, "--watch", "--json", "--interval=0.05")
    with subprocess.Popen(arguments, stdout=subprocess.PIPE) as watch:
        try:
            assert json.loads(watch.stdout.readline())["workers"] == []
            worker = cluster.worker()
            found = next(workers for line in watch.stdout if (workers := json.loads(line)["workers"]))
            assert found[0]["address"] == worker.address
        finally:
            watch.kill()
            watch.wait(DEADLINE)
