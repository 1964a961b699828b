"""TFRecords that TensorFlow wrote give the values that it parses."""

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf

import dataset_client as dc
from tests.core.sources.writers import rows_of

KINDS = {"id": tf.int64, "tokens": tf.int64, "scores": tf.float32, "image": tf.string, "words": tf.string}


def example(number, rng):
    message = tf.train.Example()
    feature = message.features.feature
    feature["id"].int64_list.value.append(number)
    tokens = rng.integers(-(2**63), 2**63, number % 50) >> rng.integers(0, 64, number % 50)
    feature["tokens"].int64_list.value.extend(tokens.tolist())
    feature["scores"].float_list.value.extend([*rng.normal(size=2), np.inf])
    feature["words"].bytes_list.value.extend([b"", "é".encode(), b"\0"][: number % 4])
    if number % 3:
        feature["image"].bytes_list.value.append(rng.bytes(number * 40))
    return message.SerializeToString()


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_examples(compression, tmp_path):
    path, rng = str(tmp_path / "train-00000-of-00001"), np.random.default_rng(0)
    with tf.io.TFRecordWriter(path, compression) as writer:
        for number in range(600):
            writer.write(example(number, rng))
    records = list(tf.data.TFRecordDataset(path, compression).as_numpy_iterator())
    parsed = tf.io.parse_example(records, {name: tf.io.RaggedFeature(kind) for name, kind in KINDS.items()})
    options = {"compression": compression.lower() or None}

    assert [row["record"] for row in rows_of(dc.read_tfrecord(path, raw=True, **options))] == records
    rows = rows_of(dc.read_tfrecord(path, **options))
    for name in ("tokens", "scores", "words"):
        assert [row[name] for row in rows] == parsed[name].to_list()
    for name in ("id", "image"):
        assert [[] if row[name] is None else [row[name]] for row in rows] == parsed[name].to_list()

    dense = dc.read_tfrecord(path, "scores", schema={"scores": pa.list_(pa.float32(), 3)}, **options)
    theirs = tf.io.parse_example(records, {"scores": tf.io.FixedLenFeature([3], tf.float32)})["scores"].numpy()
    np.testing.assert_array_equal(next(iter(dense.batch(600)))["scores"], theirs, strict=True)


def test_sequence_examples_are_not_read_in_part(tmp_path):
    message = tf.train.SequenceExample()
    message.context.feature["id"].int64_list.value.append(1)
    message.feature_lists.feature_list["frames"].feature.add().int64_list.value.append(2)
    with tf.io.TFRecordWriter(str(tmp_path / "a.tfrecord")) as writer:
        writer.write(message.SerializeToString())
    with pytest.raises(dc.SourceError, match=r"SequenceExample.*raw=True"):
        rows_of(dc.read_tfrecord(tmp_path))
