"""The code on the pages that need no other project's tools runs, and does what the page says."""

import contextlib
import io
import json
import shlex
import sqlite3
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image

import dataset_client as dc
from dataset_client import tpu
from tests.core.sources.writers import compress, example, tar, tfrecord, write
from tests.docs import jax_reader, pages, reader
from tests.docs.reader import as_a_reader  # noqa: F401
from tests.support import DEADLINE, command, ids

pytestmark = pytest.mark.usefixtures("as_a_reader")


def outputs(page):
    """What each of the page's commands prints."""
    for name, *arguments in pages.commands(page):
        done = subprocess.run([command(name), *arguments], capture_output=True, text=True, timeout=DEADLINE)
        assert done.returncode == 0, f"{shlex.join(arguments)}: {done.stderr}"
        yield done.stdout


def write_corpus():
    lines = "".join(json.dumps({"text": f"line {number}"}) + "\n" for number in range(20))
    write(Path("corpus/0.jsonl.zst"), compress(lines.encode(), "zstd"))


def test_readme(capsys, monkeypatch):
    monkeypatch.delenv("DATASET_SERVICE_ADDRESS")
    reader.write_clicks()
    assert pages.run("README.md").state["epoch"] == 1
    assert "(4096,)" in capsys.readouterr().out


def test_tutorial():
    page = pages.run("docs/tutorial.md")
    assert page.weight == pytest.approx(3, abs=0.05) and len(set(page.seen)) == len(page.seen) > 30_000


def test_architecture():
    reader.write_clicks()
    batches = []
    pages.run("docs/architecture.md", featurize=reader.featurize, step=batches.append)
    assert len(ids(batches, "dense")) == reader.ROWS


def test_pipelines():
    page = pages.run("docs/pipelines.md")
    page.dataset.close()  # its function refers to it, through the page's names
    assert sorted(ids(page.train) + ids(page.holdout)) == list(range(1000))


def test_streams():
    page = pages.run("docs/streams.md")
    page.dataset.close()
    assert len(page.first) == len(page.second) == 10


def test_options():
    assert pages.run("docs/options.md").dataset.iteration_counter.value == 2


def test_resume():
    assert len(pages.run("docs/resume.md").saved) < 1000
    with pages.run("docs/long-runs.md").dataset as dataset:
        assert dataset.state_dict()["position"]["row"] == 40 * 4


def test_sources():
    """The source on S3 is only built here. tests/interop/formats reads it."""
    write_corpus()
    for number in range(16):
        write(Path(f"shards/train-{number:04}.tar"), tar([(f"{number}.cls", b"%d" % number)]))
    for name in "cat", "dog":
        write(Path("imagenet/train", name, "0.jpg"), name)
    write(Path("records/part-0"), tfrecord([example({"caption": b"a cat", "embedding": [0.5] * 128})]))
    write(Path("sales.csv"), "Sales\nby day\nday,amount\n2024-06-01,3.5\n")
    with contextlib.closing(sqlite3.connect("notes.db")) as db, db:
        db.execute("CREATE TABLE notes (day, text)")
        db.executemany("INSERT INTO notes VALUES (?, ?)", [(2, "c"), (1, "a"), (1, "b")])

    page = pages.run("docs/sources.md")
    assert ids(page.corpus, "text") == [f"line {number}" for number in range(20)]
    assert ids(page.samples, "cls") == list(range(16))
    assert ids(page.photos, "label_name") == ["cat", "dog"]
    (caption,) = page.captions
    assert (caption["caption"], caption["embedding"].shape) == ("a cat", (128,))
    assert ids(dc.distribute(page.pipeline), "text") == ["a", "b", "c"]

    corpus, sales, records = outputs("docs/sources.md")
    assert "text='line 0'" in corpus and "amount=3.5" in sales and "rows/s" in records


def test_transforms():
    Image.new("RGB", (320, 240), "red").save(photo := io.BytesIO(), "JPEG")
    write(Path("photos/red/0.jpg"), photo.getvalue())
    first, second = dc.range(100), dc.range(100, 200)
    lists = dc.range(100).map(lambda row: {"tokens": [1] * (row["id"] + 1)})
    page = pages.run(
        "docs/transforms.md", january=first, february=second, web=first, books=second, documents=lists, sentences=lists
    )
    assert ids(page.months) == list(range(200))
    assert sum(each < 100 for _, batch in zip(range(10), page.blend, strict=False) for each in batch["id"]) == 56
    assert sum(row["tokens"].sum() for row in page.sequences) == 5050
    assert {batch["tokens"].shape for batch in page.bucketed} == {(64, 64), (64, 128)}
    assert [row["image"].shape for row in (*page.training, *page.evaluation)] == [(224, 224, 3)] * 2


def test_snapshots():
    class Tokenize:
        def __call__(self, batch):
            return {"tokens": [list(text.encode()) for text in batch["text"]]}

    write_corpus()
    page = pages.run("docs/snapshots.md", Tokenize=Tokenize)
    assert page.rows == 20
    assert sum(np.count_nonzero(batch["segment_ids"]) for batch in page.pipeline) == 130


def test_snapshots_command():
    write(Path("prepare.py"), "import dataset_client as dc\ntokens = dc.range(20)")
    assert list(outputs("docs/snapshots.md")) == ["tokens/ holds 20 rows\n"]
    assert ids(dc.load("tokens")) == list(range(20))


def test_jax(service):
    reader.write_clicks()
    reader.write_impressions()
    features = [tpu.FeatureConfig(name, "items") for name in ("item", "history")]
    tables = tpu.configure_embeddings(tpu.EmbeddingConfig([tpu.TableConfig("items", 50, 4)], features))
    page = pages.run(
        "docs/jax.md", "JAX", "Columns", "Several processes on one machine", tables=tables, **jax_reader.model()
    )
    assert page.params["slope"] == pytest.approx(reader.SLOPE, abs=0.01)
    assert page.activations["history"].shape == (4096, 4)
    assert page.address == service


def test_tpu():
    reader.write_clicks()
    reader.write_impressions()
    page = pages.run(
        "docs/tpu.md",
        "Compile check",
        "Embedding tables",
        "Retrieve and load",
        loss=jax_reader.loss,
        **jax_reader.model(),
    )
    assert page.result.ok and page.params["slope"] == pytest.approx(reader.SLOPE, abs=0.01)
    assert page.parameters.shape == (2500, 32) and page.m.any() and page.tables.step == 3
    jax.tree.map(np.testing.assert_array_equal, page.other_tables.state_dict(), page.tables.state_dict())
