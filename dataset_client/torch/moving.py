"""Moving the arrays of several batches to a device together, and cutting them apart there.

Only the trainer's thread calls the accelerator. A call from any other would spoil a CUDA graph that is being captured.
"""

import logging
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from dataset_client.torch.tensors import HostBatch, arrays_in, as_tensor, with_tensors

ALIGNMENT = 64  # bytes; compiled kernels want their inputs aligned

_log = logging.getLogger("dataset_service")


class DevicePath:
    """A way to a device without streams, or to page-locked memory if there is no device."""

    def __init__(self, device: torch.device | None, pin_for: int | None) -> None:
        self._device, self._pin_for = device, pin_for

    def spare(self) -> torch.Tensor | None:
        """A buffer that no copy is reading. Any thread may ask."""
        return None

    def allocate(self, size: int) -> torch.Tensor:
        if self._pin_for is None:
            return torch.empty(size, dtype=torch.uint8, device="cpu")
        with torch.accelerator.device_index(self._pin_for):  # or every rank would take memory on device 0
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def send(self, buffer: torch.Tensor, spans: Sequence[slice]) -> list[torch.Tensor]:
        return [buffer[span] if self._device is None else buffer[span].to(self._device) for span in spans]

    def hand_over(self, sent: Sequence[torch.Tensor]) -> None:
        """Makes what was sent last safe to use on the current stream."""


class CudaPath(DevicePath):
    """Copies on a stream of its own, from a few buffers that are page-locked once."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device, device.index)
        self._side = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._free: deque[torch.Tensor] = deque()
        self._last: tuple[torch.Tensor, torch.cuda.Event] | None = None
        self._user: torch.cuda.Stream | None = None

    def spare(self) -> torch.Tensor | None:
        try:
            return self._free.pop()
        except IndexError:
            return None

    def send(self, buffer: torch.Tensor, spans: Sequence[slice]) -> list[torch.Tensor]:
        if self._last:
            self._last[1].synchronize()
            self._free.append(self._last[0])
        self._last = self._user = None
        with torch.cuda.stream(self._side):
            sent = [buffer[span].to(self._device, non_blocking=True) for span in spans]
        self._last = (buffer, self._side.record_event())
        return sent

    def hand_over(self, sent: Sequence[torch.Tensor]) -> None:
        if self._last and (stream := torch.cuda.current_stream(self._device)) != self._user:
            stream.wait_event(self._last[1])
            for tensor in sent:  # or its memory could take the next copy while this stream still reads it
                tensor.record_stream(stream)
            self._user = stream


def path_to(device: torch.device | None, pin_memory: bool) -> DevicePath | None:
    """None if tensors stay where they are. A device without an index is the calling thread's current one."""
    device = None if device is None or device.type == "cpu" else torch.empty(0, device=device).device
    if device and device.type == "cuda":
        return CudaPath(device)
    if pin_memory and torch.accelerator.is_available():
        return DevicePath(device, device.index if device else torch.accelerator.current_device_index())
    if pin_memory:
        _log.warning("pin_memory=True has no effect, as PyTorch finds no accelerator")
    return DevicePath(device, None) if device else None


class Packing:
    """Where some arrays lie in one buffer. Those of a dtype share a span, as a storage can be saved with only one."""

    def __init__(self, arrays: Sequence[NDArray[Any]]) -> None:
        self._arrays, self._offsets = arrays, list[int]()  # within their spans
        sizes: dict[np.dtype[Any], int] = {}
        for array in arrays:
            self._offsets.append(sizes.get(array.dtype, 0))
            sizes[array.dtype] = self._offsets[-1] + math.ceil(array.nbytes / ALIGNMENT) * ALIGNMENT
        edges = np.cumsum([0, *sizes.values()]).tolist()
        self.spans = dict(zip(sizes, map(slice, edges, edges[1:]), strict=True))
        self.size: int = edges[-1]

    def fill(self, buffer: torch.Tensor) -> None:
        memory = buffer.numpy()
        for array, offset in zip(self._arrays, self._offsets, strict=True):
            np.ndarray(array.shape, array.dtype, memory, self.spans[array.dtype].start + offset)[...] = array

    def cut(self, sent: Sequence[torch.Tensor]) -> Iterator[torch.Tensor]:
        """Not as views: autograd would take a change to one of those for a change to all."""
        spans = {
            dtype: span.view(as_tensor(np.empty(1, dtype)).dtype) for dtype, span in zip(self.spans, sent, strict=True)
        }
        for array, offset in zip(self._arrays, self._offsets, strict=True):
            span = spans[array.dtype]
            first = span.storage_offset() + offset // array.itemsize
            yield span.new_empty(0).set_(span.untyped_storage(), first, array.shape)  # type: ignore[call-overload]


def mover(path: DevicePath) -> Callable[[Sequence[HostBatch]], Iterator[HostBatch]]:
    """The function may be called on any thread. What it returns is iterated on the trainer's."""

    def stage(batches: Sequence[HostBatch]) -> Iterator[HostBatch]:
        packing, buffer = Packing([array for batch in batches for array in arrays_in(batch)]), path.spare()
        if buffer is not None and len(buffer) >= packing.size:
            packing.fill(buffer)
        return deliver(batches, packing, buffer)

    def deliver(batches: Sequence[HostBatch], packing: Packing, buffer: torch.Tensor | None) -> Iterator[HostBatch]:
        if buffer is None or len(buffer) < packing.size:
            packing.fill(buffer := path.allocate(packing.size))
        tensors = packing.cut(sent := path.send(buffer, list(packing.spans.values())))
        for batch in batches:
            path.hand_over(sent)
            yield with_tensors(batch, lambda _: next(tensors))

    return stage
