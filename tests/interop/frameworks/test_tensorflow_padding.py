"""`padded_batch` against TensorFlow's own, and padded batches as tensors."""

import numpy as np
import pytest
import tensorflow as tf

import dataset_client as dc

SIGNATURE = {
    "id": tf.TensorSpec([], tf.int64),
    "tokens": tf.TensorSpec([None], tf.int32),
    "features": tf.TensorSpec([None, 80], tf.float32),
    "boxes": tf.TensorSpec([None, 4], tf.float32),
    "image": tf.TensorSpec([None, None, 3], tf.uint8),
    "words": tf.TensorSpec([None], tf.string),
}


def example(i):
    rng = np.random.default_rng(i)
    tokens, frames, boxes, height, width = rng.integers([0, 1, 0, 1, 1], [12, 30, 2, 9, 9])
    return {
        "id": i,
        "tokens": rng.integers(0, 99, tokens, np.int32),
        "features": rng.random((frames, 80), np.float32),
        "boxes": rng.random((boxes, 4), np.float32),
        "image": rng.integers(0, 256, (height, width, 3), np.uint8),
        "words": [b"word"] * (1 + i % 3),
    }


OURS = dc.range(50).map(lambda row: example(row["id"]))
THEIRS = tf.data.Dataset.from_generator(lambda: map(example, range(50)), output_signature=SIGNATURE)


@pytest.mark.parametrize("remainder", ["keep", "drop"])
@pytest.mark.parametrize(
    "shapes", [{}, {"tokens": [12], "boxes": [5, 4], "image": [None, 10, 3], "features": [-1, 96]}]
)
def test_it_gives_what_tensorflow_gives(service, shapes, remainder):
    pad = {"tokens": -1, "features": -4.5, "image": 7}
    values = {name: tf.constant(pad.get(name, 0), spec.dtype) for name, spec in SIGNATURE.items() if name != "words"}
    theirs = THEIRS.padded_batch(
        3,
        {name: shapes.get(name, spec.shape) for name, spec in SIGNATURE.items()},
        {**values, "words": b""},
        drop_remainder=remainder == "drop",
    )
    with dc.distribute(OURS.padded_batch(3, remainder, shapes=shapes, pad=pad), service) as dataset:
        for batch, expected in zip(dataset, theirs.as_numpy_iterator(), strict=True):
            for name, array in expected.items():
                np.testing.assert_array_equal(batch[name], array, name, strict=True)


@pytest.mark.parametrize("batch_format", ["numpy", "arrow"])
@pytest.mark.parametrize(
    "pipeline",
    [
        OURS.padded_batch(4, shapes={"boxes": (2, 4)}),
        OURS.map(lambda row: {"target": {"id": row["id"], "boxes": row["boxes"]}}).padded_batch(4),
        OURS.select("features", "id").bucket_by_length("features", [10, 30]).batch(tokens=90),
        OURS.padded_batch(4).map(lambda batch: {"x": {"y": batch["features"][:, 0]}, "words": batch["words"]}),
    ],
)
def test_padded_columns_and_whole_batches_become_dense_tensors(service, pipeline, batch_format):
    with dc.distribute(pipeline, service, batch_format=batch_format) as dataset:
        tensors = dataset.to_tf_dataset()
        assert all(isinstance(spec, tf.TensorSpec) for spec in tf.nest.flatten(tensors.element_spec))
        for batch, expected in zip(tensors.as_numpy_iterator(), pipeline, strict=True):
            tf.nest.map_structure(np.testing.assert_array_equal, batch, expected)
