"""One snapshot behind stats(), the status command, the metrics and the dashboard's figures."""

import contextlib
import json
import subprocess
import time
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from urllib.parse import urlsplit

import pytest
from prometheus_client.parser import text_string_to_metric_families

import dataset_client as dc
from dispatcher import DispatchServer
from tests.cluster.test_access import certify
from tests.support import DEADLINE, Cluster, Gate, command, side_by_side

NAME = 'a "job"\n<b>\\ \x1b[2J'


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
        assert job["stage_seconds"] == stats["job"]["stage_seconds"] != {}
    families = text_string_to_metric_families(get(cluster, "/metrics")[1])
    samples = {sample.name.removeprefix("dataset_service_"): sample for each in families for sample in each.samples}
    assert (samples["job_rows_total"].value, samples["job_rows_total"].labels["name"]) == (1300, NAME)
    assert (samples["job_progress_ratio"].value, samples["worker_executors"].value) == (0.3, 1)
    table = subprocess.check_output(status_command(cluster), text=True)
    assert "30%" in table and "1,300" in table and "\x1b" not in table
    assert 'a "job"\\n<b>\\ \\x1b[2J' in table

    dataset.close()
    assert dataset.stats()["job"] is None
    assert cluster.until(lambda status: not status.jobs).summary.delivered.rows == 1300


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


def test_an_error_is_listed_after_its_job_has_gone(cluster):
    cluster.worker()
    with pytest.raises(dc.UserFunctionError):
        list(dc.distribute(dc.range(10).map(lambda row: int("<i>")), cluster.target))
    assert "'<i>'" in json.loads(get(cluster, "/status.json")[1])["problems"][0]["message"]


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
