"""What JSON rows hold beyond their schema, carried in a hidden last column.

The schema comes from a sample. A later row may have a new key, or a value of another type: a *surprise*. It may
also have an object that fits its struct but is not quite it, as when a key is missing. The column is null for other
rows. For these it has the values as they were written, which go to whoever takes rows. Whoever takes columns calls
`typed`, which refuses a surprise.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dataset_core.errors import SchemaError

NAME = "__surprises__"
FIELD = pa.field(NAME, pa.binary())
_MISFIT, _FITS = b"!", b"="  # an entry's first byte
_MOST_ADVISED = 20


class Entry(NamedTuple):
    values: dict[str, Any]
    misfits: dict[str, tuple[str, str]]  # for some of `values`: what is wrong, and the code of a type that holds it
    place: str = ""
    declared: Mapping[str, str] = {}  # the code of the types in the user's schema=

    def encode(self) -> bytes | None:
        if not self.misfits:
            return _FITS + json.dumps([self.values, {}]).encode() if self.values else None
        return _MISFIT + json.dumps(self).encode()


def carries(schema: pa.Schema) -> bool:
    return bool(schema.get_field_index(NAME) >= 0)


def visible(schema: pa.Schema) -> pa.Schema:
    return schema.remove(schema.get_field_index(NAME)) if carries(schema) else schema


def has_misfits(batch: pa.RecordBatch) -> bool:
    if not carries(batch.schema) or (column := batch[NAME]).null_count == len(column):
        return False
    return bool(pc.any(pc.starts_with(column, _MISFIT)).as_py())


def typed(batch: pa.RecordBatch) -> pa.RecordBatch:
    """The visible columns, if they hold all that the rows do."""
    if has_misfits(batch):
        raise _refusal([entry for _, entry in _entries(batch[NAME]) if entry.misfits], visible(batch.schema))
    return batch.remove_column(batch.schema.get_field_index(NAME)) if carries(batch.schema) else batch


def select(batch: pa.RecordBatch, names: Sequence[str]) -> pa.RecordBatch:
    """These columns, with only their own surprises."""
    if not carries(batch.schema):
        return batch.select(names)
    if (column := batch[NAME]).null_count < len(column):
        kept: list[bytes | None] = [None] * len(column)
        for row, entry in _entries(column):
            values, misfits = ({key: each[key] for key in names if key in each} for each in entry[:2])
            kept[row] = entry._replace(values=values, misfits=misfits).encode()
        column = pa.array(kept, FIELD.type)
    return batch.select(names).append_column(FIELD, column)


def arranged(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """One input of a `mix`, with the columns of all of them in their order."""
    if carries(schema) and not carries(batch.schema):
        batch = batch.append_column(FIELD, pa.nulls(len(batch), FIELD.type))
    return pa.RecordBatch.from_arrays(batch.select(schema.names).columns, schema=schema)


def keeps_lists(kind: pa.DataType, nested: bool = False) -> bool:
    """Whether a column of JSON rows has lists inside its values, which stay Python's lists and not arrays."""
    children = (kind.field(i).type for i in range(kind.num_fields))
    return (nested and pa.types.is_list(kind)) or any(keeps_lists(child, True) for child in children)


def restored(rows: Iterable[dict[str, Any]], column: pa.Array) -> Iterator[dict[str, Any]]:
    """The rows of the visible columns, with what the hidden `column` holds."""
    if column.null_count < len(column):
        rows = list(rows)
        for row, entry in _entries(column):
            rows[row].update(entry.values)
    return iter(rows)


def _entries(column: pa.Array) -> Iterator[tuple[int, Entry]]:
    entries = (Entry(*json.loads(text[1:])) for text in column.drop_null().to_pylist())
    return zip(np.flatnonzero(column.is_valid()).tolist(), entries, strict=True)


def _refusal(entries: list[Entry], schema: pa.Schema) -> SchemaError:
    first, codes = entries[0], dict[str, str]()
    for entry in entries:
        for key, (_, code) in entry.misfits.items():
            codes[key] = code if codes.get(key, code) == code else "pa.json_()"
    others = [name for name in schema.names if name not in codes]
    ways = [f"columns={others} to read only those"] if others else []
    if len(codes.keys() - set(schema.names)) <= _MOST_ADVISED and all(map(is_name, codes)):
        pairs = ", ".join(f"{key!r}: {code}" for key, code in {**first.declared, **codes}.items())
        ways.insert(0, f"schema={{{pairs}}}")
    advice = f"Give read_json {', or '.join(ways)}. " if ways else ""
    return SchemaError(
        f"{first.place} does not fit the types of the first rows: {next(iter(first.misfits.values()))[0]}. {advice}"
        "A `map` straight after read_json gets every row as it is."
    )


def is_name(key: str) -> bool:
    """Whether a column or a field can have this name."""
    return key != NAME and "\0" not in key and (key.isascii() or key == key.encode(errors="replace").decode())
