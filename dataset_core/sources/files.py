"""Finding the files that a path, a folder, a glob or a list names."""

import fnmatch
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.fs
import tenacity

from dataset_core.errors import SchemaError, SourceError
from dataset_core.seeds import derive

PathArg = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
T = TypeVar("T")

_WILDCARD = re.compile(r"[*?[]")
_PERMANENT = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)


def retry_transient(call: Callable[[], T]) -> T:
    """Calls again, for about six seconds, while storage fails in a way that may pass."""
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda e: isinstance(e, OSError) and not isinstance(e, _PERMANENT)),
        wait=tenacity.wait_exponential(0.05, exp_base=3),
        stop=tenacity.stop_after_attempt(6),
        reraise=True,
    )(call)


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
        return cls(tuple(patterns), filesystem)

    def locate(self, file: str) -> tuple[pyarrow.fs.FileSystem, str]:
        if self.filesystem is not None:
            return self.filesystem, file
        if "://" in file:
            return pyarrow.fs.FileSystem.from_uri(file)  # type: ignore[no-any-return]
        return pyarrow.fs.LocalFileSystem(), file

    def is_local(self, file: str) -> bool:
        return isinstance(self.locate(file)[0], pyarrow.fs.LocalFileSystem)

    def find(self, is_data: Callable[[str], bool]) -> list[str]:
        """The files, sorted within each pattern. In a folder, `is_data` picks them by name."""
        found = []
        for pattern in self.patterns:
            try:
                found += retry_transient(lambda: sorted(self._expand(pattern, is_data)))  # noqa: B023
            except (OSError, pa.ArrowException) as error:
                raise SourceError(f"cannot list {pattern}: {error}") from error
        return found

    def _expand(self, pattern: str, is_data: Callable[[str], bool]) -> list[str]:
        wildcard = _WILDCARD.search(pattern)
        # A path such as "run[1]/a.parquet" is itself before it is a pattern.
        if wildcard is None or ("://" not in pattern and self._kind(pattern) != pyarrow.fs.FileType.NotFound):
            kind = self._kind(pattern)
            if kind == pyarrow.fs.FileType.File:
                return [pattern]
            if kind == pyarrow.fs.FileType.NotFound:
                raise SourceError(f"{pattern} does not exist. The path must be valid on every worker.")
            found = self._match(pattern.rstrip("/"), [], is_data)
            if not found:
                raise SourceError(f"the folder {pattern} holds no data files")
            return found
        cut = pattern.rfind("/", 0, wildcard.start())
        found = self._match(pattern[: max(cut, 0)], pattern[cut + 1 :].strip("/").split("/"), is_data)
        if not found:
            raise SourceError(f"no file matches {pattern}. The path must be valid on every worker.")
        return list(set(found))

    def _kind(self, file: str) -> pyarrow.fs.FileType:
        filesystem, path = self.locate(file)
        return filesystem.get_file_info(path).type

    def _match(self, folder: str, steps: list[str], is_data: Callable[[str], bool]) -> list[str]:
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
                found.append(child)
        return found


def inspect_each(files: Sequence[str], inspect: Callable[[str], T]) -> list[T]:
    """Runs `inspect` on every file, several at a time, naming the file if it fails."""

    def attempt(file: str) -> T:
        try:
            return retry_transient(lambda: inspect(file))
        except (OSError, pa.ArrowException) as error:
            raise SourceError(f"cannot read {file}: {error}") from error

    with ThreadPoolExecutor(16, "dataset-service-inspect") as pool:
        return list(pool.map(attempt, files))


def fingerprint(files: Sequence[str], versions: Sequence[object]) -> str:
    """Covers each file's name and version but not the folder they share, so a moved dataset still matches."""
    files = [posixpath.normpath(f"/{file}") for file in files]
    shared = len(posixpath.commonpath([posixpath.dirname(file) for file in files]))
    return f"{derive([file[shared:] for file in files], list(versions)):016x}"


def unify(schemas: dict[str, pa.Schema], columns: Sequence[str] | None) -> pa.Schema:
    """One schema for all files: columns may be reordered or widened, but not missing."""
    distinct: dict[pa.Schema, str] = {}
    for file, schema in schemas.items():
        distinct.setdefault(schema, file)
    fields = []
    for name in columns or dict.fromkeys(name for schema in distinct for name in schema.names):
        field, origin = None, ""
        for schema, file in distinct.items():
            if schema.names.count(name) != 1:
                problem = "is repeated in" if name in schema.names else "is not in"
                raise SchemaError(
                    f"column {name!r} {problem} {file}, which has {schema.names}. "
                    "Pass columns=[...] with names that every file has once."
                )
            both = [pa.schema([each]) for each in (field, schema.field(name)) if each is not None]
            try:
                field = pa.unify_schemas(both, promote_options="permissive").field(0)
            except pa.ArrowException:
                raise SchemaError(
                    f"column {name!r} is {both[0].types[0]} in {origin} but {both[1].types[0]} in {file}. "
                    "Rewrite one of them, or leave the column out with columns=[...]."
                ) from None
            origin = origin or file
        fields.append(field)
    return pa.schema(fields)
