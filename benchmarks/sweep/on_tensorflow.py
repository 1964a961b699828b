"""A case of `benchmarks.sweep` in tf.data's own ops, in the trainer's process.

As a script, it writes a file of records with a label, 13 floats and 26 ids to the path that it is given.
"""

import sys
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from benchmarks.harness.rates import steady_rate
from benchmarks.sweep.trial import Timing, Trial, form_of, train

Dataset = tf.data.Dataset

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


def _batched(trial: Trial, records: Callable[[tf.Tensor], Dataset]) -> Dataset:
    files = Dataset.from_tensor_slices(sorted(map(str, trial.folder.iterdir()))).repeat()
    return files.interleave(
        lambda file: records(file).batch(trial.batch_size), num_parallel_calls=tf.data.AUTOTUNE, deterministic=False
    )


def _tfrecords(file: tf.Tensor) -> Dataset:
    return tf.data.TFRecordDataset(file, buffer_size=2**20)


def _records(trial: Trial) -> Dataset:
    return _batched(trial, _tfrecords).map(lambda records: {"record": records})


def _examples(trial: Trial) -> Dataset:
    spec = {name: tf.io.FixedLenFeature([], tf.float32 if name in FLOATS else tf.int64) for name in FLOATS + INTEGERS}
    records = _batched(trial, _tfrecords)
    return records.map(lambda some: tf.io.parse_example(some, spec), tf.data.AUTOTUNE, deterministic=False)


def _stored_rows(trial: Trial) -> Dataset:
    stored = np.load(min(trial.folder.iterdir()), "r")
    rows = _batched(trial, lambda file: tf.data.FixedLengthRecordDataset(file, stored[0].nbytes, stored.offset))
    return rows.map(lambda some: {"data": tf.io.decode_raw(some, stored.dtype)}, tf.data.AUTOTUNE, deterministic=False)


def _dataset(trial: Trial) -> Dataset:
    build = {"records": _records, "examples": _examples, "stored rows": _stored_rows}[trial.tf_data]
    return build(trial).prefetch(tf.data.AUTOTUNE)


def run(trial: Trial) -> Timing:
    dataset = _dataset(trial)
    return train(iter(dataset) if trial.adaptor else dataset.as_numpy_iterator(), trial.seconds)


def ceiling(trial: Trial) -> Timing:
    """Only the number of rows leaves TensorFlow."""
    dataset = _dataset(trial)
    form = form_of(next(iter(dataset)))
    counts = dataset.map(lambda batch: tf.shape(next(iter(batch.values())))[0])
    return Timing(steady_rate(map(int, counts), trial.seconds), form)


if __name__ == "__main__":
    write(sys.argv[1])
