"""Finding the files that a path, a folder, a glob or a list names."""

import fnmatch
import functools
import hashlib
import os
import posixpath
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa
import pyarrow.fs
import tenacity

from dataset_core.errors import SourceError
from dataset_core.seeds import derive
from dataset_core.sources import probes, storage
from dataset_core.sources.probes import spread as spread

PathArg = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
T = TypeVar("T")
Item = TypeVar("Item")

_END_BYTES = 4096
_SIDECAR_SUFFIXES = (".crc", ".csv", ".idx", ".json", ".lock", ".log", ".md", ".py", ".txt", ".yaml", ".yml")
_MARKERS = re.compile(
    r"(readme|licen[cs]e)(\.md|\.txt)?|(dataset_info|dataset_dict|state)\.json|thumbs\.db|desktop\.ini|.*_\$folder\$",
    re.IGNORECASE,
)
_WILDCARD = re.compile(r"[*?[]")
_PERMANENT = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)


def retry_transient(call: Callable[[], T]) -> T:
    """Calls again, for about six seconds, while storage fails in a way that may pass."""
    try:
        return call()  # setting up the retries costs as much as reading a small file
    except _PERMANENT:
        raise
    except OSError:
        pass
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda e: isinstance(e, OSError) and not isinstance(e, _PERMANENT)),
        wait=tenacity.wait_exponential(0.05, exp_base=3),
        stop=tenacity.stop_after_attempt(6),
        reraise=True,
    )(call)


class File(NamedTuple):
    name: str
    size: int

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class FileSet:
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

    def locate(self, file: str) -> tuple[pyarrow.fs.FileSystem, str]:
        return storage.locate(file, self.filesystem)

    def is_local(self, file: str) -> bool:
        return isinstance(self.locate(file)[0], pyarrow.fs.LocalFileSystem)

    def find(self, is_data: Callable[[str], bool]) -> list[File]:
        """The files, sorted within each pattern. In a folder, `is_data` picks them by name."""

        def expand(pattern: str) -> list[File]:
            try:
                return retry_transient(lambda: sorted(set(self._expand(pattern, is_data))))
            except (OSError, pa.ArrowException) as error:
                raise SourceError(f"cannot list {pattern}: {error}") from error

        found = [file for some in each(expand, self.patterns, self.is_local(self.patterns[0])) for file in some]
        if repeated := [name for name, count in Counter(file.name for file in found).items() if count > 1]:
            raise SourceError(
                f"the list of paths names {repeated[0]} more than once. Remove the overlap, or use `concat` or "
                "`mix` to read a file several times."
            )
        return found

    def open(self, file: File) -> pa.NativeFile:
        filesystem, path = self.locate(file.name)
        handle = filesystem.open_input_file(path)
        if handle.size() != file.size:
            handle.close()
            raise SourceError(f"{file.name} changed after the dataset was registered; register it again")
        return handle

    def read_into(self, name: str, place: memoryview) -> None:
        """Fills `place` with the whole of a file that was listed with that size."""
        filesystem, path = self.locate(name)
        if isinstance(filesystem, pyarrow.fs.LocalFileSystem):  # opening it with Arrow costs more than reading it
            descriptor = os.open(path, os.O_RDONLY)
            try:
                if os.readv(descriptor, [place, bytearray(1)]) == len(place):
                    return
            finally:
                os.close(descriptor)
        with self.open(File(name, len(place))) as handle:
            if place and handle.readinto(place) < len(place):
                raise OSError("it ended early")

    def identify(self, found: Sequence[File], *options: object) -> str:
        """A fingerprint of every file's name and size, and of both ends of a sample of them."""

        def ends(file: File) -> bytes:
            with self.open(file) as handle:
                size = min(file.size, _END_BYTES)
                return hashlib.sha256(handle.read_at(size, 0) + handle.read_at(size, file.size - size)).digest()

        sample = inspect_each(spread([file for file in found if file.size]), ends)
        return fingerprint([file.name for file in found], [[file.size for file in found], sample, *options])

    def contents(self, found: Sequence[File], budget: int = probes.PROBED_BYTES) -> str:
        """A digest of at most `budget` bytes from all over the files, wherever they are stored."""
        chosen = spread([file for file in found if file.size], probes.PROBED_FILES)

        def checksums(file: File) -> list[int]:
            with self.open(file) as handle:
                pieces = probes.throughout(file.size, len(chosen), budget)
                return [zlib.crc32(handle.read_at(size, start)) for start, size in pieces]

        return f"{derive(inspect_each(chosen, checksums, self.is_local(self.patterns[0]))):016x}"

    def _expand(self, pattern: str, is_data: Callable[[str], bool]) -> list[File]:
        wildcard = _WILDCARD.search(pattern)
        # A path such as "run[1]/a.parquet" is itself before it is a pattern.
        if wildcard is None or ("://" not in pattern and self._info(pattern).type != pyarrow.fs.FileType.NotFound):
            info = self._info(pattern)
            if info.type == pyarrow.fs.FileType.File:
                return [File(pattern, info.size)]
            if info.type == pyarrow.fs.FileType.NotFound:
                raise SourceError(f"{pattern} does not exist. The path must be valid on every worker.")
            found = self._match(pattern.rstrip("/"), [], is_data)
            if not found:
                raise SourceError(f"the folder {pattern} holds no data files")
            return found
        cut = pattern.rfind("/", 0, wildcard.start())
        found = self._match(pattern[: max(cut, 0)], pattern[cut + 1 :].strip("/").split("/"), is_data)
        if not found:
            raise SourceError(f"no file matches {pattern}. The path must be valid on every worker.")
        return found

    def _info(self, file: str) -> pyarrow.fs.FileInfo:
        filesystem, path = self.locate(file)
        return filesystem.get_file_info(path)

    def _match(self, folder: str, steps: list[str], is_data: Callable[[str], bool]) -> list[File]:
        """Files under `folder` that match the steps of a glob; with none left, all its data files."""
        filesystem, path = self.locate(folder + "/")
        entries = filesystem.get_file_info(pyarrow.fs.FileSelector(path, allow_not_found=True))
        step = steps[0] if steps else "**"
        found = self._match(folder, steps[1:], is_data) if step == "**" and len(steps) > 1 else []
        for entry in entries:
            name, child = entry.base_name, f"{folder}/{entry.base_name}"
            hidden = name.startswith((".", "_")) and "=" not in name and not step.startswith(name[0])
            if hidden or not (name == step or fnmatch.fnmatchcase(name, step)):
                continue
            if entry.type == pyarrow.fs.FileType.Directory:
                found += self._match(child, steps if step == "**" else steps[1:], is_data)
            elif len(steps) <= 1 and (step.strip("*") or is_data(name)):
                found.append(File(child, entry.size))
        return found


@functools.cache
def data_files(*own: str) -> Callable[[str], bool]:
    """Passes over what people keep beside data, apart from a format's `own` suffixes. Other names count as data."""
    others = tuple(suffix for suffix in _SIDECAR_SUFFIXES if suffix not in own)
    return lambda name: not (name.lower().endswith(others) or _MARKERS.fullmatch(name))


def each(function: Callable[[Item], T], items: Sequence[Item], local: bool) -> list[T]:
    """Threads hide the latency of remote storage. On a local disk they only contend."""
    if local or len(items) < 2:
        return list(map(function, items))
    with ThreadPoolExecutor(16, "dataset-service-storage") as pool:
        return list(pool.map(function, items))


def inspect_each(files: Sequence[Item], inspect: Callable[[Item], T], local: bool = False) -> list[T]:
    """Runs `inspect` on every file, naming the file if it fails."""

    def attempt(file: Item) -> T:
        try:
            return retry_transient(lambda: inspect(file))
        except (OSError, pa.ArrowException) as error:
            raise SourceError(f"cannot read {file}: {error}") from error

    return each(attempt, files, local)


def fingerprint(files: Sequence[str], versions: Sequence[object]) -> str:
    """Covers each file's name and version but not the folder they share, so a moved dataset still matches."""
    files = [posixpath.normpath("/" + file.lstrip("/")) for file in files]
    shared = len(posixpath.commonpath([posixpath.dirname(file) for file in files]))
    return f"{derive([file[shared:] for file in files], list(versions)):016x}"
