"""`window`, `zip`, `enumerate` and `shard`, against plain Python."""

import itertools
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dataset_client as dc
from dataset_core.order.cutting import Cost
from tests.support import ids


def windows_of(rows, size, shift, key=lambda row: 0):
    series = [list(group) for _, group in itertools.groupby(rows, key)]
    return [each[at : at + size] for each in series for at in range(0, len(each) - size + 1, shift)]


def write_series(folder, lengths, group_rows):
    keys = np.repeat([f"meter {number}" for number in range(len(lengths))], lengths)
    table = pa.table({"id": np.arange(len(keys)), "meter": keys})
    for number, start in enumerate(range(0, len(table), 70)):
        pq.write_table(table[start : start + 70], folder / f"{number:02}.parquet", row_group_size=group_rows)
    return table.to_pylist()


@pytest.mark.parametrize("seed", range(12))
def test_windows_cross_files_and_row_groups_but_no_change_of_key(service, tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    rows = write_series(tmp_path, [rng.choice([1, 3, 20, 90]) for _ in range(8)], rng.choice([2, 16, 70]))
    size, shift, key = rng.choice([1, 4, 19]), rng.choice([1, 3, 25]), rng.choice([None, "meter", "meter"])
    expected = [[row["id"] for row in each] for each in windows_of(rows, size, shift, lambda row: row.get(key))]
    pipeline = dc.read_parquet(tmp_path).window(size, shift, key=key)
    assert [row["id"].tolist() for row in pipeline] == expected

    monkeypatch.setattr(Cost, "block_rows", lambda *_: rng.choice([1, 7, 500]))
    with dc.distribute(pipeline.batch(3), service) as dataset:
        batches = list(itertools.islice(dataset, rng.randint(0, len(expected) // 3)))
        state = dataset.state_dict()
    with dc.distribute(pipeline.batch(5), service) as dataset:
        dataset.load_state_dict(state)
        batches += dataset
    assert [window for batch in batches for window in batch["id"].tolist()] == expected


def test_every_column_of_a_window_gains_a_dimension():
    table = pa.table(
        {
            "pair": pa.FixedSizeListArray.from_arrays(np.arange(10.0), 2),
            "flag": [True, False, True, True, False],
            "text": ["a", None, "c", "d", "e"],
            "time": np.arange(5).astype("datetime64[ns]"),
            "maybe": [0.5, None, 2.5, 3.5, 4.5],
            "ragged": [[1], [], [2, 3], [4], [5]],
        }
    )
    windows = dc.from_arrow(table).window(3, 2)
    (batch,) = windows.batch(2).iterate(batch_format="arrow")
    for name in table.column_names:
        assert batch[name].flatten().equals(table[name].combine_chunks().take([0, 1, 2, 2, 3, 4]))
    (batch,) = windows.batch(2)
    assert batch["pair"].shape == (2, 3, 2)
    assert batch["text"].tolist() == [["a", None, "c"], ["c", "d", "e"]]


def test_a_key_that_comes_back_is_named_after_the_windows_before_it(service, tmp_path):
    pq.write_table(pa.table({"id": range(4), "shop": [7, 7, 8, 8]}), tmp_path / "a.parquet")
    pq.write_table(pa.table({"id": range(4, 9), "shop": [8, 9, 9, 7, 7]}), tmp_path / "b.parquet")
    pipeline = dc.read_parquet(tmp_path).window(2, key="shop")
    with dc.distribute(pipeline, service) as dataset:
        for rows in (pipeline, dataset):
            seen = []
            with pytest.raises(dc.DataServiceError, match=r"7 comes back after another key at row 3 of .*b\.parquet"):
                seen.extend(row["id"].tolist() for row in rows)
            assert seen == [[0, 1], [2, 3], [3, 4], [5, 6]]


def test_lengths_are_known_where_the_rows_are_counted(service):
    rows = dc.range(103)
    for pipeline in (rows.window(10, 7), rows.shard(4, 3), rows.enumerate(), dc.zip({"a": rows, "b": rows})):
        with dc.distribute(pipeline, service) as dataset:
            assert len(dataset) == len(list(dataset))


def labels(count):
    return dc.range(count).map(lambda row: {"label": -row["id"]})


def test_zip_puts_rows_side_by_side():
    pairs = dc.zip(dc.range(20).filter(lambda row: row["id"] % 2), labels(10))
    assert [(row["id"], row["label"]) for row in pairs] == [(2 * i + 1, -i) for i in range(10)]
    (batch,) = dc.zip({"a": dc.range(3), "b": dc.range(5, 8)}).batch(3)
    assert (batch["a"]["id"].tolist(), batch["b"]["id"].tolist()) == ([0, 1, 2], [5, 6, 7])
    assert ids(dc.zip(dc.range(7), labels(3).repeat(), strict=False)) == list(range(7))


def test_the_inputs_of_zip_have_draws_of_their_own():
    view = dc.range(4).map(lambda row, rng: {"x": rng.random()})
    assert all(row["a"]["x"] != row["b"]["x"] for row in dc.zip({"a": view, "b": view}))


def test_zip_refuses_unequal_inputs_as_soon_as_it_can_tell(service):
    with pytest.raises(dc.DataServiceError, match=r"input 1 of `zip` ends after 8 rows.*strict=False"):
        next(iter(dc.zip(dc.range(9), labels(8))))
    with dc.distribute(dc.zip(dc.range(10).filter(lambda row: row["id"]), labels(10)), service) as dataset:
        seen = []
        with pytest.raises(dc.DataServiceError, match="input 0 of `zip` ends after 9 rows"):
            seen.extend(row["id"] for row in dataset)
        assert seen == list(range(1, 10))


def test_enumerate_counts_where_it_is_written():
    rows = dc.range(10, 60)
    assert {(row["index"], row["id"]) for row in rows.enumerate().shuffle(1)} == set(enumerate(range(10, 60)))
    assert [(row["index"], row["id"]) for row in rows.shard(20, 1).enumerate()] == [(0, 11), (1, 31), (2, 51)]
    assert [row["n"] for row in rows.shuffle(1).enumerate("n").repeat(2)] == [*range(50), *range(50)]


def test_shards_of_one_shuffle_hold_each_row_once():
    shuffled = dc.range(1000).shuffle(3)
    assert [ids(shuffled.shard(7, index)) for index in range(7)] == [ids(shuffled)[index::7] for index in range(7)]


def test_a_function_learns_its_columns_behind_a_filter_that_only_real_rows_pass():
    rows = dc.range(500, 900).enumerate().filter(lambda row: row["id"] - row["index"] == 500 and row["index"] > 390)
    assert ids(rows.map(lambda row: {"id": row["index"]})) == list(range(391, 400))


@pytest.mark.parametrize(
    "build, error, message",
    [
        (lambda p: p.window(0), ValueError, "size"),
        (lambda p: p.shard(3, 3), ValueError, "below n=3, got 3"),
        (lambda p: p.batch(2).window(2), ValueError, r"Write `.window\(...\).batch"),
        (lambda p: p.window(2, key="shop"), dc.SchemaError, r"key='shop', and the columns are \['id'\]"),
        (lambda p: p.enumerate("id"), dc.SchemaError, "exists already"),
        (lambda p: dc.zip(p, p), dc.SchemaError, "two inputs of `zip` have a column 'id'"),
        (lambda p: dc.zip(p, p.batch(2)), ValueError, "input 1 of `zip` has a `batch`"),
    ],
)
def test_mistakes_are_named(build, error, message):
    with pytest.raises(error, match=message):
        list(build(dc.range(5)))
