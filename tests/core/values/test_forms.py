"""What a function is given: nulls, far dates, columns that it leaves alone, and `fill_null`."""

import datetime
import decimal
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dataset_client as dc
from dataset_core.arrays.types import PickledType
from tests.core.values.tables import python


def table_of(pipeline):
    return pa.Table.from_batches(pipeline.batch(100).iterate(batch_format="arrow"))


def test_a_list_of_structs_is_a_list_of_dicts_in_a_batch():
    chats = [[{"role": "user", "turn": turn or None} for turn in range(n)] for n in range(4)]
    (batch,) = dc.from_arrow(pa.table({"messages": chats, "meta": [{}] * 4})).batch(4)
    assert batch["messages"].tolist() == chats and batch["meta"].tolist() == [{}] * 4


def test_only_a_row_with_a_null_has_an_object_array():
    rows = list(dc.from_arrow(pa.table({"x": pa.array([[1], [None, 2], []], pa.list_(pa.int16()))})))
    assert [(row["x"].dtype.name, row["x"].tolist()) for row in rows] == [
        ("int16", [1]),
        ("object", [None, 2]),
        ("int16", []),
    ]


@pytest.mark.parametrize("kind", [pa.date32(), pa.timestamp("s"), pa.timestamp("ms", "Asia/Tokyo"), pa.duration("s")])
def test_far_dates_are_numpys(kind):
    ticks = pa.array([0, None, 2**31 - 1 if kind == pa.date32() else 2**60], f"int{kind.bit_width}").view(kind)
    table = pa.table({"x": ticks, "s": pa.StructArray.from_arrays([ticks], ["t"])})
    near, null, far = (row["x"] for row in dc.from_arrow(table))
    assert (near, null, far.astype(int)) == (ticks[0].as_py(), None, ticks[2].value)
    assert table_of(dc.from_arrow(table).flat_map(lambda row: [row])).equals(table)


HOLED = pa.table({"id": range(4), "n": [2**60 + 1, None, 2, 3], "s": [{"a": None, "b": 1.0}, None] * 2})


def test_a_column_stops_only_a_function_that_uses_it():
    source = dc.from_arrow(HOLED.append_column("bad", pa.array(["{", "1", "2", "3"], pa.json_())))
    assert table_of(source.map_batches(lambda b: {**b, "id": b["id"] + 1})).select(["n", "s"]) == HOLED.select(
        ["n", "s"]
    )
    assert table_of(source.map_batches(lambda b: {"n": b["n"][b["id"] < 2]}))["n"].to_pylist() == [2**60 + 1, None]
    assert table_of(source.map_batches(lambda b: {"n": b["n"][b["id"] > 1] * 2}))["n"].to_pylist() == [4, 6]
    assert table_of(source.flat_map(lambda row: [row]))["bad"].to_pylist() == ["{", "1", "2", "3"]
    for use in (lambda n: n + 1, np.sum, list, lambda n: n.astype(int), lambda n: n[0], lambda n: np.zeros(4) == n):
        with pytest.raises(dc.SchemaError, match=r"'n' holds a null.*fill_null\(\{'n': 0\}\)"):
            list(source.map_batches(lambda b, use=use: {"x": use(b["n"])}).skip_errors(9))


def test_a_change_in_place_is_kept_beside_nulls():
    def change(batch):
        batch["x"][0], batch["t"][0] = 5, "new"
        return batch

    table = pa.table({"x": [None, None, 1.0], "t": ["a", None, "b"]})
    assert table_of(dc.from_arrow(table).map_batches(change)).to_pydict() == {
        "x": [5, None, 1],
        "t": ["new", None, "b"],
    }


def test_hugging_face_arrays_have_their_shape_without_its_library(tmp_path):
    def field(name, shape):
        notes = {"name": "datasets.features.features.Array2DExtensionType", "metadata": json.dumps([shape, "int8"])}
        metadata = {f"ARROW:extension:{key}": value for key, value in notes.items()}
        return pa.field(name, pa.list_(pa.list_(pa.int8())), metadata=metadata)

    values = np.arange(24).reshape(4, 2, 3).tolist()
    schema = pa.schema([field("fixed", [2, 3]), field("varied", [None, 3])])
    pq.write_table(pa.table([values, values], schema=schema), tmp_path / "a.parquet")
    (batch,) = dc.read_parquet(tmp_path).batch(4)
    assert (batch["fixed"].dtype, batch["fixed"].tolist()) == (np.int8, values)
    assert [row.shape for row in batch["varied"]] == [(2, 3)] * 4


def test_a_file_is_never_unpickled(tmp_path):
    column = pa.ExtensionArray.from_storage(PickledType(pa.int64()), pa.array([b"I1\n."], pa.large_binary()))
    pq.write_table(pa.table({"x": column}), tmp_path / "a.parquet")
    assert list(dc.read_parquet(tmp_path).map(lambda row: row)) == [{"x": b"I1\n."}]


NULLS = pa.table(
    {
        "int": pa.array([None, 2], pa.int8()),
        "unsigned": pa.array([None, 2], pa.uint8()),
        "float": pa.array([None, 2], pa.float32()),
        "text": [None, "b"],
        "list": [[None, 1], None],
        "fixed": pa.array([None, [None, 1]], pa.list_(pa.int64(), 2)),
        "struct": [None, {"a": 1, "b": "x"}],
        "dicts": [[{"a": None}], [{"a": 1}]],
        "money": [None, decimal.Decimal("1.50")],
        "day": [None, datetime.date(2000, 1, 1)],
        "never": [None, None],
    }
)


@pytest.mark.parametrize(
    ("value", "changed"),
    [
        (
            -1,
            {
                "int": [-1, 2],
                "float": [-1.0, 2.0],
                "list": [[-1, 1], None],
                "fixed": [[-1, -1], [-1, 1]],
                "struct": [{"a": -1, "b": None}, {"a": 1, "b": "x"}],
                "dicts": [[{"a": -1}], [{"a": 1}]],
                "money": [decimal.Decimal(-1), decimal.Decimal("1.5")],
                "never": [-1, -1],
            },
        ),
        ("", {"text": ["", "b"], "struct": [{"a": None, "b": ""}, {"a": 1, "b": "x"}], "never": ["", ""]}),
        ({"list": [], "float": 0.5}, {"list": [[None, 1], []], "float": [0.5, 2.0]}),
        ({"struct.a": 7}, {"struct": [{"a": 7, "b": None}, {"a": 1, "b": "x"}]}),
        ({"struct": {"a": 7, "b": ""}}, {"struct": [{"a": 7, "b": ""}, {"a": 1, "b": "x"}]}),
        ({"day": datetime.date.min}, {"day": [datetime.date.min, datetime.date(2000, 1, 1)]}),
    ],
)
def test_fill_null(value, changed):
    result = table_of(dc.from_arrow(NULLS).fill_null(value))
    assert python(result.to_pydict()) == python(NULLS.to_pydict() | changed)
    assert result.schema.types[:-1] == NULLS.schema.types[:-1]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"nope": 0}, "no column 'nope'"),
        ({"int": 0.5}, "'int' can hold 0.5"),
        ({"int": 300}, "'int' can hold 300"),
        ({"text": 0}, "'text' can hold 0"),
        (b"x", "no column can hold"),
        (None, "got None"),
        ({}, "got {}"),
        (object(), "a column can hold"),
    ],
)
def test_fill_null_refuses(value, message):
    with pytest.raises((ValueError, TypeError), match=message):
        list(dc.from_arrow(NULLS.drop_columns("never")).fill_null(value))
