"""Which files a path names, in what order, and whether they are still the ones that were listed."""

import datetime
import os
import pickle
import socket

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dataset_client as dc
from dataset_core.sources import globs, probes
from dataset_core.sources.files import SMALL_FILE_BYTES, FileSet
from tests.core.sources.test_stores import listing
from tests.core.sources.writers import FORMATS, rows_of, schema_of, write, write_format
from tests.support import ids


def make(folder, *names):
    for name in names:
        write(folder / name, "a\n")


def found(pipeline, folder):
    return [os.path.relpath(file, folder) for file in pipeline.files]


def rewrite(path, content):
    """In place, and a moment later whatever the clock's resolution."""
    written = path.stat().st_mtime_ns + 1000
    with open(path, "r+b") as file:
        file.write(content)
    os.utime(path, ns=(written, written))


@pytest.mark.parametrize(
    "read, suffix, is_data",
    [
        (dc.read_files, "jpg", True),
        (dc.read_text, "txt", True),
        (dc.read_numpy, "npy", True),
        (dc.read_webdataset, "tar", True),
        (dc.read_tfrecord, "tfrecord", True),
        (dc.read_parquet, "parquet", False),
        (dc.read_arrow, "arrow", False),
        (dc.read_csv, "csv", False),
        (dc.read_json, "jsonl", False),
    ],
)
def test_underscores_are_bookkeeping_only_beside_tables(read, suffix, is_data, tmp_path):
    odd, plain = [f"_a.{suffix}", f"_b/c.{suffix}"], [f"_k=1/d.{suffix}", f"e.{suffix}"]
    make(tmp_path, *odd, *plain, "_SUCCESS", "_committed_12", f"_temporary/f.{suffix}", f".g.{suffix}")
    for path in tmp_path, tmp_path / f"**/*.{suffix}":
        assert found(read(path), tmp_path) == odd * is_data + plain
    assert found(read(tmp_path / "_[ab]*"), tmp_path) == odd


def test_an_empty_class_folder_keeps_its_number(tmp_path):
    make(tmp_path, "_background_/_DSC1.JPG", "cow/1.JPG", "__MACOSX/cow/._1.JPG", "_annotations.csv")
    before = listing(dc.read_files(tmp_path, labels=True)).fingerprint
    (tmp_path / "eel").mkdir()
    assert listing(dc.read_files(tmp_path, labels=True)).fingerprint == before
    (tmp_path / "bee").mkdir()
    assert listing(dc.read_files(tmp_path, labels=True)).fingerprint != before
    for path in tmp_path, tmp_path / "*/*.JPG", tmp_path / "**/*.JPG":
        assert ids(dc.read_files(path, labels=True), "label") == [0, 2]


@pytest.mark.parametrize("name", ["run[1]", "run*", "run{1,2}"])
def test_the_working_folder_is_no_pattern(name, tmp_path, monkeypatch):
    make(tmp_path, f"{name}/a.txt", f"{name}/b.txt", "run1/c.txt")
    monkeypatch.chdir(tmp_path / name)
    for path in "*.txt", ".", "{a,b}.txt", f"../{name}/?.txt":
        assert found(dc.read_text(path), ".") == ["a.txt", "b.txt"]
    with pytest.raises(dc.SourceError, match="does not exist"):
        rows_of(dc.read_text("c.txt"))


def test_braces():
    assert globs.expand_braces("{b,a{1,2}}-{08..10}") == [
        f"{name}-{number}" for name in ("b", "a1", "a2") for number in ("08", "09", "10")
    ]
    assert globs.expand_braces("{x}{{10..9}") == ["{x}{10", "{x}{9"]
    with pytest.raises(dc.SourceError, match="Use a wildcard"):
        globs.expand_braces("{0..99999999999}")


def test_links_to_folders_are_followed(tmp_path):
    make(tmp_path, "real/a.txt", "t/b.txt")
    (tmp_path / "t/link").symlink_to("../real")
    for filesystem in None, fsspec.filesystem("file"):
        assert found(dc.read_text(tmp_path / "t", filesystem=filesystem), tmp_path) == ["t/b.txt", "t/link/a.txt"]


def test_a_broken_link_is_not_passed_over(tmp_path):
    make(tmp_path, "a.txt")
    (tmp_path / "b.txt").symlink_to("absent")
    assert found(dc.read_text(tmp_path / "a*"), tmp_path) == ["a.txt"]
    with pytest.raises(dc.SourceError, match=r"b\.txt is listed, but"):
        rows_of(dc.read_text(tmp_path))


@pytest.mark.parametrize(
    "marker, advice",
    [
        ("_delta_log/0.json", "Delta .*file_uris"),
        ("metadata/v1.metadata.json", "Iceberg .*plan_files"),
        (".hoodie/hoodie.properties", "Hudi .*get_file_slices"),
    ],
)
def test_a_lake_table_is_refused_but_its_files_are_not(marker, advice, tmp_path):
    write_format(tmp_path / "t/data/k=1", "parquet", [2])
    make(tmp_path, "t/metadata/notes.json")
    live = dc.read_parquet(tmp_path).files
    make(tmp_path, f"t/{marker}")
    for path in "", "t", "t/data", "t/data/k=1", "t/data/*/*.parquet":
        with pytest.raises(dc.SourceError, match=f"{tmp_path}/t is an? {advice}"):
            rows_of(dc.read_parquet(tmp_path / path))
    assert ids(dc.read_parquet(live)) == [0, 1]


def test_selecting_paths_reads_no_contents(tmp_path, monkeypatch, service):
    make(tmp_path, "cat/1", "dog/2")
    with dc.distribute(dc.read_files(tmp_path, labels=True).select("label", "path"), service) as dataset:
        assert len(dataset) == 2
        monkeypatch.delattr(FileSet, "read_into")
        assert list(dataset)[1] == {"label": 1, "path": str(tmp_path / "dog/2")}


def test_npy_shards_pair_up(tmp_path):
    rows = np.arange(24)
    for number, part in enumerate(np.split(rows, 12)):
        for name in f"x-{number}", f"same-{number}", f"padded-{number:02}", f"hex-{number + 8:02x}":
            np.save(tmp_path / f"{name}.npy", part)
    for number, part in enumerate(np.split(rows, [*range(1, 12)])):
        np.save(tmp_path / f"uneven-{number}.npy", part)
    np.save(tmp_path / "whole.npy", rows)
    for other in "whole", "padded", "hex", "uneven", "same":
        pipeline = dc.read_numpy({"x": tmp_path / "x-*.npy", "y": tmp_path / f"{other}*.npy"})
        assert ids(pipeline, "x") == ids(pipeline, "y")
    assert ids(pipeline, "x")[:6] == [0, 1, 2, 3, 20, 21]  # as released checkpoints have it


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
def test_npy_version_3(tmp_path):
    np.save(tmp_path / "a.npy", np.array([(1, 2)], [("温度", "i4"), ("é\\𝄞", "i4")]))
    assert rows_of(dc.read_numpy(tmp_path)) == [{"温度": 1, "é\\𝄞": 2}]
    rewrite(tmp_path / "a.npy", b"\x93NUMPY\4")
    with pytest.raises(dc.SourceError, match=r"version is 4\.0"):
        rows_of(dc.read_numpy(tmp_path))


def write_int96(path, **columns):
    pq.write_table(pa.table(columns), path, use_deprecated_int96_timestamps=True, row_group_size=1)


def test_int96_dates_do_not_wrap(tmp_path):
    dates = [
        datetime.datetime(1969, 1, 1, 0, 0, 0, 1),
        None,
        datetime.datetime(9999, 12, 31),
        datetime.datetime(1, 1, 1),
    ]
    write_int96(tmp_path / "a.parquet", at=dates, nested=[{"n": 1, "all": [date]} for date in dates])
    assert rows_of(dc.read_parquet(tmp_path)) == [{"at": date, "nested": {"n": 1, "all": [date]}} for date in dates]
    assert rows_of(dc.read_parquet(tmp_path, "at", filter=[("at", ">", dates[0])])) == [{"at": dates[2]}]


def test_int96_nanoseconds_are_kept_or_refused(tmp_path):
    write_int96(tmp_path / "fine.parquet", at=pa.array([-1, 1000], "timestamp[ns]"))
    assert schema_of(dc.read_parquet(tmp_path)) == {"at": pa.timestamp("ns")}
    write_int96(tmp_path / "far.parquet", at=[datetime.datetime(9999, 12, 31)])
    with pytest.raises(dc.SourceError, match=r"'at' of .*far.parquet holds the INT96 timestamp 9999-12-31"):
        rows_of(dc.read_parquet(tmp_path))
    late = pa.table({"at": pa.array([0] * 70_000 + [1], "timestamp[ns]"), "id": range(70_001)})
    pq.write_table(late, file := tmp_path / "late.parquet", use_deprecated_int96_timestamps=True)
    with pytest.raises(dc.SourceError, match=r"00\.000000001 in row group 0, which has nanoseconds"):
        rows_of(dc.read_parquet(file))
    assert sum(len(batch["id"]) for batch in dc.read_parquet(file, "id").batch(70_001)) == 70_001
    pq.write_table(pq.read_table(file, coerce_int96_timestamp_unit="us"), tmp_path / "new")
    assert schema_of(dc.read_parquet(tmp_path / "new"))["at"] == pa.timestamp("us")


@pytest.mark.parametrize("suffix", [*FORMATS, "files"])
def test_a_file_that_is_rewritten_at_the_same_size(suffix, tmp_path):
    read, _, encode = FORMATS.get(suffix, (dc.read_files, "", bytes))
    path = write(tmp_path / f"a.{suffix}", encode([1, 2, 3, 4]))
    source = read(path).plan.sources[0]
    listed = source.inspect()
    rewrite(path, encode([1, 3, 2, 4]))
    with pytest.raises(dc.SourceError, match=rf"a\.{suffix} changed after .* another modification time"):
        list(source.read(listed.splits[0], listed.schema, 10))


def test_a_file_that_is_rewritten_while_it_is_open(tmp_path):
    paths = FileSet.of(path := write(tmp_path / "a", bytes(size := SMALL_FILE_BYTES + 1)))
    with paths.open(*paths.find(bool)) as handle:
        handle.read(10)
        rewrite(path, b"x" * size)
        with pytest.raises(dc.SourceError, match="changed after"):
            handle.read(10)


def test_another_workers_copy_may_have_another_date(tmp_path):
    paths = FileSet.of(path := write(tmp_path / "a", "a"))
    (file,) = paths.find(bool)
    file, copied = file._replace(version=1), path.stat().st_ctime_ns
    paths.check(file._replace(lister=file.lister._replace(host="other", time=copied + 1)))
    for host, listed in ("other", copied - 1), (socket.gethostname(), copied + 1):
        with pytest.raises(dc.SourceError, match="changed after"):
            paths.check(file._replace(lister=file.lister._replace(host=host, time=listed)))


def test_contents_tell_an_edit_in_the_middle_from_a_copy(tmp_path):
    rows = np.arange(100_000)
    for name in "a", "copy", "edited":
        rows[50_000] += name == "edited"
        (tmp_path / name).mkdir()
        np.save(tmp_path / name / "0.npy", rows)
    a, copy, edited = (listing(dc.read_numpy(tmp_path / name)) for name in ("a", "copy", "edited"))
    assert a.fingerprint == edited.fingerprint and a.contents == copy.contents != edited.contents
    assert a.splits[0].size == rows.nbytes


@pytest.mark.parametrize("files", [1, 7, probes.PROBED_FILES])
@pytest.mark.parametrize("size", [1, 2**15 + 1, 2**24 + 1, 2**40])
def test_probes_are_bounded(files, size):
    pieces = probes.throughout(size, files, probes.PROBED_BYTES)
    assert all(start >= 0 and start + length <= size for start, length in pieces)
    assert 0 < files * sum(length for _, length in pieces) <= probes.PROBED_BYTES
    assert files * len(pieces) <= probes.PROBED_FILES


@pytest.mark.parametrize("file_format", ["parquet", "arrow"])
def test_a_snapshots_splits_know_their_size_and_date(file_format, tmp_path, service):
    pipeline = dc.from_arrow(pa.table({"text": [f"{number:0100}" for number in range(1000)]}))
    dc.save(pipeline, tmp_path, service, format=file_format, progress=False)
    source = dc.load(tmp_path).plan.sources[0]
    listed = pickle.loads(pickle.dumps(source.inspect()))
    assert 100_000 < sum(split.size for split in listed.splits) < 120_000
    rewrite(min(tmp_path.glob("part-*")), b"")
    with pytest.raises(dc.SourceError, match="changed after"):
        list(source.read(listed.splits[0], listed.schema, 10))
