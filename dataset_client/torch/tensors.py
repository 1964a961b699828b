"""NumPy batches as tensors, pinned and on a device if need be."""

import logging
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from dataset_client.feeds.columns import as_ticks, end_to_end
from dataset_core.arrays.types import is_bfloat16

_log = logging.getLogger("dataset_service")


class ToTensors:
    """Made on the trainer's thread, whose current device it keeps, and called on any."""

    def __init__(self, device: torch.device | None, pin_memory: bool) -> None:
        self._device = None if device is None else torch.empty(0, device=device).device
        self._pin_for: int | None = None
        if pin_memory and torch.accelerator.is_available():
            index = None if self._device is None else self._device.index
            self._pin_for = torch.accelerator.current_device_index() if index is None else index
        elif pin_memory:
            _log.warning("pin_memory=True has no effect, as PyTorch finds no accelerator")

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        if self._pin_for is None:
            return self._struct(batch, "")
        with torch.accelerator.device_index(self._pin_for):  # or every rank would take memory on device 0
            return self._struct(batch, "")

    def _struct(self, values: dict[str, Any], prefix: str) -> dict[str, Any]:
        return {name: self._column(value, prefix + name) for name, value in values.items()}

    def _column(self, value: Any, name: str) -> Any:
        if isinstance(value, dict):
            return self._struct(value, f"{name}.")
        if not isinstance(value, np.ndarray | np.generic):  # of a pipeline without `batch`
            return value
        array = np.asarray(value)
        return self._objects(array, name) if array.dtype == object else self._tensor(array)

    def _objects(self, rows: NDArray[Any], name: str) -> Any:
        """A list. Rows that are arrays of numbers become views of one tensor, which moves in one piece."""
        first = next((row for row in rows if row is not None), None)
        if rows.ndim > 1 or not isinstance(first, np.ndarray) or first.dtype == object:
            return rows.tolist()
        values, shapes = end_to_end(rows, name)
        parts = torch.split(self._tensor(values), shapes.prod(axis=1).tolist())
        return list(parts if first.ndim == 1 else map(torch.reshape, parts, shapes.tolist()))

    def _tensor(self, array: NDArray[Any]) -> torch.Tensor:
        if is_bfloat16(array.dtype):
            tensor = torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        else:
            tensor = torch.from_numpy(as_ticks(array))
        if self._pin_for is not None:
            tensor = tensor.pin_memory()
        # The copy blocks this thread, so the trainer may use the result on any stream.
        return tensor if self._device is None else tensor.to(self._device)
