"""A source's files: finding them, telling them from others, and reading them as they were found."""

import functools
import hashlib
import os
import posixpath
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.fs
from isal import isal_zlib

from dataset_core.errors import SourceError
from dataset_core.limits import MIB
from dataset_core.seeds import derive
from dataset_core.sources import probes, storage
from dataset_core.sources.addresses import Keyring
from dataset_core.sources.finding import Finder, Found
from dataset_core.sources.names import data_files
from dataset_core.sources.probes import spread
from dataset_core.sources.retries import each, insist, inspect_each, retry_transient
from dataset_core.sources.stores import handles
from dataset_core.sources.stores.base import SECOND, File, Lister, Reader, Store

__all__ = [
    "SMALL_FILE_BYTES",
    "File",
    "FileSet",
    "PathArg",
    "data_files",
    "each",
    "fingerprint",
    "inspect_each",
    "is_remote",
    "retry_transient",
    "spread",
]

SMALL_FILE_BYTES = MIB // 16  # such a file is read whole. Arrow reads as much to find any footer

PathArg = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


@dataclass(frozen=True)
class FileSet:
    """`patterns` may hold passwords and signatures. No name that it gives out does, and it takes those names back."""

    patterns: tuple[str, ...]
    filesystem: Any = None

    @classmethod
    def of(cls, paths: PathArg, filesystem: Any = None) -> "FileSet":
        listed = [paths] if isinstance(paths, str | os.PathLike) or not isinstance(paths, Iterable) else paths
        patterns = []
        for path in listed:
            if not isinstance(path, str | os.PathLike):
                raise TypeError(f"a path must be a string or a Path, got {path!r}")
            text = os.fspath(path)
            if not text:
                raise ValueError("a path must not be empty")
            # Workers have another working directory.
            local = filesystem is None and "://" not in text
            patterns.append(os.path.abspath(os.path.expanduser(text)) if local else text)
        if not patterns:
            raise ValueError("the list of paths is empty")
        return cls(tuple(patterns), storage.checked(filesystem))

    def __repr__(self) -> str:
        return f"FileSet({self.shown})"

    def __getstate__(self) -> dict[str, Any]:
        return {"patterns": self.patterns, "filesystem": self.filesystem}

    @functools.cached_property
    def _keyring(self) -> Keyring:
        return Keyring(self.patterns)

    @property
    def shown(self) -> list[str]:
        """The patterns without their secrets."""
        return self._keyring.names

    def resolve(self, file: str) -> tuple[Store, str]:
        if self.filesystem is None and "://" not in file:
            return storage.LOCAL, file
        return storage.resolve(self._keyring.address(file), self.filesystem)

    def locate(self, file: str) -> tuple[pyarrow.fs.FileSystem, str]:
        store, path = self.resolve(file)
        return store.arrow, path

    def is_local(self, file: str) -> bool:
        return self.resolve(file)[0].local

    def find(self, is_data: Callable[[str], bool]) -> list[File]:
        """The files, sorted within each pattern. In a folder, `is_data` picks them by name."""
        return [file for found in self.search(is_data) for file in found.files]

    def search(self, is_data: Callable[[str], bool]) -> list[Found]:
        """What each pattern matches, and each choice in its braces."""
        finder = Finder(self.resolve, is_data, lister())
        local = insist("list", self.shown[0], lambda: self.is_local(self.shown[0]))
        patterns = [pattern for given in self.shown for pattern in finder.patterns(given)]
        results = each(finder.find, patterns, local)
        files = [file for found in results for file in found.files]
        if repeated := [name for name, count in Counter(file.name for file in files).items() if count > 1]:
            raise SourceError(
                f"the list of paths names {repeated[0]} more than once. Remove the overlap, or use `concat` or "
                "`mix` to read a file several times."
            )
        _outwait(max(file.version for file in files))
        return results

    def unlisted(self, name: str) -> File:
        """The file as it is now, or FileNotFoundError."""
        store, path = self.resolve(name)
        return store.file(path, name)

    def reader(self, file: File) -> Reader:
        store, path = self.resolve(file.name)
        return store.reader(path, file)

    def check(self, file: File) -> None:
        """Raises if the file has changed since it was listed."""
        store, path = self.resolve(file.name)
        store.check(path, file)

    def open(self, file: File) -> pa.NativeFile:
        """Any read raises if the file has changed since it was listed. On a local disk, so does this call."""
        reader = self.reader(file)
        if reader.store.local and file.size <= SMALL_FILE_BYTES:
            self.read_into(file, memoryview(content := bytearray(file.size)))
            return pa.BufferReader(content)
        if reader.store.local:
            reader.check()
        return handles.checked(reader)

    def read_into(self, file: File, place: memoryview) -> None:
        """Fills `place` with the whole of the file."""
        store, path = self.resolve(file.name)
        store.read_whole(path, file, place)

    def identify(self, found: Sequence[File], *options: object) -> str:
        """A fingerprint of every file's name and size, and of both ends of a sample of them."""

        def ends(file: File) -> bytes:
            with self.reader(file) as reader:
                return hashlib.sha256(b"".join(reader.gather(probes.ends(file.size), in_turn=True))).digest()

        sample = self._inspect(spread([file for file in found if file.size]), ends)
        return fingerprint([file.name for file in found], [[file.size for file in found], sample, *options])

    def contents(self, found: Sequence[File], budget: int = probes.PROBED_BYTES) -> str:
        """A digest of at most `budget` bytes from all over the files, wherever they are stored."""
        chosen = spread([file for file in found if file.size], probes.PROBED_FILES)

        def checksums(file: File) -> list[int]:
            with self.reader(file) as reader:
                pieces = probes.throughout(file.size, len(chosen), budget)
                in_turn = len(chosen) > 4  # there are threads for the files already
                return list(map(isal_zlib.crc32, reader.gather(pieces, in_turn)))

        return f"{derive(self._inspect(chosen, checksums)):016x}"

    def _inspect(self, files: Sequence[File], inspect: Callable[[File], object]) -> list[object]:
        return inspect_each(files, inspect, not files or self.is_local(files[0].name))


def is_remote(source: object) -> bool:
    """Whether it reads files from a URL or a given filesystem, and so spends its time waiting."""
    paths = getattr(source, "paths", None)
    return isinstance(paths, FileSet) and (paths.filesystem is not None or "://" in paths.patterns[0])


def lister() -> Lister:
    return Lister(socket.gethostname(), time.time_ns())


def _outwait(newest: int) -> None:
    """Where dates are whole seconds, a file that was written in this one could be written again unnoticed."""
    left = newest + SECOND - time.time_ns()
    if newest % SECOND == 0 and 0 < left <= 2 * SECOND:
        time.sleep(left / SECOND)


def fingerprint(files: Sequence[str], versions: Sequence[object]) -> str:
    """Covers each file's name and version but not the folder they share, so a moved dataset still matches."""
    files = [posixpath.normpath("/" + file.lstrip("/")) for file in files]
    shared = len(posixpath.commonpath([posixpath.dirname(file) for file in files]))
    return f"{derive([file[shared:] for file in files], list(versions)):016x}"
