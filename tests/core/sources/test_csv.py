import csv
import datetime
import io
import random
import re

import pyarrow as pa
import pytest

import dataset_client as dc
from tests.core.sources.writers import rows_of, schema_of, write

ROWS = [{"id": "007", "name": "Zoë", "x": 1.5}, {"id": "12", "name": "B", "x": 1234.0}]


@pytest.mark.parametrize(
    "content, options",
    [
        ("id,name,x\n007,Zoë,1.5\n12,B,1234\n", {}),
        ("\ufeffid,name,x\r\n007,Zoë,1.5\r\n12,B,1234", {}),
        ("\n\nid,name,x\r007,Zoë,1.5\r\r12,B,1234\r\r", {}),
        ("id,name,x\n007,Zoë,1.5\n  \n12,B,1234\n", {}),
        ('"id","name","x"\n"007","Zoë","1.5"\n"12","B","1234"\n', {}),
        ("id ; name ;x\n007;Zoë; 1.5\n12;B;1.234e3 \n", {}),
        ("id\tname\tx\n007\tZoë\t1.5\n12\tB\t1234\n", {}),
        ("id;name;x\n007;Zoë;1,5\n12;B;1.234\n", {"decimal": ",", "thousands": "."}),
        ('Sales "24\n\nid,name,x\n007,Zoë,1.5\n12,B,1234\n', {"skip_rows": 1}),
        ("007,Zoë,1.5\n12,B,1234\n", {"names": ["id", "name", "x"]}),
        ("id,name,x\n007,Zoë,1.5\n12,B,1234\n".encode("cp1252"), {"encoding": "cp1252"}),
        ("id,name,x\n007,Zoë,1.5\n12,B,1234\n".encode("utf-16"), {"encoding": "utf-16"}),
    ],
)
def test_ways_of_writing_one_table(content, options, tmp_path):
    assert rows_of(dc.read_csv(write(tmp_path / "a.csv", content), **options)) == ROWS


@pytest.mark.parametrize(
    "content, message",
    [
        ("Sales\nid,x\n1,2\n", "line 2 of.*skip_rows="),
        ("Sales,,\nid,x,y\n1,2,3\n", "not look like a header.*skip_rows="),
        ("1,a,0.5\n2,b,0.7\n", r"not look like a header.*names=\["),
        ('a,b\n1,"x\ny"\n\n2\n3,z\n', "line 5 of.*Expected 2 columns, got 1"),
        ("a,b\n1,2\n3,4,5\n", "line 3 of.*got 3"),
        ("a,a\n1,2\n", "'a' is repeated"),
        ("a;b\n1,5;2\n", "'1,5'.*decimal="),
        ('a,b\n"1,500",2\n', "'1,500'.*thousands="),
        ("a;b,c\n1;2\n", "delimiter="),
        ("a;b\n1\xa0234,5;2\n", "holds numbers such as.*thousands="),
        ("id,name,x\n1,a,2\n2,b,3\n3,c,4\nTotal,,9\n", "last row.*looks like totals.*skip_errors"),
        ("id,x\n,kg\n1,2\n2,3\n3,4\n", "first row.*looks like units"),
        ("id, name, x\n1, Ann, 2\n2, Bob, 3\n", "space after each delimiter.*skip_spaces=True"),
        ('a\tb\n1\t"Go\n2\tnow" she said\n', "line 2 of.*quote=None"),
        ('a,b\n1,"say \\"no\\" twice"\n', "line 2 of.*escape="),
        ('a,b,c\n1, "x, y"\n', "line 2 of.*quote"),
        ("a,b\n1,x\n2,é\n".encode("cp1252"), "line 3 of.*encoding="),
        ("a,b\n1,x\n".encode("utf-16"), "line 1 of.*encoding="),
        ("", "is empty"),
    ],
)
def test_refusals_name_the_cause_and_the_option(content, message, tmp_path):
    with pytest.raises(dc.DataServiceError, match=f"(?s){message}"):
        rows_of(dc.read_csv(write(tmp_path / "a.csv", content)))


def test_quote_options(tmp_path):
    path = write(tmp_path / "a.tsv", 'a\tb\n1\t"Go\n2\tnow" she said\n')
    assert [row["b"] for row in rows_of(dc.read_csv(path, quote=None))] == ['"Go', 'now" she said']
    path = write(tmp_path / "b.csv", '"a\n1",b\n5" disk,"say \\"no\\" twice"\n')
    assert rows_of(dc.read_csv(path, escape="\\")) == [{"a\n1": '5" disk', "b": 'say "no" twice'}]


def test_quoted_newlines_survive_chunk_boundaries(tmp_path, small_chunks):
    rng, sink = random.Random(0), io.StringIO()
    rows = [{"id": i, "text": "t" + "".join(rng.choices('ab,"\n é', k=rng.randrange(200)))} for i in range(200)]
    writer = csv.DictWriter(sink, ["id", "text"])
    writer.writeheader()
    writer.writerows(rows)
    assert rows_of(dc.read_csv(write(tmp_path / "a.csv", sink.getvalue()))) == rows


def test_types_lose_nothing(tmp_path):
    path = write(
        tmp_path / "a.csv",
        ",int,float,zip,hash,hex,phone,flag,day,time,country,blank\n"
        "0,9007199254740993,0.5,00501,18446744073709551615,0x1F,+64211234567,true,2024-01-02,2024-01-02 03:04:05,NA,\n"
        "1,,NA,10001,1,0x20,+4477,FALSE,,2024-01-02T03:04:05.5,NZ,\n",
    )
    first, second = rows_of(dc.read_csv(path))
    assert list(first.values()) == [
        *(0, 2**53 + 1, 0.5, "00501", "18446744073709551615", "0x1F", "+64211234567", True),
        *(datetime.date(2024, 1, 2), datetime.datetime(2024, 1, 2, 3, 4, 5), "NA", ""),
    ]
    assert (second["Unnamed: 0"], second["int"], second["float"], second["day"]) == (1, None, None, None)
    declared = {"hash": pa.uint64(), "zip": pa.int32(), "float": pa.float32()}
    assert schema_of(dc.read_csv(path, list(declared), schema=declared)) == declared


@pytest.mark.parametrize("late, kind, value", [("1.5", pa.float64(), 1.5), ("007", pa.string(), "007")])
def test_a_late_value_of_another_type(late, kind, value, tmp_path, small_chunks):
    path = write(tmp_path / "a.csv", "x\n" + "12\n" * 100 + f"{late}\n")
    with pytest.raises(dc.SchemaError, match=rf"'x' is int64, but data row 101 of .*a.csv holds '{late}'.*schema="):
        rows_of(dc.read_csv(path))
    assert rows_of(dc.read_csv(path, schema={"x": kind}))[-1] == {"x": value}


def test_files_are_unified_or_named(tmp_path):
    write(tmp_path / "1.csv", "a,b\n1,2\n")
    write(tmp_path / "2.csv", "b,a\nx,1.5\n")
    assert rows_of(dc.read_csv(tmp_path)) == [{"a": 1.0, "b": "2"}, {"a": 1.5, "b": "x"}]
    write(tmp_path / "3.csv", "a,b,c\n1,2,3\n")
    with pytest.raises(dc.SchemaError, match=r"'c' is not in .*1.csv"):
        rows_of(dc.read_csv(tmp_path))
    assert len(rows_of(dc.read_csv(tmp_path, ["a"]))) == 3


def test_a_new_column_in_a_file_outside_the_sample(tmp_path):
    for number in range(100):
        write(tmp_path / f"{number:03}.csv", "a,b\n1,2\n" if number == 1 else "a\n1\n")
    with pytest.raises(dc.SchemaError, match=r"'b' is not in the first file.*but is in .*001\.csv"):
        rows_of(dc.read_csv(tmp_path))


@pytest.mark.parametrize(
    "content",
    [
        "5.0e-01,1.5e+00\n2.5e+00,3.5e+00\n",
        "-1,3,7\n1,4,8\n",
        "1\tgood film\n0\tbad film\n",
        "2024-01-02,rain\n2024-01-03,sun\n",
        "ham\tsee you\nspam\twin now\nham\tlater\n",
        "NA,-3\n1,4\n",
    ],
)
def test_a_first_row_that_looks_like_data(content, tmp_path):
    path = write(tmp_path / "a.csv", content)
    rows = list(csv.reader(io.StringIO(content), delimiter="\t" if "\t" in content else ","))
    with pytest.raises(dc.SourceError, match=r"not look like a header.*names=.*header=True"):
        rows_of(dc.read_csv(path))
    assert len(rows_of(dc.read_csv(path, names=list("abc"[: len(rows[0])])))) == len(rows)
    assert list(schema_of(dc.read_csv(path, header=True))) == rows[0]


@pytest.mark.parametrize("content", ["id,1,2\n5,6,7\n", "land,2019,2020\nNZ,4.9,5\n", "0,1\n5,6\n", "a,b\nx,y\n"])
def test_headers_with_numbers(content, tmp_path):
    assert list(schema_of(dc.read_csv(write(tmp_path / "a.csv", content)))) == content.split()[0].split(",")


@pytest.mark.parametrize(
    "name, content, advice",
    [
        ("a.tsv", "a,b\n1,x\n", "delimiter=','"),
        ("a.tsv", "a;b\n1;x\n", "delimiter=';'"),
        ("a.csv", "a b\n1 x\n", "delimiter=' '"),
        ("a.csv", "a   b\n  1 x\n", "delimiter=' ', skip_spaces=True"),
        ("a.csv", "a\x01b\n1\x01x\n", r"delimiter='\x01'"),
        ("a.csv", 'a, b\n1, "x"\n', "skip_spaces=True"),
    ],
)
def test_the_advice_on_delimiters_works(name, content, advice, tmp_path):
    path = write(tmp_path / name, content)
    with pytest.raises(dc.SourceError, match=re.escape(advice)):
        rows_of(dc.read_csv(path))
    assert rows_of(dc.read_csv(path, **eval(f"dict({advice})"))) == [{"a": 1, "b": "x"}]


def test_spaces_are_skipped_as_by_the_csv_module(tmp_path, small_chunks):
    rng = random.Random(0)
    texts = ("".join(rng.choices(["a", ", ", '""', "\n ", ","], k=rng.randrange(60))) for _ in range(100))
    content = "id, text, last\n" + "".join(f'{i},  "t{text}", x y\n' for i, text in enumerate(texts))
    expected = list(csv.DictReader(io.StringIO(content), skipinitialspace=True))
    path = write(tmp_path / "a.csv", content)
    assert rows_of(dc.read_csv(path, skip_spaces=True, schema={"id": pa.string()})) == expected


def test_no_digit_is_lost_to_a_float(tmp_path, small_chunks):
    path = write(tmp_path / "a.csv", "id,code,x\n1234567890123456789,12e345,1e20\n2.0,1e2,inf\n")
    assert rows_of(dc.read_csv(path))[0] == {"id": "1234567890123456789", "code": "12e345", "x": 1e20}
    path = write(tmp_path / "b.csv", "x\n" + "0.5\n" * 100 + "9007199254740993\n")
    with pytest.raises(dc.SchemaError, match=r"'9007199254740993'.*schema=\{'x': pa.string\(\)\}"):
        rows_of(dc.read_csv(path))


@pytest.mark.parametrize("odd", [0, 1], ids=["sampled", "not sampled"])
@pytest.mark.parametrize("usual, other", [("x\n1\n", ",x\n7,1\n"), (",x\n7,1\n", "x\n1\n")])
def test_the_index_of_pandas_in_some_files(usual, other, odd, tmp_path):
    for number in range(70):
        write(tmp_path / f"{number:02}.csv", other if number == odd else usual)
    assert [row["x"] for row in rows_of(dc.read_csv(tmp_path))] == [1] * 70


def test_the_advice_about_a_row_of_totals_works(tmp_path):
    (file := tmp_path / "sales.csv").write_text("id,name\n1,a\n2,b\n3,c\nTotal,\n")
    assert [row["id"] for row in dc.read_csv(file, schema={"id": pa.float64()}).skip_errors(1)] == [1, 2, 3]
    assert [row["id"] for row in dc.read_csv(file, schema={"id": pa.string()})] == ["1", "2", "3", "Total"]


@pytest.mark.parametrize(("delimiter", "end"), [(",", "\n"), ("\t", "\r\n"), (";", "\n\n")])
def test_rows_of_bare_delimiters_below_the_data_are_refused_until_the_reader_says_what_they_are(
    tmp_path, delimiter, end
):
    (file := tmp_path / "sheet.csv").write_bytes(
        end.join(["id,name", "1,", ",", ",b", ",", ",", ""]).replace(",", delimiter).encode()
    )
    with pytest.raises(dc.SourceError, match=r'sheet\.csv ends in a row of nothing but .*empty_rows="skip"'):
        list(dc.read_csv(file))
    assert list(dc.read_csv(file, empty_rows="skip")) == [{"id": 1, "name": ""}, {"id": None, "name": "b"}]
    assert [row["id"] for row in dc.read_csv(file, empty_rows="keep")] == [1, None, None, None, None]
    file.write_text("id,name\n,\n1,\n")
    assert list(dc.read_csv(file)) == [{"id": None, "name": ""}, {"id": 1, "name": ""}]
