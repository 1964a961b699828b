"""Parsing regular JSON with Arrow, and finding the rows of which it may have lost something.

Arrow does not tell a missing key from a null, forgets the order of keys, and makes floats of integers. Rows whose
parsed values leave room for that are matched against a pattern of the column's type.
"""

import functools
import json
from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
from numpy.typing import NDArray

from dataset_core.sources import ranges

_STRING = r'"(?:[^"\\]|\\.)*"'
_ATOM = rf'[^"{{}}\[\]]|{_STRING}'
_SKIPPED_LEVELS = 6  # a row with deeper values before the column does not match, and is left to Python


def read(data: ranges.Bytes | bytes, schema: pa.Schema, others: str) -> pa.RecordBatch:
    whole = pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1)
    options = pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior=others)
    table = pyarrow.json.read_json(pa.BufferReader(pa.py_buffer(data)), whole, options)
    table.validate(full=True)  # the parser lets bad UTF-8 through
    return table.combine_chunks().to_batches()[0]


def are_braced(lines: pa.Array) -> bool:
    """Whether every line is `{...}` and its end, so that no object can span two of them."""
    data, offsets = ranges.layout(lines)
    return (
        data.take(offsets[:-1]).tobytes().count(b"{") == data.take(offsets[1:] - 2).tobytes().count(b"}") == len(lines)
    )


def parse(lines: pa.Array, schema: pa.Schema, ignores_others: bool) -> list[pa.Array] | None:
    """The columns, or None unless every line is an object that fits. A JSON column fits while it is all null."""
    kinds = [pa.null() if isinstance(kind, pa.JsonType) else kind for kind in schema.types]
    if any("extension<" in str(kind) for kind in kinds) or not are_braced(lines):
        return None
    try:
        if ignores_others:
            lines.cast(pa.large_string())  # a line is bad even if its bad bytes are not wanted
        wanted = pa.schema(zip(schema.names, kinds, strict=True))
        batch = read(ranges.layout(lines)[0], wanted, "ignore" if ignores_others else "error")
    except pa.ArrowException:
        return None
    if len(batch) != len(lines) or batch.schema.types != kinds:
        return None
    pairs = zip(batch.columns, schema.types, strict=True)
    return [column if column.type == kind else pa.nulls(len(column), kind) for column, kind in pairs]


def doubtful(
    lines: pa.Array, columns: dict[str, pa.Array], declared: Collection[str], ignores_others: bool
) -> NDArray[np.intp]:
    """The rows whose columns may not be what the lines say."""
    found = np.zeros(len(lines), bool)
    for name, column in columns.items():
        if name not in declared and (rows := _open_to_doubt(column, False, ignores_others)) is not None and rows.any():
            some = lines if rows.all() else lines.filter(rows)
            try:
                matches = pc.match_substring_regex(some, _line_pattern(name, column.type))
                found[rows] |= ~matches.to_numpy(zero_copy_only=False)
            except pa.ArrowInvalid:  # the pattern of a very wide struct is too large
                found |= rows
    return np.flatnonzero(found)


def _open_to_doubt(array: pa.Array, nested: bool, ignores_others: bool) -> NDArray[np.bool_] | None:
    """For each value, whether another text would have given it too. None if the type leaves no room for that."""
    kind, rows = array.type, None
    if pa.types.is_floating(kind):
        values = array.to_numpy(zero_copy_only=False)
        rows = np.floor(values) == values if nested else np.abs(values) >= 2**53
    elif pa.types.is_list(kind):
        inner = _open_to_doubt(array.flatten(), nested or pa.types.is_list(kind.value_type), ignores_others)
        if inner is not None and inner.any():
            rows = np.zeros(len(array), bool)
            rows[array.value_parent_indices().to_numpy()[inner]] = True
    elif pa.types.is_struct(kind):
        rows = np.ones(len(array), bool)
        if kind.num_fields == 1 and not ignores_others:
            (child,) = array.flatten()
            inner = _open_to_doubt(child, True, ignores_others)
            rows = ~_valid(child) if inner is None else ~_valid(child) | inner
        rows &= _valid(array)
    return rows


def _valid(array: pa.Array) -> NDArray[np.bool_]:
    return np.array(array.is_valid()) if array.null_count else np.ones(len(array), bool)


@functools.lru_cache(64)
def _line_pattern(name: str, kind: pa.DataType) -> str:
    """Matches valid JSON whose key `name`, in the outermost object, has a value of just this type."""
    before = _ATOM
    for _ in range(_SKIPPED_LEVELS):
        before = rf"{_ATOM}|[{{\[](?:{before})*[}}\]]"
    return rf"^\{{(?:{before})*{_key(name)}{_pattern(kind)}\s*[,}}]"


def _pattern(kind: pa.DataType) -> str:
    if pa.types.is_struct(kind):
        value = r"\{\s*" + r"\s*,\s*".join(_key(field.name) + _pattern(field.type) for field in kind) + r"\s*\}"
    elif pa.types.is_list(kind):
        value = rf"\[(?:\s*{_pattern(kind.value_type)}\s*,?)*\s*\]"
    elif pa.types.is_floating(kind):
        value = r"-?\d+[.eE][-+\deE]+"
    else:
        value = _STRING if kind == pa.string() else r"-?\d+" if pa.types.is_integer(kind) else "true|false"
    return f"(?:null|{value})"


def _key(name: str) -> str:
    spellings = {json.dumps(name, ensure_ascii=escaped).encode() for escaped in (False, True)}
    return "(?:" + "|".join("".join(map(r"\x{:02x}".format, each)) for each in sorted(spellings)) + r")\s*:\s*"
