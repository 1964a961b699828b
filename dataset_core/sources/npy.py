"""NumPy's .npy files. Those of one column lie end to end along their first axis."""

import io
import itertools
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy
from numpy.typing import NDArray

from dataset_core.arrays.to_arrow import make_batch, to_arrow
from dataset_core.errors import SchemaError, SourceError
from dataset_core.limits import MIB
from dataset_core.seeds import derive
from dataset_core.sources import files
from dataset_core.sources.base import IndexedSource, Listing, Split
from dataset_core.sources.files import File, FileSet
from dataset_core.sources.stacks import Stack, Stored

HEADER_BYTES = MIB


@dataclass(frozen=True, eq=False)
class NumpySource(IndexedSource):
    name = "read_numpy"

    columns: Mapping[str, FileSet]

    def files(self) -> list[str]:
        return [file.name for groups in self._search().values() for group in groups for file in group]

    def inspect(self) -> Listing:
        found, stored = self._arrange(self._search())
        lengths = {name: sum(each.shape[0] for each in parts) for name, parts in stored.items()}
        if len(set(lengths.values())) > 1:
            raise SchemaError(f"the files of every column must hold the same number of rows, got {lengths}")
        one_row = {name: np.zeros((1, *parts[0].shape[1:]), parts[0].dtype) for name, parts in stored.items()}
        fingerprint = derive([paths.identify(found[name]) for name, paths in self.columns.items()])
        contents = derive([paths.contents(found[name]) for name, paths in self.columns.items()])
        size = sum(each.file.size - each.offset for parts in stored.values() for each in parts)
        split = Split(max(lengths.values()), locator={name: Stack(parts) for name, parts in stored.items()}, size=size)
        listing = Listing(_batch(one_row).schema, [split], f"{fingerprint:016x}", contents=f"{contents:016x}")
        first, *others = stored.values()  # a row is counted in the first column's files
        stamps = [str([each.file.size for each in paired]) for paired in zip(first, *others, strict=False)]
        if any([each.shape[0] for each in parts] != [each.shape[0] for each in first] for parts in others):
            stamps = [listing.fingerprint] * len(first)  # an added file could pair the rows otherwise
        rows = [each.shape[0] for each in first]
        own = [each.file for each in first]
        rest = sorted({file.name for each in found.values() for file in each} - {file.name for file in own})
        return replace(listing, files=own, stamps=stamps, file_rows=rows, other_files=rest)

    def take(self, rows: range | NDArray[np.int64], schema: pa.Schema, split: Split) -> pa.RecordBatch:
        return _batch({name: split.locator[name].take(paths, rows) for name, paths in self.columns.items()})

    def _search(self) -> dict[str, list[list[File]]]:
        """For each column, the files of each of its patterns."""
        is_data = files.data_files(".npy")
        return {name: [found.files for found in paths.search(is_data)] for name, paths in self.columns.items()}

    def _arrange(self, groups: dict[str, list[list[File]]]) -> tuple[dict[str, list[File]], dict[str, list[Stored]]]:
        """Each column's files, and those of them that have rows, in the order that pairs the columns' rows.

        That is by the numbers in their names. Where the order of the names pairs them no differently it stands, as
        for every other format, and since checkpoints depend on it.
        """
        named = {name: list(itertools.chain(*each)) for name, each in groups.items()}
        numbered = {name: list(itertools.chain(*map(_by_number, each))) for name, each in groups.items()}
        stored = {name: _survey(paths, named[name]) for name, paths in self.columns.items()}
        moved, moves = {}, set()
        for name, parts in stored.items():
            by_file = {each.file: each for each in parts}
            moved[name] = [by_file[file] for file in numbered[name] if file in by_file]
            ends = itertools.accumulate(each.shape[0] for each in moved[name])
            end_of = {each.file: end for each, end in zip(moved[name], ends, strict=True)}
            moves.add(tuple(end_of[each.file] for each in parts) if moved[name] != parts else ())
        return (named, stored) if len(moves) == 1 else (numbered, moved)


def _by_number(found: list[File]) -> list[File]:
    """x-2 before x-10. Names of one length are padded, perhaps in hexadecimal, and so are in order already."""
    if len({len(file.name) for file in found}) == 1:
        return found
    return sorted(found, key=lambda file: re.sub(r"[0-9]+", lambda digits: digits[0].zfill(40), file.name))


def _batch(arrays: dict[str, NDArray[Any]]) -> pa.RecordBatch:
    """The fields of a structured array are columns of their own."""
    columns = []
    for name, array in arrays.items():
        columns += [(field, array[field]) for field in array.dtype.names or ()] or [(name, array)]
    if len(dict(columns)) < len(columns):
        raise SchemaError(f"the arrays have fields of the same name: {[name for name, _ in columns]}")
    return make_batch({name: to_arrow(np.ascontiguousarray(values), name) for name, values in columns})


def _survey(paths: FileSet, found: list[File]) -> list[Stored]:
    filled = [file for file in found if file.size] or found
    parts = files.inspect_each(filled, lambda file: stored_in(paths, file), paths.is_local(found[0].name))
    parts = [each for each in parts if each.shape[0]] or parts[:1]
    for first, other in itertools.pairwise(parts):
        text = first.dtype.kind == other.dtype.kind in "SU"
        if first.shape[1:] != other.shape[1:] or not (text or first.dtype == other.dtype):
            raise SchemaError(
                f"{first.file} holds {first.dtype}{list(first.shape)} but {other.file} holds "
                f"{other.dtype}{list(other.shape)}. They may differ only in the first axis; rewrite one of them."
            )
    return parts


def stored_in(paths: FileSet, file: File) -> Stored:
    with paths.open(file) as handle:
        try:
            stored = Stored(file, *_read_header(handle), handle.tell())
        except ValueError as error:
            raise SourceError(f"{file} is not a .npy file ({error}). If it is .npz, unzip it first.") from error
    if stored.dtype.hasobject or not stored.shape:
        raise SourceError(f"{file} holds a scalar or pickled objects, not an array of rows. Save a plain array.")
    if stored.fortran and not paths.is_local(file.name):
        raise SourceError(f"{file} is in Fortran order, whose rows cannot be fetched. Save np.ascontiguousarray of it.")
    if file.size != (size := stored.offset + math.prod(stored.shape) * stored.dtype.itemsize):
        raise SourceError(f"{file} is truncated or holds several arrays: it has {file.size:,} bytes, not {size:,}")
    return stored


def _read_header(handle: pa.NativeFile) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """NumPy has no public reader for version 3, which is version 2 in UTF-8. Escaping its names makes it version 2."""
    version = npy.read_magic(handle)
    if version not in ((1, 0), (2, 0), (3, 0)):
        raise ValueError(f"its format version is {version[0]}.{version[1]}, and only 1 to 3 are known")
    size = int.from_bytes(handle.read(2 if version == (1, 0) else 4), "little")
    if size > HEADER_BYTES:
        raise ValueError(f"its header has {size:,} bytes")
    header = handle.read(size)
    if len(header) < size:
        raise ValueError("it is truncated in its header")
    if version == (3, 0):
        header = header.decode().encode("ascii", "backslashreplace")
    return npy.read_array_header_2_0(io.BytesIO(len(header).to_bytes(4, "little") + header), len(header))
