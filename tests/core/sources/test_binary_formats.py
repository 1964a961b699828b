"""WebDataset, Arrow IPC, folders of files, and .npy."""

import numpy as np
import pyarrow as pa
import pytest

import dataset_client as dc
from tests.contract import check_contract
from tests.core.sources.writers import arrow, rows_of, saved, tar, write


def test_webdataset_samples(tmp_path):
    members = [("d.1/a.JPG", b"\xff"), ("d.1/._a.JPG", b""), ("d.1/a.cls", b"3\n"), ("d.1/a.seg.png", b"s")]
    write(tmp_path / "s-09.tar", tar([*members, ("README", b""), ("__meta__/x.json", b"")]))
    write(tmp_path / "s-10.tar", tar([("b" * 200 + ".txt", "é".encode())]))
    write(tmp_path / "s-11.tar", b"not asked for")
    assert rows_of(dc.read_webdataset(tmp_path / "s-{09..10}.tar")) == [
        {"__key__": "d.1/a", "cls": 3, "jpg": b"\xff", "seg.png": b"s", "txt": None},
        {"__key__": "b" * 200, "cls": None, "jpg": None, "seg.png": None, "txt": "é"},
    ]
    assert rows_of(dc.read_webdataset(tmp_path / "s-09.tar", ["cls"])) == [{"cls": 3}]


@pytest.mark.parametrize(
    "content, message",
    [
        (tar([("a.cls", b"1"), ("a.cls", b"2")]), "a.cls twice"),
        (tar([("a.cls", b"1"), ("b.cls", b"cat")]), "b.cls in .* is not int64"),
        (tar([("a.cls", b"1"), ("b.cls", b"1"), ("b.png", b"")]), "has 'png'.*schema="),
        (tar([("a.cls", b"1"), ("b.cls", b"2")]).replace(b"b.cls", b"c.cls"), "corrupt at or after a.cls"),
        (tar([("a.cls", b"1")]) + tar([("b.cls", b"1")]), "data follows the end"),
    ],
    ids=range(5),
)
def test_webdataset_refusals(content, message, tmp_path, small_chunks):
    with pytest.raises(dc.DataServiceError, match=message):
        rows_of(dc.read_webdataset(write(tmp_path / "a.tar", content)))


def test_arrow_files_are_unified_and_counted(tmp_path, service, monkeypatch):
    monkeypatch.setattr("dataset_core.sources.streams.RANGE_BYTES", 500)
    words = pa.array(["a", "b"] * 15).dictionary_encode()
    write(tmp_path / "1.arrow", arrow(pa.table({"id": pa.array(range(30), pa.int32()), "w": words})))
    write(tmp_path / "2.arrow", arrow(pa.table({"w": words, "id": range(30, 60)}), pa.ipc.new_file))
    write(tmp_path / "cache-0123456789abcdef.arrow", arrow(pa.table({"mapped": [1]})))
    check_contract(dc.read_arrow(tmp_path).skip(10).shuffle().batch(20), service, expected=range(10, 60))
    with dc.distribute(dc.read_arrow(tmp_path), service) as dataset:
        assert (len(dataset), dataset.schema.types) == (60, [pa.int64(), pa.string()])


def test_arrow_with_bad_offsets(tmp_path):
    content = arrow(pa.table({"s": ["a" * 77, "b"]})).replace(b"\x4d\0\0\0", b"\x4d\0\0\x70")
    with pytest.raises(dc.SourceError, match=r"a\.arrow"):
        rows_of(dc.read_arrow(write(tmp_path / "a.arrow", content)))


def test_folders_give_labels(tmp_path, service):
    names = [f"{folder}/{number}.JPG" for folder in ("cat", "dog/images", "eel") for number in range(8)]
    for name in [*names, "dog/.DS_Store", "README.md"]:
        write(tmp_path / name, name)
    pipeline = dc.read_files(tmp_path, labels=True)
    check_contract(pipeline.shuffle().batch(7), service, key="bytes", expected=[name.encode() for name in names])
    row = {"path": str(tmp_path / names[8]), "bytes": names[8].encode(), "label": 1, "label_name": "dog"}
    assert rows_of(pipeline)[8] == row
    assert rows_of(dc.read_files(pipeline.files, labels=True)) == rows_of(pipeline)
    assert rows_of(dc.read_files(tmp_path / "eel/*", labels=["ant", "eel"]))[0]["label"] == 1
    with pytest.raises(dc.SourceError, match="'dog' is not among labels="):
        rows_of(dc.read_files(tmp_path, labels=["cat"]))
    write(tmp_path / "notes.csv", "")
    with pytest.raises(dc.SourceError, match=r"notes.csv is in no class folder.*extensions="):
        rows_of(pipeline)
    assert len(rows_of(dc.read_files(tmp_path, labels=True, extensions="jpg"))) == 24


def test_npy_columns(tmp_path, service):
    images = np.arange(120, dtype=">f4").reshape(20, 2, 3)
    np.save(tmp_path / "x0.npy", images[:7])
    np.save(tmp_path / "x1.npy", np.asfortranarray(images[7:]))
    np.save(tmp_path / "y.npy", np.array([(i, f"n{i}") for i in range(20)], [("id", "i2"), ("name", "U3")]))
    pipeline = dc.read_numpy({"x": tmp_path / "x*.npy", "y": tmp_path / "y.npy"})
    for batch in check_contract(pipeline.shuffle().batch(8), service, expected=range(20)):
        np.testing.assert_array_equal(batch["x"], images[batch["id"]])
        assert batch["name"].tolist() == [f"n{i}" for i in batch["id"]]
    with pytest.raises(dc.SchemaError, match="same number of rows"):
        rows_of(dc.read_numpy({"x": tmp_path / "x0.npy", "y": tmp_path / "y.npy"}))
    with pytest.raises(dc.SchemaError, match=r"x1.npy holds .* but .*y.npy"):
        rows_of(dc.read_numpy(tmp_path))


def test_npy_ranges_cross_files_and_a_function_may_change_them(tmp_path):
    def doubled(batch):
        batch["data"] *= 2
        return batch

    for number, part in enumerate(np.split(np.arange(100.0).reshape(50, 2), [3, 4, 40])):
        np.save(tmp_path / f"{number}.npy", part)
    for start, stop in [(0, 50), (3, 4), (2, 41), (5, 30), (40, 50)]:
        pipeline = dc.read_numpy(tmp_path).take(stop).skip(start).map_batches(doubled).batch(50)
        np.testing.assert_array_equal(next(iter(pipeline))["data"].ravel(), 2 * np.arange(2 * start, 2 * stop))


@pytest.mark.parametrize("later", [b"a", b"abc"])
def test_a_file_that_changes_its_size_is_refused(later, tmp_path, service):
    file = write(tmp_path / "a.bin", b"ab")
    with dc.distribute(dc.read_files(tmp_path), service) as dataset:
        assert len(dataset) == 1
        write(file, later)
        with pytest.raises(dc.SourceError, match=r"a\.bin changed after"):
            list(dataset)


def test_folders_with_empty_files(tmp_path):
    for number, content in enumerate([b"", b"ab", b"", b"c", b""]):
        write(tmp_path / f"{number}.bin", content)
    assert [row["bytes"] for row in rows_of(dc.read_files(tmp_path))] == [b"", b"ab", b"", b"c", b""]
    assert [row["bytes"] for row in rows_of(dc.read_files(tmp_path).take(1))] == [b""]


@pytest.mark.parametrize("save, message", [(np.savez, "npz"), (np.save, "pickled objects")])
def test_npy_refusals(save, message, tmp_path):
    with pytest.raises(dc.SourceError, match=message):
        rows_of(dc.read_numpy(write(tmp_path / "a.npy", saved(save, np.array([{}])))))


def test_dictionaries_of_views(tmp_path):
    labels = pa.DictionaryArray.from_arrays(pa.array([1, None, 0], pa.uint32()), pa.array(["a", "b"], pa.string_view()))
    table = pa.table({"one": labels, "many": pa.LargeListArray.from_arrays([0, 2, 2, 3], labels)})
    path = write(tmp_path / "a.arrow", arrow(table, pa.ipc.new_file))
    for source in (dc.read_arrow(path), dc.read_arrow(f"file://{path}"), dc.from_arrow(table)):
        assert rows_of(source) == table.to_pylist()
