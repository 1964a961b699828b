import numpy as np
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
    assert list(dc.read_json(tmp_path)) == [
        {"a": 1.0, "day": "2024-01-02", "m": None},
        {"a": 2.0, "day": None, "m": {"x": []}},
        {"a": 1.5, "day": None, "m": {"x": [1], "y": "é\n"}},
    ]


@pytest.mark.parametrize(
    "content, message",
    [
        ('[{"a": 1},\n{"a": 2}', "cut short.*at item 1"),
        ('[{"a": 1},\n{"a": 2}}', "cut short.*at item 2"),
        ('[{"a": 1}, 7]', "item 1 of.*not a JSON object"),
        ('[{"a": 1} {"a": 2}]', "item 0 of.*malformed"),
        ('[{"a": 1}]\n[{"a": 2}]\n', "goes on after its array.*read_text"),
        ('{\n  "a": 1\n}\n', "line 1 of.*one whole object"),
        ('{"a": [{}\n{}]}\n{"a": []},{"a": []}\n', "line 1 of.*malformed"),
        ('null\n{"a": 1}\n', "line 1 of.*not a JSON object"),
        ('{"a": 1}\n\n{"a": 2}{"a": 3}\n', "line 3 of.*malformed"),
        ('{"a": 1}\n{"a": 2},\n', "line 2 of.*malformed"),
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
