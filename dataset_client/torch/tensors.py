"""NumPy batches as tensors."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from dataset_client.feeds.columns import as_ticks, end_to_end
from dataset_core.arrays.types import is_bfloat16

#: A batch in which every array can become a tensor.
HostBatch = dict[str, Any]


class _Ragged(NamedTuple):
    """Rows that are arrays of numbers. They become views of one tensor."""

    values: NDArray[Any]
    shapes: NDArray[np.int64]


def prepared(batch: dict[str, Any], prefix: str = "") -> HostBatch:
    return {name: _column(value, prefix + name) for name, value in batch.items()}


def _column(value: Any, name: str) -> Any:
    if isinstance(value, dict):
        return prepared(value, f"{name}.")
    if not isinstance(value, np.ndarray | np.generic):  # of a pipeline without `batch`
        return value
    if (array := np.asarray(value)).dtype != object:
        return as_ticks(array)
    first = next((row for row in array if row is not None), None)
    if array.ndim > 1 or not isinstance(first, np.ndarray) or first.dtype == object:
        return array.tolist()
    return _Ragged(*end_to_end(array, name))


def as_tensor(array: NDArray[Any]) -> torch.Tensor:
    """It shares the array's memory."""
    if is_bfloat16(array.dtype):
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def arrays_in(batch: HostBatch) -> Iterator[NDArray[Any]]:
    """In the order in which `with_tensors` asks for them."""
    for value in batch.values():
        if isinstance(value, dict):
            yield from arrays_in(value)
        elif isinstance(value, np.ndarray | _Ragged):
            yield value.values if isinstance(value, _Ragged) else value


def with_tensors(batch: HostBatch, tensor_of: Callable[[NDArray[Any]], torch.Tensor] = as_tensor) -> dict[str, Any]:
    def column(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return tensor_of(value)
        if not isinstance(value, _Ragged):
            return with_tensors(value, tensor_of) if isinstance(value, dict) else value
        parts = torch.split(tensor_of(value.values), value.shapes.prod(axis=1).tolist())
        return list(parts if value.shapes.shape[1] == 1 else map(torch.reshape, parts, value.shapes.tolist()))

    return {name: column(value) for name, value in batch.items()}
