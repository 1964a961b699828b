"""pyarrow's own filesystems: S3, GCS, Azure, HDFS, and any that a user has written."""

import datetime
import threading
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.fs

from dataset_core.sources.stores.base import FOLDER, OBJECT_STORES, SECOND, Bytes, Entry, File, Reader, Store, relative

CLIENT_RETRY_SECONDS = 2


class _Reader(Reader):
    def __init__(self, store: Store, path: str, file: File) -> None:
        super().__init__(store, path, file)
        self._handle: pa.NativeFile | None = None
        self._opening = threading.Lock()
        self._fetches = 0
        self._whole = False

    def native(self) -> pa.NativeFile:
        with self._opening:
            if self._handle is None:
                handle = self.store.arrow.open_input_file(self.path)
                self.file.expect(Entry(handle.size()))  # only now: on a Python file it seeks, under others' reads
                self._handle, self._fetches = handle, 0
            return self._handle

    def fetch(self, start: int, size: int) -> Bytes:
        data: bytes = self.native().read_at(size, start)
        self._fetches, self._whole = self._fetches + 1, size == self.file.size
        return data

    def check(self) -> None:
        """An object that came whole in one request is of one version, and opening it has told which."""
        if self.store.holds_objects and self._handle is not None and self._whole and self._fetches == 1:
            metadata = self._handle.metadata()
            if written := metadata.get("Last-Modified") or metadata.get("timeCreated"):
                seconds = int(datetime.datetime.fromisoformat(written.decode()).timestamp())
                if seconds * SECOND == self.file.version:
                    return
        super().check()

    def close(self) -> None:
        handle, self._handle = self._handle, None
        if handle is not None:
            handle.close()


class ArrowStore(Store):
    def __init__(self, filesystem: pyarrow.fs.FileSystem) -> None:
        self.arrow = _impatient(filesystem)
        self.holds_objects = self.lists_deep = filesystem.type_name.rpartition(":")[2] in OBJECT_STORES
        self.lists_folders = filesystem.type_name != "gcs"

    def stat(self, path: str) -> Entry | None:
        if self.holds_objects and "/" not in path.strip("/"):
            return FOLDER  # asking about a bucket takes rights over it
        entry = self._entry(self.arrow.get_file_info(path))
        if entry is None or entry.is_folder or entry.size is not None:
            return entry
        with self.arrow.open_input_file(path) as handle:
            return entry._replace(size=handle.size())

    def entries(self, folder: str, deep: bool) -> Iterator[tuple[str, Entry]]:
        selector = pyarrow.fs.FileSelector(folder.rstrip("/") or folder, allow_not_found=True, recursive=deep)
        for info in self.arrow.get_file_info(selector):
            if entry := self._entry(info):
                yield relative(info.path, folder), FOLDER if info.path.endswith("/") else entry

    def reader(self, path: str, file: File) -> Reader:
        return _Reader(self, path, file)

    def _entry(self, info: pyarrow.fs.FileInfo) -> Entry | None:
        if info.type == pyarrow.fs.FileType.NotFound:
            return None
        if info.type == pyarrow.fs.FileType.Directory:
            return FOLDER
        return Entry(info.size, self.dated(info.mtime_ns or 0))


def _impatient(filesystem: pyarrow.fs.FileSystem) -> pyarrow.fs.FileSystem:
    """The same filesystem with few retries of its own. Google's client would go on for 15 minutes."""
    if type(filesystem).__name__ not in ("GcsFileSystem", "S3FileSystem"):
        return filesystem
    build, (options,) = filesystem.__reduce__()  # as it reaches a worker, which is with S3's default of 3 attempts
    if "retry_time_limit" in options:
        options["retry_time_limit"] = datetime.timedelta(seconds=CLIENT_RETRY_SECONDS)
    return build(options)
