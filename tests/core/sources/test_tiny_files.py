"""Many tiny files that are not counted beforehand are read several to a block."""

import gzip
import itertools

import pytest

import dataset_client as dc
from dataset_core.compute import sizes
from tests.contract import check_contract
from tests.support import ids

FILES = 520
WRITERS = {
    "csv": lambda rows: b"id,x\n" + b"".join(b"%d,0.5\n" % i for i in rows),
    "jsonl": lambda rows: b"".join(b'{"id": %d}\n' % i for i in rows),
    "jsonl.gz": lambda rows: gzip.compress(WRITERS["jsonl"](rows)),
}


def write_tiny(folder, suffix, files=FILES):
    """File n holds one to three ids, from 3n on. Returns them all."""
    folder.mkdir(exist_ok=True)
    contents = [range(3 * n, 3 * n + 1 + n % 3) for n in range(files)]
    for number, rows in enumerate(contents):
        (folder / f"{number:04}.{suffix}").write_bytes(WRITERS[suffix](rows))
    return list(itertools.chain(*contents))


@pytest.mark.parametrize("suffix", WRITERS)
def test_they_keep_their_order_and_the_contract(suffix, tmp_path, cluster):
    expected = write_tiny(tmp_path, suffix)
    (tmp_path / f"0002a.{suffix}").write_bytes(WRITERS[suffix]([]) or b"\n")
    pipeline = (dc.read_csv if suffix == "csv" else dc.read_json)(tmp_path).batch(500)
    cluster.worker()
    assert ids(cluster.read(pipeline)) == expected
    assert cluster.dispatcher.status().jobs[0].blocks < FILES / 3
    check_contract(pipeline, cluster.target, expected=expected)


def test_a_bundle_that_takes_several_blocks_and_has_columns_in_other_orders(tmp_path, monkeypatch):
    monkeypatch.setattr(sizes, "handy_rows", lambda _: 2)
    expected = write_tiny(tmp_path, "csv")
    (tmp_path / "0301.csv").write_text("x;id\n0.5;903\n0.5;904\n")
    assert ids(dc.read_csv(tmp_path)) == expected


@pytest.mark.parametrize(
    ("content", "error", "message"),
    [
        (b"id,x\n906,0.5\nbad,0.5\n", dc.SchemaError, r"data row 2 of \S*0302\.csv holds 'bad'"),
        (b"id,x\n906,0.5\n907\n", dc.SourceError, r"line 3 of \S*0302\.csv is cut short"),
    ],
)
def test_a_bad_file_is_named_after_the_rows_before_it(content, error, message, tmp_path):
    before = [each for each in write_tiny(tmp_path, "csv") if each < 906]
    (tmp_path / "0302.csv").write_bytes(content)
    rows = iter(dc.read_csv(tmp_path))
    assert ids(itertools.islice(rows, len(before))) == before
    with pytest.raises(error, match=message):
        list(rows)


def test_a_function_that_raises_is_told_the_file_and_its_row(tmp_path):
    write_tiny(tmp_path, "jsonl")
    with pytest.raises(dc.UserFunctionError, match=r"row 2 of \S*0302\.jsonl:"):
        list(dc.read_json(tmp_path).map(lambda row: {"x": 1 / (row["id"] - 908)}))
