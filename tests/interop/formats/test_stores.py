"""Stores that keep failing, fsspec's clients, and the advice for lake tables. The clients' own pauses make it slow."""

import fsspec
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dataset_client as dc
from tests.core.sources.mocks import Mock
from tests.core.sources.test_stores import mock, process, web  # noqa: F401
from tests.core.sources.writers import rows_of, write_format
from tests.support import ids


@pytest.fixture(autouse=True)
def _direct(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def test_a_store_that_fails_now_and_then(mock, tmp_path):  # noqa: F811
    write_format(tmp_path, "parquet", [20] * 3)
    mock.upload(tmp_path, "t")
    mock.set(page=2, flakiness=0.1)
    pipeline = mock.read(dc.read_parquet, "t")
    if mock.kind != "Web":
        path, filesystem = mock.place("saved")
        assert dc.save(pipeline, path, filesystem=filesystem, progress=False) == 60
        pipeline = mock.read(dc.load, "saved")
    with dc.distribute(pipeline) as dataset:
        assert ids(dataset) == list(range(60))


def test_a_store_that_stays_down_is_given_up(mock):  # noqa: F811
    mock.set(flakiness=1)
    with pytest.raises(dc.SourceError, match=r"cannot list .*t/"):
        rows_of(mock.read(dc.read_text, "t/"))


def test_fsspecs_http_client(web, tmp_path):  # noqa: F811
    write_format(tmp_path, "parquet", [20, 20])
    web.upload(tmp_path, "t")
    web.set(failures={"list": [503], "read": [429]})
    filesystem = fsspec.filesystem("http")
    assert ids(dc.read_parquet(web.place("t/*.parquet")[0], filesystem=filesystem)) == list(range(40))
    with pytest.raises(dc.SourceError, match="403") as caught:
        rows_of(dc.read_parquet(web.place("t/000.parquet?Signature=s3cret")[0], filesystem=filesystem))
    assert "s3cret" not in str(caught.value)


def test_s3fs(process, service):  # noqa: F811
    bucket = Mock(process, "S3")
    options = {"key": "a", "secret": "b", "client_kwargs": {"region_name": "us-east-1"}}
    filesystem = fsspec.filesystem("s3", endpoint_url=f"http://{bucket.host}", **options)
    pipeline = dc.read_text("s3://bucket/t", filesystem=filesystem)
    for count in 30, 31:
        for number in range(count):
            bucket.put(f"t/{number:02}/a.txt", f"{number:02}\n")
        assert list(map(int, ids(pipeline, "text"))) == list(range(count))
    assert dc.save(pipeline, "s3://bucket/saved", service, filesystem=filesystem, progress=False) == 31
    assert len(rows_of(dc.load("s3://bucket/saved", filesystem=filesystem))) == 31
    source = pipeline.plan.sources[0]
    listed = source.inspect()
    bucket.put("t/30/a.txt", "xx\n")
    with pytest.raises(dc.SourceError, match="changed after"):
        list(source.read(listed.splits[-1], listed.schema, 1))
    assert not bucket.denied


def test_a_delta_table_is_read_by_its_live_files(tmp_path):
    import deltalake

    deltalake.write_deltalake(tmp_path, pa.table({"id": [0, 1, 2], "k": [5, 5, 6]}), partition_by=["k"])
    deltalake.DeltaTable(tmp_path).delete("id = 1")
    with pytest.raises(dc.SourceError, match=r"DeltaTable\(path\).file_uris\(\)"):
        rows_of(dc.read_parquet(tmp_path))
    rows = rows_of(dc.read_parquet(deltalake.DeltaTable(tmp_path).file_uris()))
    assert sorted((row["id"], row["k"]) for row in rows) == [(0, 5), (2, 6)]


def test_an_iceberg_table_is_read_by_its_live_files(tmp_path):
    from pyiceberg.catalog.sql import SqlCatalog

    rows = pa.table({"id": [0, 1, 2]})
    catalog = SqlCatalog("test", uri="sqlite://", warehouse=f"file://{tmp_path}")
    catalog.create_namespace("n")
    table = catalog.create_table("n.t", rows.schema)
    table.append(rows)
    table.delete("id = 1")
    with pytest.raises(dc.SourceError, match="plan_files"):
        rows_of(dc.read_parquet(f"{table.location()}/data"))
    assert ids(dc.read_parquet([task.file.file_path for task in table.scan().plan_files()])) == [0, 2]


def test_polars_categoricals_in_parquet(tmp_path):
    names = ["cat", None, "dog"]
    kinds = {"a": polars.Categorical, "b": polars.Enum(["dog", "cat"]), "c": polars.List(polars.Categorical)}
    frame = polars.DataFrame({"a": names, "b": names, "c": [names] * 3}, kinds)
    frame.write_parquet(tmp_path / "0.parquet")
    pq.write_table(frame.to_arrow(), tmp_path / "1.parquet")
    assert rows_of(dc.read_parquet(tmp_path)) == frame.to_dicts() * 2
