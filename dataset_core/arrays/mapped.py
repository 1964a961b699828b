"""Arrays that are views of a mapped file, and so can travel as its path."""

import mmap
import os
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class MappedArray:
    path: str
    size: int  # of the file
    offset: int  # of the first element
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    writable: bool
    plain: bool  # an ndarray, not a memmap

    @classmethod
    def of(cls, array: NDArray[Any]) -> "MappedArray | None":
        """None unless the file holds just what the array does."""
        root: Any = array
        while isinstance(root.base, np.ndarray):
            root = root.base
        mapped = isinstance(root, np.memmap) and isinstance(root.base, mmap.mmap) and root.mode != "c"
        if not (mapped and type(array) in (np.ndarray, np.memmap) and array.size and root.filename):
            return None
        if not os.path.isfile(path := os.path.abspath(root.filename)):
            return None
        offset = root.offset + array.ctypes.data - root.ctypes.data
        writable, plain = array.flags.writeable, type(array) is np.ndarray
        return cls(path, os.path.getsize(path), offset, array.dtype, array.shape, array.strides, writable, plain)

    def open(self) -> NDArray[Any]:
        if not os.path.isfile(self.path) or os.path.getsize(self.path) < self.size:
            raise FileNotFoundError(
                f"it holds a np.memmap of {self.path}, which is missing here or has under {self.size:,} bytes. Put the "
                "file at that path on every worker, or capture np.array(...) of it to send its values"
            )
        whole = np.memmap(self.path, np.uint8, "r+" if self.writable and os.access(self.path, os.W_OK) else "r")
        array = np.ndarray(self.shape, self.dtype, whole, self.offset, self.strides)
        return array if self.plain else array.view(np.memmap)
