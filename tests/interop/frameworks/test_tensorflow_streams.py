"""`window`, `zip`, `enumerate` and `shard` against TensorFlow's own."""

import numpy as np
import pytest
import tensorflow as tf

import dataset_client as dc

COLUMNS = {"x": np.random.default_rng(0).random((90, 3), np.float32), "key": np.repeat([5, 2, 9, 7], [40, 3, 17, 30])}
OURS, THEIRS = dc.from_numpy(COLUMNS), tf.data.Dataset.from_tensor_slices(COLUMNS)


def assert_same(service, ours, theirs):
    with dc.distribute(ours.batch(7), service) as dataset:
        for batch, expected in zip(dataset, theirs.batch(7).as_numpy_iterator(), strict=True):
            np.testing.assert_equal(batch, expected)


def windows(dataset, size, shift):
    return dataset.window(size, shift, drop_remainder=True).flat_map(lambda each: tf.data.Dataset.zip(each).batch(size))


@pytest.mark.parametrize("size, shift", [(5, 1), (4, 4), (3, 7)])
def test_window(service, size, shift):
    assert_same(service, OURS.window(size, shift), windows(THEIRS, size, shift))
    keys = tf.data.Dataset.from_tensor_slices(np.array([5, 2, 9, 7]))
    by_key = keys.flat_map(lambda key: windows(THEIRS.filter(lambda row: row["key"] == key), size, shift))
    assert_same(service, OURS.window(size, shift, key="key"), by_key)


def test_zip(service):
    theirs = tf.data.Dataset.zip({"a": THEIRS, "b": THEIRS.skip(11)})
    assert_same(service, dc.zip({"a": OURS, "b": OURS.skip(11)}, strict=False), theirs)


def test_enumerate(service):
    assert_same(service, OURS.skip(4).enumerate(), THEIRS.skip(4).enumerate().map(lambda i, row: {**row, "index": i}))


@pytest.mark.parametrize("index", range(4))
def test_shard(service, index):
    assert_same(service, OURS.shard(4, index), THEIRS.shard(4, index))
