"""A store's reader as a file that Arrow can read."""

import io
import os
from typing import Any

import pyarrow as pa
import pyarrow.fs

from dataset_core.limits import MIB
from dataset_core.sources.addresses import Address
from dataset_core.sources.retries import insist
from dataset_core.sources.stores.base import Bytes, Reader, Store

READ_AHEAD_BYTES = 4 * MIB


class _Stream(io.RawIOBase):
    """Asks a remote store for ever more at a time, while the reads follow each other."""

    def __init__(self, reader: Reader, checked: bool) -> None:
        self._reader, self._checked = reader, checked
        self._position = self._start = 0
        self._held = memoryview(b"")  # the last fetch, which began at `_start`

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._reader.file.size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def read(self, size: int = -1) -> Any:
        left = max(0, self._reader.file.size - self._position)
        size = left if size < 0 else min(size, left)
        offset = self._position - self._start
        follows = 0 <= offset <= len(self._held)
        data: Any = self._held[offset : offset + size] if follows else b""
        if missing := size - len(data):
            ahead = min(2 * len(self._held), READ_AHEAD_BYTES) if follows and not self._reader.store.local else 0
            start, length = self._position + len(data), min(max(missing, ahead), left - len(data))
            fetched = memoryview(insist("read", self._reader.file, lambda: self._fetch(start, length))).cast("B")
            data = b"".join([data, fetched[:missing]]) if data else fetched[:missing]
            if not self._reader.store.local:
                self._start, self._held = start, fetched
        self._position += size
        return data

    def readinto(self, buffer: Any) -> int:
        place = memoryview(buffer)[: max(0, self._reader.file.size - self._position)]
        if place:
            self._reader.read_into(self._position, place)
            self._reader.check()
            self._position += len(place)
        return len(place)

    def close(self) -> None:
        self._held = memoryview(b"")
        self._reader.close()
        super().close()

    def _fetch(self, start: int, size: int) -> Bytes:
        try:
            data = self._reader.read(start, size)
            if self._checked:
                self._reader.check()
        except OSError:
            self._reader.close()  # its connection may be lost
            raise
        return data


class _DiskFile(pa.PythonFile):  # type: ignore[misc]
    """Arrow's own `readinto` would go through `_Stream.read`, and copy every byte once more."""

    def __init__(self, stream: _Stream, mode: str) -> None:
        self.readinto = stream.readinto


def checked(reader: Reader) -> pa.NativeFile:
    """Gives no byte without having seen that the file is still the one that was listed."""
    return (_DiskFile if reader.store.local else pa.PythonFile)(_Stream(reader, checked=True), "r")


def unchecked(reader: Reader) -> pa.NativeFile:
    """For many small reads, after which the caller checks once."""
    return reader.native() or pa.PythonFile(_Stream(reader, checked=False), "r")


class Handler(pyarrow.fs.FSSpecHandler):  # type: ignore[misc]
    """Lets Arrow open the files of a store that is not its own."""

    def __init__(self, store: Store, filesystem: Any) -> None:
        super().__init__(filesystem)
        self._store = store

    def open_input_file(self, path: str) -> pa.NativeFile:
        return unchecked(self._store.reader(path, self._store.file(path, Address.of(path).name)))
