"""save, load and `dataset-client save`."""

import gzip
import json
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pyarrow.dataset
import pytest

import dataset_client as dc
from dataset_client import snapshots
from dataset_core.compute import sizes
from tests.core.stages.helpers import check_everywhere, same
from tests.support import DEADLINE, Gate, command, ids, plain, write_ids

FORMATS = pytest.mark.parametrize("file_format", ["parquet", "arrow"])


@pytest.fixture
def rows(tmp_path):
    return dc.read_parquet(write_ids(tmp_path / "in", [30, 0, 30], row_group_size=10))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture(autouse=True)
def _small_files(monkeypatch):
    """Files of at most 16 rows, from workers in this process."""
    monkeypatch.setattr(sizes, "handy_rows", lambda row_bytes: 4)


def save(pipeline, path, service, **options):
    return dc.save(pipeline, path, service, **{"progress": False, "timeout": DEADLINE, **options})


def stamps(folder):
    return {file.name: (file.stat().st_ino, file.stat().st_mtime_ns) for file in folder.glob("part-*")}


def varied(row, rng):
    return {
        "id": row["id"],
        "text": f"row {row['id']}",
        "tensor": rng.random((2, 3), np.float32),
        "vector": np.arange(3),
        "ragged": np.arange(row["id"] % 4),
        "picture": np.ones((1 + row["id"] % 2, 2), np.uint8),
        "half": np.ones(2, ml_dtypes.bfloat16),
        "time": np.datetime64(row["id"], "s"),
    }


@FORMATS
def test_a_snapshot_gives_the_pipelines_rows_and_keeps_the_contract(rows, out, service, file_format):
    pipeline = rows.filter(lambda row: not 10 <= row["id"] < 25).map(varied)
    assert save(pipeline.batch(7, "drop"), out, service, format=file_format) == 45
    assert plain(list(dc.load(out).batch(8))) == plain(list(pipeline.batch(8)))
    check_everywhere(dc.load(out, ["id", "tensor"]).shuffle(), 12, service, expected=ids(pipeline))
    assert pyarrow.dataset.dataset(out, format=file_format).to_table()["id"].to_pylist() == ids(pipeline)
    assert len(dc.load(out).files) == len(os.listdir(out)) - 1


def odd(row):
    return row["id"] % 2


@pytest.mark.parametrize(
    "build",
    [
        lambda a: dc.concat(a.shuffle().repeat(2), dc.range(100, 200).take(5)),
        lambda a: a.filter(odd).shuffle(window_rows=20).skip(3).take(20),
        lambda a: dc.mix([a.shuffle(), dc.range(100, 110).repeat()], [2, 1]).take(50).filter(odd),
        lambda a: a.take(3).repeat(20),
    ],
)
def test_any_finite_stream_is_saved_in_its_order_in_equal_files(rows, out, service, build):
    pipeline = build(rows.select("id"))
    total = save(pipeline, out, service)
    assert ids(dc.load(out)) == ids(pipeline)
    parts = json.loads((out / "_snapshot.json").read_text())["parts"]
    assert [count for _, count, _ in parts] == [min(16, total - start) for start in range(0, total, 16)]


def test_row_groups_that_are_smaller_than_a_file_are_all_saved(rows, out, service):
    assert save(rows, out, service) == 60
    assert pyarrow.dataset.dataset(out).to_table()["id"].to_pylist() == ids(dc.load(out)) == list(range(60))


def test_other_weights_or_another_order_of_stages_make_another_snapshot(out, service):
    a, b = dc.range(10), dc.range(10, 20)
    save(dc.mix([a, b], [1, 2]), out / "mix", service)
    with pytest.raises(dc.ConflictError, match="its weights was"):
        save(dc.mix([a, b], [2, 1]), out / "mix", service)
    save(a.repeat(2).map_batches(same), out / "repeat", service)
    with pytest.raises(dc.ConflictError, match="its pipeline was"):
        save(a.map_batches(same).repeat(2), out / "repeat", service)


def test_an_empty_snapshot_has_its_columns(rows, out, service):
    assert save(rows.filter(lambda row: False), out, service) == 0
    assert list(dc.load(out)) == []
    assert pyarrow.dataset.dataset(out).schema.names == ["id", "file"]


class Seen:
    """A set that is no part of a function's digest."""

    def __init__(self):
        self.add, self.clear, self.any_of = (rows := set()).add, rows.clear, rows.intersection


@FORMATS
def test_a_failed_save_cannot_be_loaded_and_resumes_in_an_uncounted_file(tmp_path, out, service, file_format):
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress("".join(f"{i}\n" for i in range(200)).encode()))
    (outage := tmp_path / "outage").touch()

    seen = Seen()

    def parse(row):
        seen.add(int(row["text"]))
        if row["text"] == "150" and outage.exists():
            raise ConnectionError("down")
        return {"id": int(row["text"])}

    pipeline = dc.read_text(tmp_path / "a.txt.gz").map(parse)
    with pytest.raises(dc.UserFunctionError, match="down"):
        save(pipeline, out, service, format=file_format)
    with pytest.raises(dc.SourceError, match="unfinished"):
        list(dc.load(out))
    before = stamps(out)
    outage.unlink()
    seen.clear()
    assert save(pipeline, out, service, format=file_format) == 200
    assert not seen.any_of(range(70, 120))  # describing tries the first rows
    assert before and before.items() < stamps(out).items()
    assert ids(dc.load(out)) == list(range(200))


def test_an_interrupted_save_goes_on_in_the_order_that_it_began(out, service, monkeypatch):
    def interrupt(notes, name, rows, add=snapshots._Notes.add):
        add(notes, name, rows)
        if len(notes.files) == 2:
            raise KeyboardInterrupt

    pipeline = dc.range(200).map_batches(lambda batch: {"id": batch["id"][::-1]})
    expected = ids(pipeline)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(snapshots._Notes, "add", interrupt)
        save(pipeline, out, service)
    monkeypatch.setattr(sizes, "handy_rows", lambda row_bytes: 8)  # as a sample that is timed otherwise may
    monkeypatch.setattr(sizes, "ROOMY_BYTES", 0)
    assert ids(pipeline) != expected
    for _ in ("resumed", "mended"):
        before = stamps(out)
        assert save(pipeline, out, service) == 200
        assert ids(dc.load(out)) == expected and before.items() <= stamps(out).items()
        min(out.glob("part-*")).unlink()


def test_a_save_outlasts_its_worker_and_the_dispatcher(rows, out, cluster):
    gate = Gate()

    def pause(row):
        if row["id"] == 45:
            gate.hold()
        return row

    first = cluster.worker()
    with ThreadPoolExecutor(1) as pool:
        saved = pool.submit(save, rows.map(pause), out, cluster.target)
        assert gate.reached.wait(DEADLINE)
        cluster.restart()
        gate.open()
        first.kill()
        cluster.worker()
        assert saved.result() == 60
    assert ids(dc.load(out)) == list(range(60))


def test_a_worker_with_other_storage_fails_the_save(rows, out, service):
    def unmount(row):
        (out / "_snapshot.json").unlink(missing_ok=True)
        return row

    with pytest.raises(dc.ConflictError, match="same storage on every worker"):
        save(rows.map(unmount), out, service)


def test_a_change_is_refused_or_replaces_the_snapshot(tmp_path, out, service):
    file = tmp_path / "a.txt"
    line = "a" * 500 + "\n"
    file.write_text(line * 40)

    def build(suffix="!"):
        return dc.read_text(file).map_batches(lambda batch: {"text": batch["text"] + suffix})

    save(build(), out, service)
    before = stamps(out)
    assert save(build(), out, service) == 40
    for pipeline, options, what in (
        (build("?"), {}, "code"),
        (build().shuffle(), {}, "pipeline"),
        (build(), {"revision": "2"}, "revision"),
        (build(), {"format": "arrow"}, "format"),
    ):
        with pytest.raises(dc.ConflictError, match=f"its {what} was"):
            save(pipeline, out, service, **options)
    file.write_text(line * 20 + line.upper() + line * 19)  # the same size, and the same at both ends
    with pytest.raises(dc.ConflictError, match="its input was"):
        save(build(), out, service)
    assert stamps(out) == before
    save(build(), out, service, overwrite=True)
    assert not stamps(out).keys() & before.keys()
    assert ids(dc.load(out), "text").count("A" * 500 + "!") == 1


def test_damage_is_named_and_a_rerun_mends_it(rows, out, service):
    save(rows, out, service)
    first, second, *_ = sorted(out.glob("part-*"))
    others = {name: stamp for name, stamp in stamps(out).items() if name not in (first.name, second.name)}
    second.write_bytes(b"PAR1")
    with pytest.raises(dc.SourceError, match=f"{second.name} has 4 bytes"):
        list(dc.load(out))
    first.unlink()
    with pytest.raises(dc.SourceError, match=f"{first.name} is missing"):
        list(dc.load(out))
    save(rows, out, service)
    assert ids(dc.load(out)) == list(range(60))
    assert others and others.items() < stamps(out).items()
    manifest = out / "_snapshot.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "version": 2}))
    with pytest.raises(dc.SourceError, match="format version 2"):
        list(dc.load(out))


def test_other_files_are_never_overwritten(rows, tmp_path, service):
    with pytest.raises(dc.ConflictError, match="new or empty folder"):
        save(rows, tmp_path / "in", service, overwrite=True)
    with pytest.raises(dc.SourceError, match="no snapshot"):
        list(dc.load(tmp_path / "in"))
    with pytest.raises(dc.DataServiceError, match=r"000\.parquet"):
        save(rows, tmp_path / "in" / "000.parquet", service)
    assert len(ids(rows)) == 60


def test_an_fsspec_filesystem(rows, tmp_path, service):
    from fsspec.implementations.dirfs import DirFileSystem
    from fsspec.implementations.local import LocalFileSystem

    filesystem = DirFileSystem(str(tmp_path), LocalFileSystem())
    save(rows, "out", service, filesystem=filesystem)
    assert ids(dc.load("out", filesystem=filesystem)) == list(range(60))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda a: a.repeat(), "endless"),
        (lambda a: a.bucket_by_length("id", [4]).batch(2), "bucket_by_length"),
        (lambda a: a.batch(2).map(same), "what follows `batch`"),
    ],
)
def test_refusals(build, message, out):
    with pytest.raises(ValueError, match=message):
        dc.save(build(dc.range(4)), out)
    assert not out.exists()


SCRIPT = """
import os
import dataset_client as dc
import helper

def double(row):
    if row["id"] == 180 and os.path.exists({pipe!r}):  # not among the rows that describing samples
        open({pipe!r}).read()
    return {{"id": helper.double(row["id"])}}

def build():
    return dc.range(80, 208).map(double)
"""


def test_the_command_survives_its_own_death_and_notices_a_changed_helper(tmp_path, out, cluster):
    os.mkfifo(pipe := tmp_path / "pipe")
    (tmp_path / "prepare.py").write_text(SCRIPT.format(pipe=str(pipe)))
    (tmp_path / "helper.py").write_text("def double(x):\n    return 2 * x\n")
    arguments = [command("dataset-client"), "save", "prepare.py:build", "out", "--dispatcher", cluster.target]

    def run():
        return subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True, timeout=DEADLINE)

    cluster.worker()
    with subprocess.Popen(arguments, cwd=tmp_path, stderr=subprocess.DEVNULL) as first, open(pipe, "w"):
        first.send_signal(signal.SIGKILL)  # the pipe has opened, so the worker is at row 180
        pipe.unlink()
        cluster.dispatcher.wait_for(lambda status: not status.jobs)  # or the worker would finish what it has queued
    with pytest.raises(dc.SourceError, match="unfinished"):
        list(dc.load(out))
    before = stamps(out)
    done = run()
    assert (done.stdout, "Saving out" in done.stderr) == ("out holds 128 rows\n", True)
    assert before and before.items() < stamps(out).items()
    assert ids(dc.load(out)) == list(range(160, 416, 2))

    (tmp_path / "helper.py").write_text("def double(x):\n    return x + x + 1\n")
    refused = run()
    assert refused.returncode == 1 and "its code was" in refused.stderr and "Traceback" not in refused.stderr


def test_small_row_groups_do_not_make_small_files(service, tmp_path, out):
    rows = dc.read_parquet(write_ids(tmp_path / "many", [20, 20], row_group_size=2))
    save(rows, out, service)
    assert len(stamps(out)) == 3
    assert ids(dc.load(out)) == list(range(40))


def test_json_lines_are_plain_json_and_load_with_their_types(service, out):
    def columns(row, rng):
        made = {name: value for name, value in varied(row, rng).items() if name != "half"}
        return {**made, "text": "é\n\u2028", "chat": [{"role": "user", "n": None if row["id"] else 2**63}]}

    rows = dc.range(20).map(columns)
    assert save(rows, out, service, format="jsonl") == 20
    lines = [json.loads(line) for file in sorted(out.glob("*.jsonl")) for line in file.read_bytes().splitlines()]
    assert [line["id"] for line in lines] == list(range(20))
    assert {name: lines[3][name] for name in ("text", "ragged", "picture", "time", "chat")} == {
        "text": "é\n\u2028",
        "ragged": [0, 1, 2],
        "picture": [[1, 1], [1, 1]],
        "time": "1970-01-01 00:00:03",
        "chat": [{"role": "user", "n": None}],
    }
    assert dc.load(out).head(20).equals(rows.head(20))
    assert ids(dc.read_json(out)) == list(range(20))
    file = min(out.glob("*.jsonl"))
    file.write_bytes(file.read_bytes().replace(b'"id"', b'"di"'))
    with pytest.raises(dc.SourceError, match=file.name):
        list(dc.load(out))


def test_json_lines_refuse_bytes_before_writing(service, out):
    with pytest.raises(dc.SchemaError, match="no form for the binary in column 'raw'"):
        save(dc.range(3).map(lambda _: {"raw": b"x"}), out, service, format="jsonl")
    assert not out.exists()
