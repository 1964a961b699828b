"""The dashboard in headless Chromium, during real jobs. With SCREENSHOT=file.png it also takes the docs' picture."""

import contextlib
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
from tests.support import DEADLINE, Cluster, command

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
    flags = [f"--dispatcher={cluster.target}", f"--http-port={urlsplit(cluster.dispatcher.url).port}"]
    return subprocess.check_output([command("dataset-client"), "dashboard", *flags], text=True).strip()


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
    cluster.worker()
    dataset = cluster.read(dc.range(16_000).map(decode).map(augment).batch(64), job_name="resnet")
    with training(dataset, 0.04):
        page.goto(link(cluster))
        expect(page.locator("#verdict")).to_contain_text("input-bound: add")
        assert "token" not in page.url
        if picture:
            page.wait_for_function("() => document.querySelector('polyline').points.length > 14")
        cluster.worker()
        expect(page.locator("#workers tr")).to_have_count(2)
        if picture:
            page.wait_for_function("() => document.querySelector('polyline').points.length > 29")
            page.screenshot(path=picture, full_page=True)
        expect(page.locator(".job .name")).to_have_text("resnet")
        expect(page.locator(".job .stage").first).to_contain_text("augment")
        expect(page.locator(".job")).to_contain_text(re.compile(r"epoch \d+ \d+%"))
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
    for place in ("#jobs", "#workers", "#problems"):
        expect(page.locator(place)).to_contain_text(MARKUP)
    assert (page.locator("img").count(), page.title()) == (0, "dataset-service")
