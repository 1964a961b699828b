"""Cutting a file that is one JSON array into its items, a chunk at a time."""

import codecs
import io
import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from dataset_core import limits
from dataset_core.errors import LimitError, SourceError
from dataset_core.sources import ranges
from dataset_core.sources.streams import Opened

_START = re.compile(rb"(?:%b)?\s*\[(?=\s*[{\]])" % codecs.BOM_UTF8)
_MARKS = bytes(byte in b'"[]{},' for byte in range(256))
_DEPTHS = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)


def is_array(stream: io.BufferedReader) -> bool:
    """Whether the content starts as an array of objects does."""
    return bool(_START.match(stream.peek()[: io.DEFAULT_BUFFER_SIZE]))


def items(opened: Opened) -> Iterator[pa.Array]:
    """The text of each item, with a line end in place of the comma or bracket after it."""
    stream, label, count = opened.stream, opened.split.label, 0
    stream.read(stream.peek().index(b"[") + 1)
    rest = b""
    while more := stream.read(max(opened.chunk_bytes, len(rest))):  # each try scans a long item again, so it doubles
        rest += more
        if len(ends := _ends(rest)):
            data = np.frombuffer(rest, np.uint8).copy()
            data[ends] = ord("\n")
            yield ranges.cut(data, np.append(0, ends + 1))
            last, rest, count = rest[ends[-1]], rest[ends[-1] + 1 :], count + len(ends)
            if last == ord("]"):
                return _expect_end(rest, opened)
            if last != ord(","):
                break
        elif len(rest) >= limits.ROW_BYTES:
            raise LimitError(f"item {count} of {label} is longer than a row may be, {limits.ROW_BYTES:,} bytes")
    raise SourceError(
        f"the array in {label} is cut short, or has a quote or a bracket too many, at item {count}: {rest[:60]!r}"
    )


def _ends(text: bytes) -> ranges.Offsets:
    """The commas between items, and the bracket after the last. `text` starts with an item."""
    if b"\\" in text:
        text = text.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    places = np.flatnonzero(np.frombuffer(text.translate(_MARKS), bool))
    marks = np.frombuffer(text, np.uint8)[places]
    outside = ~np.logical_xor.accumulate(marks == ord('"'))
    places, marks = places[outside], marks[outside]
    depths = _DEPTHS[marks].cumsum(dtype=np.int32)
    ends = places[(depths == 0) & (marks == ord(","))]
    closing = places[depths < 0][:1]
    return np.append(ends[ends < closing[0]], closing) if len(closing) else ends


def _expect_end(rest: bytes, opened: Opened) -> None:
    while not rest.strip():
        if not (rest := opened.stream.read(opened.chunk_bytes)):
            return
    raise SourceError(
        f"{opened.split.label} goes on after its array of objects: {rest.strip()[:60]!r}. If each line is an array, "
        "use read_text and parse the lines in a `map`."
    )
