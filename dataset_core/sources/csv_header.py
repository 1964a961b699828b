"""Telling from a sample that a CSV file is not the plain table that it would be read as."""

import re

import pyarrow as pa

from dataset_core.errors import SourceError
from dataset_core.sources.csv_values import NULL_VALUES

HINT = "Pass skip_rows= if a title is above the header, names=[...] if there is no header, or delimiter=."
_ROWS = 100
_FRACTION = re.compile(r"-?\d+[.,]\d+")
_YEAR = re.compile(r"(19|20)\d\d")
_VALUE = re.compile(
    r"[-+]?(\d[\d.,]*|\.\d+)(e[-+]?\d+)?|[-+]?inf|true|false|\d{1,4}[-/]\d\d?[-/]\d{1,4}([ t]\d.*)?", re.IGNORECASE
)


def check_names(names: tuple[str, ...], rows: pa.RecordBatch, file: str) -> None:
    """pandas leaves its index unnamed, and a delimiter at the end of each line makes an empty column. No other is."""
    if any(not name and any(rows[i].to_pylist()) for i, name in enumerate(names) if i):
        _refuse(list(names), file)


def check_header(sample: pa.RecordBatch, file: str) -> None:
    """Refuses names that look like the values beneath them, unless another name shows the row to be a header."""
    names = ["" if name == f"Unnamed: {i}" else name for i, name in enumerate(sample.schema.names)]
    columns = [[value.strip() for value in column[:_ROWS].to_pylist()] for column in sample.columns]
    positions = list(map(str, range(len(names))))
    if names in (positions, ["", *positions[:-1]]):  # as pandas names the columns of an array
        return
    numeric = any(map(_FRACTION.fullmatch, names)) or all(map(str.isdigit, names))
    others = [row for row in zip(*columns, strict=True) if list(row) != names]
    columns = [[row[i] for row in others if row[i] not in NULL_VALUES] for i in range(len(names))]
    alike = any(map(_is_like, names, columns)) and not any(map(_stands_out, names, columns))
    if numeric or alike:
        _refuse(names, file)


def _refuse(names: list[str], file: str) -> None:
    raise SourceError(
        f"the first row of {file}, {names[:20]}, does not look like a header. {HINT} If it is the header, pass "
        "header=True."
    )


def _is_like(name: str, values: list[str]) -> bool:
    """A number above numbers, or a label that is common in its column."""
    if _VALUE.fullmatch(name):
        return 2 * sum(bool(_VALUE.fullmatch(value)) for value in values) >= len(values)
    return 10 * values.count(name) > len(values)


def _stands_out(name: str, values: list[str]) -> bool:
    """A word above numbers, or a year above other numbers."""
    if not values or not all(map(_VALUE.fullmatch, values)):
        return False
    if _YEAR.fullmatch(name):
        return not any(re.fullmatch(r"[12]\d{3}", value) for value in values)
    return any(map(str.isalpha, name)) and name not in NULL_VALUES and not _VALUE.fullmatch(name)


def check_delimiter(sample: pa.RecordBatch, file: str) -> None:
    """Refuses one column whose name and values all fall into as many parts, with numbers among them."""
    if sample.num_columns > 1 or not len(sample):
        return
    lines = [sample.schema.names[0], *sample[0][:_ROWS].to_pylist()]
    for mark in " :^~\x01\x1f":
        rows = [line.split(None if mark == " " else mark) for line in lines]
        if len(rows[0]) > 1 and all(len(row) == len(rows[0]) for row in rows):
            numbers = any(all(map(_VALUE.fullmatch, column)) for column in zip(*rows[1:], strict=True))
            if numbers or not mark.isprintable():
                padded = ", skip_spaces=True" * any("  " in line for line in lines)
                raise SourceError(
                    f"{file} has none of the usual delimiters, but each line holds {mark!r}, as in {lines[1][:60]!r}. "
                    f"Pass delimiter={mark!r}{padded}, or delimiter=',' if it has one column."
                )


def check_text_column(sample: pa.RecordBatch, name: str, file: str) -> None:
    """Refuses a column that is text only through a row of units or totals, or whose values follow a space each."""
    column, keep = sample[name], f"schema={{{name!r}: pa.string()}}"
    for edge, others in ((0, column[1:_ROWS]), (len(sample) - 1, column[-_ROWS:-1])) if len(sample) > 3 else ():
        row = [each[edge].as_py().strip() for each in sample.columns]
        word = column[edge].as_py().strip()
        if "" in row and word not in NULL_VALUES and not _VALUE.fullmatch(word) and _are_numbers(others):
            raise SourceError(
                f"the {'last' if edge else 'first'} row of {file}, {row[:20]}, looks like "
                f"{'totals' if edge else 'units'}, as {name!r} otherwise holds numbers. Delete it, or pass "
                f"schema={{{name!r}: pa.float64()}} and add skip_errors(1) to leave it out, or {keep} to keep it."
            )
    later = [each[:_ROWS] for each in sample.columns[1:]]
    if column[:_ROWS] in later and _is_spaced(column[:_ROWS]) and any(_is_spaced(c) and _are_numbers(c) for c in later):
        raise SourceError(
            f"{file} has a space after each delimiter, so the values of {name!r} would begin with one, as in "
            f"{column[0].as_py()[:60]!r}. Pass skip_spaces=True to drop them, or {keep} to keep them."
        )


def _are_numbers(column: pa.Array) -> bool:
    return all(_VALUE.fullmatch(value.strip()) for value in column.to_pylist())


def _is_spaced(column: pa.Array) -> bool:
    return 2 * sum(value.startswith(" ") for value in column.to_pylist()) > len(column)
