"""Files that pandas, Hugging Face datasets and webdataset wrote give the values that they read."""

import json

import datasets
import numpy as np
import pandas as pd
import pytest
import webdataset

import dataset_client as dc
from tests.core.sources.writers import rows_of

COUNT = 2500
COLUMNS = {
    "id": list(range(COUNT)),
    "x": np.random.default_rng(0).normal(size=COUNT).tolist(),
    "gaps": [None if i % 9 == 0 else i / 4 for i in range(COUNT)],
    "flag": [i % 2 == 0 for i in range(COUNT)],
    "text": [f'é "{i}",\t\\;\nnext' for i in range(COUNT)],
}


def served(pipeline):
    """Through a local cluster, whose processes have imported none of these tools."""
    with dc.distribute(pipeline.batch(512), batch_format="arrow") as dataset:
        return [row for batch in dataset for row in batch.to_pylist()]


def records(frame):
    return frame.astype(object).where(frame.notna(), None).to_dict("records")


@pytest.mark.parametrize(
    "name, dialect, options",
    [
        ("a.csv", {}, {}),
        ("a.tsv.gz", {"sep": "\t"}, {}),
        ("a.csv.xz", {"quoting": 1}, {}),
        ("a.csv.bz2", {"sep": ";", "decimal": ","}, {"decimal": ","}),
        ("a.csv", {"encoding": "utf-8-sig"}, {}),
    ],
)
def test_pandas_csv(name, dialect, options, tmp_path):
    pd.DataFrame(COLUMNS).assign(when=pd.date_range("2024", periods=COUNT, freq="h")).to_csv(tmp_path / name, **dialect)
    theirs = pd.read_csv(tmp_path / name, parse_dates=["when"], **dialect)
    assert rows_of(dc.read_csv(tmp_path, **options)) == records(theirs)


def test_pandas_json_feather_and_partitions(tmp_path):
    frame = pd.DataFrame(COLUMNS).assign(part=[i // 1000 for i in range(COUNT)])
    frame.to_json(path := tmp_path / "a.jsonl.gz", orient="records", lines=True)
    assert rows_of(dc.read_json(path)) == records(pd.read_json(path, lines=True, precise_float=True))
    frame.to_feather(path := tmp_path / "a.feather")
    assert rows_of(dc.read_arrow(path)) == rows_of(dc.read_arrow(f"file://{path}")) == records(pd.read_feather(path))
    frame.to_parquet(path := tmp_path / "parts", partition_cols=["part"])
    filters = [("part", ">", 0), ("x", "<", 0.5)]
    assert served(dc.read_parquet(path, filter=filters)) == records(pd.read_parquet(path, filters=filters))


@pytest.mark.parametrize("suffix", ["parquet", "feather"])
def test_pandas_index_in_some_shards(suffix, tmp_path):
    frame = pd.DataFrame({"x": range(5)})
    for number, part in enumerate([frame, frame.iloc[[0, 1, 4]]]):
        getattr(part, f"to_{suffix}")(tmp_path / f"{number}.{suffix}")
    read = dc.read_parquet if suffix == "parquet" else dc.read_arrow
    assert rows_of(read(tmp_path)) == [{"x": x} for x in (0, 1, 2, 3, 4, 0, 1, 4)]


def test_polars_categoricals(tmp_path):
    polars = pytest.importorskip("polars")
    kinds = {"one": polars.Categorical, "enum": polars.Enum(["a", "b"]), "many": polars.List(polars.Categorical)}
    frame = polars.DataFrame({"one": ["a", None], "enum": ["b", "a"], "many": [["x", "y"], []]}, kinds)
    frame.write_ipc(tmp_path / "a.arrow")
    frame.write_parquet(tmp_path / "a.parquet")
    for source in (dc.read_arrow(tmp_path / "a.arrow"), dc.read_parquet(tmp_path / "a.parquet"), dc.from_arrow(frame)):
        assert rows_of(source) == frame.to_dicts()


def test_hugging_face(tmp_path):
    extra = {
        "tokens": [list(range(i % 5)) for i in range(COUNT)],
        "meta": [{"a": i, "b": ["x"]} for i in range(COUNT)],
        "grid": [[[i, 1], [2, 3]] for i in range(COUNT)],
    }
    made = datasets.Dataset.from_dict(COLUMNS | extra).class_encode_column("flag")
    made.cast_column("grid", datasets.Array2D((2, 2), "int32")).save_to_disk(tmp_path / "saved", num_shards=2)
    dataset = datasets.load_from_disk(tmp_path / "saved")
    mapped = dataset.map(lambda row: {"id": -row["id"]})  # leaves a cache file in the folder
    assert rows_of(dc.read_arrow(tmp_path / "saved")) == served(dc.read_arrow(tmp_path / "saved")) == list(dataset)
    assert rows_of(dc.read_arrow([each["filename"] for each in mapped.cache_files])) == list(mapped)
    assert served(dc.from_indexable(dataset)) == list(dataset)

    made.to_json(path := tmp_path / "a.jsonl")
    assert rows_of(dc.read_json(path)) == [json.loads(line) for line in path.read_text().splitlines()]
    (path := tmp_path / "a.txt").write_bytes("é\r\n\n b \nlast".encode())
    assert rows_of(dc.read_text(path)) == list(datasets.Dataset.from_text(str(path), cache_dir=str(tmp_path / "c")))


@pytest.mark.parametrize("suffix", ["tar", "tar.gz"])
def test_webdataset(suffix, tmp_path):
    with webdataset.ShardWriter(str(tmp_path / f"s-%03d.{suffix}"), maxcount=40) as writer:
        for i in range(100):
            writer.write({"__key__": f"é/{i}", "cls": i, "txt": f"é {i}", "json": {"n": [i]}, "seg.bin": bytes(i * 31)})
    shards = str(tmp_path / f"s-{{000..002}}.{suffix}")
    theirs = webdataset.WebDataset(shards, shardshuffle=False).decode()
    rows = [{**row, "json": json.loads(row["json"])} for row in served(dc.read_webdataset(shards))]
    assert rows == [{k: v for k, v in row.items() if k not in ("__url__", "__local_path__")} for row in theirs]
    assert len(rows) == 100
