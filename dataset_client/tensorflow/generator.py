"""`tf.data.Dataset.from_generator` without the checks and the conversion that it makes in Python for each tensor."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf
from numpy.typing import NDArray

# The arrays of one element, in the order of `tf.nest.flatten(element, expand_composites=True)`.
Parts = list[NDArray[Any]]
_KEY = tf.TensorSpec((), tf.int64)


def from_generator(start: Callable[[], Generator[Parts, None, None]], signature: Any, stacked: list[bool]) -> Any:
    """Each iterator has its own generator, which it advances only when asked for an element, and closes when it ends.

    Parts that are marked in `stacked` must have one shape. Those of one type enter TensorFlow as a single array.
    """
    specs = tf.nest.flatten(signature, expand_composites=True)
    alike = defaultdict(list)
    for index, spec in enumerate(specs):
        alike[spec.dtype.name if stacked[index] else index].append(index)
    groups = list(alike.values())
    running: dict[int, Iterator[Parts]] = {}

    def one_key() -> Iterator[int]:
        with closing(start()) as elements:
            running[id(elements)] = elements
            try:
                yield id(elements)
            finally:
                del running[id(elements)]

    def next_arrays(key: np.int64) -> Parts:
        parts = next(running[int(key)])
        return [_stack([parts[index] for index in group]) if len(group) > 1 else parts[group[0]] for group in groups]

    def next_tensors(key: Any) -> list[Any]:
        arrays = tf.numpy_function(next_arrays, [key], [specs[group[0]].dtype for group in groups])
        tensors: dict[int, Any] = {}
        for group, array in zip(groups, arrays, strict=True):
            tensors.update(zip(group, tf.unstack(array, len(group)) if len(group) > 1 else [array], strict=True))
        return [tensors[index] for index in range(len(specs))]

    traced = tf.function(next_tensors, autograph=False).get_concrete_function(_KEY)

    def elements_of(key: Any) -> Any:
        # Within `flat_map`, TensorFlow does not turn this into a parallel map, which would read ahead.
        return _calls(traced, key, specs).map(
            lambda *tensors: tf.nest.pack_sequence_as(signature, tensors, expand_composites=True)
        )

    return tf.data.Dataset.from_generator(one_key, output_signature=_KEY).flat_map(elements_of)


def _stack(parts: Parts) -> NDArray[Any]:
    """Arrow's pool reuses its pages, and aligns them so that TensorFlow need not copy again."""
    stack = np.frombuffer(pa.allocate_buffer(len(parts) * parts[0].nbytes), parts[0].dtype)
    np.concatenate(parts, axis=None, out=stack)
    return stack.reshape(len(parts), *parts[0].shape)


def _calls(function: Any, key: Any, specs: list[Any]) -> Any:
    """The results of `function(key)`, again and again. Unlike `Dataset.map`, it ends at a `StopIteration`."""
    variant = tf.raw_ops.MapDataset(
        input_dataset=tf.data.experimental.to_variant(tf.data.Dataset.from_tensors(key).repeat()),
        other_arguments=[],
        f=function,
        output_types=[spec.dtype for spec in specs],
        output_shapes=[spec.shape for spec in specs],
        # On the caller's own thread it would be quicker, but Ctrl-C there would become an `OpError`.
        use_inter_op_parallelism=True,
        preserve_cardinality=False,
    )
    return tf.data.experimental.from_variant(variant, tuple(specs))
