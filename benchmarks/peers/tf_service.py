"""tf.data service, with the user functions as TensorFlow ops and the servers in another process.

One worker uses every core through its threads. A split costs a call to the dispatcher, so splits are whole
files or long runs of ids. The repeat is on the worker, which avoids an idle second between epochs.
"""

import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import tensorflow as tf

from benchmarks.harness.measure import Epochs, Measurement, measure
from benchmarks.harness.workloads import (
    CROP_AREA,
    CROP_ASPECT,
    DENSE_COLUMNS,
    EPOCH_ROWS,
    HASH_BUCKETS,
    ID_COLUMNS,
    IMAGE_SHAPE,
    IMAGE_SIDE,
    SEQUENCE_LENGTH,
    Batch,
    Workload,
    input_files,
)

Dataset = tf.data.Dataset
Tensors = dict[str, tf.Tensor]

_AUTOTUNE = tf.data.AUTOTUNE
_COMPRESSION = {"uncompressed": None, "snappy": "AUTO"}
_IDS_IN_A_SPLIT = 2**20


def _record_blocks(workload: Workload, cache: Path, rows: int) -> Dataset:
    """Read files in parallel, as shuffled vectors of records: cheaper than a `shuffle` of single ones."""

    def read(path: tf.Tensor) -> Dataset:
        return tf.data.TFRecordDataset(path, buffer_size=2**20).batch(rows, drop_remainder=True)

    paths = Dataset.from_tensor_slices(input_files(workload.name, cache, "tfrecord")).repeat()
    blocks = paths.interleave(read, num_parallel_calls=_AUTOTUNE, deterministic=False)
    return blocks.map(tf.random.shuffle)


def _tensors(workload: Workload, cache: Path) -> Dataset:
    images = np.random.default_rng(0).integers(0, 256, (workload.batch_size, *IMAGE_SHAPE), dtype=np.uint8)
    batch = {"image": tf.constant(images)}
    return Dataset.range(16).repeat().flat_map(lambda _: Dataset.from_tensors(batch).repeat(1024))


def _small(workload: Workload, cache: Path) -> Dataset:
    def run_of_ids(split: tf.Tensor) -> Dataset:
        ids = tf.range(split * _IDS_IN_A_SPLIT, (split + 1) * _IDS_IN_A_SPLIT)
        return Dataset.from_tensor_slices({"id": tf.reshape(ids, [-1, workload.batch_size])})

    return Dataset.range(128).repeat().flat_map(run_of_ids)


def _clicks(workload: Workload, cache: Path) -> Dataset:
    features = {name: tf.io.FixedLenFeature([], tf.int64) for name in ("label", *ID_COLUMNS)}
    features |= {name: tf.io.FixedLenFeature([], tf.float32) for name in DENSE_COLUMNS}

    def featurize(records: tf.Tensor) -> Tensors:
        columns = tf.io.parse_example(records, features)
        ids = tf.stack([columns[name] for name in ID_COLUMNS], axis=1)
        return {
            "label": tf.cast(columns["label"], tf.int32),
            "dense": tf.math.log1p(tf.stack([columns[name] for name in DENSE_COLUMNS], axis=1)),
            "sparse": tf.cast(ids % HASH_BUCKETS, tf.int32),
        }

    records = _record_blocks(workload, cache, workload.batch_size)
    return records.map(featurize, _AUTOTUNE, deterministic=False)


def _tokens(workload: Workload, cache: Path) -> Dataset:
    def join_and_cut(records: tf.Tensor) -> Tensors:
        documents = tf.io.parse_example(records, {"tokens": tf.io.RaggedFeature(tf.int64)})["tokens"]
        tokens = tf.cast(documents.flat_values, tf.int32)
        whole = tf.size(tokens) - tf.size(tokens) % (workload.batch_size * SEQUENCE_LENGTH)
        return {"tokens": tf.reshape(tokens[:whole], [-1, workload.batch_size, SEQUENCE_LENGTH])}

    records = _record_blocks(workload, cache, 2048)
    return records.map(join_and_cut, _AUTOTUNE, deterministic=False).unbatch()


def _images(workload: Workload, cache: Path) -> Dataset:
    features = {"image": tf.io.FixedLenFeature([], tf.string), "label": tf.io.FixedLenFeature([], tf.int64)}

    def decode_and_crop(record: tf.Tensor) -> Tensors:
        row = tf.io.parse_single_example(record, features)
        corner, size, _ = tf.image.sample_distorted_bounding_box(
            tf.image.extract_jpeg_shape(row["image"]),
            tf.zeros([1, 0, 4]),
            min_object_covered=0.0,
            aspect_ratio_range=CROP_ASPECT,
            area_range=CROP_AREA,
            max_attempts=10,
            use_image_if_no_bounding_boxes=True,
        )
        crop = tf.image.decode_and_crop_jpeg(row["image"], tf.concat([corner[:2], size[:2]], 0), channels=3)
        image = tf.cast(tf.image.resize(crop, [IMAGE_SIDE, IMAGE_SIDE]), tf.uint8)
        return {"image": image, "label": tf.cast(row["label"], tf.int32)}

    records = _record_blocks(workload, cache, 128).unbatch()
    crops = records.map(decode_and_crop, _AUTOTUNE, deterministic=False)
    return crops.batch(workload.batch_size, drop_remainder=True)


def _epochs(workload: Workload, cache: Path) -> Dataset:
    batches = {"id": np.arange(EPOCH_ROWS).reshape(-1, workload.batch_size)}
    return Dataset.range(1).flat_map(lambda _: Dataset.from_tensor_slices(batches))


_DATASETS = {build.__name__[1:]: build for build in (_tensors, _small, _clicks, _tokens, _images, _epochs)}


def run(workload: Workload, cache: Path, setting: str, seconds: float) -> Measurement:
    def start() -> Iterable[Batch]:
        command = [sys.executable, "-m", "benchmarks.peers.tf_servers"]
        servers = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        dataset = _DATASETS[workload.name](workload, cache).prefetch(_AUTOTUNE)
        assert servers.stdout is not None
        distribute = tf.data.experimental.service.distribute(
            "distributed_epoch", servers.stdout.readline().strip(), compression=_COMPRESSION[setting]
        )
        return Epochs(dataset.apply(distribute).prefetch(_AUTOTUNE).as_numpy_iterator)

    return measure(start, workload, seconds)
