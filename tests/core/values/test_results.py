"""What a function may return, and the type that it gets."""

import datetime
import decimal
import re

import ml_dtypes
import numpy as np
import pyarrow as pa
import pytest

import dataset_client as dc
from tests.core.values.tables import python

D = decimal.Decimal


def column(pipeline, name="x"):
    return pa.Table.from_batches(pipeline.batch(500).iterate(batch_format="arrow"))[name]


@pytest.mark.parametrize("dtype", ["f2", "f4", "i1"])
def test_a_result_is_never_narrowed_and_one_passed_along_keeps_its_type(dtype):
    values = np.array([1, 100], dtype)
    source = dc.from_numpy({"x": values, "y": values, "s": {"a": values, "b": values}})

    def scale(row):
        row["s"]["a"] *= 100_001
        return {**row, "x": row["x"] * 100_001}

    (batch,) = source.map(scale).batch(2)
    assert batch["x"].tolist() == batch["s"]["a"].tolist() == [100_001, 10_000_100]
    assert batch["y"].dtype == batch["s"]["b"].dtype == dtype


def test_a_late_result_is_not_rounded_to_the_type_passed_along():
    source = dc.from_numpy({"id": np.arange(1000), "x": np.ones(1000, np.float16)})
    with pytest.raises(dc.SchemaError, match=re.escape("schema={'x': pa.float64()}")):
        list(source.map(lambda row: {"x": 0.1 if row["id"] == 100 else row["x"]}))


def refilled(count=300):
    row = {"x": np.zeros(2, np.int64), "list": [0], "inner": {"bytes": bytearray(2)}, "dicts": [{"n": 0}]}
    for n in range(count):
        row["x"][:] = row["list"][0] = row["dicts"][0]["n"] = n
        row["inner"]["bytes"][:] = n.to_bytes(2)
        yield row


class Refill:
    def __init__(self):
        self.buffer = np.zeros(2, np.int64)

    def __len__(self):
        return 300

    def __getitem__(self, index):
        self.buffer[:] = index
        return {"x": self.buffer[:]}


def test_a_result_is_taken_at_once():
    expected = [{"x": [n, n], "list": [n], "inner": {"bytes": n.to_bytes(2)}, "dicts": [{"n": n}]} for n in range(300)]
    for pipeline in (dc.from_generator(refilled), dc.range(1).flat_map(lambda row: refilled())):
        assert python(list(pipeline)) == python(expected)
    assert column(dc.from_indexable(Refill())).to_pylist() == [[n, n] for n in range(300)]

    def count_up(row):
        for _ in range(3):
            row["x"] += 1
            yield row

    assert column(dc.from_numpy({"x": np.zeros((1, 1))}).flat_map(count_up)).to_pylist() == [[1], [2], [3]]


@pytest.mark.parametrize(
    "make",
    [
        lambda n: 2**64 - 1 - n if n % 2 else n,
        lambda n: [n, 2**63 + n],
        lambda n: {"hash": np.uint64(2**63 + n) if n % 2 else n},
        lambda n: D(n) ** 4 / 64,
        lambda n: [{"role": "user", "score": n / 2, "ids": [n] * (n % 3)}] * (n % 4),
        lambda n: {},
        lambda n: np.arange(n, n + 6).reshape(2, 3).T,
        lambda n: np.datetime64("20000-01-01") if n == 100 else datetime.date(2000, 1, 1),
    ],
)
def test_values_come_back(make):
    rows = dc.range(200).map(lambda row: {"x": make(row["id"])})
    assert python([row["x"] for row in rows]) == python(list(map(make, range(200))))


@pytest.mark.parametrize("empty", [np.array([]), np.zeros((0, 4)), np.zeros((0, 0), np.int8), np.zeros((0, 4, 1)), []])
@pytest.mark.parametrize("every", [2, 97])
def test_an_empty_array_of_any_shape_stands_beside_others(empty, every):
    def boxes(n):
        return empty if (n % every == 1) == (every == 2) or n == 50 else np.full((1 + n % 3, 4), n, np.float32)

    rows = [row["x"] for row in dc.range(400).map(lambda row: {"x": boxes(row["id"])})]
    assert [row.tolist() for row in rows] == [np.asarray(boxes(n)).tolist() for n in range(400)]
    assert {(row.dtype.name, row.ndim) for row in rows} == {("float32", 2)}


@pytest.mark.parametrize("nothing", [{}, {"id": []}, {"id": np.array([])}, pa.table({})])
def test_no_rows_may_have_no_columns(nothing):
    kept = dc.range(64).map_batches(lambda b: {"id": b["id"]} if b["id"][0] >= 48 else nothing, batch_size=8)
    assert column(kept, "id").to_pylist() == list(range(48, 64))


def test_arrays_of_several_shapes_may_be_declared_as_lists():
    lists = dc.range(3).map(lambda row: {"x": np.ones((2, row["id"] + 1))}, schema={"x": pa.list_(pa.list_(pa.int8()))})
    assert column(lists).to_pylist() == [[[1] * (n + 1)] * 2 for n in range(3)]


def test_the_calls_of_a_sample_need_not_agree():
    halves = dc.range(40).map_batches(lambda b: {"x": [n / 2 if n else None for n in b["id"].tolist()]}, batch_size=1)
    assert column(halves).to_pylist() == [None, *(n / 2 for n in range(1, 40))]


@pytest.mark.parametrize(
    ("usual", "late"),
    [
        (1, 1.5),
        (1, 2**63),
        (True, 2),
        (1, "one"),
        (np.float32(1), 0.1),
        (ml_dtypes.bfloat16(1), 0.1),
        (D("1.50"), D("0.125")),
        ([1], [0.5]),
        (np.zeros(2, np.int32), np.ones(3, np.int32)),
        (np.zeros(2, np.int32), np.full(2, 0.5)),
        (np.zeros((2, 4), np.uint8), np.ones((3, 4), np.uint8)),
        (np.zeros((2, 4), np.float32), np.array([])),
        (np.zeros((2, 2), np.uint8), np.full((2, 2), 300)),
        ({"a": 1}, {"a": 1.5}),
        (np.datetime64(1, "s"), np.datetime64(1, "ms")),
    ],
)
def test_the_error_gives_a_schema_to_paste(usual, late):
    def make(row):
        return {"x": late if row["id"] == 100 else usual, "y": 0.5 if row["id"] == 100 else 0, "z": 1}

    source, declared = dc.range(200), {"z": pa.int8()}
    with pytest.raises(dc.SchemaError) as caught:
        list(source.map(make, schema=declared))
    pasted = eval(re.search(r"schema=(\{.*\})", str(caught.value))[1], {"pa": pa, "dc": dc})
    rows = list(source.map(make, schema={"y": pa.float64(), **pasted}))
    assert np.asarray(rows[100]["x"]).tolist() == np.asarray(late).tolist()
    assert np.asarray(rows[99]["x"]).tolist() == np.asarray(usual).tolist()


def test_one_schema_settles_every_column_and_keeps_what_was_declared():
    def make(row):
        return dict.fromkeys("xy", 0.5 if row["id"] == 100 else 0) | {"z": 1}

    with pytest.raises(dc.SchemaError, match=re.escape("{'z': pa.int8(), 'x': pa.float64(), 'y': pa.float64()}")):
        list(dc.range(1000).map(make, schema={"z": pa.int8()}))


@pytest.mark.parametrize(
    ("values", "declared", "message"),
    [
        (["a", b"b"], None, "mixes string and binary"),
        ([-1, 2**63], None, "from -1 to 9223372036854775808"),
        ([2**60 + 1, 0.5], None, "1152921504606846977 would become"),
        ([datetime.date(2000, 1, 1), datetime.datetime(2000, 1, 1, 5)], None, "mixes date32"),
        ([datetime.datetime(2000, 1, 1, tzinfo=datetime.UTC), datetime.datetime(2000, 1, 1)], None, "zone"),
        ([1e5], pa.float16(), "100000.0 would become inf"),
        ([1.5], pa.int32(), "1.5 would become 1"),
    ],
)
def test_no_value_changes_to_fit(values, declared, message):
    with pytest.raises(dc.SchemaError, match=message):
        list(dc.range(len(values)).map(lambda row: {"x": values[row["id"]]}, schema=declared and {"x": declared}))


def test_a_row_that_fails_half_way_leaves_nothing_behind():
    def parts(row):
        yield row
        yield {"id": 1 // (row["id"] % 3) * 0 + row["id"]}

    kept = dc.range(9).flat_map(parts).skip_errors(3)
    assert column(kept, "id").to_pylist() == [n for n in range(9) if n % 3 for _ in "ab"]
    with pytest.raises(dc.UserFunctionError, match="raised StopIteration"):
        list(dc.range(9).map(lambda row: next(iter([]))))


def test_a_long_exception_is_shortened():
    def fail(row):
        raise ValueError("start" + "x" * 10**7 + "end")

    with pytest.raises(dc.UserFunctionError, match=r"(?s)startx+ \[.*left out.*xend.*in fail") as caught:
        list(dc.range(3).map(fail))
    assert len(str(caught.value)) < 11_000 and "dataset_core" not in str(caught.value)
