"""What pipelines give when they run in this process."""

import functools
import io
import random

import numpy as np
import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet as pq
import pytest

import dataset_client as dc
from tests.support import ids, plain, write_ids


def same(row):
    return row


def test_range_follows_pythons():
    assert ids(dc.range(5)) == [0, 1, 2, 3, 4]
    assert ids(dc.range(10, -3, -4).batch(3)) == [10, 6, 2, -2]
    assert list(dc.range(0).batch(3)) == []


def test_a_pipeline_without_batch_gives_rows():
    assert list(dc.from_numpy({"n": np.arange(2), "s": ["a", "b"]})) == [{"n": 0, "s": "a"}, {"n": 1, "s": "b"}]


def test_in_memory_sources_hold_a_copy():
    values = np.arange(4)
    pipeline = dc.from_numpy({"id": values}).map_batches(lambda b: {"id": b["id"].__iadd__(1)})
    values[:] = 0
    assert ids(pipeline) == ids(pipeline) == [1, 2, 3, 4]


def test_parquet_by_file_folder_glob_and_list(tmp_path, monkeypatch):
    folder = write_ids(tmp_path / "data[1]", [3, 0, 4], row_group_size=2)
    for name in ("_SUCCESS", ".000.parquet.crc", "README.md"):
        (folder / name).write_text("no rows")
    monkeypatch.chdir(tmp_path)
    for paths in (folder, "data[1]", "data*/*.parquet", "**/*.parquet", sorted(folder.glob("0*"))):
        assert ids(dc.read_parquet(paths).batch(2)) == list(range(7))
    assert ids(dc.read_parquet(folder / "002.parquet")) == [3, 4, 5, 6]
    assert dc.read_parquet(folder).files == [str(folder / f"00{n}.parquet") for n in range(3)]
    assert list(next(iter(dc.read_parquet(folder, columns=["file"])))) == ["file"]


def test_parquet_columns_may_be_reordered_and_widened_but_not_missing(tmp_path):
    pq.write_table(pa.table({"id": pa.array([1], pa.int32()), "s": ["a"]}), tmp_path / "a.parquet")
    pq.write_table(pa.table({"s": pa.array(["b"]).dictionary_encode(), "id": [2**40]}), tmp_path / "b.parquet")
    assert list(dc.read_parquet(tmp_path)) == [{"id": 1, "s": "a"}, {"id": 2**40, "s": "b"}]
    pq.write_table(pa.table({"id": [3]}), tmp_path / "c.parquet")
    assert ids(dc.read_parquet(tmp_path, columns="id")) == [1, 2**40, 3]
    pq.write_table(pa.table({"id": ["x"], "s": ["d"]}), tmp_path / "d.parquet")
    with pytest.raises(dc.SchemaError, match=r"'id'.*d\.parquet"):
        list(dc.read_parquet(tmp_path, columns="id"))


def test_transforms():
    pipeline = (
        dc.range(10)
        .map(lambda row: {"id": row["id"], "twice": 2 * row["id"]})
        .filter(lambda row: row["id"] % 2)
        .flat_map(lambda row: [row] * (row["id"] // 4))
        .map_batches(lambda batch: {**batch, "sum": batch["id"] + batch["twice"]})
        .select("sum", "id")
    )
    assert list(pipeline) == [{"sum": 15, "id": 5}, {"sum": 21, "id": 7}, {"sum": 27, "id": 9}, {"sum": 27, "id": 9}]


def test_map_batches_in_arrow_and_by_size():
    sizes = dc.range(10).map_batches(lambda b: pa.table({"id": [b.num_rows]}), batch_format="arrow", batch_size=4)
    assert ids(sizes) == [4, 4, 2]


def test_a_function_may_reuse_its_output_buffer():
    buffer = np.zeros(4, np.int64)

    def fill(batch):
        buffer[: len(batch["id"])] = batch["id"]
        return {"id": buffer[: len(batch["id"])]}

    assert ids(dc.range(100).map_batches(fill, batch_size=4).batch(50)) == list(range(100))


def test_a_class_is_built_once():
    built = []

    class Add:
        def __init__(self, amount):
            built.append(amount)

        def __call__(self, row, rng):
            return {"id": row["id"] + built[0] + int(rng.integers(1))}

    assert ids(dc.range(500).map(functools.partial(Add, 3))) == list(range(3, 503))
    assert built == [3]


@pytest.mark.parametrize(
    ("remainder", "expected"),
    [("keep", [[0, 1, 2], [3]]), ("drop", [[0, 1, 2]]), ("pad", [[0, 1, 2], [3, 0, 0]])],
)
def test_remainders(remainder, expected):
    batches = list(dc.range(4).batch(3, remainder))
    assert [batch["id"].tolist() for batch in batches] == expected
    if remainder == "pad":
        assert [batch["_valid"].tolist() for batch in batches] == [[True] * 3, [True, False, False]]


def test_stream_stages_count_rows_of_the_whole_stream():
    odd, rows = dc.range(1000).filter(lambda row: row["id"] % 2), list(range(1, 1000, 2))
    assert ids(odd.skip(7).take(100).repeat(2).skip(3)) == (rows[7:107] * 2)[3:]
    assert ids(odd.repeat().take(1100).map(same).batch(64)) == (rows * 3)[:1100]
    assert ids(odd.repeat(0)) == ids(odd.take(0)) == ids(odd.skip(500)) == []


def test_take_and_skip_narrow_a_source(tmp_path):
    narrow = dc.read_parquet(write_ids(tmp_path, [40, 40, 40], 16)).skip(30).map(same).take(60).shuffle()
    assert sorted(ids(narrow)) == list(range(30, 90)) != ids(narrow)
    assert ids(dc.range(10**15).skip(10**14).take(2)) == [10**14, 10**14 + 1]


def test_stages_after_take_and_skip_do_not_change_their_rows(tmp_path):
    shuffled = dc.read_parquet(write_ids(tmp_path, [3000, 3000], 1000)).shuffle()
    held, rest = shuffled.take(100).map(lambda row: {**row, "x": np.zeros(50)}), shuffled.skip(100).map_batches(same)
    assert ids(held) + ids(rest.batch(999)) == ids(shuffled.batch(999))


def test_take_does_not_change_random_draws():
    noisy = dc.range(2000).map(lambda row, rng: {"id": int(rng.integers(10**9))})
    assert ids(noisy.take(50)) + ids(noisy.skip(50)) == ids(noisy)


@pytest.mark.parametrize(
    "build",
    [
        lambda p: p.batch(0),
        lambda p: p.batch(2.0),
        lambda p: p.batch(),
        lambda p: p.batch(2, global_size=4),
        lambda p: p.batch(2, "fill"),
        lambda p: p.take(-1),
        lambda p: p.repeat(-1),
        lambda p: p.shuffle(window_rows=0),
        lambda p: p.map("f"),
        lambda p: p.map(dict),
        lambda p: p.map(same, schema={"id": object}),
        lambda p: p.map_batches(same, batch_format="pandas"),
        lambda p: p.select([]),
        lambda p: p.select("id", "id"),
        lambda p: p.split(1, key="id"),
        lambda p: dc.read_parquet([]),
        lambda p: dc.read_parquet(5),
        lambda p: dc.from_arrow({"a": [1]}),
        lambda p: dc.from_numpy({"a": [1], "b": [1, 2]}),
        lambda p: dc.range(2**63),
    ],
)
def test_bad_arguments_raise_when_passed(build):
    with pytest.raises((ValueError, TypeError)):
        build(dc.range(10))


@pytest.mark.parametrize("keys", [np.arange(4000) // 2, [f"user {n // 2}" for n in range(4000)]])
def test_split_is_a_stable_partition_by_key(keys):
    train, holdout = dc.from_numpy({"id": np.arange(4000), "key": keys}).shuffle().split(0.8, key="key")
    kept, held = set(ids(train)), set(ids(holdout))
    assert kept | held == set(range(4000)) and not kept & held
    assert 0.76 < len(kept) / 4000 < 0.84
    assert all(n ^ 1 in held for n in held)
    assert set(ids(holdout.iterate(epoch=3))) == held
    assert 0.4 < len(ids(train.split(0.5, key="key")[0])) / len(kept) < 0.6


@pytest.mark.parametrize("size", [1, 100, 5000])
def test_each_pass_is_its_own_permutation(tmp_path, size):
    for source in (dc.range(size), dc.read_parquet(write_ids(tmp_path, [size], 30))):
        passes = np.reshape(ids(source.shuffle().repeat(2).repeat(2).batch(512)), (4, size)).tolist()
        passes += [ids(source.shuffle().batch(512).iterate(epoch=1)), ids(source.shuffle(1).batch(512))]
        assert all(sorted(each) == list(range(size)) for each in passes)
        assert len(set(map(tuple, passes))) == (1 if size == 1 else 6)


def test_the_order_does_not_depend_on_the_batch_size(tmp_path):
    shuffled = dc.read_parquet(write_ids(tmp_path, [300, 7, 450], 50)).shuffle(window_rows=200)
    assert ids(shuffled.batch(1)) == ids(shuffled.batch(13)) == ids(shuffled.batch(1000))


def test_shuffle_mixes_data_that_is_sorted_by_class(tmp_path):
    batches = dc.read_parquet(write_ids(tmp_path, [20_000] * 10)).shuffle().batch(256, "drop")
    assert min(len(np.unique(batch["id"] // 200)) for batch in batches) > 190  # 226 expected of a full shuffle


def test_random_functions_repeat_exactly_and_leave_the_callers_state_alone():
    pipeline = dc.range(300).map(lambda row, rng: {"id": [random.random(), np.random.rand(), rng.random()]})
    random.seed(1)
    np.random.seed(1)
    first = plain(list(pipeline.batch(300)))
    assert (random.random(), np.random.rand()) == (random.Random(1).random(), np.random.RandomState(1).rand())
    assert plain(list(pipeline.batch(300))) == first
    draws = [value for row in pipeline.repeat(2) for value in row["id"]]
    assert len(set(draws)) == 1800


def fails_on(*bad):
    def check(data):
        if np.isin(data["id"], bad).any():
            raise KeyError("a bad row")
        return data

    return check


def test_an_exception_keeps_its_cause():
    with pytest.raises(dc.UserFunctionError, match=r"map\(check\) raised KeyError on row 57") as caught:
        list(dc.range(1000).map(fails_on(57)))
    assert isinstance(caught.value.__cause__, KeyError)


@pytest.mark.parametrize("stage", ["map", "map_batches", "filter"])
def test_skipping_drops_only_the_bad_rows_within_a_budget(stage):
    pipeline = getattr(dc.range(1000), stage)(fails_on(0, 400, 401))
    assert ids(pipeline.skip_errors(3).batch(64)) == [n for n in range(1000) if n not in (0, 400, 401)]
    with pytest.raises(dc.DataServiceError, match=r"(?s)3 bad rows.*skip_errors\(2\).*KeyError"):
        list(pipeline.skip_errors(2))
    with pytest.raises(dc.UserFunctionError):
        list(pipeline)


def test_a_function_that_always_raises_is_never_an_empty_epoch():
    with pytest.raises(dc.DataServiceError, match="ZeroDivisionError"):
        list(dc.range(100).map(lambda row: 1 / 0).skip_errors(5))


class FlakyFiles(pyarrow.fs.FileSystemHandler):
    """Local files whose reads fail when `failures` says so."""

    def __init__(self, failures):
        self.local, self.failures = pyarrow.fs.LocalFileSystem(), failures

    def get_file_info(self, paths):
        return self.local.get_file_info(paths)

    def get_file_info_selector(self, selector):
        return self.local.get_file_info(selector)

    def open_input_file(self, path):
        handler = self

        class File(io.FileIO):
            def read(self, size=-1):
                if handler.failures and handler.failures.pop(0):
                    raise ConnectionResetError(104, "Connection reset by peer")
                return super().read(size)

        return pa.PythonFile(File(path), "r")

    def normalize_path(self, path):
        return path

    def get_type_name(self):
        return "flaky"


FlakyFiles.__abstractmethods__ = frozenset()


def test_transient_storage_errors_are_retried(tmp_path):
    write_ids(tmp_path, [100_000], row_group_size=20_000)
    failures = [True]
    filesystem = pyarrow.fs.PyFileSystem(FlakyFiles(failures))
    batches = iter(dc.read_parquet(str(tmp_path), filesystem=filesystem).map_batches(same).batch(1000))
    first = next(batches)
    failures += [False, True, True]
    assert ids([first, *batches]) == list(range(100_000))
    assert not failures
