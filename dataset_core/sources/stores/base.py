"""What every store offers: listing, reading a file as it was listed, and putting a whole file."""

import abc
import contextlib
import errno
import io
import uuid
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self, TypeAlias

import pyarrow as pa
import pyarrow.fs

from dataset_core.errors import SourceError
from dataset_core.seeds import derive
from dataset_core.sources.retries import each, insist

SECOND = 10**9
Bytes: TypeAlias = "bytes | memoryview | pa.Buffer"

#: By the names that pyarrow and fsspec give them. They have no folders, and no rename but a copy.
OBJECT_STORES = frozenset({"s3", "s3a", "gs", "gcs", "abfs", "abfss", "az", "oss", "oci"})


class Entry(NamedTuple):
    """What a store says of a path."""

    size: int | None = None  # None if it does not say
    version: int = 0  # a time in nanoseconds, or a `tag`; 0 if it has neither
    is_folder: bool = False
    written: int = 0  # the time, if `version` is a tag: a listing may have told only that


FOLDER = Entry(is_folder=True)


def tag(etag: str) -> int:
    """An ETag as a version. It is negative, so that it is never compared with a time."""
    return -1 - (derive(etag.removeprefix("W/").strip('"')) >> 1)


class Lister(NamedTuple):
    """Where and when a file was listed."""

    host: str
    time: int


class File(NamedTuple):
    name: str  # holds no password or signature
    size: int
    version: int = 0
    lister: Lister | None = None

    def __str__(self) -> str:
        return self.name

    def expect(self, now: Entry | None) -> None:
        """Raises unless this is what the store still has."""
        if now is None or now.is_folder:
            raise self.changed("it is gone")
        if now.size not in (None, self.size):
            raise self.changed(f"it has {now.size:,} bytes, not {self.size:,}")
        version = now.written if now.version < 0 < self.version else now.version
        if version != self.version and version * self.version > 0:
            raise self.changed(f"it has another {'modification time' if version > 0 else 'ETag'}")

    def changed(self, how: str) -> SourceError:
        return SourceError(
            f"{self.name} changed after the dataset was registered: {how}. Register it again, and write new data "
            "to new files while a job is reading."
        )


class Reader(abc.ABC):
    """An open file. What it has fetched is that of the listed file only once `check` has passed."""

    def __init__(self, store: "Store", path: str, file: File) -> None:
        self.store, self.path, self.file = store, path, file

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abc.abstractmethod
    def fetch(self, start: int, size: int) -> Bytes:
        """Unless the store is local, several threads may call it at once."""

    def read(self, start: int, size: int) -> Bytes:
        """Exactly these bytes, which must lie within the file."""
        try:
            data = self.fetch(start, size) if size else b""
            if len(data) != size:
                raise OSError(f"{len(data):,} bytes came of the {size:,} from byte {start:,}")
        except OSError:
            with contextlib.suppress(OSError):
                self.store.check(self.path, self.file)  # a change is the better explanation
            raise
        return data

    def read_into(self, start: int, place: memoryview) -> None:
        place.cast("B")[:] = memoryview(self.read(start, len(place))).cast("B")

    def gather(self, pieces: Sequence[tuple[int, int]], in_turn: bool = False) -> list[Bytes]:
        """Reads each start and size, and retries each by itself, as many requests seldom all succeed."""
        return each(
            lambda piece: insist("read", self.file, lambda: self.read(*piece)), pieces, in_turn or self.store.local
        )

    def check(self) -> None:
        self.store.check(self.path, self.file)

    def native(self) -> pa.NativeFile | None:
        """Arrow's own handle, if there is one. It is quicker for many small reads."""
        return None

    def close(self) -> None:  # noqa: B027
        """It may be read again afterwards."""


class Store(abc.ABC):
    """Methods raise OSError, whose text holds no secret, and leave retrying to the caller."""

    #: Whether a listing of all that lies below a folder costs no more requests than its pages.
    lists_deep = False
    #: Whether a listing of one level shows every subfolder.
    lists_folders = True
    #: Whether an upload appears only once it is complete, in a folder that need not exist.
    holds_objects = False
    local = False

    arrow: pyarrow.fs.FileSystem

    @abc.abstractmethod
    def stat(self, path: str) -> Entry | None:
        """None if nothing is there. A file's size is known."""

    @abc.abstractmethod
    def entries(self, folder: str, deep: bool) -> Iterable[tuple[str, Entry]]:
        """By their paths from `folder`, which need not exist. Folders that hold a listed file may be left out."""

    @abc.abstractmethod
    def reader(self, path: str, file: File) -> Reader: ...

    def dated(self, written: int) -> int:
        """Some S3 servers list milliseconds, but an object's own header has none."""
        return written - written % SECOND if self.holds_objects else written

    def file(self, path: str, name: str) -> File:
        """Whatever file is there now."""
        entry = self.stat(path)
        if entry is None or entry.size is None:
            raise FileNotFoundError(f"there is no file {name}")
        return File(name, entry.size, entry.version)

    def check(self, path: str, file: File) -> None:
        file.expect(self.stat(path))

    def read_whole(self, path: str, file: File, place: memoryview) -> None:
        with self.reader(path, file) as reader:
            reader.read_into(0, place)
            reader.check()

    def make_folder(self, path: str) -> None:
        if not self.holds_objects:  # there, it would take rights over the bucket
            with contextlib.suppress(PermissionError, NotImplementedError):  # if it matters, `put` will say so
                self.arrow.create_dir(path)

    def put(self, path: str, content: Bytes, *, replace: bool) -> None:
        """Makes the file appear whole or not at all. On Azure it is empty in between."""
        if not replace and (found := self.stat(path)) and found.size:
            return  # a block may run twice at once, and the first file may have been listed by now
        if self.holds_objects:
            return self.upload(path, content)
        draft = f"{path.rpartition('/')[0]}/.unfinished-{uuid.uuid4().hex}"
        self.upload(draft, content)
        try:
            self.publish(draft, path, replace)
        except (NotImplementedError, OSError) as error:
            lacking = isinstance(error, NotImplementedError | io.UnsupportedOperation)
            if not (lacking or getattr(error, "errno", None) in (errno.ENOTSUP, errno.ENOSYS)):
                raise
            self.upload(path, content)  # a store with no rename is one of objects
            self.delete(draft)

    def upload(self, path: str, content: Bytes) -> None:
        with self.arrow.open_output_stream(path, compression=None) as stream:
            stream.write(content)

    def publish(self, draft: str, path: str, replace: bool) -> None:
        self.arrow.move(draft, path)

    def delete(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.arrow.delete_file(path)


def relative(path: str, folder: str) -> str:
    """For listings, whose paths differ from the one asked for in their slashes. The folder itself gives ""."""
    path, folder = path.strip("/"), folder.strip("/")
    if not folder or path == folder or path.startswith(folder + "/"):
        return path[len(folder) :].lstrip("/")
    return path.rpartition("/")[2]  # some filesystems spell the folder otherwise
