"""Rewriting `tf.Example` messages the way TensorFlow writes them, with the protobuf library.

The wire format lets fields come in any order, be repeated, be left out or be unknown. Few writers make use of that.
"""

import functools
from typing import Any

import pyarrow as pa
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory, text_format

from dataset_core.sources.bad_records import BadRecords

_MESSAGES = """
name: "example.proto" syntax: "proto3"
message_type { name: "Bytes" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES } }
message_type { name: "Floats" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_FLOAT } }
message_type { name: "Integers" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 } }
message_type {
  name: "Feature" oneof_decl { name: "kind" }
  field { name: "bytes" number: 1 type: TYPE_MESSAGE type_name: ".Bytes" oneof_index: 0 }
  field { name: "floats" number: 2 type: TYPE_MESSAGE type_name: ".Floats" oneof_index: 0 }
  field { name: "integers" number: 3 type: TYPE_MESSAGE type_name: ".Integers" oneof_index: 0 }
}
message_type {
  name: "Entry"
  field { name: "key" number: 1 type: TYPE_STRING oneof_index: 0 } oneof_decl { name: "written_even_if_empty" }
  field { name: "value" number: 2 type: TYPE_MESSAGE type_name: ".Feature" }
}
message_type {
  name: "Features" field { name: "entries" number: 1 label: LABEL_REPEATED type: TYPE_MESSAGE type_name: ".Entry" }
}
message_type {
  name: "Example"
  field { name: "features" number: 1 type: TYPE_MESSAGE type_name: ".Features" }
  field { name: "feature_lists" number: 2 type: TYPE_BYTES }
}
"""


@functools.cache
def _example_class() -> Any:
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_MESSAGES, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


def rewritten(records: pa.Array, label: str, first: int) -> pa.Array:
    """The same Examples in the usual encoding. `first` is the number of the first record."""
    usual, problems = [], {}
    for row, record in enumerate(records.to_pylist()):
        try:
            usual.append(_rewrite(record))
        except (message.DecodeError, ValueError) as error:
            problems[row] = str(error)
    for row, problem in problems.items():
        raise BadRecords(
            list(problems),
            f"record {first + row} of {label} is not a tf.Example: {problem}. Pass raw=True and parse it in a `map`.",
        )
    return pa.array(usual, pa.large_binary())


def _rewrite(record: bytes) -> bytes:
    example = _example_class().FromString(record)
    if example.feature_lists:
        raise ValueError("it has feature lists, as a SequenceExample does")
    size = example.ByteSize()
    example.DiscardUnknownFields()
    if example.ByteSize() < size and not any(each.value.WhichOneof("kind") for each in example.features.entries):
        raise ValueError("it has only fields that tf.Example lacks")
    for entry in example.features.entries:
        entry.key = entry.key
        entry.value.SetInParent()
    return bytes(example.SerializeToString())
