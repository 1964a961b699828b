"""Every kind of column keeps its values, dtype and form, through functions and through each protocol."""

import datetime
import decimal

import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dataset_client as dc
from tests.support import plain

N = 60
RNG = np.random.default_rng(0)
COLUMNS = {
    "int8": np.arange(N, dtype=np.int8),
    "uint64": np.arange(N, dtype=np.uint64) + np.uint64(2**63),
    "half": RNG.random(N).astype(np.float16),
    "float": RNG.random(N, np.float32),
    "flag": RNG.random(N) < 0.5,
    "vector": RNG.random((N, 3), np.float32),
    "mask": RNG.random((N, 2, 3)) < 0.5,
    "image": RNG.integers(0, 255, (N, 4, 5, 3), np.uint8),
    "brain": np.array([np.nan, np.inf, -np.inf, 0.1] * (N // 4), ml_dtypes.bfloat16),
    "brains": RNG.random((N, 2, 2)).astype(ml_dtypes.bfloat16),
    "text": np.array([f"é{n}\0" * (n % 4) for n in range(N)], object),
    "bytes": np.array([bytes(n % 5) for n in range(N)], object),
    "nanos": np.arange(N).astype("datetime64[ns]"),
    "seconds": np.arange(N).astype("datetime64[s]"),
    "day": np.arange(N).astype("datetime64[D]"),
    "lapse": np.arange(N).astype("timedelta64[ms]"),
    "ragged": np.fromiter((np.arange(n % 7, dtype=np.int32) for n in range(N)), object),
    "pictures": np.fromiter((np.full((1 + n % 3, 2 + n % 2, 3), n, np.uint8) for n in range(N)), object),
    "record": {"a": np.arange(N, dtype=np.int16), "b": {"c": RNG.random((N, 2))}},
}
TABLE = pa.table(
    {
        "zoned": pa.array(range(N), pa.timestamp("ms", "Europe/Paris")),
        "money": pa.array([decimal.Decimal(n) / 4 for n in range(N)], pa.decimal128(12, 2)),
        "words": [["a"] * (n % 3) if n % 5 else None for n in range(N)],
        "matrix": pa.array([[[n] * (n % 2)] * (n % 3) for n in range(N)], pa.list_(pa.list_(pa.int16()))),
        "boxes": [[{"x": n, "name": "b"}] * (n % 3) for n in range(N)],
        "pairs": pa.array([[("k", n)] for n in range(N)], pa.map_(pa.string(), pa.int32())),
        "maybe": [None if n % 4 else f"{n}" for n in range(N)],
        "large": pa.array([b"x" * n for n in range(N)], pa.large_binary()),
        "digest": pa.array([bytes([n]) * 4 for n in range(N)], pa.binary(4)),
        "clock": pa.array([datetime.time(0, n) for n in range(N)], pa.time32("ms")),
    }
)
PASS_ALONG = {
    "nothing": lambda p: p,
    "map": lambda p: p.map(lambda row: dict(row)),
    "flat_map": lambda p: p.flat_map(lambda row: [row]),
    "map_batches": lambda p: p.map_batches(lambda batch: dict(batch)),
    "arrow": lambda p: p.map_batches(lambda batch: batch, batch_format="arrow"),
}


def rows(column, some):
    return {name: rows(each, some) for name, each in column.items()} if isinstance(column, dict) else column[some]


def leaves(column):
    if isinstance(column, dict):
        return [leaf for each in column.values() for leaf in leaves(each)]
    inner = [each for each in column.ravel() if isinstance(each, np.ndarray)] if column.dtype == object else []
    return [column, *inner]


@pytest.mark.parametrize("stage", PASS_ALONG)
def test_numpy_columns_come_back_as_they_went_in(stage):
    batches = list(PASS_ALONG[stage](dc.from_numpy(COLUMNS)).batch(7))
    assert plain(batches) == [plain(rows(COLUMNS, slice(start, start + 7))) for start in range(0, N, 7)]
    assert all(leaf.flags.writeable for batch in batches for leaf in leaves(batch))


@pytest.mark.parametrize("stage", PASS_ALONG)
def test_arrow_columns_come_back_as_they_went_in(stage, tmp_path):
    pq.write_table(TABLE, tmp_path / "all.parquet", row_group_size=9)
    for source in (dc.from_arrow(TABLE), dc.read_parquet(tmp_path)):
        table = pa.Table.from_batches(list(PASS_ALONG[stage](source).batch(7).iterate(batch_format="arrow")))
        table.validate(full=True)
        assert table.equals(TABLE)


@pytest.mark.parametrize("protocol", ["shm", "tcp", "grpc"])
@pytest.mark.parametrize("source", [dc.from_numpy(COLUMNS), dc.from_arrow(TABLE)])
def test_slices_cross_each_protocol_and_match_the_spec(service, protocol, source):
    pipeline = source.map_batches(lambda batch: batch, batch_format="arrow").shuffle().batch(7, "pad")
    with dc.distribute(pipeline, service, data_transfer_protocol=protocol) as dataset:
        batches = list(dataset)
        assert plain(batches) == plain(list(pipeline))
        for name, spec in dataset.element_spec.items():
            if isinstance(spec, dc.ArraySpec):
                assert {(batch[name].shape, batch[name].dtype) for batch in batches} == {(spec.shape, spec.dtype)}
    with dc.distribute(pipeline, service, data_transfer_protocol=protocol, batch_format="arrow") as dataset:
        for batch in dataset:
            batch.validate(full=True)
            assert batch.schema == dataset.schema


def test_our_own_types_survive_a_file(tmp_path):
    source = dc.from_numpy({name: COLUMNS[name] for name in ("brain", "pictures", "image")}).batch(N)
    pq.write_table(pa.Table.from_batches(source.iterate(batch_format="arrow")), tmp_path / "own.parquet")
    assert plain(list(dc.read_parquet(tmp_path).batch(N))) == plain(list(source))


def test_a_ragged_column_stays_ragged_where_lengths_happen_to_agree():
    source = dc.from_arrow(pa.table({"tokens": [[1, 2]] * 500 + [[3]] + [[1, 2]] * 500}))
    for build in PASS_ALONG.values():
        assert {(batch["tokens"].dtype, batch["tokens"].ndim) for batch in build(source).batch(8)} == {
            (np.dtype(object), 1)
        }


def test_a_null_never_turns_integers_into_floats():
    values = [2**53 + 1] * 75 + [None] + [1] * 24
    pipeline = dc.from_arrow(pa.table({"big": values})).batch(10)
    batches = iter(pipeline)
    assert [next(batches)["big"].tolist() for _ in range(7)] == [[2**53 + 1] * 10] * 7
    with pytest.raises(dc.SchemaError, match="'big' holds a null"):
        next(batches)
    filled = dc.from_arrow(pa.table({"big": values})).map(lambda row: {"big": row["big"] or -1}).batch(100)
    assert next(iter(filled))["big"].tolist() == [value or -1 for value in values]


def test_nulls_in_floats_and_times_are_nan_and_nat():
    table = pa.table({"x": pa.array([1, None], pa.float32()), "t": pa.array([1, None], pa.timestamp("us"))})
    (batch,) = dc.from_arrow(table).batch(2)
    assert (batch["x"].dtype, np.isnan(batch["x"]).tolist()) == (np.float32, [False, True])
    assert np.isnat(batch["t"]).tolist() == [False, True]


@pytest.mark.parametrize(
    ("usual", "late", "declared"),
    [(1, 1.5, pa.float64()), (np.zeros(2), np.zeros(3), pa.list_(pa.float64()))],
)
def test_a_late_change_of_type_is_an_error_that_a_declaration_settles(usual, late, declared):
    def make(row):
        return {"value": late if 100 <= row["id"] < 108 else usual}

    with pytest.raises(dc.SchemaError, match=r"map\(make\).*'value'.*schema="):
        list(dc.range(1000).map(make))
    settled = list(dc.range(1000).skip(96).take(128).map(make, schema={"value": declared}))
    assert str(settled[8]["value"]) == str(late)


def test_the_schema_is_found_behind_a_narrow_filter_and_behind_nones():
    rare = dc.range(5000).filter(lambda row: row["id"] == 4321).map(lambda row: {"half": row["id"] / 2})
    assert list(rare) == [{"half": 2160.5}]
    sparse = dc.range(500).map(lambda row: {"tag": "x" if row["id"] == 77 else None, "list": [1] * (row["id"] == 77)})
    assert [(row["tag"], len(row["list"])) for row in sparse][76:78] == [(None, 0), ("x", 1)]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda row: None, "must be a dict"),
        (lambda row: {"a": object()}, "'a' cannot be stored"),
        (lambda row: {"a": 1j}, "'a' cannot be stored"),
        (lambda row: {f"k{row['id']}": 1}, "same keys"),
        (lambda row: {}, "at least one column"),
    ],
)
def test_what_a_function_may_not_return(function, message):
    with pytest.raises(dc.SchemaError, match=message):
        list(dc.range(10).map(function))


@pytest.mark.parametrize("protocol", ["shm", "tcp", "grpc"])
@pytest.mark.parametrize("width", [7001, 7040])
def test_large_batches_are_aligned_and_independent(service, protocol, width):
    columns = {name: RNG.integers(0, 255, (42, width), np.uint8) for name in "xz"}
    pipeline = dc.from_numpy({"y": np.arange(42, dtype=np.int8), **columns}).batch(3)
    with dc.distribute(pipeline, service, data_transfer_protocol=protocol) as dataset:
        batches = list(dataset)
    assert all(batch[name].ctypes.data % 64 == 0 for batch in batches for name in "xz")
    for batch in batches[::2]:
        batch["x"][:] = batch["y"][:] = 0
    assert plain(batches[1::2]) == plain(list(pipeline)[1::2])
