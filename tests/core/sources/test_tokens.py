"""read_tokens, against the arrays that the files were written from."""

import io
import itertools
import struct

import fsspec
import numpy as np
import pytest

import dataset_client as dc
from dataset_core.sources import probes, stacks
from tests.contract import check_contract
from tests.core.sources.writers import write
from tests.docs import pages


def index(lengths, code=8, width=2, starts=None):
    """Megatron's, with a document for each sequence."""
    starts = np.cumsum([0, *lengths[:-1]]) * width if starts is None else starts
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(lengths) + 1)
    tables = np.array(lengths, "<i4"), np.array(starts, "<i8"), np.arange(len(lengths) + 1, dtype="<i8")
    return header + b"".join(table.tobytes() for table in tables)


def llmc(tokens, count=None):
    magic = (20240520, 1) if tokens.itemsize == 2 else (20240801, 7)
    return struct.pack("<3i", *magic, count or len(tokens)).ljust(1024, b"\0") + tokens.tobytes()


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def sequences(pipeline):
    return [row for batch in pipeline.batch(7) for row in batch["tokens"].tolist()]


def cut(*arrays, length=4):
    return [each[i : i + length].tolist() for each in arrays for i in range(0, len(each) - length + 1, length)]


def write_shards(folder):
    arrays = [np.arange(start, stop, dtype="<u2") for start, stop in [(100, 190), (0, 0), (7, 10), (50_000, 50_121)]]
    for number, array in enumerate(arrays):
        write(folder / f"{number}.bin", array.tobytes())
    write(folder / "meta.pkl", "nanoGPT keeps this beside them")
    return cut(*arrays)


SHORT, WIDE = np.arange(300, 310, dtype="<u2"), np.arange(70_000, 70_010, dtype="<i4")


@pytest.mark.parametrize("shuffled", [False, True])
def test_contract(shuffled, tmp_path, service):
    expected, pipeline = write_shards(tmp_path), dc.read_tokens(tmp_path, 4)
    pipeline = pipeline.shuffle() if shuffled else pipeline
    found = sequences(pipeline)
    assert sorted(found) == expected and (found != expected) == shuffled
    firsts = pipeline.map_batches(lambda batch: {"id": batch["tokens"][:, 0]})
    check_contract(firsts.batch(23), service, key="id", expected=[row[0] for row in expected])


def test_the_order_is_the_same_however_the_files_are_read(tmp_path, monkeypatch):
    expected, memory = write_shards(tmp_path), fsspec.filesystem("memory")
    mapped = sequences(dc.read_tokens(tmp_path, 4).shuffle())
    monkeypatch.setattr(stacks, "MAPPED_FILES", 0)
    assert sequences(dc.read_tokens(tmp_path, 4).shuffle()) == mapped
    memory.put(str(tmp_path), "/tokens", recursive=True)
    try:
        assert sequences(dc.read_tokens("memory://tokens", 4).shuffle()) == mapped
        assert sequences(dc.read_tokens("memory://tokens", 4)) == expected
    finally:
        memory.rm("/tokens", recursive=True)


@pytest.mark.parametrize(
    "files, dtype, tokens",
    [
        ({"a.bin": WIDE.tobytes()}, np.int32, WIDE),
        ({"a.bin": SHORT.astype(">u2").tobytes()}, ">u2", SHORT),
        ({"a.npy": b"bytes, as OLMo names them"}, "uint8", np.frombuffer(b"bytes, as OLMo names them", "u1")),
        ({"a.bin": SHORT.tobytes(), "a.idx": index([3, 0, 7])}, None, SHORT),
        ({"a.bin": WIDE.tobytes(), "a.idx": index([3, 7], 4, 4)}, None, WIDE),
        ({"a.bin": WIDE.tobytes(), "a.idx": index([3, 7], 4, 4) + b"\0\1"}, "int32", WIDE),
        ({"a.bin": llmc(SHORT)}, None, SHORT),
        ({"a.bin": llmc(WIDE)}, None, WIDE.astype("u4")),
        ({"a.npy": npy(WIDE)}, None, WIDE),
    ],
)
def test_each_kind_of_file(files, dtype, tokens, tmp_path):
    for name, content in files.items():
        write(tmp_path / name, content)
    (batch,) = dc.read_tokens(tmp_path / "a.*", 4, dtype=dtype).batch(100)
    assert batch["tokens"].dtype == tokens.dtype and batch["tokens"].tolist() == cut(tokens)


@pytest.mark.parametrize(
    "files, dtype, message",
    [
        ({"a.bin": bytes(21)}, None, "a.bin has 21 bytes, which is no whole number of uint16"),
        ({"a.bin": bytes(22)}, "uint32", "22 bytes.*uint32"),
        ({"a.bin": WIDE.tobytes()}, None, "wider than uint16"),
        ({"a.bin": WIDE.astype("i8").tobytes()}, None, "wider than uint16"),
        ({"a.bin": "naïve " * 1000}, None, "seems to hold text"),
        ({"a.bin": SHORT[:3].tobytes()}, None, "length=4 .*a.bin has 3 tokens"),
        ({"a.bin.gz": SHORT.tobytes()}, None, "compressed"),
        ({"a.idx": index([10])}, None, "Name the .bin"),
        ({"a.bin": SHORT.tobytes(), "a.idx": index([3, 6])}, None, "a.idx describes 18 bytes.*a.bin has 20"),
        ({"a.bin": SHORT.tobytes(), "a.idx": index([3, 7], 4, 4)}, None, "40 bytes of int32"),
        ({"a.bin": SHORT.tobytes(), "a.idx": index([3, 7], starts=[0, 8])}, None, "sequence 1 at byte 8.*byte 6"),
        ({"a.bin": SHORT.tobytes(), "a.idx": index([3, 7])[:-1]}, None, "81 bytes, but its 2 sequences need 82"),
        ({"a.bin": SHORT.tobytes(), "a.idx": index([3, 7], 7)}, None, "type code 7"),
        ({"a.bin": SHORT.tobytes(), "a.idx": b"TNTIDX"}, None, "starts with b'TNTIDX'"),
        ({"a.bin": SHORT.tobytes(), "a.idx": index([10])}, "int16", "dtype=int16.*uint16"),
        ({"a.bin": llmc(SHORT, 11)}, None, "counts 11 uint16 tokens"),
        ({"a.npy": npy(SHORT.reshape(2, 5))}, None, "read_numpy"),
        ({"a.bin": SHORT.tobytes(), "a.npy": npy(WIDE)}, None, "a.bin holds uint16 but .*a.npy holds int32"),
    ],
)
def test_bad_files_are_refused_with_the_value(files, dtype, message, tmp_path):
    for name, content in files.items():
        write(tmp_path / name, content)
    with pytest.raises((dc.SourceError, dc.SchemaError), match=message):
        list(dc.read_tokens(tmp_path / "a.*", 4, dtype))


def test_the_end_of_a_large_index_still_has_to_fit(tmp_path, monkeypatch):
    monkeypatch.setattr(probes, "PROBED_BYTES", 24)
    write(tmp_path / "a.idx", index([2] * 5))
    assert sequences(dc.read_tokens(write(tmp_path / "a.bin", SHORT.tobytes()), 4)) == cut(SHORT)
    with pytest.raises(dc.SourceError, match="describes 20 bytes"):
        list(dc.read_tokens(write(tmp_path / "a.bin", SHORT[:8].tobytes()), 4))


@pytest.mark.parametrize("length, dtype, message", [(0, None, "length"), (4, "float32", "float32"), (4, "u3", "u3")])
def test_bad_arguments_are_refused_when_passed(length, dtype, message):
    with pytest.raises(ValueError, match=message):
        dc.read_tokens("a.bin", length, dtype)


def test_another_length_is_another_input_even_with_as_many_rows(tmp_path, service):
    path = write(tmp_path / "a.bin", SHORT.tobytes())
    with dc.distribute(dc.read_tokens(path, 4), service) as one, dc.distribute(dc.read_tokens(path, 5), service) as two:
        state = one.state_dict()
        with pytest.raises(dc.CheckpointError):
            two.load_state_dict(state)


def test_origins_and_a_file_that_is_added_in_the_middle_of_an_epoch(tmp_path, service):
    expected, pipeline = write_shards(tmp_path), dc.read_tokens(tmp_path, 4).with_origin().shuffle()
    with dc.distribute(pipeline, service) as dataset:
        found = list(itertools.islice(dataset, 20))
        state = dataset.state_dict()
    write(tmp_path / "00.bin", SHORT.tobytes())
    with dc.distribute(pipeline, service) as dataset:
        dataset.load_state_dict(state)
        found += dataset
    assert sorted(row["tokens"].tolist() for row in found) == sorted(expected + cut(SHORT))
    assert all(cut(np.fromfile(row["_file"], "<u2"))[row["_row"]] == row["tokens"].tolist() for row in found)


def test_a_mapped_file_that_shrinks_is_an_error_and_no_crash(tmp_path):
    source = dc.read_tokens(path := write(tmp_path / "a.bin", bytes(1 << 16)), 4).plan.sources[0]
    listing = source.inspect()
    source.take(np.array([1]), listing.schema, listing.splits[0])
    path.write_bytes(b"")
    with pytest.raises(dc.SourceError, match="changed after"):
        source.take(np.array([8000]), listing.schema, listing.splits[0])


def test_the_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "openwebtext/train.bin", np.arange(4000, dtype="<u2").tobytes())
    (batch,) = pages.run("docs/sources.md", "Tokens on disk").batches
    assert sorted(batch["x"][:, 0]) == [0, 1025, 2050] and (batch["y"] == batch["x"] + 1).all()
