"""`to_tf_dataset`, in an environment with TensorFlow."""

import decimal
import signal

import ml_dtypes
import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf

import dataset_client as dc
from tests.support import ids

TABLE = pa.table(
    {
        "user": [{"age": 1.5}, {"age": 2.5}, {"age": 3.5}],
        "id": [0, 1, 2**40],
        "flag": [True, False, True],
        "name": ["a", "é", ""],
        "time": pa.array([1, 2, 3], pa.timestamp("ms")),
        "point": pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.float32(), 2)),
        "tokens": [[1, 2], [], [3]],
        "words": [["x"], ["y", "z"], []],
    }
)
ROWS = {
    **TABLE.to_pydict(),
    "user": {"age": [1.5, 2.5, 3.5]},
    "name": [b"a", "é".encode(), b""],
    "time": [1, 2, 3],
    "words": [[b"x"], [b"y", b"z"], []],
}


def listed(batch):
    return tf.nest.map_structure(
        lambda value: value.to_list() if isinstance(value, tf.RaggedTensor) else np.asarray(value).tolist(), batch
    )


@pytest.mark.parametrize("batch_format", ["numpy", "arrow"])
def test_signature_and_values(service, batch_format):
    with dc.distribute(dc.from_arrow(TABLE).batch(3, "pad"), service, batch_format=batch_format) as dataset:
        batches = dataset.to_tf_dataset()
        assert batches.element_spec == {
            "user": {"age": tf.TensorSpec([3], tf.float64)},
            "id": tf.TensorSpec([3], tf.int64),
            "flag": tf.TensorSpec([3], tf.bool),
            "name": tf.TensorSpec([3], tf.string),
            "time": tf.TensorSpec([3], tf.int64),
            "point": tf.TensorSpec([3, 2], tf.float32),
            "tokens": tf.RaggedTensorSpec([3, None], tf.int64, 1),
            "words": tf.RaggedTensorSpec([3, None], tf.string, 1),
            "_valid": tf.TensorSpec([3], tf.bool),
        }
        assert list(map(listed, batches)) == [ROWS | {"_valid": [True] * 3}]


def test_rows_without_batch(service):
    with dc.distribute(dc.from_arrow(TABLE), service) as dataset:
        rows = dataset.to_tf_dataset()
        assert rows.element_spec["tokens"] == tf.TensorSpec([None], tf.int64)
        assert list(map(listed, rows.ragged_batch(3))) == [ROWS]


def test_images_of_different_sizes_and_bfloat16(service):
    def draw(row):
        image = np.arange(2 * row["id"] + 2, dtype=np.uint8).reshape(-1, 2)
        return {"image": image, "x": np.array([np.inf, np.nan, 0.1], ml_dtypes.bfloat16)}

    pipeline = dc.range(2).map(draw, schema={"image": dc.RaggedTensorType(pa.uint8(), 2)})
    with dc.distribute(pipeline.batch(3), service) as dataset:
        batches = dataset.to_tf_dataset()
        assert batches.element_spec["x"] == tf.TensorSpec([None, 3], tf.bfloat16)
        (batch,) = batches
    assert batch["image"].to_list() == [[[0, 1]], [[0, 1], [2, 3]]]
    assert batch["x"][0].numpy().tobytes() == draw({"id": 0})["x"].tobytes()


def test_each_pass_is_an_epoch_and_a_state_resumes(service):
    pipeline = dc.range(20).shuffle(seed=0).batch(6)
    with dc.distribute(pipeline, service) as dataset:
        batches = dataset.to_tf_dataset()
        assert ids(batches.as_numpy_iterator()) == ids(pipeline)
        iterator = batches.as_numpy_iterator()
        first = ids([next(iterator)])
        state = dataset.state_dict()
        del iterator
        dataset.load_state_dict(state)
        assert first + ids(batches.as_numpy_iterator()) == ids(pipeline.iterate(epoch=1))


@pytest.mark.parametrize("size", [None, 2])
def test_columns_of_one_type_keep_their_own_values(service, size):
    kinds = [np.bool_, np.uint8, np.uint64, np.int64, np.float16, ml_dtypes.bfloat16, np.float32]
    values = np.random.default_rng(0).integers(0, 4, (3, 5))
    columns = {f"{9 - i}-{kind.__name__}": values[i].astype(kind) for i in range(3) for kind in kinds}
    pipeline = dc.from_numpy(columns | {"wide": values.T.copy()})
    pipeline = pipeline.batch(size) if size else pipeline
    with dc.distribute(pipeline, service) as dataset:
        batches = list(dataset.to_tf_dataset().as_numpy_iterator())
    assert list(batches[0]) == [*columns, "wide"]
    assert all(batches[0][name].dtype == column.dtype for name, column in columns.items())
    assert list(map(listed, batches)) == list(map(listed, pipeline))


def test_the_position_is_exact_after_every_batch(service):
    pipeline = dc.from_arrow(pa.concat_tables([TABLE] * 20)).batch(2)
    with dc.distribute(pipeline, service) as plain, dc.distribute(pipeline, service) as dataset:
        for _ in zip(plain, dataset.to_tf_dataset(), strict=True):
            assert dataset.state_dict() == plain.state_dict()


def test_dropping_an_iterator_closes_the_one_under_it(service, monkeypatch):
    opened = []
    with dc.distribute(dc.range(10).repeat().batch(2), service) as dataset:
        start = type(dataset).__iter__
        monkeypatch.setattr(type(dataset), "__iter__", lambda self: opened.append(start(self)) or opened[-1])
        iterator = iter(dataset.to_tf_dataset())
        next(iterator)
        del iterator
        (reader,) = opened
        assert next(reader, None) is None


def test_ctrl_c_while_reading_is_a_keyboard_interrupt(service, monkeypatch):
    monkeypatch.setattr(
        "dataset_client.tensorflow.as_columns", lambda batch: signal.raise_signal(signal.SIGINT) or batch
    )
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        with dc.distribute(dc.range(10).batch(2), service) as dataset, pytest.raises(KeyboardInterrupt):
            list(dataset.to_tf_dataset())
    finally:
        signal.signal(signal.SIGINT, handler)


def test_a_compiled_loop_reads_to_the_end(service):
    @tf.function
    def total(batches):
        result = tf.constant(0, tf.int64)
        for batch in batches:
            result += tf.reduce_sum(batch["id"])
        return result

    with dc.distribute(dc.range(10).batch(4), service) as dataset:
        batches = dataset.to_tf_dataset()
        assert batches.cardinality() == tf.data.UNKNOWN_CARDINALITY
        assert total(batches) == 45
        assert total(batches.repeat(2)) == 90


def test_keras_fits_on_the_local_cluster():
    x = np.random.default_rng(0).normal(size=(256, 2)).astype(np.float32)
    model = tf.keras.Sequential([tf.keras.layers.Dense(1)])
    model.compile(tf.keras.optimizers.SGD(0.1), "mse")
    with dc.distribute(dc.from_numpy({"x": x, "y": x @ np.float32([1, -2])}).batch(32)) as dataset:
        pairs = dataset.to_tf_dataset().map(lambda batch: (batch["x"], batch["y"]))
        losses = model.fit(pairs.repeat(), steps_per_epoch=len(dataset), epochs=3, verbose=0).history["loss"]
    assert losses[-1] < 0.01 * losses[0]


def test_errors_name_the_column(service):
    with dc.distribute(dc.from_arrow(pa.table({"price": [decimal.Decimal(1)]})).batch(1), service) as dataset:  # noqa: SIM117
        with pytest.raises(TypeError, match="'price' holds decimal"):
            dataset.to_tf_dataset()
    with dc.distribute(dc.from_arrow(pa.table({"name": ["a", None]})).batch(2), service) as dataset:  # noqa: SIM117
        with pytest.raises(tf.errors.OpError, match="'name' holds a null"):
            list(dataset.to_tf_dataset())
