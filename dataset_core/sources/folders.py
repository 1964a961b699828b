"""Whole files as rows, with labels from the names of their folders."""

import posixpath
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dataset_core.errors import SourceError
from dataset_core.limits import MIB
from dataset_core.sources import files, ranges
from dataset_core.sources.base import IndexedSource, Listing, Split
from dataset_core.sources.files import File, FileSet


class _Wanted(NamedTuple):
    name: str
    place: memoryview

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False)
class FolderSource(IndexedSource):
    """Its one split holds the table of paths and labels."""

    name = "read_files"
    block_rows = range(1, 1024)

    paths: FileSet
    extensions: tuple[str, ...] | None
    labels: bool | tuple[str, ...]

    def files(self) -> list[str]:
        return [file.name for file in self._find()]

    def inspect(self) -> Listing:
        found = self._find()
        names = [file.name for file in found]
        columns = {"path": pa.array(names, pa.string())}
        if self.labels:
            folders = pa.array(self._folders(names))
            classes = sorted(folders.unique().to_pylist()) if self.labels is True else list(self.labels)
            columns |= {"label": _numbered(folders, classes), "label_name": folders}
        table = pa.record_batch(columns)
        sizes = np.array([file.size for file in found])
        schema = table.schema.insert(1, pa.field("bytes", pa.binary()))
        split = Split(len(found), locator=(table, sizes), size=int(sizes.sum()))
        # A file is one row, so rewriting it moves no other. Only those that the fingerprint opens are looked into.
        contents = self.paths.contents(files.spread([file for file in found if file.size]), MIB)
        return Listing(schema, [split], self.paths.identify(found, self.labels), contents=contents)

    def take(self, rows: range | NDArray[np.int64], schema: pa.Schema, split: Split) -> pa.RecordBatch:
        table, sizes = split.locator
        picked = table.take(np.asarray(rows))
        offsets = np.append(0, sizes[rows].cumsum())
        data, edges = memoryview(pa.allocate_buffer(int(offsets[-1]))), offsets.tolist()
        wanted = list(map(_Wanted, picked["path"].to_pylist(), map(data.__getitem__, map(slice, edges, edges[1:]))))
        files.inspect_each(wanted, self._fill, self.paths.is_local(wanted[0].name))
        return picked.add_column(1, "bytes", ranges.cut(data, offsets).cast(pa.binary()))

    def _fill(self, wanted: _Wanted) -> None:
        self.paths.read_into(*wanted)

    def _find(self) -> list[File]:
        if self.extensions is None:
            return self.paths.find(files.data_files(".csv", ".json", ".log", ".md", ".py", ".txt", ".yaml", ".yml"))
        found = [file for file in self.paths.find(bool) if file.name.lower().endswith(self.extensions)]
        if not found:
            raise SourceError(f"no file in {self.paths.patterns[0]} ends with any of {list(self.extensions)}")
        return found

    def _folders(self, names: list[str]) -> list[str]:
        """Each file's top folder below the one that was named, or else below the deepest that holds them all."""
        root = self.paths.patterns[0].rstrip("/") + "/"
        if not all(name.startswith(root) for name in names):
            shared = posixpath.commonprefix(names).rpartition("/")[0]
            flat = all(name.rpartition("/")[0] == shared for name in names)
            root = (shared.rpartition("/")[0] if flat else shared) + "/"
        parts = [name[len(root) :].partition("/") for name in names]
        if loose := next((folder for folder, slash, _ in parts if not slash), None):
            raise SourceError(
                f"{root}{loose} is in no class folder, so it has no label. Pass labels=False, or leave it out "
                "with extensions=[...]."
            )
        return [folder for folder, _, _ in parts]


def _numbered(folders: pa.Array, classes: list[str]) -> pa.Array:
    encoded, numbers = folders.dictionary_encode(), {name: number for number, name in enumerate(classes)}
    if unknown := [name for name in encoded.dictionary.to_pylist() if name not in numbers]:
        raise SourceError(f"the folder {unknown[0]!r} is not among labels=, which starts {classes[:10]}")
    return pa.array([numbers[name] for name in encoded.dictionary.to_pylist()], pa.int64()).take(encoded.indices)
