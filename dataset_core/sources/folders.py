"""Whole files as rows, with labels from the names of their folders."""

import posixpath
from dataclasses import dataclass, replace
from itertools import repeat
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dataset_core.errors import SourceError
from dataset_core.limits import MIB
from dataset_core.sources import files, names, ranges
from dataset_core.sources.base import IndexedSource, Listing, Split
from dataset_core.sources.files import File, FileSet
from dataset_core.sources.finding import Found


class _Wanted(NamedTuple):
    file: File
    place: memoryview

    def __str__(self) -> str:
        return self.file.name


@dataclass(frozen=True, eq=False)
class FolderSource(IndexedSource):
    """Its one split holds the table of paths and labels."""

    name = "read_files"
    columnar = True

    paths: FileSet
    extensions: tuple[str, ...] | None
    labels: bool | tuple[str, ...]

    def files(self) -> list[str]:
        return [file.name for file in self._find().files]

    def inspect(self) -> Listing:
        found, searched = self._find()
        paths = [file.name for file in found]
        columns = {"path": pa.array(paths, pa.string())}
        labels: object = self.labels
        if self.labels:
            root = self._root(paths)
            folders = pa.array(_folders(root, paths))
            filled = sorted(folders.unique().to_pylist())
            classes = _classes(root, filled, searched) if self.labels is True else list(self.labels)
            if self.labels is True and classes[: len(filled)] != filled:  # an empty folder moves others' numbers
                labels = tuple(classes)
            columns |= {"label": _numbered(folders, classes), "label_name": folders}
        table = pa.record_batch(columns)
        sizes, versions = np.array([file.size for file in found]), np.array([file.version for file in found])
        schema = table.schema.insert(1, pa.field("bytes", pa.binary()))
        split = Split(len(found), locator=(table, sizes, versions, found[0].lister), size=int(sizes.sum()))
        # A file is one row, so rewriting it moves no other. Only those that the fingerprint opens are looked into.
        contents = self.paths.contents(files.spread([file for file in found if file.size]), MIB)
        stamps = table["label"].cast(pa.string()).to_pylist() if self.labels else ()  # a new class may move them
        listing = Listing(schema, [split], self.paths.identify(found, labels), contents=contents)
        return replace(listing, files=found, stamps=stamps, file_rows=[1] * len(found))

    def take(self, rows: range | NDArray[np.int64], schema: pa.Schema, split: Split) -> pa.RecordBatch:
        table, sizes, versions, lister = split.locator
        picked = table.take(places := np.asarray(rows))
        if "bytes" in schema.names:
            fields = picked["path"].to_pylist(), sizes[places].tolist(), versions[places].tolist()
            wanted = list(map(File, *fields, repeat(lister)))
            picked = picked.append_column("bytes", self._contents(wanted, np.append(0, sizes[places].cumsum())))
        return picked.select(schema.names)

    def _contents(self, wanted: list[File], offsets: ranges.Offsets) -> pa.Array:
        data, edges = memoryview(pa.allocate_buffer(int(offsets[-1]))), offsets.tolist()
        places = map(data.__getitem__, map(slice, edges, edges[1:]))
        files.inspect_each(list(map(_Wanted, wanted, places)), self._fill, self.paths.is_local(wanted[0].name))
        return ranges.cut(data, offsets).cast(pa.binary())

    def _fill(self, wanted: _Wanted) -> None:
        self.paths.read_into(*wanted)

    def _find(self) -> Found:
        extensions = self.extensions
        results = self.paths.search(names.any_file if extensions is None else bool)
        found = [file for each in results for file in each.files]
        if extensions and not (found := [file for file in found if file.name.lower().endswith(extensions)]):
            raise SourceError(f"no file in {self.paths.shown[0]} ends with any of {list(extensions)}")
        if self.labels:  # a note beside the class folders, such as _annotations.csv
            notes = self.paths.shown[0].rstrip("/") + "/_"
            found = [file for file in found if not _is_note(file.name, notes)] or found
        return Found(found, [folder for each in results for folder in each.folders])

    def _root(self, paths: list[str]) -> str:
        """The folder that was named, or else the deepest that holds all the class folders."""
        root = self.paths.shown[0].rstrip("/") + "/"
        if all(path.startswith(root) for path in paths):
            return root
        shared = posixpath.commonprefix(paths).rpartition("/")[0]
        flat = all(path.rpartition("/")[0] == shared for path in paths)
        return (shared.rpartition("/")[0] if flat else shared) + "/"


def _is_note(path: str, start: str) -> bool:
    return path.startswith(start) and "/" not in path[len(start) :] and path.lower().endswith(names.SIDECAR_SUFFIXES)


def _folders(root: str, paths: list[str]) -> list[str]:
    parts = [path[len(root) :].partition("/") for path in paths]
    if loose := next((folder for folder, slash, _ in parts if not slash), None):
        raise SourceError(
            f"{root}{loose} is in no class folder, so it has no label. Pass labels=False, or leave it out "
            "with extensions=[...]."
        )
    return [folder for folder, _, _ in parts]


def _classes(root: str, filled: list[str], searched: list[str]) -> list[str]:
    """A folder without files has a number too, so that the others keep theirs."""
    below = (folder[len(root) :].partition("/")[0] for folder in searched if folder.startswith(root))
    return sorted({*filled, *filter(None, below)})


def _numbered(folders: pa.Array, classes: list[str]) -> pa.Array:
    encoded, numbers = folders.dictionary_encode(), {name: number for number, name in enumerate(classes)}
    if unknown := [name for name in encoded.dictionary.to_pylist() if name not in numbers]:
        raise SourceError(f"the folder {unknown[0]!r} is not among labels=, which starts {classes[:10]}")
    return pa.array([numbers[name] for name in encoded.dictionary.to_pylist()], pa.int64()).take(encoded.indices)
