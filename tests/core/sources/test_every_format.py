"""What all formats have in common: the contract, compression, storage, and damaged or changed files."""

import io
import lzma

import fsspec
import pyarrow as pa
import pyarrow.fs
import pytest

import dataset_client as dc
from tests.contract import check_contract
from tests.core.sources.writers import FORMATS, compress, rows_of, write, write_format
from tests.support import ids

STREAMS = ["csv", "jsonl", "txt", "tfrecord", "tar", "arrow"]


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("shuffled", [False, True])
def test_contract(suffix, shuffled, tmp_path, service, small_chunks):
    read, key, expected = write_format(tmp_path, suffix, [0, 70, 1, 0, 30])
    write(tmp_path / f"empty.{suffix}", "")
    for name in ("_SUCCESS", ".hidden", "README.md", "dataset_info.json", "_temporary/0.csv"):
        write(tmp_path / name, "not data")
    pipeline = read(tmp_path).shuffle(3, window_rows=40) if shuffled else read(tmp_path)
    batches = check_contract(pipeline.batch(23), service, key=key, expected=expected)
    assert (ids(batches, key) != expected) == shuffled


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_file_that_is_named_twice_is_refused(suffix, tmp_path):
    read, _, _ = write_format(tmp_path, suffix, [3, 4])
    with pytest.raises(dc.SourceError, match=f"{suffix} more than once"):
        list(read([tmp_path, read(tmp_path).files[1]]))


@pytest.mark.parametrize("suffix", STREAMS)
def test_compressed_files(suffix, tmp_path):
    read, _, encode = FORMATS[suffix]
    content = encode(range(50))
    expected = rows_of(read(write(tmp_path / f"plain.{suffix}", content)))
    assert len(expected) == 50
    for ending, codec in {"gz": "gzip", "bz2": "bz2", "zst": "zstd", "lz4": "lz4"}.items():
        assert rows_of(read(write(tmp_path / f"a.{suffix}.{ending}", compress(content, codec)))) == expected
    assert rows_of(read(write(tmp_path / f"a.{suffix}.xz", lzma.compress(content)))) == expected
    members = compress(content[:77], "gzip") + compress(content[77:], "gzip")
    assert rows_of(read(write(tmp_path / "unnamed", members), compression="gzip")) == expected


@pytest.mark.parametrize("suffix", STREAMS)
@pytest.mark.parametrize("damage", [lambda data: data[:-20], lambda data: data[:-6] + b"\0\1" + data[-4:]])
def test_damaged_gzip_is_named(suffix, damage, tmp_path):
    read, _, encode = FORMATS[suffix]
    path = write(tmp_path / f"bad.{suffix}.gz", damage(compress(encode(range(500)), "gzip")))
    with pytest.raises(dc.SourceError, match=r"bad\..*truncated"):
        rows_of(read(path))


@pytest.mark.parametrize(
    "suffix, cut, place",
    [
        ("csv", 3, "line 100 of"),
        ("jsonl", 3, "line 50 of"),
        ("tfrecord", 3, "record 49"),
        ("tar", 10240 + 511, "49.cls"),
        ("tar", 10240, "49.cls"),
        ("arrow", 12, "truncated"),
        ("feather", 12, "truncated"),
        ("parquet", 3, "truncated"),
        ("npy", 3, "truncated"),
    ],
)
def test_truncated_file_is_named(suffix, cut, place, tmp_path):
    read, _, encode = FORMATS[suffix]
    path = write(tmp_path / f"cut.{suffix}", encode(range(50))[:-cut])
    with pytest.raises(dc.SourceError, match=place) as caught:
        rows_of(read(path))
    assert str(path) in str(caught.value)


@pytest.mark.parametrize("suffix", FORMATS)
def test_fsspec_and_pyarrow_filesystems(suffix, tmp_path):
    read, key, expected = write_format(tmp_path / "a b", suffix, [20, 5])
    memory = fsspec.filesystem("memory")
    memory.put(str(tmp_path / "a b"), "/bucket", recursive=True)
    subtree = pyarrow.fs.SubTreeFileSystem(str(tmp_path), pyarrow.fs.LocalFileSystem())
    try:
        for pipeline in (
            read("memory://bucket"),
            read(f"bucket/*.{suffix}", filesystem=memory),
            read("a b", filesystem=subtree),
            read(f"file://{tmp_path}/a b"),
        ):
            assert sorted(ids(pipeline.shuffle().batch(8), key)) == sorted(expected)
    finally:
        memory.rm("/bucket", recursive=True)


class Flaky(pyarrow.fs.FSSpecHandler):
    """Its files fail on the next few reads that are not at their start."""

    failures = 0

    def open_input_file(self, path):
        handler = self

        class File(io.FileIO):
            def read(self, size=-1):
                if handler.failures and self.tell():
                    handler.failures -= 1
                    raise ConnectionResetError("connection reset")
                return super().read(size)

        return pa.PythonFile(File(path), "r")


def test_storage_that_fails_mid_file(tmp_path):
    lines = [f"{number:01000}" for number in range(40_000)]
    write(tmp_path / "a.txt", "\n".join(lines))
    handler = Flaky(fsspec.filesystem("file"))
    batches = iter(dc.read_text(tmp_path, filesystem=pyarrow.fs.PyFileSystem(handler)).batch(1000))
    first = next(batches)
    handler.failures = 2
    assert list(map(int, ids([first, *batches], "text"))) == list(range(40_000))
    assert handler.failures == 0


@pytest.mark.parametrize("suffix", ["jsonl", "arrow", "npy", "parquet"])
def test_checkpoint_follows_a_move_but_not_a_change(suffix, tmp_path, service):
    read, key, expected = write_format(tmp_path / "a", suffix, [9])
    with dc.distribute(read(tmp_path / "a").batch(4), service) as dataset:
        next(batches := iter(dataset))
        state = dataset.state_dict()
        batches.close()
    moved = (tmp_path / "a").rename(tmp_path / "b")
    with dc.distribute(read(moved).batch(4), service) as dataset:
        dataset.load_state_dict(state)
        assert ids(dataset, key) == expected[4:]
    write(moved / f"000.{suffix}", FORMATS[suffix][2](range(9, 0, -1)))
    with dc.distribute(read(moved).batch(4), service) as dataset, pytest.raises(dc.CheckpointError):
        dataset.load_state_dict(state)


def test_file_that_grows_after_registration(tmp_path, service):
    write_format(tmp_path, "jsonl", [9])
    with dc.distribute(dc.read_json(tmp_path), service) as dataset:
        write_format(tmp_path, "jsonl", [10])
        with pytest.raises(dc.SourceError, match="changed after"):
            list(dataset)


@pytest.mark.parametrize(
    "build, error, message",
    [
        (lambda: dc.read_csv("a", delimiter="::"), ValueError, "one ASCII character"),
        (lambda: dc.read_csv("a", schema={"a": int}), TypeError, "pyarrow types"),
        (lambda: dc.read_json("a", columns=[]), ValueError, "at least one"),
        (lambda: dc.read_text("a", encoding="utf-9"), ValueError, "utf-9"),
        (lambda: dc.read_text("a", compression="rar"), ValueError, "'gzip'"),
        (lambda: dc.read_text("a", filesystem="s3"), TypeError, "fsspec"),
        (lambda: dc.read_tfrecord("a", ["x"], raw=True), ValueError, "raw=True"),
        (lambda: dc.read_parquet("a", filter=bool), TypeError, r"\.filter\(function\)"),
        (lambda: dc.from_indexable(iter([])), TypeError, "__len__"),
        (lambda: dc.from_generator(iter([])), TypeError, "generator function"),
    ],
)
def test_bad_arguments_are_refused_when_passed(build, error, message):
    with pytest.raises(error, match=message):
        build()
