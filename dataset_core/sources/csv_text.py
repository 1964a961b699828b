"""CSV and TSV. Arrow parses every field as text; `csv_values` then gives the columns their types."""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv

from dataset_core import limits
from dataset_core.errors import SchemaError, SourceError
from dataset_core.sources import schemas, text
from dataset_core.sources.base import Split
from dataset_core.sources.csv_values import Notation
from dataset_core.sources.streams import Opened, StreamSource

_DELIMITERS = ("\t", ",", ";", "|")
_FRACTION = re.compile(r"-?\d+[.,]\d+")
_HEADER_HINT = "Pass skip_rows= if a title is above the header, names=[...] if there is no header, or delimiter=."


class _Dialect(NamedTuple):
    delimiter: str
    quote_char: str | bool
    escape_char: str | bool


@dataclass(frozen=True, eq=False)
class CsvSource(StreamSource):
    name = "read_csv"
    suffixes = (".csv", ".txt")

    delimiter: str | None = None
    quote: str | None = '"'
    escape: str | None = None
    names: tuple[str, ...] | None = None
    skip_rows: int = 0
    notation: Notation = Notation()  # noqa: RUF009

    def records(self, opened: Opened) -> Iterator[pa.RecordBatch]:
        label, line, names, delimiter = opened.split.label, 1, self.names, ""
        for chunk in text.chunks(opened):
            while chunk and (line <= self.skip_rows or (not delimiter and not _first_line(chunk).strip())):
                chunk, line = chunk[len(_first_line(chunk)) :], line + 1
            if not chunk:
                continue
            if not delimiter:
                _check_text(first := _first_line(chunk), label, line)
                delimiter = self.delimiter or self._delimiter(first.decode(), label)
            chunk = self._close_quotes(chunk, opened, line, delimiter)
            yield (batch := self._parse(chunk, names, delimiter, label, line))
            names = tuple(batch.schema.names)
            line += int(np.count_nonzero(text.line_ends(chunk)))

    def learn(self, samples: dict[str, pa.RecordBatch]) -> pa.Schema:
        names = schemas.unify({file: batch.schema for file, batch in samples.items()}, self.columns).names
        if unknown := self.declared.keys() - set(names):
            raise SchemaError(f"schema= names {sorted(unknown)}, but the columns are {names}")
        return pa.schema(
            (name, self.declared.get(name) or self.notation.infer(name, {f: b[name] for f, b in samples.items()}))
            for name in names
        )

    def decode(self, batch: pa.RecordBatch, split: Split, row: int, schema: pa.Schema) -> pa.RecordBatch:
        if batch.schema.names != schema.names:
            schemas.unify({"the first file": _as_text(schema.names), split.label: batch.schema}, self.columns)
        columns = []
        for field in schema:
            convert = functools.partial(self.notation.convert, kind=field.type, declared=field.name in self.declared)
            try:
                columns.append(convert(batch[field.name]))
            except ValueError:
                bad = schemas.first_bad(batch[field.name], convert)
                raise SchemaError(
                    f"column {field.name!r} is {field.type}, but data row {row + bad + 1} of {split.label} holds "
                    f"{batch[field.name][bad].as_py()!r}. Pass schema={{{field.name!r}: <pyarrow type>}} with a type "
                    "that holds every value, such as pa.float64() or pa.string(), or list it in null_values=."
                ) from None
        return pa.RecordBatch.from_arrays(columns, schema=schema)

    def _delimiter(self, first_line: str, file: str) -> str:
        """The usual delimiter that the first line holds outside quotes."""
        if re.search(r"\.tsv(\.\w+)?$", file, re.IGNORECASE):
            return "\t"
        bare = re.sub(r'"[^"]*"', "", first_line)
        found = [each for each in _DELIMITERS if each in bare]
        if len(found) > 1:
            raise SourceError(f"the first line of {file} holds each of {found}. Pass the right one as delimiter=.")
        return found[0] if found and len(self.names or "..") > 1 else ","

    def _close_quotes(self, chunk: bytes, opened: Opened, line: int, delimiter: str) -> bytes:
        """Adds lines until the chunk ends outside quotes. Arrow would join rows around a stray quote in silence."""
        if self.quote is None or self.quote.encode() not in chunk:
            return chunk
        well_formed, unclosed = _quoting(delimiter, self.quote, self.escape)
        position = 0
        while (position := well_formed.match(chunk, position).end()) < len(chunk):  # type: ignore[union-attr]
            more = []
            if unclosed.fullmatch(chunk, position) and len(chunk) < limits.ROW_BYTES:
                # Each try scans the field again, so each one doubles it.
                more = opened.stream.readlines(len(chunk) - position)
            if not more:
                number = line + chunk.count(b"\n", 0, position)
                raise SourceError(
                    f"line {number} of {opened.split.label} has a quote that does not enclose a whole field: "
                    f"{chunk[position : position + 60]!r}. If the file is not cut short, pass quote=None for "
                    "quotes that are ordinary text, or escape='\\\\' for ones written as \\\"."
                )
            chunk += b"".join(more)
        return chunk

    def _first_row(self, chunk: bytes, delimiter: str) -> bytes:
        """Its first line, and more while a quoted name runs on."""
        row = _first_line(chunk)
        while (
            self.quote and len(row) < len(chunk) and not _quoting(delimiter, self.quote, self.escape)[0].fullmatch(row)
        ):
            row += _first_line(chunk[len(row) :])
        return row

    def _parse(
        self, chunk: bytes, names: tuple[str, ...] | None, delimiter: str, label: str, line: int
    ) -> pa.RecordBatch:
        """Text columns. Without `names`, the chunk starts with the header."""
        chunk = chunk if chunk.endswith(b"\n") else chunk + b"\n"
        dialect = _Dialect(delimiter, self.quote or False, self.escape or False)
        _check_text(chunk, label, line)
        try:
            header = () if names else _fields(self._first_row(chunk, delimiter), dialect)
            table = _table(chunk, dialect, names or tuple(name or f"Unnamed: {i}" for i, name in enumerate(header)))
        except pa.ArrowInvalid as error:
            raise _ragged(str(error), chunk, label, line) from None
        batch = next(iter(table.combine_chunks().to_batches()), None) or pa.RecordBatch.from_pylist([], table.schema)
        if header:
            _check_header(header, batch := batch.slice(1), label)
        return batch


def _table(data: bytes, dialect: _Dialect, columns: tuple[str, ...]) -> pa.Table:
    whole = pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=columns)
    return pyarrow.csv.read_csv(pa.BufferReader(data), whole, *_options(dialect, columns))


@functools.lru_cache(16)
def _options(dialect: _Dialect, columns: tuple[str, ...]) -> tuple[Any, Any]:
    return (
        pyarrow.csv.ParseOptions(newlines_in_values=True, **dialect._asdict()),
        pyarrow.csv.ConvertOptions(column_types=_as_text(columns), check_utf8=False),
    )


@functools.lru_cache(16)
def _fields(header: bytes, dialect: _Dialect) -> tuple[str, ...]:
    """Thousands of tiny files usually share one header, which is then parsed once."""
    positions = tuple(map(str, range(_table(header, dialect, ()).num_columns)))
    return tuple(column[0].as_py().strip() for column in _table(header, dialect, positions).columns)


def _as_text(names: Sequence[str]) -> pa.Schema:
    return pa.schema(zip(names, itertools.repeat(pa.string())))


def _first_line(chunk: bytes) -> bytes:
    return re.match(rb"[^\r\n]*\r?\n?", chunk)[0]  # type: ignore[index]


def _check_text(chunk: bytes, label: str, line: int) -> None:
    try:
        if not chunk.isascii():
            pa.array([chunk], pa.large_binary()).cast(pa.large_string())
    except pa.ArrowInvalid:
        text.as_text(pa.array(chunk.splitlines(), pa.binary()), label, line)


@functools.cache
def _quoting(delimiter: str, quote: str, escape: str | None) -> tuple[re.Pattern[bytes], re.Pattern[bytes]]:
    """Patterns for text in which each quote encloses a field or lies inside a bare one, and for an open field."""
    q, edge = re.escape(quote), rf"{re.escape(delimiter)}\r\n"
    plain = (
        rf"[^{q}{re.escape(escape)}]*+(?:{re.escape(escape)}.[^{q}{re.escape(escape)}]*+)*+" if escape else f"[^{q}]*+"
    )
    opened = rf"(?<![^{edge}]){q}{plain}(?:{q}{q}{plain})*+"
    inside = rf"(?<=[^{edge}])(?<![{edge}] ){q}"  # as in 5" disk, but not after "delimiter, space"
    well_formed = rf"{plain}(?:(?:{opened}{q}(?![^{edge}])|{inside}){plain})*+"
    return re.compile(well_formed.encode(), re.DOTALL), re.compile(opened.encode(), re.DOTALL)


def _check_header(header: tuple[str, ...], rows: pa.RecordBatch, label: str) -> None:
    names, positions = list(header), list(map(str, range(len(header))))
    numeric = any(map(_FRACTION.fullmatch, names)) or all(map(str.isdigit, names))
    # pandas leaves its index unnamed, and a delimiter at the end of each line makes an empty column.
    unnamed = any(not name and any(rows[i].to_pylist()) for i, name in enumerate(names) if i)
    if unnamed or (numeric and names != positions):
        raise SourceError(f"the first row of {label}, {names[:20]}, does not look like a header. {_HEADER_HINT}")


def _ragged(reason: str, chunk: bytes, label: str, line: int) -> SourceError:
    """Arrow counts rows of the chunk, not lines of the file, but it quotes the row."""
    found = re.search(r"(Expected \d+ columns, got \d+): (.*?)( \.\.\.)?$", reason, re.DOTALL)
    at = found and re.search(rb"(?<![^\r\n])" + re.escape(found[2].encode()) + (b"" if found[3] else rb"[\r\n]"), chunk)
    if not found or not at:
        return SourceError(f"cannot parse {label} after line {line}: {reason}. {_HEADER_HINT}")
    number = line + len(chunk[: at.start()].splitlines())
    return SourceError(
        f"line {number} of {label} is cut short or has other fields than the first row. {found[1]}: {found[2]!r}. "
        + _HEADER_HINT
    )
