"""NumPy's .npy files. Those of one column lie end to end along their first axis."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy
from numpy.typing import NDArray

from dataset_core.arrays.to_arrow import make_batch, to_arrow
from dataset_core.errors import SchemaError, SourceError
from dataset_core.seeds import derive
from dataset_core.sources import files
from dataset_core.sources.base import IndexedSource, Listing, Split
from dataset_core.sources.files import File, FileSet


class _Stored(NamedTuple):
    file: File
    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype[Any]
    offset: int


@dataclass(frozen=True, eq=False)
class NumpySource(IndexedSource):
    name = "read_numpy"

    columns: Mapping[str, FileSet]

    def files(self) -> list[str]:
        return [file.name for paths in self.columns.values() for file in _find(paths)]

    def inspect(self) -> Listing:
        found = {name: _find(paths) for name, paths in self.columns.items()}
        stored = {name: _survey(paths, found[name]) for name, paths in self.columns.items()}
        lengths = {name: sum(each.shape[0] for each in parts) for name, parts in stored.items()}
        if len(set(lengths.values())) > 1:
            raise SchemaError(f"the files of every column must hold the same number of rows, got {lengths}")
        one_row = {name: np.zeros((1, *parts[0].shape[1:]), parts[0].dtype) for name, parts in stored.items()}
        fingerprint = derive([paths.identify(found[name]) for name, paths in self.columns.items()])
        contents = derive([paths.contents(found[name]) for name, paths in self.columns.items()])
        size = sum(each.file.size - each.offset for parts in stored.values() for each in parts)
        split = Split(max(lengths.values()), locator=stored, size=size)
        return Listing(_batch(one_row).schema, [split], f"{fingerprint:016x}", contents=f"{contents:016x}")

    def take(self, rows: range | NDArray[np.int64], schema: pa.Schema, split: Split) -> pa.RecordBatch:
        return _batch({name: _rows(paths, split.locator[name], rows) for name, paths in self.columns.items()})


def _find(paths: FileSet) -> list[File]:
    return paths.find(files.data_files())


def _batch(arrays: dict[str, NDArray[Any]]) -> pa.RecordBatch:
    """The fields of a structured array are columns of their own."""
    columns = []
    for name, array in arrays.items():
        columns += [(field, array[field]) for field in array.dtype.names or ()] or [(name, array)]
    if len(dict(columns)) < len(columns):
        raise SchemaError(f"the arrays have fields of the same name: {[name for name, _ in columns]}")
    return make_batch({name: to_arrow(np.ascontiguousarray(values), name) for name, values in columns})


def _survey(paths: FileSet, found: list[File]) -> list[_Stored]:
    filled = [file for file in found if file.size] or found
    parts = files.inspect_each(filled, lambda file: _header(paths, file), paths.is_local(found[0].name))
    parts = [each for each in parts if each.shape[0]] or parts[:1]
    for first, other in itertools.pairwise(parts):
        text = first.dtype.kind == other.dtype.kind in "SU"
        if first.shape[1:] != other.shape[1:] or not (text or first.dtype == other.dtype):
            raise SchemaError(
                f"{first.file} holds {first.dtype}{list(first.shape)} but {other.file} holds "
                f"{other.dtype}{list(other.shape)}. They may differ only in the first axis; rewrite one of them."
            )
    return parts


def _header(paths: FileSet, file: File) -> _Stored:
    with paths.open(file) as handle:
        try:
            read = npy.read_array_header_1_0 if npy.read_magic(handle) == (1, 0) else npy.read_array_header_2_0
            stored = _Stored(file, *read(handle), handle.tell())
        except ValueError as error:
            raise SourceError(f"{file} is not a .npy file ({error}). If it is .npz, unzip it first.") from error
    if stored.dtype.hasobject or not stored.shape:
        raise SourceError(f"{file} holds a scalar or pickled objects, not an array of rows. Save a plain array.")
    if stored.fortran and not paths.is_local(file.name):
        raise SourceError(f"{file} is in Fortran order, whose rows cannot be fetched. Save np.ascontiguousarray of it.")
    if file.size != (size := stored.offset + math.prod(stored.shape) * stored.dtype.itemsize):
        raise SourceError(f"{file} is truncated or holds several arrays: it has {file.size:,} bytes, not {size:,}")
    return stored


def _rows(paths: FileSet, parts: list[_Stored], rows: range | NDArray[np.int64]) -> NDArray[Any]:
    starts = np.cumsum([0, *(each.shape[0] for each in parts)])
    if isinstance(rows, range):
        first, last = np.searchsorted(starts, [rows.start, rows.stop - 1], side="right") - 1
        spans = ((i, max(0, rows.start - starts[i]), rows.stop - starts[i]) for i in range(first, last + 1))
        pieces = [_fetch(paths, parts[i], range(parts[i].shape[0])[start:stop]) for i, start, stop in spans]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
    owners = np.searchsorted(starts, rows, side="right") - 1
    if (owners == owners[0]).all():
        return _fetch(paths, parts[owners[0]], rows - starts[owners[0]])
    widest = max((each.dtype for each in parts), key=lambda dtype: dtype.itemsize)
    result = np.empty((len(rows), *parts[0].shape[1:]), widest)
    for owner in np.unique(owners):
        own = np.flatnonzero(owners == owner)
        result[own] = _fetch(paths, parts[owner], rows[own] - starts[owner])
    return result


def _fetch(paths: FileSet, stored: _Stored, rows: range | NDArray[np.int64]) -> NDArray[Any]:
    """A range of a local file is a read-only view of it."""
    with paths.open(stored.file) as handle:
        if paths.is_local(stored.file.name):
            with pa.memory_map(paths.locate(stored.file.name)[1]) as file:
                content = file.read_buffer()
            mapped = np.ndarray(
                stored.shape, stored.dtype, content, stored.offset, order="F" if stored.fortran else "C"
            )
            if isinstance(rows, range):
                return mapped[rows.start : rows.stop]
            return mapped[rows] if stored.fortran else mapped.take(rows, axis=0)
        size = math.prod(stored.shape[1:]) * stored.dtype.itemsize
        wanted, places = np.unique(rows, return_inverse=True)
        runs = np.split(wanted, np.flatnonzero(np.diff(wanted) > 1) + 1)
        pieces = files.each(lambda run: handle.read_at(len(run) * size, stored.offset + run[0] * size), runs, False)
        return np.frombuffer(b"".join(pieces), stored.dtype).reshape(len(wanted), *stored.shape[1:])[places]
