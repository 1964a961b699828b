"""Text files, a row for each line, and the cutting into lines that other text formats share."""

import codecs
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dataset_core import limits
from dataset_core.errors import LimitError
from dataset_core.sources import ranges
from dataset_core.sources.bad_records import BadRecords, failing
from dataset_core.sources.base import Split
from dataset_core.sources.streams import Opened, StreamSource


def next_line(opened: Opened) -> bytes:
    line = opened.stream.readline(limits.ROW_BYTES)
    if len(line) == limits.ROW_BYTES:
        raise LimitError(f"{opened.split.label} has a line longer than a row may be, {limits.ROW_BYTES:,} bytes")
    return line


def chunks(opened: Opened) -> Iterator[bytes]:
    """Whole lines, many at a time."""
    stream = opened.stream
    if opened.split.first_byte:
        next_line(opened)  # the split before has the line that crosses into this one
    elif stream.peek(3).startswith(codecs.BOM_UTF8):
        stream.read(3)
    while chunk := stream.read(int(max(0, min(opened.chunk_bytes, opened.stop - stream.tell())))):
        yield chunk if chunk.endswith(b"\n") else chunk + next_line(opened)


def line_ends(chunk: bytes) -> NDArray[np.bool_]:
    ends: NDArray[np.bool_] = np.frombuffer(chunk, np.uint8) == ord("\n")
    return ends


def _line_starts(chunk: bytes) -> ranges.Offsets:
    """NumPy is slow to search a mask, so it first finds the groups of eight bytes that hold any end."""
    groups = np.packbits(line_ends(chunk))
    filled = (groups != 0).nonzero()[0]
    places = np.unpackbits(groups.take(filled)).view(bool).nonzero()[0]
    return np.concatenate(([0], (filled.take(places >> 3) << 3 | places & 7) + 1))


def lines(opened: Opened) -> Iterator[pa.Array]:
    """Arrays of lines that each end in one "\\n", whichever of the three endings they had."""
    for chunk in chunks(opened):
        if b"\r" in chunk:
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        if not chunk.endswith(b"\n"):
            chunk += b"\n"
        yield ranges.cut(chunk, _line_starts(chunk))


def not_utf8(line: bytes, place: str) -> str:
    return (
        f"{place} is not UTF-8: {line[:60]!r}. Pass the file's encoding=, such as 'cp1252' or 'utf-16', or its "
        "compression=."
    )


@dataclass(frozen=True, eq=False)
class TextSource(StreamSource):
    name = "read_text"
    suffixes = (".txt", ".log", ".md", ".py")

    @property
    def cuttable(self) -> bool:
        return self.encoding == "utf-8"

    def records(self, opened: Opened) -> Iterator[pa.RecordBatch]:
        return (pa.record_batch({"line": each}) for each in lines(opened))

    def learn(self, samples: dict[str, pa.RecordBatch]) -> pa.Schema:
        return pa.schema([("text", pa.string())])

    def decode(self, batch: pa.RecordBatch, split: Split, row: int, schema: pa.Schema) -> pa.RecordBatch:
        values = pc.binary_slice(batch["line"], 0, -1)
        try:
            return pa.RecordBatch.from_arrays([values.cast(pa.string())], schema=schema)
        except pa.ArrowInvalid:
            if not (bad := failing(values, lambda some: some.cast(pa.string()))):
                raise
        raise BadRecords(bad, not_utf8(values[bad[0]].as_py(), f"line {row + bad[0] + 1} of {split.label}"))
