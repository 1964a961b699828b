"""`skip_errors` passes over records that do not parse, where the next can be found."""

import pyarrow as pa
import pytest

import dataset_client as dc
from tests.contract import check_contract
from tests.core.sources.writers import example, rows_of, tar, tfrecord, write
from tests.support import ids

BAD = (0, 17, 18, 19, 59)
GOOD = [i for i in range(60) if i not in BAD]


def lines(good, bad, first=b""):
    return first + b"".join((bad[i % len(bad)] if i in BAD else good % i) + b"\n" for i in range(60))


def records():
    framed = [tfrecord([b"\xff\xff" if i in BAD[::2] else example({"id": i})]) for i in range(60)]
    return b"".join(each[:-1] + bytes([each[-1] ^ 1]) if i in BAD[1::2] else each for i, each in enumerate(framed))


FILES = {
    "jsonl": (dc.read_json, "id", lines(b'{"id": %d}', [b'{"id": ', b"[1]", b'{"id": "\xff"}']), "line 1 of"),
    "csv": (dc.read_csv, "id", lines(b'%d,"a\nb"\n', [b"1", b"1,2,3", b"1,\xff"], b"id,x\n"), "line 2 of"),
    "txt": (dc.read_text, "text", lines(b"%d", [b"\xff"]), "line 1 of"),
    "tfrecord": (dc.read_tfrecord, "id", records(), "record 0 of"),
    "tar": (dc.read_webdataset, "cls", tar((f"{i}.cls", b"?" if i in BAD else b"%d" % i) for i in range(60)), "0.cls"),
}


@pytest.mark.parametrize("suffix", FILES)
def test_bad_records_are_named_or_skipped(suffix, tmp_path, service):
    read, key, content, place = FILES[suffix]
    source = read(write(tmp_path / f"a.{suffix}", content))
    with pytest.raises(dc.DataServiceError, match=place):
        list(source)
    with pytest.raises(dc.DataServiceError, match="skip_errors"):
        list(source.skip_errors(len(BAD) - 1))
    expected = list(map(str, GOOD)) if key == "text" else GOOD
    check_contract(source.skip_errors(len(BAD)).shuffle().batch(20), service, key=key, expected=expected)


def test_rows_before_a_bad_line_arrive_and_later_ones_keep_their_numbers(tmp_path):
    source = dc.read_json(write(tmp_path / "a.jsonl", '{"id": 0}\n' * 30 + 'oops\n{"id": 1}\n'))
    rows = iter(source)
    assert [next(rows) for _ in range(30)] == [{"id": 0}] * 30
    with pytest.raises(dc.SourceError, match="line 31 of"):
        next(rows)


def test_only_a_declared_type_makes_a_csv_row_bad(tmp_path, small_chunks):
    path = write(tmp_path / "a.csv", "x\n" + "12\n" * 100 + "many\n7\n")
    assert len(rows_of(dc.read_csv(path, schema={"x": pa.int64()}).skip_errors(1))) == 101
    with pytest.raises(dc.SchemaError, match=r"schema=\{'x': pa.string\(\)\}"):
        rows_of(dc.read_csv(path).skip_errors(1))


def test_among_tiny_files_that_are_read_together(tmp_path):
    odd = {5: '{"id"', 1001: '{"id": 1001, "new": 1}'}
    for i in range(2100):
        write(tmp_path / f"{i:04}.jsonl", odd.get(i, f'{{"id": {i}}}'))
    source = dc.read_json(tmp_path)
    with pytest.raises(dc.SourceError, match=r"line 1 of .*0005\.jsonl"):
        list(source)
    assert ids(source.skip_errors(1).select("id").batch(500)) == [i for i in range(2100) if i != 5]
    with pytest.raises(dc.SchemaError, match=r"line 1 of .*1001\.jsonl"):
        list(source.skip_errors(1).batch(500))
