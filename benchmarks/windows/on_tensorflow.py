"""The job of `benchmarks.windows` on tf.data service. A record is a whole series, and one op gathers a batch."""

import tensorflow as tf

from benchmarks.padded.on_tensorflow import served
from benchmarks.sweep.trial import Timing, Trial
from benchmarks.windows.bare import BATCH, FEATURES, SERIES_ROWS, SIZE, series_in


def run(trial: Trial) -> Timing:
    with tf.io.TFRecordWriter(path := str(trial.folder.with_suffix(".tfrecord"))) as writer:
        for _, values in series_in(trial.pieces[0]):
            writer.write(values.tobytes())

    def batches(number: tf.Tensor, record: tf.Tensor) -> tf.data.Dataset:
        values = tf.reshape(tf.io.decode_raw(record, tf.float32), [-1, FEATURES])
        starts = tf.range(count := SERIES_ROWS - SIZE + 1)
        starts = tf.random.shuffle(starts) if trial.name == "shuffled" else starts
        keys = tf.fill([BATCH, SIZE], tf.cast(number, tf.int32))
        each = tf.data.Dataset.from_tensor_slices(tf.reshape(starts[: count - count % BATCH], [-1, BATCH, 1]))
        return each.map(lambda some: {"series": keys, "x": tf.gather(values, some + tf.range(SIZE))})

    records = tf.data.TFRecordDataset(path).repeat().enumerate()
    return served(records.interleave(batches, num_parallel_calls=tf.data.AUTOTUNE, deterministic=False), trial)
