"""`pack`: documents of any length into sequences of one length.

Each method cuts documents into pieces and says which sequence each piece goes to. One routine lays them out.
"""

import bisect
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dataset_core.arrays import nested, picks
from dataset_core.arrays.padding import Ints, lengths_of
from dataset_core.errors import SchemaError
from dataset_core.stages import sequences
from dataset_core.stages.base import Stage, StageRun

ADDED_COLUMNS = ("segment_ids", "positions")
OVERFLOWS = ("split", "truncate", "drop", "error")


class Pieces(NamedTuple):
    """In the order of the output."""

    starts: Ints  # among the documents' tokens, end to end
    sizes: Ints
    rows: Ints


def join(lengths: Ints, length: int) -> Pieces:
    ends = lengths.cumsum()
    edges = np.sort(np.append(ends, np.arange(0, ends[-1], length)), kind="stable")  # which merges two sorted runs
    edges = edges[np.diff(edges, prepend=-1) > 0]
    return Pieces(edges[:-1], np.diff(edges), edges[:-1] // length)


def join_whole(lengths: Ints, length: int) -> Pieces:
    """In the order given. A document that does not fit in what is left of a sequence begins the next."""
    sizes = lengths[lengths > 0]
    ends = sizes.cumsum()
    following, firsts = ends.searchsorted(ends - sizes + length, side="right").tolist(), [0]
    while firsts[-1] < len(sizes):  # each sequence begins where the last one ended
        firsts.append(following[firsts[-1]])
    return Pieces(ends - sizes, sizes, np.repeat(np.arange(len(firsts) - 1), np.diff(firsts)))


def best_fit(lengths: Ints, length: int) -> Pieces:
    """Best fit decreasing. Only a document that is longer than a sequence is cut."""
    counts = -(-lengths // length)
    within = sequences.counting_up(counts) * length
    starts = np.repeat(lengths.cumsum() - lengths, counts) + within
    sizes = np.minimum(np.repeat(lengths, counts) - within, length)
    by_size = np.argsort(-sizes, kind="stable")
    # A sequence is named after the piece that opened it, so sequences come in the order of the documents.
    openers, total = [], len(sizes)
    gaps: list[int] = []  # sorted; each is a sequence's room * total + its opener
    for piece, size in zip(by_size.tolist(), sizes[by_size].tolist(), strict=True):  # each fit depends on the last
        place = bisect.bisect_left(gaps, size * total)
        gap = (gaps.pop(place) if place < len(gaps) else length * total + piece) - size * total
        openers.append(gap % total)
        if gap >= total:
            bisect.insort(gaps, gap)
    rows = np.empty_like(sizes)
    rows[by_size] = np.unique(openers, return_inverse=True)[1]
    order = np.argsort(rows, kind="stable")
    return Pieces(starts[order], sizes[order], rows[order])


METHODS = {"join": join, "best_fit": best_fit}


@dataclass(frozen=True, eq=False)
class Pack(Stage):
    row_wise = False
    never_adds = False
    fewest_outputs = 200  # a block's last sequence is half empty on average

    length: int
    columns: tuple[str, ...] | None
    method: str
    pad: sequences.Padding
    segments: bool
    overflow: str = "split"
    keep: tuple[str, ...] = ()

    @property
    def structure(self) -> str:
        """Without `keep`, which changes no row's place."""
        rule = "" if self.overflow == "split" else f", overflow={self.overflow}"
        return f"pack({self.length}, {self.columns}, {self.method}, pad={self.pad}, segments={self.segments}{rule})"

    @property
    def label(self) -> str:
        return f"pack({self.length})"

    def expansion(self, before: pa.RecordBatch, after: pa.RecordBatch) -> float:
        lengths = lengths_of(before[after.schema.names[0]])
        return float((lengths if self.overflow == "split" else np.minimum(lengths, self.length)).mean()) / self.length

    def output_schema(self, schema: pa.Schema) -> pa.Schema:
        fields = [self.column(schema, name) for name in self._packed(schema)]
        if not fields:
            raise SchemaError(f"{self.label}: keep= names every column, which leaves none to pack")
        advice = "" if self.columns else " Name the columns to pack with columns=, or this one in keep=."
        sequences.check_arrays(self.label, fields, self.pad, advice, flat=True)
        kinds = {field.name: field.type.value_type for field in fields}
        kept = [(name, pa.list_(self.column(schema, name).type)) for name in self.keep]
        if self.segments:
            if taken := {*kinds, *self.keep} & set(ADDED_COLUMNS):
                raise SchemaError(f"{self.label} adds the column {min(taken)!r}. Rename yours, or pass segments=False.")
            kinds |= dict.fromkeys(ADDED_COLUMNS, pa.int32())
        return pa.schema([*((name, pa.list_(kind, self.length)) for name, kind in kinds.items()), *kept])

    def apply(self, batch: pa.RecordBatch, run: StageRun) -> pa.RecordBatch | None:
        schema = run.schema or self.output_schema(batch.schema)
        names = self._packed(batch.schema)
        given = self._lengths(batch, names)
        run.block.note(given)
        if self.overflow == "error" and not self._reject_long(given, names[0], run):
            return None
        lengths = self._fitted(given)
        # Part of a group is packed otherwise than all of it, so a resume after the repair would lose tokens.
        if not lengths.any() or (run.schema and not run.whole):
            return None
        method = join_whole if self.method == "join" and self.overflow != "split" else METHODS[self.method]
        starts, sizes, rows = method(lengths, self.length)
        documents = lengths.cumsum().searchsorted(starts, side="right")
        starts = starts + (given - lengths).cumsum()[documents] - (given - lengths)[documents]  # past what is left out
        ends = np.flatnonzero(np.diff(rows, append=-1)) + 1  # of each row's pieces
        firsts = np.append(0, ends[:-1])
        gaps = self.length - np.add.reduceat(sizes, firsts)
        # Padding is one more piece in each row, cut from a run of it that follows the documents.
        spans, total = np.insert(sizes, ends, gaps), len(ends) * self.length
        places: slice | Ints = slice(total)
        if method is not join:
            places = np.repeat(np.insert(starts, ends, given.sum()) - (spans.cumsum() - spans), spans)
            places += np.arange(total)
        columns = []
        for name in names:
            values = sequences.values_of(batch[name], name)
            padding = np.full(self.length, sequences.pad_of(self.pad, name), values.dtype)
            columns.append(np.concatenate([values, padding])[places])
        if self.segments:
            numbers = np.insert(sequences.counting_up(ends - firsts) + 1, ends, 0)
            segment_ids = np.repeat(numbers.astype(np.int32), spans)
            positions = sequences.counting_up(spans, np.int32)
            positions *= segment_ids != 0
            columns += [segment_ids, positions]
        arrays = [pa.FixedSizeListArray.from_arrays(pa.array(column), self.length) for column in columns]
        for kept in picks.take(batch.select(self.keep), documents).columns:
            arrays.append(nested.make_lists(pa.list_(kept.type), np.append(0, ends), kept))
        return pa.RecordBatch.from_arrays(arrays, schema=schema)

    def _packed(self, schema: pa.Schema) -> tuple[str, ...]:
        return self.columns or tuple(name for name in schema.names if name not in self.keep)

    def _fitted(self, lengths: Ints) -> Ints:
        """How many tokens of each document are packed."""
        if self.overflow == "split":
            return lengths
        return np.where(lengths > self.length, self.length if self.overflow == "truncate" else 0, lengths)

    def _reject_long(self, lengths: Ints, name: str, run: StageRun) -> bool:
        """Whether the block goes on without them."""
        advice = 'Pack longer rows, or pass overflow="truncate", "drop" or "split".'
        for row in np.flatnonzero(lengths > self.length).tolist():
            text = f"{self.label}: {run.block.where(row)} has {lengths[row]} values in {name!r}. {advice}"
            if not run.block.reject(SchemaError(text), row):
                return False
        return True

    def _lengths(self, batch: pa.RecordBatch, names: tuple[str, ...]) -> Ints:
        lengths = lengths_of(batch[names[0]])
        for name in names[1:]:
            other = lengths_of(batch[name])
            if len(odd := np.flatnonzero(other != lengths)):
                raise SchemaError(
                    f"columns that are packed together must be equally long, but a row has {lengths[odd[0]]} "
                    f"in {names[0]!r} and {other[odd[0]]} in {name!r}. Name the ones to pack with columns=."
                )
        return lengths
