"""Tar files whose names would make wrong samples."""

import pytest

import dataset_client as dc
from tests.core.sources.writers import rows_of, tar, write


def samples(tmp_path, names, *columns, **options):
    path = write(tmp_path / "a.tar", tar((name, b"1") for name in names.split(",")))
    rows = rows_of(dc.read_webdataset(path, *columns, **options))
    return [" ".join(sorted(name for name in row if row[name] and name != "__key__")) for row in rows]


@pytest.mark.parametrize("columns", [None, ["jpg"]])
@pytest.mark.parametrize(
    "names, cause",
    [
        ("a.jpg,b.jpg,a.txt,b.txt", "a.jpg and a.txt .* not adjacent"),
        ("a.jpg,a.cls,b.jpg,a.txt", "not adjacent"),
        ("images/a.jpg,images/b.jpg,labels/a.txt,labels/b.txt", "different folders"),
    ],
)
def test_halves_of_a_sample(names, cause, columns, tmp_path):
    with pytest.raises(dc.SourceError, match=f"{cause}.*--sort=name"):
        samples(tmp_path, names, columns)


@pytest.mark.parametrize(
    "names",
    [
        "a.jpg,a.txt,take 2.5 final.jpg,take 2.5 final.txt",
        "dr.who.jpg,dr.who.txt,b.jpg,b.txt",
        "cat.0.jpg,cat.0.txt,cat.1.jpg,cat.1.txt",
        "www.one.jpg,www.one.txt,www.two.jpg,www.two.txt",
    ],
)
def test_dots_in_the_names_of_samples(names, tmp_path):
    with pytest.raises(dc.SourceError, match="split_at='last'"):
        samples(tmp_path, names)
    assert samples(tmp_path, names, split_at="last") == ["jpg txt"] * 2
    assert samples(tmp_path, names, split_at="first") != ["jpg txt"] * 2


@pytest.mark.parametrize(
    "names, expected",
    [
        ("a.left.jpg,a.right.jpg,b.left.jpg,b.right.jpg", ["left.jpg right.jpg"] * 2),
        ("a.0.jpg,a.json,b.0.jpg,b.1.jpg,b.json", ["0.jpg json", "0.jpg 1.jpg json"]),
        ("a.nii.gz", ["nii.gz"]),
        ("cat/0.jpg,dog/0.png", ["jpg", "png"]),
        ("a.jpg,b.jpg,a.jpg", ["jpg"] * 3),
    ],
)
def test_names_that_are_right(names, expected, tmp_path):
    assert samples(tmp_path, names) == expected
