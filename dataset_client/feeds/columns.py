"""The parts of a batch in the forms that frameworks build their tensors from."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dataset_core.arrays.to_numpy import to_columns
from dataset_core.compute.batches import Batch
from dataset_core.errors import SchemaError


def as_columns(batch: Batch) -> dict[str, Any]:
    """The batch as a dict, whichever `batch_format` its dataset has."""
    return to_columns(batch) if isinstance(batch, pa.RecordBatch) else batch


def as_ticks(values: NDArray[Any]) -> NDArray[Any]:
    """Dates, times and durations as int64 counts of their unit. Other arrays are returned as they are."""
    return values.view(np.int64) if values.dtype.kind in "mM" else values


def refuse_null_rows(rows: NDArray[Any], column: str) -> None:
    if type(None) in set(map(type, rows.flat)):
        raise SchemaError(
            f"column {column!r} holds a null, which a tensor cannot. Fill it with `fill_null`, or filter it out."
        )


def end_to_end(rows: NDArray[Any], column: str) -> tuple[NDArray[Any], NDArray[np.int64]]:
    """The values of an object array of arrays in one flat array, and each row's shape."""
    refuse_null_rows(rows, column)
    return np.concatenate(rows.tolist(), axis=None), np.array(list(map(np.shape, rows)), np.int64)
