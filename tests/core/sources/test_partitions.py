"""Hive partitions, and what a filter keeps Parquet from reading."""

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import dataset_client as dc
from dataset_core.sources.parquet import ParquetSource
from tests.contract import check_contract
from tests.core.sources.writers import rows_of, write

ROWS = [
    {"id": i, "x": None if i % 7 == 0 else i % 5, "year": 2020 + i // 40, "shop": ["007", "a/b c", None][i % 3]}
    for i in range(120)
]


@pytest.fixture
def folder(tmp_path):
    root = tmp_path / "lr=0.1" / "data"
    pq.write_to_dataset(pa.Table.from_pylist(ROWS), root, ["year", "shop"], row_group_size=5, use_threads=False)
    write(root / "_SUCCESS", "")
    return root


def by_id(pipeline):
    return sorted(rows_of(pipeline), key=lambda row: row["id"])


@pytest.mark.parametrize("names", [["x", "id"], ["shop"], ["year", "x"]])
def test_select_reads_only_its_columns_and_keeps_the_order(names, folder, monkeypatch):
    shuffled = dc.read_parquet(folder).shuffle()
    expected = [{name: row[name] for name in names} for row in rows_of(shuffled)]
    decoded, read = [], ParquetSource.read
    monkeypatch.setattr(ParquetSource, "read", lambda *given: (decoded.append(b) or b for b in read(*given)))
    assert rows_of(shuffled.select(names)) == expected
    assert set(decoded[-1].schema.names) == set(names)


def test_keys_become_columns(folder):
    assert by_id(dc.read_parquet(folder)) == by_id(dc.read_parquet(dc.read_parquet(folder).files)) == ROWS
    assert rows_of(dc.read_parquet(folder, "year")) == [{"year": row["year"]} for row in ROWS]
    assert list(rows_of(dc.read_parquet(folder, partitioning=False))[0]) == ["id", "x"]


@pytest.mark.parametrize(
    "filter, keep",
    [
        ([("year", "=", 2021), ("x", ">", 2)], lambda row: row["year"] == 2021 and (row["x"] or 0) > 2),
        ((pc.field("shop") == "007") | (pc.field("id") < 9), lambda row: row["shop"] == "007" or row["id"] < 9),
        (pc.field("shop").is_null(), lambda row: row["shop"] is None),
    ],
)
def test_filters(filter, keep, folder, service):
    pipeline = dc.read_parquet(folder, ["id"], filter=filter).shuffle().batch(16)
    batches = check_contract(pipeline, service, expected=[row["id"] for row in ROWS if keep(row)])
    assert list(batches[0]) == ["id"]


def test_a_filter_that_matches_nothing(folder, service):
    with dc.distribute(dc.read_parquet(folder, filter=[("year", "=", 1999)]).shuffle().batch(4), service) as dataset:
        assert (list(dataset), dataset.schema.names) == ([], list(ROWS[0]))


def test_ruled_out_partitions_and_row_groups_are_not_read(folder):
    for path in folder.glob("year=2022/*/*"):
        path.write_bytes(b"never opened")
    for path in folder.glob("year=2020/*/*"):
        path.write_bytes(b"PAR1" + b"\xff" * 30 + path.read_bytes()[34:])  # the first row group's pages
    pipeline = dc.read_parquet(folder, filter=[("year", "<", 2022), ("id", ">=", 20)])
    assert by_id(pipeline) == ROWS[20:80]
    with pytest.raises(dc.SourceError, match="row group 0"):
        rows_of(dc.read_parquet(folder, filter=[("year", "<", 2022)]))


def test_refusals(folder):
    with pytest.raises(dc.SchemaError, match=r"does not suit the columns.*yaer"):
        rows_of(dc.read_parquet(folder, filter=[("yaer", "=", 1)]))
    pq.write_table(pa.table({"id": [1], "x": [1]}), folder / "loose.parquet")
    with pytest.raises(dc.SchemaError, match=r"loose.parquet has the partition keys \[\].*partitioning=False"):
        rows_of(dc.read_parquet(folder))
