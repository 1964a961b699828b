"""Copy a workload's Parquet files to TFRecords of `tf.Example`, with one feature for each column.

Runs in TensorFlow's environment: `python -m benchmarks.harness.tfrecords WORKLOAD CACHE`.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import tensorflow as tf

from benchmarks.harness.workloads import input_files, input_folder


def _examples(table: pa.Table) -> Iterator[bytes]:
    # Refilling one message is several times faster than building one for each row.
    example = tf.train.Example()
    slots = []
    for field in table.schema:
        feature = example.features.feature[field.name]
        if pa.types.is_binary(field.type):
            slots.append(feature.bytes_list.value)
        elif pa.types.is_floating(field.type):
            slots.append(feature.float_list.value)
        else:
            slots.append(feature.int64_list.value)
    for row in zip(*(column.to_numpy().tolist() for column in table.columns), strict=True):
        for slot, value in zip(slots, row, strict=True):
            slot[:] = value.tolist() if hasattr(value, "tolist") else (value,)
        yield example.SerializeToString()


def convert(workload: str, cache: Path) -> None:
    folder = input_folder(workload, cache, "tfrecord")
    partial = folder.with_suffix(".partial")
    partial.mkdir(parents=True, exist_ok=True)
    for path in input_files(workload, cache):
        with tf.io.TFRecordWriter(str(partial / f"{Path(path).stem}.tfrecord")) as writer:
            for example in _examples(pq.read_table(path)):
                writer.write(example)
    partial.rename(folder)


if __name__ == "__main__":
    convert(sys.argv[1], Path(sys.argv[2]))
