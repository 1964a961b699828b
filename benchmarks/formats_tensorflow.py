"""TensorFlow's side of `benchmarks.formats`. It runs in TensorFlow's environment.

Its arguments are an action, a path and the seconds to time. `write` makes a file of records with a label, 13 floats
and 26 ids. `raw` and `parse` read a folder and print rows a second.
"""

import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

from benchmarks.rates import steady_rate

ROWS = 40_000
FLOATS = [f"dense_{i}" for i in range(13)]
INTEGERS = ["label", *(f"id_{i}" for i in range(26))]


def write(path: str) -> None:
    rng, example = np.random.default_rng(0), tf.train.Example()
    slots = [example.features.feature[name].float_list.value for name in FLOATS]
    slots += [example.features.feature[name].int64_list.value for name in INTEGERS]
    columns = [rng.lognormal(1, 1.5, ROWS).tolist() for _ in FLOATS]
    columns += [rng.integers(0, 10 ** (1 + i % 9), ROWS).tolist() for i in range(len(INTEGERS))]
    with tf.io.TFRecordWriter(path) as writer:
        for row in zip(*columns, strict=True):
            for slot, value in zip(slots, row, strict=True):
                slot[:] = (value,)
            writer.write(example.SerializeToString())


def rate(folder: str, parse: bool, seconds: float) -> float:
    spec = {name: tf.io.FixedLenFeature([], tf.float32 if name in FLOATS else tf.int64) for name in FLOATS + INTEGERS}

    def read(file: tf.Tensor) -> tf.data.Dataset:
        batches = tf.data.TFRecordDataset(file).batch(4096)
        return batches.map(lambda records: tf.io.parse_example(records, spec)) if parse else batches

    files = sorted(map(str, Path(folder).iterdir()))
    dataset = tf.data.Dataset.from_tensor_slices(files).repeat().interleave(read, num_parallel_calls=tf.data.AUTOTUNE)
    return steady_rate((len(batch["label"] if parse else batch) for batch in dataset.prefetch(2)), seconds)


if __name__ == "__main__":
    action, path, seconds = sys.argv[1:]
    if action == "write":
        write(path)
    else:
        print(rate(path, action == "parse", float(seconds)))
