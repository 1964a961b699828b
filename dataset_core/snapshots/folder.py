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
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.fs

from dataset_core.errors import DataServiceError, SourceError
from dataset_core.seeds import derive
from dataset_core.sources.files import FileSet, retry_transient

VERSION = 1
MANIFEST = "_snapshot.json"
_OURS = re.compile(r"part-[0-9a-f]{16}(-[0-9a-f]+){4}\.(parquet|arrow)|\.unfinished-[0-9a-f]{32}|_snapshot\.json")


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
        return self.paths.patterns[0].rstrip("/")

    def file(self, name: str) -> str:
        return f"{self}/{name}"

    @contextlib.contextmanager
    def errors(self, verb: str) -> Iterator[None]:
        try:
            yield
        except (OSError, pa.ArrowException) as error:
            raise DataServiceError(f"cannot {verb} the snapshot at {self}: {error}") from error

    def sizes(self) -> dict[str, int]:
        """Of all that is in the folder, which need not exist."""
        filesystem, path = self.paths.locate(self.file(""))
        selector = pyarrow.fs.FileSelector(path, allow_not_found=True)
        return {info.base_name: info.size for info in retry_transient(lambda: filesystem.get_file_info(selector))}

    def foreign(self) -> list[str]:
        return sorted(name for name in self.sizes() if not _OURS.fullmatch(name))

    def open(self, name: str) -> pa.NativeFile:
        filesystem, path = self.paths.locate(self.file(name))
        return filesystem.open_input_file(path)

    def manifest(self) -> Manifest | None:
        def read() -> Manifest:
            with self.open(MANIFEST) as handle:
                return Manifest.from_json(handle.read(), self.file(MANIFEST))

        try:
            return retry_transient(read)
        except FileNotFoundError:
            return None

    def put_manifest(self, manifest: Manifest) -> None:
        filesystem, path = self.paths.locate(str(self))
        filesystem.create_dir(path)
        self.put(MANIFEST, manifest.to_json(), replace=True)

    def put(self, name: str, content: bytes | pa.Buffer, *, replace: bool) -> None:
        """Makes the file appear whole or not at all."""
        filesystem, path = self.paths.locate(self.file(name))

        def upload() -> None:  # an object exists only once its upload is complete
            with filesystem.open_output_stream(path, compression=None) as stream:
                stream.write(content)

        if filesystem.type_name in ("s3", "gcs"):
            return retry_transient(upload)
        final, path = path, self.paths.locate(self.file(f".unfinished-{uuid.uuid4().hex}"))[1]
        retry_transient(upload)
        if isinstance(filesystem, pyarrow.fs.LocalFileSystem):
            with open(path, "rb") as written:
                os.fsync(written.fileno())  # or a power cut could leave the name without the content
            # A block may run twice at once. A link, where the disk has them, lets the first one stand.
            if not replace and _link(path, final):
                return os.unlink(path)
        filesystem.move(path, final)

    def sweep(self, keep: set[str]) -> None:
        """Deletes the files that saving has made, apart from these and the manifest."""
        for name in filter(_OURS.fullmatch, self.sizes().keys() - keep - {MANIFEST}):
            filesystem, path = self.paths.locate(self.file(name))
            with contextlib.suppress(FileNotFoundError):
                filesystem.delete_file(path)


def _link(path: str, final: str) -> bool:
    try:
        os.link(path, final)
    except OSError as error:
        return isinstance(error, FileExistsError)
    return True
