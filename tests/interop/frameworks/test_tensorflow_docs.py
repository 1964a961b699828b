"""The code in docs/tensorflow.md, in an environment with TensorFlow."""

import numpy as np
import pytest
import tensorflow as tf

from tests.docs import pages, reader
from tests.docs.reader import as_a_reader  # noqa: F401


@pytest.mark.usefixtures("as_a_reader")
def test_keras_fits_a_line():
    x = np.linspace(-1, 1, 5000, dtype=np.float32)
    reader.write_table("train", x=x, y=reader.SLOPE * x)
    layers = [tf.keras.Input(()), tf.keras.layers.Reshape((1,)), tf.keras.layers.Dense(1, use_bias=False)]
    model = tf.keras.Sequential(layers)
    model.compile(tf.keras.optimizers.SGD(0.5), "mse")
    page = pages.run("docs/tensorflow.md", model=model)
    with page.dataset:
        assert int(model.optimizer.iterations) == 3 * 20
        assert model.get_weights()[0].item() == pytest.approx(reader.SLOPE, abs=0.01)
        model.fit(page.pairs, epochs=2)  # as for a dataset of unknown length
        assert int(model.optimizer.iterations) == 5 * 20


@pytest.mark.usefixtures("as_a_reader")
def test_keras_learns_from_padded_batches():
    reader.write_table("reviews", tokens=[[1 + i % 2] * (1 + i % 7) for i in range(640)], label=np.arange(640) % 2)
    assert pages.run("docs/recipes.md", "Imports", "Keras' fit").history.history["accuracy"][-1] == 1
