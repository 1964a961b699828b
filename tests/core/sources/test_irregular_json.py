"""Rows are what `json.loads` gives, whatever the sample showed; typed batches say what to declare."""

import json
import random
import re
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest

import dataset_client as dc
from dataset_core.sources import streams
from tests.core.sources.writers import compress, rows_of, schema_of, write

SCALARS = [None, True, 0, -7, 2**53 + 1, 2**64 - 1, -(10**30), 2.0, 0.5, 1e300, float("inf"), "", 'é"\\,]}', "\ud83d"]


@pytest.fixture
def small_sample(monkeypatch):
    monkeypatch.setattr(streams, "CHUNK_BYTES", 512)
    monkeypatch.setattr(streams, "LEAST_SAMPLE_BYTES", 512)


def lines(path, rows):
    return write(path, "".join(json.dumps(row) + "\n" for row in rows))


def any_value(rng, depth=0):
    if depth > 2 or rng.random() < 0.5:
        return rng.choice(SCALARS)
    values = [any_value(rng, depth + 1) for _ in range(rng.randrange(3))]
    return values if rng.random() < 0.5 else dict(zip(rng.sample(["a", "b", "é", ""], 2), values, strict=False))


def template(rng, depth=0):
    if depth > 2 or rng.random() < 0.35:
        return rng.choice([True, 3, 0.5, 2.0, "text"])
    if rng.random() < 0.4:
        return [template(rng, depth + 1)] * 2
    return {key: template(rng, depth + 1) for key in rng.sample(["a", "b", "é", ""], rng.randint(1, 3))}


def changed(rng, value, chance):
    """The value, here and there with other keys, another order of them, or another type."""
    if rng.random() < chance:
        if isinstance(value, dict) and rng.random() < 0.7:
            return dict(rng.sample([*value.items(), ("new", 1)], rng.randint(len(value) - 1, len(value))))
        return int(value) if isinstance(value, float) and rng.random() < 0.7 else any_value(rng)
    if isinstance(value, dict):
        return {key: changed(rng, each, chance) for key, each in value.items()}
    return [changed(rng, each, chance) for each in value] if isinstance(value, list) else value


def canonical(row):
    """The text of a row, but for the forms of top-level columns: None for a lacking key, arrays, and wider numbers."""

    def number(value):
        return int(value) if isinstance(value, float) and value.is_integer() else value

    def form(value):
        value = value.tolist() if isinstance(value, np.ndarray) else value
        return list(map(number, value)) if isinstance(value, list) else number(value)

    return json.dumps([(key, form(row[key])) for key in sorted(row) if row[key] is not None])


@pytest.mark.parametrize("seed", range(12))
def test_a_map_after_shuffle_sees_what_json_loads_gives(seed, tmp_path, monkeypatch):
    rng = random.Random(seed)
    usual, regular = {key: template(rng) for key in ("a", "b", "é")}, rng.choice([0, 30, 30])
    rows = [changed(rng, usual, 0 if i < regular else rng.choice([0, 0.1])) for i in range(120)]
    rows = [{"id": i, **(row if isinstance(row, dict) else {"\ud83d": row})} for i, row in enumerate(rows)]
    style = rng.choice([{}, {"separators": (",", ":")}, {"separators": (" , ", " : ")}])
    texts = [json.dumps(row, **style).replace("\\u00e9", rng.choice(["é", "\\u00e9"])) for row in rows]
    path = write(tmp_path / "a.json", f"[{','.join(texts)}]" if seed % 4 == 3 else "\n".join(texts))
    for name in ("CHUNK_BYTES", "LEAST_SAMPLE_BYTES"):  # the sample is the first 25 rows or so
        monkeypatch.setattr(streams, name, sum(map(len, texts[:25])))
    columns = ["id", "é", "a"] if seed % 5 == 4 else None
    expected = [{key: row.get(key) for key in columns or row} for row in map(json.loads, texts)]
    source = dc.read_json(path, columns)
    seen = source.filter(lambda row: True).shuffle(seed).map(lambda row: {"text": canonical(row)})
    assert sorted(row["text"] for row in seen) == sorted(map(canonical, expected))
    for same in (source, source.map(lambda row: row)):
        assert list(map(canonical, same)) == list(map(canonical, expected))


def test_regular_columns_are_typed_and_others_hold_json(tmp_path):
    rows = [
        {"n": 1, "x": 1, "v": [1], "m": {"a": [1]}, "hash": 2**64 - 1, "id": 2**53 + 1, "none": None, "call": {"a": 1}},
        {"n": 2, "x": 0.5, "v": [0.5], "m": {"a": []}, "hash": 1, "id": 2.0, "none": None, "call": {"a": 1.5}},
    ]
    source = dc.read_json(lines(tmp_path / "a.jsonl", rows))
    assert schema_of(source) == {
        **{"n": pa.int64(), "x": pa.float64(), "v": pa.list_(pa.float64()), "hash": pa.uint64()},
        "m": pa.struct({"a": pa.list_(pa.int64())}),
        **dict.fromkeys(["id", "none", "call"], pa.json_()),
    }
    (batch,) = source.batch(2)
    assert list(batch) == list(rows[0])
    assert repr([batch[name].tolist() for name in ("id", "none", "call")]) == repr(
        [[row[name] for row in rows] for name in ("id", "none", "call")]
    )


@pytest.mark.parametrize(
    "late, cause",
    [
        ({"n": 1.5}, "'n' is int64, but here it holds 1.5"),
        ({"n": 2**64 - 1}, "uint64"),
        ({"n": [1]}, r"holds \[1\]"),
        ({"new": 2, "newer": {}}, "new key 'new'"),
        ({"m": {"x": 1, "y": 2}}, "'m' has an unexpected field 'y'"),
        ({"s": "\ud83d"}, "surrogate"),
        ({"x": 2**53 + 1}, "9007199254740993"),
        ({"own": 0.5}, "'own' is int16"),
    ],
)
@pytest.mark.parametrize(
    "through",
    [
        lambda rows: rows,
        lambda rows: rows.filter(len).map_batches(lambda batch: batch),
        lambda rows: rows.map(lambda row: row),
    ],
)
def test_a_typed_batch_gives_the_schema_to_paste(late, cause, through, tmp_path, small_sample):
    usual = {"n": 1, "x": 0.5, "s": "", "m": {"x": 1}, "own": 1, "kept": 1}
    path = lines(tmp_path / "a.jsonl", [usual] * 40 + [usual | late])
    declared = {"own": pa.int16(), "kept": pa.int8()}
    with pytest.raises(dc.SchemaError, match=f"line 41 of .*a.jsonl .*{cause}") as caught:
        list(through(dc.read_json(path, schema=declared)).batch(8))
    advice = eval(re.search(r"schema=(\{.*?\}), or", str(caught.value))[1])
    *_, last = through(dc.read_json(path, schema=advice)).batch(8)
    assert {key: last[key].tolist()[-1] for key in late} == late
    assert last["kept"].dtype == np.int8


def test_a_surprise_matters_only_where_it_is_used(tmp_path, small_sample, service):
    rows = [{"id": i, "x": "text" if i == 70 else i} for i in range(80)]
    source = dc.read_json(lines(tmp_path / "a.jsonl", rows))
    assert rows_of(source.select("id")) == [{"id": i} for i in range(80)]
    assert list(source.select("x"))[70] == {"x": "text"}
    assert rows_of(source.filter(lambda row: row["x"] != "text")) == rows[:70] + rows[71:]
    assert sum(len(list(part)) for part in source.split(0.5, key="id")) == 80
    with pytest.raises(dc.SchemaError, match="line 71"):
        list(source.split(0.5, key="x")[0])
    joined = dc.concat([dc.from_arrow(pa.table({"x": [1], "id": [80]})), source])
    assert list(joined) == [{"id": 80, "x": 1}, *rows]
    with dc.distribute(source, service) as dataset:
        assert (dataset.schema.names, list(dataset.element_spec), list(dataset)) == (["id", "x"], ["id", "x"], rows)
    with pytest.raises(dc.SchemaError, match="line 71"):
        dc.save(source, tmp_path / "refused", service)
    dc.save(source.select("id"), tmp_path / "saved", service)
    assert list(dc.load(tmp_path / "saved")) == [{"id": i} for i in range(80)]


def test_functions_pass_surprises_along(tmp_path, small_sample):
    late = [{"x": "text"}, {"new": [1, "a"]}, {"m": {"b": 2, "a": 1}}, {"m": {}}]
    rows = [{"x": 1, "m": {"a": 1, "b": 2}} | each for each in [{}] * 50 + late]
    source = dc.read_json(lines(tmp_path / "a.jsonl", rows))
    doubled = source.map(lambda row: {**row, "y": 0}).flat_map(lambda row: [row, row])
    assert list(map(canonical, doubled)) == [canonical({**row, "y": 0}) for row in rows for _ in "ab"]
    picked = source.map(lambda row: {"x": row["x"], "new": row.get("new")}, schema={"x": pa.json_(), "new": pa.json_()})
    (batch,) = picked.batch(60)
    assert (batch["x"][50], batch["new"][51]) == ("text", [1, "a"])
    with pytest.raises(dc.SchemaError, match="line 51"):
        list(source.batch(60, "pad"))


def test_choosing_columns_drops_no_key_inside_them(tmp_path, small_sample):
    path = lines(tmp_path / "a.jsonl", [{"a": 1, "m": {"x": 1}}] * 40 + [{"b": 1, "m": {"x": 1, "y": 2}}])
    assert list(dc.read_json(path, ["m"]))[-1] == {"m": {"x": 1, "y": 2}}
    with pytest.raises(dc.SchemaError, match="'m' has an unexpected field"):
        rows_of(dc.read_json(path, ["m"]))
    with pytest.raises(dc.SchemaError, match=re.escape("schema={'b': pa.json_()}")):
        rows_of(dc.read_json(path, ["b"]))


@pytest.mark.parametrize("odd", ["", ', "odd": [1, "a"]'], ids=["by Arrow", "by Python"])
def test_declared_types(odd, tmp_path):
    line = '{"t": "2024-01-02 03:04:05", "d": 0.12345678901234567891, "v": [1, 0.5], "m": {"x": 1}, "j": null%s}'
    declared = {"t": pa.timestamp("s"), "d": pa.decimal128(21, 20), "v": pa.list_(pa.float32(), 2), "j": pa.json_()}
    declared["m"] = pa.struct({"x": pa.int8(), "y": pa.string()})
    (row,) = rows_of(dc.read_json(write(tmp_path / "a.jsonl", line % odd), schema=declared))
    assert [str(row[name]) for name in "tdvmj"] == [
        *("2024-01-02 03:04:05", "0.12345678901234567891", "[1.0, 0.5]", "{'x': 1, 'y': None}", "None")
    ]


def test_a_column_declared_as_text_takes_any_value(tmp_path):
    path = lines(tmp_path / "a.jsonl", [{"spans": [0, "PLACE", {"é": None}]}])
    assert rows_of(dc.read_json(path, schema={"spans": pa.list_(pa.string())})) == [
        {"spans": ["0", "PLACE", '{"é": null}']}
    ]


@pytest.mark.parametrize("indent", [None, 2])
def test_a_file_that_is_one_array(indent, tmp_path, small_chunks):
    rows = [{"id": i, "text": '\\"],{' * (i % 30) + "\\", "turns": [{"by": "é"}]} for i in range(90)]
    content = json.dumps(rows, indent=indent, ensure_ascii=False)
    write(tmp_path / "1.json", "\ufeff " + content + "\r\n")
    write(tmp_path / "2.json", "[ ]")
    write(tmp_path / "3.json.gz", compress(content.encode(), "gzip"))
    lines(tmp_path / "4.jsonl", rows)
    assert rows_of(dc.read_json(tmp_path)) == rows * 3


def test_a_new_key_in_every_row_takes_little_memory(tmp_path):
    rows = [{"id": i, f"key {i}": i, "m": {f"key {i}": i}} for i in range(4000)]
    source = dc.read_json(lines(tmp_path / "a.jsonl", rows))
    tracemalloc.start()
    try:
        assert list(source) == rows
        assert tracemalloc.get_traced_memory()[1] < 30e6  # a column for each key would take 128 MB
    finally:
        tracemalloc.stop()
    with pytest.raises(dc.SchemaError, match=re.escape("columns=['id', 'm']")):
        list(source.batch(100))
