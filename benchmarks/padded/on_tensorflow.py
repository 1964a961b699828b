"""The jobs of `benchmarks.padded` on tf.data service, from TFRecord files whose records are the rows' own bytes."""

import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import tensorflow as tf

from benchmarks.sweep.trial import Timing, Trial, train

_AUTOTUNE = tf.data.AUTOTUNE
_PARSERS = {
    "frames": lambda record: tf.reshape(tf.io.decode_raw(record, tf.float32), [-1, 80]),
    "wav": lambda record: tf.audio.decode_wav(record, desired_channels=1).audio[:, 0],
}


def _record(row: pa.Scalar) -> bytes:
    if pa.types.is_binary(row.type):
        return row.as_py()
    return (row.values.flatten() if row.values.type.num_fields else row.values).to_numpy().tobytes()


def _records(folder: Path) -> list[str]:
    """The Arrow files are all one file, and so are these."""
    files, path = sorted(folder.iterdir()), folder.with_suffix(".tfrecord")
    if not path.exists():
        with tf.io.TFRecordWriter(str(partial := folder.with_suffix(".writing"))) as writer:
            for row in pa.ipc.open_file(files[0]).read_all()["x"]:
                writer.write(_record(row))
        partial.rename(path)
    path.read_bytes()
    return [str(path)] * len(files)


def _tokens_at_once(records: tf.Tensor) -> dict[str, tf.Tensor]:
    """Ops on each short row would cost far more than the rows do, so this stands in for `padded_batch`."""
    sizes = tf.strings.length(records)
    return {"x": tf.io.decode_raw(records, tf.int32, fixed_length=tf.reduce_max(sizes)), "x_length": sizes // 4}


def _dataset(trial: Trial) -> tf.data.Dataset:
    def parsed(record: tf.Tensor) -> dict[str, tf.Tensor]:
        row = _PARSERS[trial.name](record)
        return {"x": row, "x_length": tf.shape(row)[0]}

    def batches(path: tf.Tensor) -> tf.data.Dataset:
        records = tf.data.TFRecordDataset(path, buffer_size=2**20).shuffle(2 * trial.batch_size)
        if trial.name == "tokens":
            return records.batch(trial.batch_size, drop_remainder=True).map(_tokens_at_once)
        return records.map(parsed).padded_batch(trial.batch_size, drop_remainder=True)

    # A thread for each file costs less than a parallel map over single rows.
    paths = tf.data.Dataset.from_tensor_slices(_records(trial.folder)).repeat()
    return paths.interleave(batches, num_parallel_calls=_AUTOTUNE, deterministic=False).prefetch(_AUTOTUNE)


def run(trial: Trial) -> Timing:
    return served(_dataset(trial), trial)


def served(dataset: tf.data.Dataset, trial: Trial) -> Timing:
    command = [sys.executable, "-m", "benchmarks.peers.tf_servers"]
    servers = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)  # they end with this process's namespace
    address = servers.stdout.readline().strip()
    remote = dataset.apply(tf.data.experimental.service.distribute("distributed_epoch", address, compression=None))
    return train(remote.prefetch(_AUTOTUNE).as_numpy_iterator(), trial.seconds)
