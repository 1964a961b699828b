"""A snapshot's folder: its manifest, and its data files.

Invariants
- A file that has its final name is whole, and a data file is named after the recipe and the block that made it.
- The manifest is written before any data file. It lists files only once all of them are there.
"""

import base64
import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from dataset_core.errors import DataServiceError, SourceError
from dataset_core.seeds import derive
from dataset_core.sources.files import File, FileSet, each, inspect_each, lister, retry_transient
from dataset_core.sources.stores.base import FOLDER
from dataset_core.sources.tree import Tree

VERSION = 1
MANIFEST = "_snapshot.json"
_OURS = re.compile(r"part-[0-9a-f]{16}(-[0-9a-f]+){4}\.(parquet|arrow|jsonl)|\.unfinished-[0-9a-f]{32}|_snapshot\.json")


class Part(NamedTuple):
    name: str
    rows: int
    size: int


@dataclass(frozen=True)
class Manifest:
    recipe: dict[str, Any]  # all that the output depends on
    schema: str  # Arrow IPC, in base 64
    parts: list[Part] | None = None  # None until the snapshot is finished

    @classmethod
    def begun(cls, recipe: dict[str, Any], schema: pa.Schema) -> "Manifest":
        return cls(recipe, base64.b64encode(schema.serialize()).decode())

    @property
    def token(self) -> str:
        return f"{derive(json.dumps(self.recipe, sort_keys=True)):016x}"

    @property
    def arrow_schema(self) -> pa.Schema:
        return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(self.schema)))

    def part_name(self, scan: int, lap: int, split: int, part: int) -> str:
        return f"part-{self.token}-{scan:03}-{lap:x}-{split:06}-{part:06}.{self.recipe['format']}"

    def to_json(self) -> bytes:
        return json.dumps({"version": VERSION, **dataclasses.asdict(self)}).encode()

    @classmethod
    def from_json(cls, text: bytes, place: str) -> "Manifest":
        try:
            fields = json.loads(text)
            if fields["version"] != VERSION:
                raise SourceError(
                    f"{place} has format version {fields['version']}, and this release reads {VERSION}; "
                    "upgrade dataset-service"
                )
            parts = None if fields["parts"] is None else [Part(*part) for part in fields["parts"]]
            return cls(fields["recipe"], fields["schema"], parts)
        except (KeyError, TypeError, ValueError) as error:
            raise SourceError(f"{place} is damaged ({error!r}). Delete its folder and save again.") from error


@dataclass(frozen=True)
class Folder:
    paths: FileSet

    @classmethod
    def of(cls, path: str | os.PathLike[str], filesystem: Any) -> "Folder":
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"a snapshot's path must be a string or a Path, got {path!r}")
        return cls(FileSet.of(path, filesystem))

    def __str__(self) -> str:
        return self.paths.shown[0].rstrip("/")

    def file(self, name: str) -> str:
        return f"{self}/{name}"

    @contextlib.contextmanager
    def errors(self, verb: str) -> Iterator[None]:
        try:
            yield
        except (OSError, pa.ArrowException) as error:
            raise DataServiceError(f"cannot {verb} the snapshot at {self}: {error}") from error

    def files(self) -> dict[str, File]:
        """Those in the folder, which need not exist, and its subfolders as files of no size."""
        listed, now = Tree(self.paths.resolve, self.file(""), deep=False)[""], lister()
        entries = dict.fromkeys(listed.folders, FOLDER) | listed.files
        return {name: File(self.file(name), entry.size or 0, entry.version, now) for name, entry in entries.items()}

    def sizes(self) -> dict[str, int]:
        found = self.files()
        unsized = [name for name, file in found.items() if not file.size and _OURS.fullmatch(name)]
        return {name: file.size for name, file in (found | self.look_up(unsized)).items()}

    def look_up(self, names: list[str]) -> dict[str, File]:
        """Those of these files that exist, for a store whose listing tells too little."""

        def one(name: str) -> File | None:
            with contextlib.suppress(FileNotFoundError):
                return self.paths.unlisted(self.file(name))
            return None

        return {name: file for name, file in zip(names, inspect_each(names, one), strict=True) if file}

    def foreign(self) -> list[str]:
        return sorted(name for name in self.files() if not _OURS.fullmatch(name))

    def open(self, name: str) -> pa.NativeFile:
        store, path = self.paths.resolve(self.file(name))
        handle = store.arrow.open_input_file(path)
        if not handle.size() and not store.local:  # on Azure, an upload begins with an empty blob
            handle.close()
            raise FileNotFoundError(f"{self.file(name)} has not been uploaded")
        return handle

    def manifest(self) -> Manifest | None:
        def read() -> bytes:
            with self.open(MANIFEST) as handle:
                return bytes(handle.read())

        try:
            return Manifest.from_json(retry_transient(read), self.file(MANIFEST))
        except FileNotFoundError:
            return None

    def put_manifest(self, manifest: Manifest) -> None:
        store, path = self.paths.resolve(str(self))
        retry_transient(lambda: store.make_folder(path))
        self.put(MANIFEST, manifest.to_json(), replace=True)

    def put(self, name: str, content: bytes | pa.Buffer, *, replace: bool) -> None:
        """Makes the file appear whole or not at all."""
        store, path = self.paths.resolve(self.file(name))
        retry_transient(lambda: store.put(path, content, replace=replace))

    def sweep(self, keep: set[str]) -> None:
        """Deletes the files that saving has made, apart from these and the manifest."""

        def delete(name: str) -> None:
            store, path = self.paths.resolve(self.file(name))
            retry_transient(lambda: store.delete(path))

        litter = sorted(filter(_OURS.fullmatch, self.files().keys() - keep - {MANIFEST}))
        each(delete, litter, self.paths.is_local(str(self)))
