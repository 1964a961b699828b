"""CSV and TSV. Arrow parses every field as text; `csv_values` then gives the columns their types."""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from dataset_core import limits
from dataset_core.errors import SchemaError, SourceError
from dataset_core.sources import csv_header, schemas, text
from dataset_core.sources.bad_records import BadRecords, failing
from dataset_core.sources.base import Split
from dataset_core.sources.csv_values import Notation
from dataset_core.sources.streams import Opened, StreamSource

_DELIMITERS = ("\t", ",", ";", "|")
_PROBLEM = "\0problem"  # a last column, in a batch with rows that do not parse, which says why
_NOT_TEXT = "\0\ufffd\0"  # stands for bytes that are not UTF-8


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
    header: bool = False  # the first row is one, whatever it looks like
    skip_spaces: bool = False
    empty_rows: str | None = None  # "skip" or "keep"; None keeps them, unless one ends a file

    def options(self) -> dict[str, object]:
        unchanged = ["header", *["skip_spaces"] * (not self.skip_spaces), *["empty_rows"] * (self.empty_rows != "skip")]
        return {name: value for name, value in super().options().items() if name not in unchanged}

    def records(self, opened: Opened) -> Iterator[pa.RecordBatch]:
        label, line, names, delimiter = opened.split.label, 1, self.names, ""
        for chunk in text.chunks(opened):
            while chunk and (line <= self.skip_rows or (not delimiter and not _first_line(chunk).strip())):
                chunk, line = chunk[len(_first_line(chunk)) :], line + 1
            if not chunk:
                continue
            if not delimiter:
                first = _first_line(chunk)
                if not self.names and not _is_text(first):
                    raise SourceError(text.not_utf8(first, f"line {line} of {label}"))
                delimiter = self.delimiter or self._delimiter(first.decode(errors="replace"), label)
            chunk = self._close_quotes(chunk, opened, line, delimiter)
            batch = self._parse(chunk, names, delimiter, label, line)
            if not self.empty_rows and not opened.stream.peek(1) and _ends_in_empty_row(chunk, delimiter):
                raise SourceError(
                    f"{label} ends in a row of nothing but {delimiter!r}, as spreadsheets leave below the data. Pass "
                    'empty_rows="skip" to leave out such rows, or empty_rows="keep" to read them as empty values.'
                )
            yield _without_empty_rows(batch) if self.empty_rows == "skip" else batch
            names = tuple(name for name in batch.schema.names if name != _PROBLEM)
            line += int(np.count_nonzero(text.line_ends(chunk)))

    def learn(self, samples: dict[str, pa.RecordBatch]) -> pa.Schema:
        samples = {file: _parsed_rows(batch) for file, batch in samples.items()}
        for file, batch in samples.items():
            if not (self.names or self.header):
                csv_header.check_header(batch, file)
            if not (self.names or self.delimiter):
                csv_header.check_delimiter(batch, file)
        names = schemas.unify({file: batch.schema for file, batch in samples.items()}, self.columns).names
        if unknown := self.declared.keys() - set(names):
            raise SchemaError(f"schema= names {sorted(unknown)}, but the columns are {names}")
        schema = pa.schema(
            (name, self.declared.get(name) or self.notation.infer(name, {f: b[name] for f, b in samples.items()}))
            for name in names
        )
        texts = [field.name for field in schema if field.type == pa.string() and field.name not in self.declared]
        for (file, batch), name in itertools.product(samples.items(), texts):
            csv_header.check_text_column(batch, name, file)
        return schema

    def decode(self, batch: pa.RecordBatch, split: Split, row: int, schema: pa.Schema) -> pa.RecordBatch:
        if batch.schema.names != schema.names:
            if _PROBLEM in batch.schema.names and (bad := np.flatnonzero(batch[_PROBLEM].is_valid()).tolist()):
                raise BadRecords(bad, batch[_PROBLEM][bad[0]].as_py())
            batch = schemas.with_index(_parsed_rows(batch), _as_text(schema.names))
            schemas.unify({"the first file": _as_text(schema.names), split.label: batch.schema}, self.columns)
        columns = []
        for field in schema:
            convert = functools.partial(self.notation.convert, kind=field.type, declared=field.name in self.declared)
            try:
                columns.append(convert(batch[field.name]))
            except ValueError:
                raise self._misfit(batch[field.name], field, convert, row, split.label) from None
        return pa.RecordBatch.from_arrays(columns, schema=schema)

    def _misfit(self, values: pa.Array, field: pa.Field, convert: Any, row: int, label: str) -> Exception:
        """Only a declared type makes a row bad. A learned one is at fault itself, so no row is skipped for it."""
        bad = failing(values, convert) if field.name in self.declared else [schemas.first_bad(values, convert)]
        wider = pa.string()
        if pa.types.is_integer(field.type) and not failing(values, self._as_floats):
            wider = pa.float64()
        message = (
            f"column {field.name!r} is {field.type}, but data row {row + bad[0] + 1} of {label} holds "
            f"{values[bad[0]].as_py()[:100]!r}. Pass {schemas.advice({**self.declared, field.name: wider})}, or list "
            "the value in null_values= if it stands for a missing one."
        )
        return BadRecords(bad, message, SchemaError) if field.name in self.declared else SchemaError(message)

    def _as_floats(self, values: pa.Array) -> pa.Array:
        return self.notation.convert(values, pa.float64(), declared=False)

    def _delimiter(self, first_line: str, file: str) -> str:
        """The usual delimiter that the first line holds outside quotes."""
        bare = re.sub(r'"[^"]*"', "", first_line)
        found = [each for each in _DELIMITERS if each in bare]
        if re.search(r"\.tsv(\.\w+)?$", file, re.IGNORECASE):
            if found and "\t" not in found and len(self.names or "..") > 1:
                raise SourceError(
                    f"the first line of {file} holds {found[0]!r} and no tab: {first_line[:60]!r}. Pass "
                    f"delimiter={found[0]!r}, or delimiter='\\t' if it has one column, or skip_rows= for a title."
                )
            return "\t"
        if len(found) > 1:
            raise SourceError(f"the first line of {file} holds each of {found}. Pass the right one as delimiter=.")
        return found[0] if found and len(self.names or "..") > 1 else ","

    def _without_spaces(self, chunk: bytes, delimiter: str) -> bytes:
        return _spaces(delimiter, self.quote, self.escape).sub(rb"\1", chunk) if self.skip_spaces else chunk

    def _close_quotes(self, chunk: bytes, opened: Opened, line: int, delimiter: str) -> bytes:
        """Adds lines until the chunk ends outside quotes. Arrow would join rows around a stray quote in silence."""
        chunk = self._without_spaces(chunk, delimiter)
        if self.quote is None or self.quote.encode() not in chunk:
            return chunk
        well_formed, unclosed = _quoting(delimiter, self.quote, self.escape)
        position = tries = 0
        while (position := well_formed.match(chunk, position).end()) < len(chunk):  # type: ignore[union-attr]
            more = []
            if unclosed.fullmatch(chunk, position) and len(chunk) < limits.ROW_BYTES:
                # Each try scans the field again, so each one doubles it.
                # Where that keeps ending in the next row's field, single lines get out of step with the rows.
                more, tries = opened.stream.readlines(len(chunk) - position if tries < 256 else 1), tries + 1
            if not more:
                number = line + chunk.count(b"\n", 0, position)
                if chunk[:position].endswith(b" ") and chunk[:position].rstrip(b" ").endswith(delimiter.encode()):
                    raise SourceError(
                        f"line {number} of {opened.split.label} has a space between a delimiter and a quote: "
                        f"{chunk[position : position + 60]!r}. Pass skip_spaces=True if the quotes enclose a field, "
                        "or quote=None if they are ordinary text."
                    )
                raise SourceError(
                    f"line {number} of {opened.split.label} has a quote that does not enclose a whole field: "
                    f"{chunk[position : position + 60]!r}. If the file is not cut short, pass quote=None for "
                    "quotes that are ordinary text, or escape='\\\\' for ones written as \\\"."
                )
            chunk = self._without_spaces(chunk + b"".join(more), delimiter)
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
        try:
            header = () if names else _fields(self._first_row(chunk, delimiter), dialect)
            columns = names or tuple(name or f"Unnamed: {i}" for i, name in enumerate(header))
            try:
                table = _table(chunk, dialect, columns) if _is_text(chunk) else None
            except pa.ArrowInvalid:
                table = None
            table = _with_problems(chunk, dialect, columns, label, line) if table is None else table
        except pa.ArrowInvalid as error:
            raise SourceError(f"cannot parse {label} after line {line}: {error}. {csv_header.HINT}") from None
        batch = next(iter(table.combine_chunks().to_batches()), None) or pa.RecordBatch.from_pylist([], table.schema)
        if header and not self.header:
            csv_header.check_names(header, batch.slice(1), label)
        return batch.slice(1) if header else batch


def _table(data: bytes, dialect: _Dialect, columns: tuple[str, ...], on_ragged: Any = None) -> pa.Table:
    whole = pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=columns)
    parse, convert = _options(dialect, columns)
    if on_ragged:
        parse = pyarrow.csv.ParseOptions(newlines_in_values=True, invalid_row_handler=on_ragged, **dialect._asdict())
    return pyarrow.csv.read_csv(pa.BufferReader(data), whole, parse, convert)


def _with_problems(chunk: bytes, dialect: _Dialect, columns: tuple[str, ...], label: str, line: int) -> pa.Table:
    """Rows of another width, and those that are not UTF-8, keep their places, and a last column says what is wrong."""
    marked = re.sub("[\udc80-\udcff]+", _NOT_TEXT, chunk.decode(errors="surrogateescape")).encode()
    ragged: list[Any] = []

    def note(row: Any) -> str:
        ragged.append(row)
        return "skip"

    table = _table(marked, dialect, columns, note)
    missing = np.zeros(len(table) + len(ragged), bool)
    missing[[row.number - 1 for row in ragged]] = True
    table = table.take(pa.array((~missing).cumsum() - 1, mask=missing))
    problems, at = np.full(len(table), None, object), 0
    undecoded = functools.reduce(pc.or_, (pc.match_substring(each, _NOT_TEXT) for each in table.columns))
    if len(rows := np.flatnonzero(undecoded.fill_null(False))):
        number, first = next((i, each) for i, each in enumerate(chunk.splitlines(), line) if not _is_text(each))
        problems[rows] = text.not_utf8(first, f"line {number} of {label}")
    for row in ragged:  # Arrow counts rows of the chunk, not lines of the file, but it quotes the row
        start = _line_start(marked, row.text.encode(), at)
        line, at = line + len(marked[at:start].splitlines()), start
        problems[row.number - 1] = (
            f"line {line} of {label} is cut short or has other fields than the first row. Expected "
            f"{row.expected_columns} columns, got {row.actual_columns}: {row.text[:100]!r}. {csv_header.HINT}"
        )
    blank = [row.number - 1 for row in ragged if not row.text.strip()]
    return table.append_column(_PROBLEM, pa.array(problems, pa.string())).take(np.delete(np.arange(len(table)), blank))


def _line_start(chunk: bytes, row: bytes, start: int) -> int:
    at = chunk.find(row, start)
    while at >= 0 and not (chunk[at - 1 : at] in b"\r\n" and chunk[at + len(row) : at + len(row) + 1] in b"\r\n"):
        at = chunk.find(row, at + 1)
    return max(at, start)


def _ends_in_empty_row(chunk: bytes, delimiter: str) -> bool:
    rows = chunk.rstrip(b"\r\n")
    before = rows.rstrip(delimiter.encode())
    return len(before) < len(rows) and before[-1:] in b"\r\n"


def _without_empty_rows(batch: pa.RecordBatch) -> pa.RecordBatch:
    """One that does not parse has nulls, and stays."""
    filled = (pc.not_equal(batch[name], "") for name in batch.schema.names if name != _PROBLEM)
    return batch.filter(functools.reduce(pc.or_, filled).fill_null(True))


def _parsed_rows(batch: pa.RecordBatch) -> pa.RecordBatch:
    if _PROBLEM not in batch.schema.names:
        return batch
    return batch.filter(batch[_PROBLEM].is_null()).drop_columns(_PROBLEM)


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


def _is_text(chunk: bytes) -> bool:
    try:
        if not chunk.isascii():
            pa.array([chunk], pa.large_binary()).cast(pa.large_string())
    except pa.ArrowInvalid:
        return False
    return True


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


@functools.cache
def _spaces(delimiter: str, quote: str | None, escape: str | None) -> re.Pattern[bytes]:
    """Matches the spaces at the start of a field, and as group 1 the quoted text that follows, closed or not."""
    q, e = re.escape(quote or ""), re.escape(escape or "")
    quoted = rf"{q}(?:[^{q}{e}]++|{q}{q}{f'|{e}.' * bool(e)})*+{q}?" if q else ""
    return re.compile(rf"(?<![^{re.escape(delimiter)}\r\n]) *+({quoted}|)".encode(), re.DOTALL)
