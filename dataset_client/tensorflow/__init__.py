"""A dataset as a `tf.data.Dataset`. See docs/tensorflow.md."""

from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import tensorflow as tf
from numpy.typing import NDArray

from dataset_client.feeds.columns import as_columns, as_ticks, end_to_end, refuse_null_rows
from dataset_client.tensorflow.generator import Parts, from_generator
from dataset_core.arrays.casts import from_numbers
from dataset_core.arrays.padding import has_padding
from dataset_core.arrays.types import RaggedTensorType, Spec, fixed_shape, is_ragged, numpy_dtype
from dataset_core.stages.steps import is_wrapped

if TYPE_CHECKING:
    from dataset_client.dataset import DataServiceDataset

_Shape = tuple[int | None, ...]
# A column's `tf.TypeSpec`, and the function that makes the parts of such a value from its NumPy form.
_Conversion = tuple[Any, Callable[[Any], Parts]]
_TEXT = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
_MOST_STACKED_ROWS = 2**14


def to_tf_dataset(dataset: "DataServiceDataset") -> Any:
    """A `tf.data.Dataset` that reads one epoch of `dataset` each time it is iterated.

    Raises:
        TypeError: TensorFlow has no type for a column.
    """
    schema, specs = dataset.schema, dataset.element_spec
    # The Arrow type of a padded column, or of what a function made of a batch, does not tell its shape.
    typed = pa.schema(field for field in schema if not (has_padding(field) or is_wrapped(field.type)))
    batch = _batch_shape(typed, specs) if len(typed) else None
    columns = {name: _by_spec(specs[name], name) for name in schema.names if name not in typed.names}
    columns |= {field.name: _column(field.type, batch or (), field.name) for field in typed}
    signature, convert = _joined({name: columns[name] for name in schema.names})

    def epoch() -> Generator[Parts, None, None]:
        with iter(dataset) as batches:
            yield from map(convert, map(as_columns, batches))

    # The dataset reads ahead itself. If TensorFlow did too, `state_dict` would be ahead of the trainer.
    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False
    return from_generator(epoch, signature, _worth_stacking(signature, batch)).with_options(options)


def _worth_stacking(signature: Any, batch: _Shape | None) -> list[bool]:
    """Whether each part is a short column of one number a row, which costs less to copy than to hand over alone."""
    short = batch is not None and all(size is None or size <= _MOST_STACKED_ROWS for size in batch)
    return [
        short and isinstance(spec, tf.TensorSpec) and spec.dtype != tf.string and spec.shape.rank == len(batch or ())
        for spec in tf.nest.flatten(signature)
        for _ in tf.nest.flatten(spec, expand_composites=True)
    ]


def _batch_shape(schema: pa.Schema, spec: dict[str, Spec]) -> _Shape:
    """The axes that come before those of a row: the batch size, or none if the pipeline has no `batch`."""
    field = schema[0]
    own, kind = fixed_shape(field.type)
    first = spec[field.name]
    shape = _batch_shape(pa.schema(list(kind)), first) if isinstance(first, dict) else first.shape
    return shape[: len(shape) - len(own)]


def _by_spec(spec: Spec, name: str) -> _Conversion:
    if isinstance(spec, dict):
        return _joined({key: _by_spec(each, f"{name}.{key}") for key, each in spec.items()})
    kind = pa.string() if spec.dtype == object else from_numbers(np.empty(0, spec.dtype)).type
    signature, convert = _dense(kind, spec.shape, name)

    def stacked(values: Any) -> Parts:
        """An Arrow batch has a padded column as rows."""
        return convert(np.stack(values) if np.ndim(values) < len(spec.shape) else values)

    return signature, stacked


def _joined(fields: dict[str, _Conversion]) -> _Conversion:
    converters = [(name, fields[name][1]) for name in sorted(fields)]  # as `tf.nest` orders a dict
    return (
        {name: spec for name, (spec, _) in fields.items()},
        lambda values: [part for name, convert in converters for part in convert(values[name])],
    )


def _column(kind: pa.DataType, leading: _Shape, name: str) -> _Conversion:
    own, inner = fixed_shape(kind)
    shape = leading + own
    if pa.types.is_struct(inner):
        return _joined({field.name: _column(field.type, shape, f"{name}.{field.name}") for field in inner})
    if not (is_ragged(inner) or isinstance(inner, RaggedTensorType)):
        return _dense(inner, shape, name)
    tail, scalar = fixed_shape(inner.value_type)
    varying = inner.ndim if isinstance(inner, RaggedTensorType) else 1
    row_shape = (None,) * varying + tail
    if not shape:
        return _dense(scalar, row_shape, name)
    if len(shape) > 1:
        raise _no_type(kind, name)
    flat_spec, convert = _dense(scalar, (None, *tail), name)

    def to_ragged(rows: NDArray[Any]) -> Parts:
        values, shapes = end_to_end(rows, name)
        lengths = [np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1)) for axis in range(varying)]
        return convert(values.reshape(-1, *tail)) + [np.append(0, each.cumsum()) for each in lengths]

    return tf.RaggedTensorSpec(shape + row_shape, flat_spec.dtype, varying), to_ragged


def _dense(kind: pa.DataType, shape: _Shape, name: str) -> _Conversion:
    dtype = numpy_dtype(kind)
    if dtype.kind != "O":
        held = tf.as_dtype(as_ticks(np.empty(0, dtype)).dtype)
        return tf.TensorSpec(shape, held), lambda values: [as_ticks(np.asarray(values, dtype))]
    if not (kind in _TEXT or pa.types.is_fixed_size_binary(kind)):
        raise _no_type(kind, name)

    def to_strings(values: Any) -> Parts:
        strings = np.asarray(values, object)
        refuse_null_rows(strings, name)
        return [strings]

    return tf.TensorSpec(shape, tf.string), to_strings


def _no_type(kind: pa.DataType, name: str) -> TypeError:
    return TypeError(
        f"column {name!r} holds {kind}, for which to_tf_dataset has no tensor. Convert it to numbers, strings "
        "or lists of those in the pipeline, or leave it out with select()."
    )
