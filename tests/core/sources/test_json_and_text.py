import numpy as np
import pyarrow as pa
import pytest

import dataset_client as dc
from tests.core.sources.writers import rows_of, write


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_lines(ending, encoding, tmp_path, small_chunks):
    lines = ["Zoë\u2028 ", "", "x" * 400, *map(str, range(100)), "last"]
    path = write(tmp_path / "a.txt", ending.join(lines).encode(encoding))
    options = {"encoding": encoding} if encoding == "utf-16" else {}
    assert [row["text"] for row in rows_of(dc.read_text(path, **options))] == lines


def test_text_in_another_encoding(tmp_path):
    with pytest.raises(dc.SourceError, match=r"line 3 of .*a.txt is not UTF-8.*encoding="):
        rows_of(dc.read_text(write(tmp_path / "a.txt", "a\nb\né\n".encode("cp1252"))))


def test_json_variations(tmp_path):
    write(
        tmp_path / "1.jsonl",
        '\ufeff{"a": 1, "day": "2024-01-02"}\r\n\r\n  {"day": null, "a": 2, "m": {"x": []}} \r\n \n',
    )
    write(tmp_path / "2.jsonl", '{"a": 1.5, "m": {"x": [1], "y": "\\u00e9\\n"}}')
    assert rows_of(dc.read_json(tmp_path)) == [
        {"a": 1.0, "day": "2024-01-02", "m": None},
        {"a": 2.0, "day": None, "m": {"x": [], "y": None}},
        {"a": 1.5, "day": None, "m": {"x": [1], "y": "é\n"}},
    ]


@pytest.mark.parametrize(
    "content, message",
    [
        ('[{"a": 1},\n{"a": 2}]', "line 1 of.*jq -c"),
        ('{\n  "a": 1\n}\n', "line 2 of.*one whole object"),
        ('null\n{"a": 1}\n', "line 1 of.*not a JSON object"),
        ('{"a": 1}\n\n{"a": 2}{"a": 3}\n', "line 3 of.*malformed"),
        ('{"a": 1}\n{"a": 2},\n', "line 2 of.*malformed"),
        ('{"a": 1}\n{"a": "x"}\n', r"line 2 of.*Column\(/a\) changed.*columns="),
        ('{"a": 1}\n{"a": 18446744073709551615}\n', "line 2 of.*uint64"),
        ('{"a": "x"}\n{"a": "é"}\n'.encode("cp1252"), "line 2 of.*encoding="),
    ],
)
def test_json_refusals(content, message, tmp_path):
    with pytest.raises(dc.DataServiceError, match=message):
        rows_of(dc.read_json(write(tmp_path / "a.jsonl", content)))


def test_nan_as_python_writes_it(tmp_path):
    path = write(tmp_path / "a.jsonl", '{"x": NaN, "s": "\\" NaN"}\n{"x": 0.5, "s": "NaN"}\n')
    (batch,) = dc.read_json(path).batch(2)
    np.testing.assert_array_equal(batch["x"], [np.nan, 0.5])
    assert batch["s"].tolist() == ['" NaN', "NaN"]


def test_options_settle_json_refusals(tmp_path):
    path = write(tmp_path / "a.jsonl", '{"a": 1, "h": 1, "f": 1e300}\n{"a": "x", "h": 18446744073709551615}\n')
    pipeline = dc.read_json(path, ["h", "f"], schema={"h": pa.uint64()})
    assert rows_of(pipeline) == [{"h": 1, "f": 1e300}, {"h": 2**64 - 1, "f": None}]


@pytest.mark.parametrize(
    "late, message, schema",
    [
        ('{"a": 1.5}', "1.5", {"a": pa.float64()}),
        ('{"a": 1, "b": 2}', "new key 'b'", {"b": pa.int64()}),
        ('{"m": {"x": 1, "y": 2}}', "unexpected field", {"m": pa.struct({"x": pa.int64(), "y": pa.int64()})}),
    ],
)
def test_late_changes_are_named(late, message, schema, tmp_path, monkeypatch, small_chunks):
    monkeypatch.setattr("dataset_core.sources.streams.RANGE_BYTES", 1 << 20)
    path = write(tmp_path / "a.jsonl", '{"a": 1, "m": {"x": 1}}\n' * 40 + late)
    with pytest.raises(dc.SchemaError, match=f"line 41 of .*{message}.*schema="):
        rows_of(dc.read_json(path))
    assert len(rows_of(dc.read_json(path, schema=schema))) == 41


def test_choosing_columns_drops_no_key_inside_them(tmp_path, small_chunks):
    path = write(tmp_path / "a.jsonl", '{"a": 1, "m": {"x": 1}}\n' * 40 + '{"m": {"x": 1, "y": 2}}')
    with pytest.raises(dc.SchemaError, match="'m' has an unexpected field"):
        rows_of(dc.read_json(path, ["m"]))
