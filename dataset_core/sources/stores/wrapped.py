"""Any filesystem of fsspec's."""

import contextlib
import datetime
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow.fs

from dataset_core.errors import DataServiceError, redact
from dataset_core.sources.retries import Busy, Refused
from dataset_core.sources.stores import handles
from dataset_core.sources.stores.base import FOLDER, OBJECT_STORES, Bytes, Entry, File, Reader, Store, relative, tag
from dataset_core.sources.stores.http import status_error

_TAGS = ("ETag", "etag", "blob_id")
_TIMES = ("mtime", "LastModified", "last_modified", "updated", "created")


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    """Each package has errors of its own, which may quote the URL. fsspec calls any failed request a missing file."""
    try:
        yield
    except (DataServiceError, NotImplementedError):
        raise
    except Exception as error:
        cause = error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error
        if status := _status(error) or _status(cause):
            raise status_error(status) from None
        text = redact(f"{type(cause).__name__}: {cause}", whole_queries=True)
        lineage = " ".join(kind.__name__ for kind in type(cause).__mro__)
        if any(word in lineage for word in ("Connect", "Timeout", "Payload")):
            raise Busy(text) from None
        if not isinstance(error, OSError):
            raise Refused(text) from None
        kind = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
        raise kind(*([error.errno] if error.errno else []), text) from None


def _status(error: BaseException) -> int | None:
    holders = error, getattr(error, "response", None)
    found = (getattr(holder, name, None) for holder in holders for name in ("status", "status_code", "code"))
    return next((each for each in found if isinstance(each, int) and 400 <= each < 600), None)


class _Reader(Reader):
    store: "FsspecStore"

    def __init__(self, store: "FsspecStore", path: str, file: File) -> None:
        super().__init__(store, path, file)
        self._handle: Any = None
        self._lock = threading.Lock()

    def fetch(self, start: int, size: int) -> Bytes:
        filesystem = self.store.filesystem
        with _translated():
            if self.store.reads_ranges:
                data: bytes = filesystem.cat_file(self.path, start=start, end=start + size)
                return data[start : start + size] if len(data) == self.file.size else data  # the range was ignored
            with self._lock:
                if self._handle is None:
                    self._handle = filesystem.open(self.path, "rb", cache_type="none")
                self._handle.seek(start)
                data = self._handle.read(size)
                return data

    def close(self) -> None:
        handle, self._handle = self._handle, None
        if handle is not None:
            handle.close()


class FsspecStore(Store):
    def __init__(self, filesystem: Any) -> None:
        self.filesystem = filesystem
        self.arrow = pyarrow.fs.PyFileSystem(handles.Handler(self, filesystem))
        protocols = {filesystem.protocol} if isinstance(filesystem.protocol, str) else set(filesystem.protocol)
        self.holds_objects = bool(protocols & OBJECT_STORES)
        # The `find` that the others inherit passes over any folder whose listing fails.
        self.lists_deep = self.holds_objects or "hf" in protocols
        # A file in memory has one position, however often it is opened.
        self.reads_ranges = filesystem.async_impl or "memory" in protocols
        self._has_links = "http" in protocols

    def stat(self, path: str) -> Entry | None:
        self._forget(path)
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), _translated():
            entry = self._entry(self.filesystem.info(path))
            if entry.is_folder or entry.size is not None:
                return entry
            return entry._replace(size=len(self.filesystem.cat_file(path)))
        return None

    def entries(self, folder: str, deep: bool) -> list[tuple[str, Entry]]:
        self._forget(folder)
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), _translated():
            if deep:
                found = self.filesystem.find(folder, withdirs=True, detail=True).values()
            else:
                found = self.filesystem.ls(folder, detail=True)
            if self._has_links:  # with those that sort a page's columns
                folder, found = folder.partition("?")[0], [each for each in found if "?" not in each["name"]]
            return [(relative(each["name"], folder), self._entry(self._followed(each))) for each in found]
        return []

    def reader(self, path: str, file: File) -> Reader:
        return _Reader(self, path, file)

    def make_folder(self, path: str) -> None:
        with _translated():
            super().make_folder(path)

    def upload(self, path: str, content: Bytes) -> None:
        with _translated():
            self.filesystem.pipe_file(path, bytes(content))

    def publish(self, draft: str, path: str, replace: bool) -> None:
        with _translated():
            self.filesystem.mv(draft, path)

    def delete(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError), _translated():
            self.filesystem.rm_file(path)

    def _forget(self, path: str) -> None:
        """fsspec keeps one instance for a process, and its listings for ever."""
        with contextlib.suppress(KeyError):  # another thread got there first
            self.filesystem.invalidate_cache(path)
            self.filesystem.invalidate_cache()
            self.filesystem.dircache.clear()

    def _followed(self, info: Mapping[str, Any]) -> Mapping[str, Any]:
        """A listing does not say what a link leads to."""
        if info["type"] not in ("file", "directory"):
            with contextlib.suppress(FileNotFoundError):
                info = self.filesystem.info(info["name"])
        return info

    def _entry(self, info: Mapping[str, Any]) -> Entry:
        if info["type"] == "directory" or (info["name"].endswith("/") and not info.get("size")):
            return FOLDER
        size = info.get("size")
        if size is None or size < 0 or info["type"] != "file":  # such as a link, whose size is not its target's
            return Entry()
        etag, time = (next(filter(None, map(info.get, keys)), 0) for keys in (_TAGS, _TIMES))
        if isinstance(time, str):
            etag, time = etag or time, 0
        written = self.dated(round((time.timestamp() if isinstance(time, datetime.datetime) else time) * 1e6) * 1000)
        return Entry(int(size), tag(str(etag)), written=written) if etag else Entry(int(size), written)
