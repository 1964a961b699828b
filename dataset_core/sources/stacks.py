"""Arrays that are stored as they lie in memory, read by row as if they were one."""

import math
import weakref
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dataset_core.limits import MIB
from dataset_core.sources.files import File, FileSet

# A mapping that is kept saves a page fault for each row. It costs page tables, 1/512 of its size, and one of the
# 65,530 mappings that Linux allows a process. Files beyond these limits are read with a call for each row.
MAPPED_BYTES = 64 * 1024 * MIB
MAPPED_FILES = 4096

Rows = range | NDArray[np.int64]


class Stored(NamedTuple):
    file: File
    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype[Any]
    offset: int


class _Mapping:
    """It lasts as long as its stack does."""

    sizes: ClassVar[dict[int, int]] = {}  # of all that are alive

    def __init__(self, path: str, stored: Stored) -> None:
        with pa.memory_map(path) as file:
            content = file.read_buffer()
        order: Literal["F", "C"] = "F" if stored.fortran else "C"
        self.array: NDArray[Any] = np.ndarray(stored.shape, stored.dtype, content, stored.offset, order=order)
        self.sizes[id(self)] = self.array.nbytes
        weakref.finalize(self, self.sizes.pop, id(self))

    @classmethod
    def has_room(cls, size: int) -> bool:
        return len(cls.sizes) < MAPPED_FILES and size + sum(cls.sizes.values()) <= MAPPED_BYTES


class Stack:
    """Arrays end to end along their first axis. They agree in the other axes, and their types have a common one."""

    def __init__(self, parts: Sequence[Stored]) -> None:
        self.parts = parts
        self.starts = np.cumsum([0, *(each.shape[0] for each in parts)])
        self.dtype = max((each.dtype for each in parts), key=lambda dtype: dtype.itemsize)
        self._mappings: dict[int, _Mapping | None] = {}

    def __reduce__(self) -> tuple[type, tuple[Sequence[Stored]]]:
        return Stack, (self.parts,)

    def __len__(self) -> int:
        return int(self.starts[-1])

    def take(self, paths: FileSet, rows: Rows) -> NDArray[Any]:
        """A range within a mapped file is a read-only view of it."""
        ends = [rows[0], rows[-1]] if isinstance(rows, range) else [rows.min(), rows.max()]
        first, last = self._owners(np.array(ends)).tolist()
        if first == last:
            start = int(self.starts[first])
            own = range(rows.start - start, rows.stop - start) if isinstance(rows, range) else rows - start
            return self._fetch(paths, first, own)
        numbers = np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows
        owners, order = self._owners(numbers), np.argsort(numbers)
        within, result = numbers - self.starts[owners], np.empty((len(rows), *self.parts[0].shape[1:]), self.dtype)
        for places in np.split(order, np.flatnonzero(np.diff(owners[order])) + 1):
            result[places] = self._fetch(paths, int(owners[places[0]]), within[places])
        return result

    def _owners(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.searchsorted(self.starts, rows, side="right") - 1

    def _fetch(self, paths: FileSet, part: int, rows: Rows) -> NDArray[Any]:
        stored = self.parts[part]
        if (mapping := self._mapping(paths, part)) is None:
            return _read(paths, stored, rows)
        if isinstance(rows, range):
            result = mapping.array[rows.start : rows.stop]
        else:
            result = mapping.array[rows] if stored.fortran else mapping.array.take(rows, axis=0)
        paths.check(stored.file)
        return result

    def _mapping(self, paths: FileSet, part: int) -> _Mapping | None:
        stored = self.parts[part]
        store, path = paths.resolve(stored.file.name)
        if not store.local:
            return None
        store.check(path, stored.file)  # reading beyond the end of a file that has shrunk would kill the process
        if part not in self._mappings:
            kept = stored.fortran or _Mapping.has_room(stored.file.size)  # such rows cannot be read otherwise
            self._mappings[part] = _Mapping(path, stored) if kept else None
        return self._mappings[part]


def _read(paths: FileSet, stored: Stored, rows: Rows) -> NDArray[Any]:
    """Neighbouring rows share a request."""
    size = math.prod(stored.shape[1:]) * stored.dtype.itemsize
    wanted, places = np.unique(rows, return_inverse=True)
    firsts = np.flatnonzero(np.diff(wanted, prepend=-2) > 1)
    starts, sizes = stored.offset + wanted[firsts] * size, np.diff(firsts, append=len(wanted)) * size
    with paths.reader(stored.file) as reader:
        data = b"".join(reader.gather(list(zip(starts.tolist(), sizes.tolist(), strict=True))))
        reader.check()
    return np.frombuffer(data, stored.dtype).reshape(len(wanted), *stored.shape[1:])[places]
