"""pyarrow's own filesystems: the local disk, S3, GCS, Azure, HDFS, and any that a user has written."""

import datetime
import os
import socket
import stat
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
                self._handle, self._fetches = self.store.arrow.open_input_file(self.path), 0
            self.file.expect(Entry(self._handle.size()))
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
        written = info.mtime_ns or 0
        # Some S3 servers list milliseconds, but an object's own header has none.
        return Entry(info.size, written - written % SECOND if self.holds_objects else written)


def _impatient(filesystem: pyarrow.fs.FileSystem) -> pyarrow.fs.FileSystem:
    """The same filesystem with few retries of its own. Google's client would go on for 15 minutes."""
    if type(filesystem).__name__ not in ("GcsFileSystem", "S3FileSystem"):
        return filesystem
    build, (options,) = filesystem.__reduce__()  # as it reaches a worker, which is with S3's default of 3 attempts
    if "retry_time_limit" in options:
        options["retry_time_limit"] = datetime.timedelta(seconds=CLIENT_RETRY_SECONDS)
    return build(options)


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
            listing = os.scandir(folder)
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
        try:
            self.expect(file, os.stat(path))
        except FileNotFoundError:
            file.expect(None)

    @staticmethod
    def expect(file: File, now: os.stat_result) -> None:
        """Each worker may have its own copy, with its own date. One that is older than the listing has not changed."""
        if now.st_size != file.size or now.st_mtime_ns != file.version:
            lister = file.lister
            copy = lister and now.st_ctime_ns < lister.time and lister.host != socket.gethostname()
            file.expect(Entry(now.st_size, 0 if copy else now.st_mtime_ns))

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
