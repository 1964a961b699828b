"""A disk. It is read with the system's own calls, since opening a small file with Arrow costs more than reading it."""

import os
import socket
import stat
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.fs

from dataset_core.sources.stores.base import FOLDER, Bytes, Entry, File, Reader, Store


class _Reader(Reader):
    _descriptor: int | None = None
    _native: pa.NativeFile | None = None

    def fetch(self, start: int, size: int) -> Bytes:
        place = memoryview(pa.allocate_buffer(size))
        return place[: self._fill(start, place)]

    def read_into(self, start: int, place: memoryview) -> None:
        if self._fill(start, place) < len(place):
            super().read_into(start, place)  # which says why

    def _fill(self, start: int, place: memoryview) -> int:
        if self._descriptor is None:
            self._descriptor = os.open(self.path, os.O_RDONLY)
        done = 0
        while done < len(place) and (count := os.preadv(self._descriptor, [place[done:]], start + done)):
            done += count
        return done

    def native(self) -> pa.NativeFile:
        if self._native is None:
            self._native = pa.OSFile(self.path)
        return self._native

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        if self._native is not None:
            self._native.close()
        self._descriptor = self._native = None


class LocalStore(Store):
    local = True
    arrow = pyarrow.fs.LocalFileSystem()

    def stat(self, path: str) -> Entry | None:
        try:
            return _entry(os.stat(path))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def entries(self, folder: str, deep: bool) -> Iterator[tuple[str, Entry]]:
        try:
            listing = os.scandir(folder or ".")
        except (FileNotFoundError, NotADirectoryError):
            return
        with listing:
            for each in listing:
                try:
                    entry = _entry(each.stat())
                except OSError:  # such as a broken link, which is an error only if it is wanted
                    entry = Entry()
                if entry:
                    yield each.name, entry

    def reader(self, path: str, file: File) -> Reader:
        return _Reader(self, path, file)

    def check(self, path: str, file: File) -> None:
        """Each worker may have its own copy, with its own date. One that is older than the listing has not changed."""
        try:
            now = os.stat(path)
        except FileNotFoundError:
            return file.expect(None)
        if now.st_size != file.size or now.st_mtime_ns != file.version:
            lister = file.lister
            copy = lister and now.st_ctime_ns < lister.time and lister.host != socket.gethostname()
            file.expect(Entry(now.st_size, 0 if copy else now.st_mtime_ns))

    def read_whole(self, path: str, file: File, place: memoryview) -> None:
        """A reader would add half to the cost of a small file, so it is left to the unusual cases."""
        descriptor = os.open(path, os.O_RDONLY)
        try:
            count, now = os.readv(descriptor, [place]), os.fstat(descriptor)
        finally:
            os.close(descriptor)
        if not count == now.st_size == file.size or now.st_mtime_ns != file.version:
            super().read_whole(path, file, place)

    def publish(self, draft: str, path: str, replace: bool) -> None:
        with open(draft, "rb") as written:
            os.fsync(written.fileno())  # or a power cut could leave the name without the content
        # A link, where the disk has them, lets the first of two files stand.
        if not replace and _link(draft, path):
            os.unlink(draft)
        else:
            os.replace(draft, path)


def _entry(status: os.stat_result) -> Entry | None:
    if stat.S_ISREG(status.st_mode):
        return Entry(status.st_size, status.st_mtime_ns)
    return FOLDER if stat.S_ISDIR(status.st_mode) else None


def _link(draft: str, path: str) -> bool:
    try:
        os.link(draft, path)
    except OSError as error:
        return isinstance(error, FileExistsError) and os.path.getsize(path) > 0
    return True
