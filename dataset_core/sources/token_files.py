"""Where a file's tokens begin and what type they have: by its header, by Megatron's index, or as the user says."""

import codecs
import struct
from typing import Any, NamedTuple

import numpy as np

from dataset_core.errors import SourceError
from dataset_core.sources import npy, streams
from dataset_core.sources.files import File, FileSet

NANOGPT = np.dtype("<u2")
_START_BYTES = 4096

# llm.c and modded-nanogpt: 256 int32, of which the first three are these two and the number of tokens.
_LLMC_HEADER_BYTES = 1024
_LLMC_TYPES = {struct.pack("<2i", 20240520, 1): "<u2", struct.pack("<2i", 20240801, 7): "<u4"}

# Megatron: the magic and version, the type's code, and the numbers of sequences and of document borders. Then an
# int32 length for each sequence, an int64 offset for each, an int64 for each border, and perhaps a byte for each.
_INDEX_HEADER = struct.Struct("<17sBQQ")
_INDEX_MAGIC = b"MMIDIDX\0\0" + struct.pack("<Q", 1)
_INDEX_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


class Layout(NamedTuple):
    dtype: np.dtype[Any]
    offset: int = 0


def layout_of(paths: FileSet, file: File, given: np.dtype[Any] | None, index_bytes: int) -> Layout:
    """`index_bytes` is how much of an index to compare with its data."""
    if file.name.lower().endswith(tuple(streams.SUFFIXES)):
        raise SourceError(f"{file} is compressed, so its tokens cannot be read at random. Decompress it first.")
    with paths.reader(file) as reader:
        start = bytes(reader.read(0, min(file.size, _START_BYTES)))
    layout = _by_header(paths, file, start) or _by_index(paths, file, index_bytes, needed=given is None)
    if layout and given is not None and given != layout.dtype:
        raise SourceError(f"dtype={given} was given, but {file} is declared to hold {layout.dtype}. Leave dtype out.")
    assumed = layout is None and given is None
    layout = layout or Layout(NANOGPT if given is None else given)
    if (file.size - layout.offset) % layout.dtype.itemsize:
        raise SourceError(
            f"{file} has {file.size:,} bytes, which is no whole number of {layout.dtype} tokens. It is truncated, "
            "or needs another dtype=."
        )
    if assumed:
        _refuse_other_widths(file, start)
    return layout


def _refuse_other_widths(file: File, start: bytes) -> None:
    """Nothing marks a flat file's type, but other types read as uint16 look like no tokens."""
    halves = np.frombuffer(start, NANOGPT)
    if len(halves) > 1 and file.size % 4 == 0 and halves[1::2].max() < 16 <= halves[::2].max():  # ids under a million
        raise SourceError(f'{file} seems to hold tokens wider than uint16. Say which, as in dtype="uint32".')
    if len(start) == _START_BYTES and _is_text(start):
        raise SourceError(f'{file} seems to hold text. If its bytes are the tokens, pass dtype="uint8".')


def _is_text(start: bytes) -> bool:
    try:
        return "\0" not in codecs.getincrementaldecoder("utf-8")().decode(start)
    except UnicodeDecodeError:
        return False


def _by_header(paths: FileSet, file: File, start: bytes) -> Layout | None:
    if start.startswith(np.lib.format.MAGIC_PREFIX):
        stored = npy.stored_in(paths, file)
        if len(stored.shape) > 1 or stored.dtype.kind not in "iu":
            raise SourceError(
                f"{file} holds {stored.dtype}{list(stored.shape)}, not one axis of integers. Use read_numpy for it."
            )
        return Layout(stored.dtype, stored.offset)
    if start[:8] not in _LLMC_TYPES:
        return None
    dtype, count = np.dtype(_LLMC_TYPES[start[:8]]), int.from_bytes(start[8:12], "little")
    if file.size != (size := _LLMC_HEADER_BYTES + count * dtype.itemsize):
        raise SourceError(
            f"the header of {file} counts {count:,} {dtype} tokens, for which it would have {size:,} bytes, "
            f"not {file.size:,}. Copy or write it again."
        )
    return Layout(dtype, _LLMC_HEADER_BYTES)


def _by_index(paths: FileSet, file: File, most_bytes: int, *, needed: bool) -> Layout | None:
    if not file.name.endswith(".bin"):
        return None
    try:
        index = paths.unlisted(file.name.removesuffix(".bin") + ".idx")
    except FileNotFoundError:
        return None
    except PermissionError as error:  # which is also how some stores say that it does not exist
        if needed:
            raise SourceError(f"cannot tell whether {file} has an index ({error}). Pass dtype=.") from error
        return None
    mend = "Copy or write both again."
    with paths.reader(index) as reader:
        header = bytes(reader.read(0, min(index.size, _INDEX_HEADER.size)))
        if len(header) < _INDEX_HEADER.size or not header.startswith(_INDEX_MAGIC):
            raise SourceError(
                f"{index} is not version 1 of Megatron's index: it starts with {header[: len(_INDEX_MAGIC)]!r}. "
                f"If {file} holds nothing but tokens, move the index away and pass dtype=."
            )
        _, code, count, borders = _INDEX_HEADER.unpack(header)
        if code not in _INDEX_TYPES:
            raise SourceError(f"{index} has the type code {code}, and those of tokens are {list(_INDEX_TYPES)}")
        if index.size - (size := len(header) + 12 * count + 8 * borders) not in (0, count):
            raise SourceError(f"{index} has {index.size:,} bytes, but its {count:,} sequences need {size:,}. {mend}")
        first = max(0, count - max(1, most_bytes // 12))
        lengths = np.frombuffer(reader.read(len(header) + 4 * first, 4 * (count - first)), "<i4")
        starts = np.frombuffer(reader.read(len(header) + 4 * count + 8 * first, 8 * (count - first)), "<i8")
    dtype = np.dtype(_INDEX_TYPES[code])
    ends = np.append(starts[0] if first else 0, starts + lengths.astype(np.int64) * dtype.itemsize)
    if len(wrong := np.flatnonzero(starts != ends[:-1])):
        at = int(wrong[0])
        raise SourceError(
            f"{index} puts sequence {first + at:,} at byte {starts[at]:,} of {file}, but those before it end at "
            f"byte {ends[at]:,}. {mend}"
        )
    if ends[-1] != file.size:
        raise SourceError(f"{index} describes {ends[-1]:,} bytes of {dtype}, but {file} has {file.size:,}. {mend}")
    return Layout(dtype)
