"""Turns a dataset's `element_spec` into the shapes of the global batch that a step receives."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import jax
import numpy as np
from jax.sharding import Sharding

from dataset_client.jax.arguments import check_int
from dataset_client.jax.dtypes import jax_dtype

ElementSpec = Mapping[str, Any]
# One sharding for all columns, or one for each; a struct column may have a nested mapping.
BatchSharding = Sharding | Mapping[str, Any] | None


class HasElementSpec(Protocol):
    """A dataset, or anything else that describes its batches."""

    @property
    def element_spec(self) -> ElementSpec: ...


def batch_spec(
    dataset: HasElementSpec | ElementSpec,
    sharding: BatchSharding = None,
    *,
    columns: Sequence[str] | None = None,
    num_consumers: int | None = None,
) -> dict[str, Any]:
    """Returns a `jax.ShapeDtypeStruct` for each column of the global batch, without reading a batch.

    Args:
        dataset: A dataset or its `element_spec`, whose first axis is one consumer's batch size; or a feed.
        sharding: The batch's layout on the devices.
        columns: The columns to keep; by default all.
        num_consumers: How many consumers' batches make a global batch; by default the dataset's, or 1.

    Raises:
        ValueError: A column is unknown, has no fixed shape, or cannot be divided among the devices.
        TypeError: A device cannot hold a column's type.
    """
    spec = getattr(dataset, "element_spec", dataset)
    if not isinstance(spec, Mapping):
        raise TypeError(f"Expected a dataset or its element_spec, got {type(dataset).__name__}.")
    if num_consumers is None:
        num_consumers = getattr(dataset, "num_consumers", None) or 1
    if isinstance(columns, str):
        raise TypeError(f"columns must be a list of names, got the string {columns!r}.")
    if columns is not None:
        if unknown := [column for column in columns if column not in spec]:
            raise ValueError(f"The dataset has no columns {unknown}. Choose from {list(spec)}.")
        spec = {column: spec[column] for column in columns}
    return _struct_spec(spec, sharding, check_int("num_consumers", num_consumers, 1), "")


def _struct_spec(spec: ElementSpec, sharding: Any, num_consumers: int, prefix: str) -> dict[str, Any]:
    structs: dict[str, Any] = {}
    for name, child in spec.items():
        column = prefix + name
        if isinstance(sharding, Mapping) and name not in sharding:
            raise ValueError(f"sharding has {list(sharding)}, but not column {column!r}. Add it.")
        layout = sharding[name] if isinstance(sharding, Mapping) else sharding
        if isinstance(child, Mapping):
            structs[name] = _struct_spec(child, layout, num_consumers, f"{column}.")
        else:
            structs[name] = _column_spec(child, layout, num_consumers, column)
    return structs


def _column_spec(spec: Any, sharding: Sharding | None, num_consumers: int, column: str) -> Any:
    if isinstance(spec, jax.ShapeDtypeStruct) and spec.sharding is not None:  # A feed's, which is global already.
        sharding, num_consumers = sharding or spec.sharding, 1
    shape = tuple(spec.shape)
    if not shape or shape[0] is None:
        raise ValueError(
            f"Column {column!r} has shape {shape}, with no fixed batch size, but a compiled step takes one "
            'shape only. End the pipeline with batch(n, remainder="pad") or batch(n, remainder="drop").'
        )
    if None in shape:
        raise ValueError(
            f"Column {column!r} has the ragged shape {shape}, but a compiled step takes one shape only. "
            "Pad it to a fixed length in the pipeline, or leave it out with columns=."
        )
    dtype = jax_dtype(np.dtype(spec.dtype), column)
    shape = (shape[0] * num_consumers, *shape[1:])
    if sharding is not None:
        if not isinstance(sharding, Sharding):
            raise TypeError(f"The sharding of column {column!r} is {sharding!r}. Pass a NamedSharding.")
        try:
            sharding.shard_shape(shape)
        except (ValueError, IndexError, AssertionError) as error:
            raise ValueError(
                f"Column {column!r}, of global shape {shape}, cannot be laid out as {sharding}. Choose a "
                "batch size that the devices divide, or give this column a sharding of its own."
            ) from error
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)  # type: ignore[no-untyped-call]
