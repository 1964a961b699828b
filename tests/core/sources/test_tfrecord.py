import random
import re
import struct

import pyarrow as pa
import pytest

import dataset_client as dc
from dataset_core.sources.tf_example import Examples
from tests.core.sources.writers import compress, example, feature, field, rows_of, schema_of, tfrecord, varint, write


def random_row(rng):
    def number():
        return rng.choice([-1, 1]) * rng.getrandbits(rng.randrange(1, 64))

    row = {
        "n": number(),
        "small": rng.getrandbits(rng.randrange(1, 56)),
        "x": rng.randrange(100) / 4,
        "a key of more than eight bytes 1": rng.randbytes(rng.choice([0, 5, 200, 20_000])),
        "a key of more than eight bytes 2": [number() for _ in range(rng.randrange(40))],
        "xs": [rng.randrange(100) / 4 for _ in range(rng.randrange(1, 4))],
        "words": [rng.randbytes(3) for _ in range(rng.randrange(1, 4))],
    }
    return row


@pytest.mark.parametrize("orderly", [True, False])
def test_examples_read_back(orderly, tmp_path):
    rng = random.Random(0)
    rows = [random_row(rng) for _ in range(300)]
    names = list(rows[0])
    if not orderly:
        rows = [dict(rng.sample(list(row.items()), rng.randrange(len(row) + 1))) for row in rows]
    path = write(tmp_path / "a.tfrecord", tfrecord(map(example, rows)))
    assert rows_of(dc.read_tfrecord(path)) == [{name: row.get(name) for name in names} for row in rows]
    assert [row["record"] for row in rows_of(dc.read_tfrecord(path, raw=True))] == list(map(example, rows))


def test_lists_that_are_not_packed(tmp_path):
    ints = field(3, b"".join(b"\x08" + varint(n) for n in (1, -5, 300)))
    floats = field(2, b"".join(b"\x0d" + struct.pack("<f", x) for x in (0.5, -0.1e-2, 2.0)))
    path = write(tmp_path / "a", tfrecord([example({"i": ints, "f": floats}, bytes)] * 2))
    assert rows_of(dc.read_tfrecord(path)) == [{"i": [1, -5, 300], "f": [0.5, pytest.approx(-0.001), 2.0]}] * 2


def test_declared_types(tmp_path):
    path = write(tmp_path / "a", tfrecord([example({"n": 1, "s": "é".encode(), "v": [1.0, 2.0], "other": 1})]))
    declared = {"n": pa.list_(pa.int32()), "s": pa.string(), "v": pa.list_(pa.float32(), 2)}
    pipeline = dc.read_tfrecord(path, list(declared), schema=declared)
    assert (schema_of(pipeline), rows_of(pipeline)) == (declared, [{"n": [1], "s": "é", "v": [1.0, 2.0]}])


@pytest.mark.parametrize(
    "late, message", [({"n": [1, 2]}, "2 values"), ({"n": 1.0}, "'n'"), ({"n": 1, "m": 1}, "new feature 'm'")]
)
def test_late_changes_are_named(late, message, tmp_path, small_chunks):
    path = write(tmp_path / "a", tfrecord(map(example, [{"n": 1}] * 30 + [late])))
    with pytest.raises(dc.SchemaError, match=f"record 30 of .*{message}.*schema="):
        rows_of(dc.read_tfrecord(path))


def test_every_flipped_byte_is_caught(tmp_path):
    content = tfrecord([b"first", b"second"])
    for place in range(len(content)):
        path = write(tmp_path / "a", content[:place] + bytes([content[place] ^ 0x80]) + content[place + 1 :])
        with pytest.raises(dc.SourceError, match=f"record {int(place >= 21)} fails its checksum"):
            rows_of(dc.read_tfrecord(path, raw=True))


def test_other_content_names_the_option(tmp_path):
    with pytest.raises(dc.SourceError, match=r"record 1 of .* not a tf.Example.*raw=True"):
        rows_of(dc.read_tfrecord(write(tmp_path / "a", tfrecord([example({"n": 1}), b"plain text"]))))
    with pytest.raises(dc.SourceError, match="compression='gzip'"):
        rows_of(dc.read_tfrecord(write(tmp_path / "b", compress(tfrecord([b"x"]), "gzip"))))


def test_malformed_messages_raise_only_value_errors():
    rng, refused = random.Random(0), 0
    record = example({"n": [1, 2**40], "s": [b"ab", b"c"], "x": [1.0, 2.0]})
    for _ in range(500):
        mutated = bytearray(record)
        mutated[rng.randrange(len(record))] = rng.randrange(256)
        try:
            examples = Examples(pa.array([record, bytes(mutated)]))
            for each in examples.infer(None):
                examples.column(each).validate(full=True)
        except ValueError:
            refused += 1
    assert 200 < refused < 500


def entries(*parts):
    return field(1, b"".join(field(1, each) for each in parts))


KEY, UNKNOWN = field(1, b"n"), b"\x38\x05"


@pytest.mark.parametrize(
    "record, expected",
    [
        (entries(field(2, feature([1, 2])) + KEY), [1, 2]),
        (entries(field(1, b"other") + KEY + field(2, feature([1, 2]))), [1, 2]),
        (entries(KEY + field(2, feature(1)) + field(2, feature(2))), [1, 2]),
        (entries(KEY + field(2, feature(b"replaced") + feature([1, 2]))), [1, 2]),
        (entries(KEY + UNKNOWN + field(2, UNKNOWN + feature([1, 2]))) + UNKNOWN, [1, 2]),
        (entries(KEY + field(2, feature(9))) + entries(KEY + field(2, feature([1, 2]))), [1, 2]),
        (entries(KEY), None),
        (entries(KEY + field(2, b""), field(1, b"new") + field(2, b"")), None),
        (entries(KEY + field(2, field(1, b""))), []),
        (b"", None),
    ],
    ids=range(10),
)
def test_every_valid_encoding(record, expected, tmp_path):
    path = write(tmp_path / "a", tfrecord([example({"n": [3, 4]}), record]))
    assert [row["n"] for row in rows_of(dc.read_tfrecord(path))] == [[3, 4], expected]


def test_features_with_no_values(tmp_path, small_chunks):
    usual = example({"n": feature(1), "none": b""}, bytes)
    path = write(tmp_path / "a", tfrecord([usual] * 30 + [example({"n": []})]))
    assert rows_of(dc.read_tfrecord(path)) == [{"n": 1, "none": None}] * 30 + [{"n": None, "none": None}]
    path = write(tmp_path / "b", tfrecord([usual] * 30 + [example({"n": [1, 2], "none": 0.5})]))
    with pytest.raises(dc.SchemaError, match=re.escape("schema={'n': pa.list_(pa.int64()), 'none': pa.float32()}")):
        rows_of(dc.read_tfrecord(path))
    declared = {"n": pa.list_(pa.int64()), "none": pa.float32()}
    assert rows_of(dc.read_tfrecord(path, schema=declared))[-1] == {"n": [1, 2], "none": 0.5}


def test_a_sequence_example_is_not_taken_for_its_context(tmp_path):
    record = example({"n": 1}) + field(2, field(1, field(1, b"steps")))
    with pytest.raises(dc.SourceError, match=r"SequenceExample.*raw=True"):
        rows_of(dc.read_tfrecord(write(tmp_path / "a", tfrecord([record]))))
