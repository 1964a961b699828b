"""The dashboard in headless Chromium, during real jobs. With SCREENSHOT=file.png it also takes the docs' picture."""

import contextlib
import inspect
import os
import re
import shutil
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

import dataset_client as dc
from tests.support import DEADLINE, Cluster, Gate, command, write_ids

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
MARKUP = "<img src=x onerror=document.title='owned'>"

expect.set_options(timeout=1000 * DEADLINE)


@pytest.fixture
def cluster():
    with contextlib.closing(Cluster(http_port=0)) as cluster:
        yield cluster


@pytest.fixture
def page(cluster):
    requests, errors = [], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)
        page = browser.new_page(viewport={"width": 1120, "height": 700})
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: "Security Policy" in message.text and errors.append(message.text))
        yield page
        browser.close()
    assert not errors
    assert {urlsplit(url).netloc for url in requests} == {urlsplit(cluster.dispatcher.url).netloc}


def link(cluster):
    words = [command("dataset-client"), "dashboard", f"--dispatcher={cluster.target}"]
    return subprocess.check_output(words, text=True).strip()


def status(cluster):
    return subprocess.check_output([command("dataset-client"), "status", f"--dispatcher={cluster.target}"], text=True)


def fail(cluster, name, message):
    pipeline = dc.range(1000).map(lambda row: int(message) if row["id"] == 777 else row).batch(100)
    with pytest.raises(dc.UserFunctionError), dc.distribute(pipeline, cluster.target, job_name=name) as dataset:
        list(dataset)


def job(page, name):
    return page.locator(".job", has=page.locator(".name", has_text=name))


def decode(row):
    time.sleep(0.0002)
    return {"image": np.zeros((48, 48, 3), np.uint8)}


def augment(row):
    time.sleep(0.002)
    return row


@contextlib.contextmanager
def training(dataset, step_seconds):
    stop = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        trainer = pool.submit(lambda: any(stop.wait(step_seconds) for _ in range(1000) for _ in dataset))
        try:
            yield
        finally:
            stop.set()
        trainer.result()


def test_it_shows_a_running_job_and_what_holds_it_up(cluster, page):
    picture = os.environ.get("SCREENSHOT")
    cluster.worker(processes=1)
    dataset = cluster.read(dc.range(40_000).map(decode).map(augment).batch(64), job_name="resnet")
    with training(dataset, 0.04):
        page.goto(link(cluster))
        expect(page.locator("#verdict")).to_contain_text("input-bound: add")
        assert "token" not in page.url
        if picture:
            page.wait_for_function("() => document.querySelector('polyline').points.length > 14")
        cluster.worker(processes=1)
        expect(page.locator("#workers tr")).to_have_count(2)
        if picture:
            page.wait_for_function("() => document.querySelector('polyline').points.length > 29")
            page.screenshot(path=picture, full_page=True)
        expect(page.locator(".job .name")).to_have_text("resnet")
        expect(page.locator(".job .stage").first).to_contain_text("augment")
        expect(page.locator(".job")).to_contain_text(re.compile(r"epoch \d+ · \d+%"))
        heights = page.evaluate("[...document.querySelector('polyline.rows').points].map((point) => point.y)")
        assert len(set(heights)) > 1
    dataset.close()
    cluster.dispatcher.stop()
    expect(page.locator("#connection")).to_contain_text("does not answer")


def test_it_needs_the_token_and_keeps_users_text_as_text(cluster, page):
    cluster.worker(tags=MARKUP)
    cluster.read(dc.range(10), job_name=MARKUP)
    with pytest.raises(dc.UserFunctionError):
        list(cluster.read(dc.range(10).map(lambda row: int(MARKUP))))

    assert page.goto(cluster.dispatcher.url).status == 401
    page.fill("#token", "wrong")
    page.click("button")
    expect(page.locator("#connection")).to_have_text("The token is wrong.")
    assert MARKUP not in page.locator("body").text_content()
    page.fill("#token", os.environ["DATASET_SERVICE_TOKEN"])
    page.click("button")
    for place in ("#alert", "#jobs", "#workers", "#problems"):
        expect(page.locator(place)).to_contain_text(MARKUP)
    assert (page.locator("img").count(), page.title()) == (0, "dataset-service")


def test_a_failure_stays_at_the_top_with_the_jobs_and_workers_that_have_gone(cluster, page):
    lost, _ = cluster.workers(2)
    fail(cluster, "broken", "not a number")
    lost.kill()
    for number in range(12):
        skipping = dc.range(9).map(lambda row, n=number: int(f"x{n}") if row["id"] == 8 else row).skip_errors(1)
        with dc.distribute(skipping.batch(8), cluster.target, job_name=f"done{number}") as dataset:
            list(dataset)
    with training(cluster.read(dc.range(10**6).batch(10), job_name="healthy"), 0.05):
        page.goto(link(cluster))
        expect(page.locator("#verdict")).to_contain_text("trainer-bound")
        expect(page.locator("main > :first-child")).to_contain_text(re.compile("broken failed .* ago.*not a number"))
        expect(page.locator("#alert")).to_be_in_viewport()
        expect(page.locator("#verdict")).not_to_have_class(re.compile("trainer"))
    expect(page.locator("#ended .ended").first).to_contain_text(re.compile("broken failed · .* ago.*not a number"))
    expect(page.locator("#ended")).to_contain_text("done11 finished")
    expect(page.locator("#left")).to_contain_text(re.compile(f"{lost.address} lost · .* ago .* its connection closed"))
    expect(page.locator("#problems")).to_contain_text("not a number")
    expect(page.locator("#skips")).to_contain_text("x11")


def test_the_page_goes_on_while_text_is_selected_and_old_figures_show_their_age(cluster, page):
    cluster.worker()
    fail(cluster, "first", "copy me")
    page.set_viewport_size({"width": 1120, "height": 300})
    page.goto(link(cluster))
    page.locator("#problems pre").select_text()
    assert "copy me" in (selected := page.evaluate("getSelection().toString()"))
    fail(cluster, "second", "a newer error")
    expect(page.locator("#problems")).to_contain_text("a newer error")
    assert page.evaluate("getSelection().toString()") == selected

    page.evaluate("scrollTo(0, document.body.scrollHeight)")
    age, port = page.locator("#connection"), urlsplit(cluster.dispatcher.url).port
    cluster.dispatcher.kill()
    expect(age).to_contain_text(re.compile(r"These figures are [4-9] s old. The dispatcher does not answer"))
    expect(age).to_be_in_viewport()
    expect(page.locator("#verdict")).not_to_be_in_viewport()
    cluster.restart(http_port=port)
    expect(page.locator("#problems")).to_be_hidden()
    expect(age).to_have_text("")

    unanswered = []
    page.route("**/status.json", lambda route: unanswered.append(route))
    expect(age).to_have_text(re.compile(r"^These figures are \d+ s old.\s*$"))  # before the request gives up
    for route in unanswered:
        route.abort()


def test_stuck_jobs_say_what_they_wait_for(cluster, page, tmp_path):
    gate, files = Gate(), dc.read_parquet(write_ids(tmp_path, [1000, 1000]))
    for tag in ("a", "b"):
        cluster.worker(tags=tag)

    def read(name, tag, stuck_at):
        assert name != "first" or gate.reached.wait(DEADLINE)  # functions in one process take turns
        pipeline = files.map(lambda row: (gate.hold() if row["id"] == stuck_at else None) or row).batch(100)
        return len(list(cluster.read(pipeline, job_name=name, worker_tags=tag)))

    page.goto(link(cluster))
    with ThreadPoolExecutor(3) as pool:
        reads = pool.map(read, ("first", "later", "tagged"), ("a", "b", "GPU"), (0, 1777, None))
        try:
            expect(job(page, "first")).to_contain_text(f"waiting for the first rows of read_parquet({tmp_path})")
            expect(job(page, "later")).to_contain_text(re.compile(rf"waiting for rows \d+ to \d+ of {tmp_path}/001"))
            expect(job(page, "tagged")).to_contain_text("waiting for a worker with the tag GPU")
            expect(page.locator("#verdict")).to_contain_text("waits for")
        finally:
            gate.open()
            cluster.worker(tags="GPU")
    assert list(reads) == [20, 20, 20]


def test_lambdas_are_told_apart_and_only_a_known_length_gets_a_share(cluster, page):
    cluster.worker()
    source, line = dc.range(1000), inspect.currentframe().f_lineno
    three = source.map(lambda row: row)
    three = three.map(lambda row: row)
    three = three.map(lambda row: row)
    pipelines = {"three": three, "forever": source.repeat(), "filtered": source.filter(lambda row: row["id"] % 2)}
    pipelines["mixed"] = dc.mix({"web": source, "code": dc.range(20).repeat()}, weights={"web": 1, "code": 1})
    iterators = [iter(cluster.read(each.batch(100), job_name=name)) for name, each in pipelines.items()]
    for batches in iterators:
        next(batches)
    page.goto(link(cluster))
    for number in (line + 1, line + 2, line + 3):
        expect(job(page, "three").locator(".stage", has_text=f"<lambda>) at test_dashboard.py:{number}")).to_have_count(
            1
        )
    expect(job(page, "mixed").locator(".mixed")).to_have_text(["code: 50 rows, 2 passes", "web: 50 rows, 0 passes"])
    for name, length in (("three", "10%"), ("forever", "endless"), ("filtered", "length unknown")):
        expect(job(page, name).locator(".position")).to_have_text(f"epoch 0 · {length}")
        expect(job(page, name).locator(".title")).to_contain_text("input: 1,000 rows")


def test_the_advice_for_three_jobs_holds_when_workers_join(cluster, page):
    cluster.worker(processes=1)
    with contextlib.ExitStack() as stack:
        for _ in range(3):  # each needs about 0.8 executors
            pipeline = dc.range(10**6).map(lambda row: time.sleep(0.02) or row).batch(4)
            stack.enter_context(training(cluster.read(pipeline), 0.125))
        page.goto(link(cluster))
        expect(page.locator(".job .verdict", has_text="input-bound")).to_have_count(3)
        advised = {cluster.dispatcher.status().summary.recommended_workers}
        cluster.workers(4, processes=1)
        cluster.until(lambda now: advised.add(now.summary.recommended_workers) or "remove" in now.summary.verdict)
        expect(page.locator("#verdict")).to_contain_text(re.compile("trainer-bound: remove [12] worker"))
    assert advised <= {3, 4}


def test_a_worker_that_is_kept_from_a_job_is_shown_with_the_error(cluster, page, tmp_path):
    def needs_it(row):
        import only_here  # noqa: F401

        return augment(row)

    (tmp_path / "only_here.py").touch()
    cluster.worker(processes=1, search_path=[str(tmp_path)])
    with training(cluster.read(dc.range(10**6).map(needs_it).batch(10), job_name="picky"), 0.001):
        lacking = cluster.worker(processes=1).address
        page.goto(link(cluster))
        expect(job(page, "picky")).to_contain_text(re.compile(f"kept from worker {lacking}: .*only_here"))
        expect(page.locator("#workers tr", has_text=lacking)).to_contain_text("kept from picky")
        expect(page.locator("#alert")).to_be_hidden()
        assert re.search(f"kept from worker {lacking}: .*only_here", status(cluster))
