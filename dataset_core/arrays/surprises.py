"""What JSON rows hold beyond their schema, carried in a hidden last column.

The schema comes from a sample. A later row may have a new key, or a value of another type: a *surprise*. It may
also have an object that fits its struct but is not quite it, as when a key is missing. The column is null for other
rows. For these it has the values as they were written, which go to whoever takes rows. Whoever takes columns calls
`typed`, which refuses a surprise.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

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

    def only(self, keys: Sequence[str]) -> "Entry":
        values, misfits = ({key: each[key] for key in keys if key in each} for each in (self.values, self.misfits))
        return self._replace(values=values, misfits=misfits)

    def encode(self) -> bytes | None:
        if not self.misfits:
            return _FITS + json.dumps([self.values, {}]).encode() if self.values else None
        return _MISFIT + json.dumps(self).encode()


def carries(schema: pa.Schema) -> bool:
    return bool(schema.get_field_index(NAME) >= 0)


def field_for(learned: Iterable[pa.Field]) -> pa.Field:
    """The hidden field. It notes those of a source's columns whose nested lists are to stay lists in rows."""
    return FIELD.with_metadata({each.name: str(each.type) for each in learned if _has_nested_lists(each.type)})


def hidden(*schemas: pa.Schema) -> list[pa.Field]:
    """The field for rows that come from any of these, if they need one."""
    notes = [each.field(NAME).metadata or {} for each in schemas if carries(each)]
    return [FIELD.with_metadata({name: kind for each in notes for name, kind in each.items()})] if notes else []


def visible(schema: pa.Schema) -> pa.Schema:
    return schema.remove(schema.get_field_index(NAME)) if carries(schema) else schema


def has_entries(batch: pa.RecordBatch) -> bool:
    return carries(batch.schema) and batch[NAME].null_count < len(batch)


def has_misfits(batch: pa.RecordBatch) -> bool:
    return has_entries(batch) and any(text.startswith(_MISFIT) for text in batch[NAME].drop_null().to_pylist())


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
            kept[row] = entry.only(names).encode()
        column = pa.array(kept, FIELD.type)
    return batch.select(names).append_column(batch.field(NAME), column)


def arranged(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """One input of a `mix`, with the columns of all of them in their order."""
    if carries(schema) and not carries(batch.schema):
        batch = batch.append_column(FIELD, pa.nulls(len(batch), FIELD.type))
    return pa.RecordBatch.from_arrays(batch.select(schema.names).columns, schema=schema)


def row_columns(batch: pa.RecordBatch) -> Iterator[tuple[str, pa.Array, bool]]:
    """Each visible column's name and array, and whether its lists stay Python's, as those nested in JSON do."""
    noted = (carries(batch.schema) and batch.field(NAME).metadata) or {}
    for name, array in zip(batch.schema.names, batch.columns, strict=True):
        if name != NAME:
            yield name, array, bool(noted) and noted.get(name.encode()) == str(array.type).encode()


def _has_nested_lists(kind: pa.DataType, nested: bool = False) -> bool:
    children = (kind.field(i).type for i in range(kind.num_fields))
    return (nested and pa.types.is_list(kind)) or any(_has_nested_lists(child, True) for child in children)


def restored(rows: Iterable[dict[str, Any]], batch: pa.RecordBatch) -> Iterator[dict[str, Any]]:
    """The rows of a batch's visible columns, with what its hidden one holds."""
    if has_entries(batch):
        rows = list(rows)
        for row, entry in _entries(batch[NAME]):
            rows[row].update(entry.values)
    return iter(rows)


@dataclass
class Opening:
    """Wraps a row function for a batch with entries. It is called with rows that have the hidden column too.

    The function sees the values as they were written. Those that it passes along are hidden again, except in its
    `own` columns, which can hold whatever it put there. Each row that it makes gets the hidden column.
    """

    function: Callable[..., Any]
    makes: str  # "row", "rows" or "verdict"
    own: set[str]

    def __call__(self, row: dict[str, Any], **options: Any) -> Any:
        text = row.pop(NAME)
        entry = _decode(text) if text else Entry({}, {})
        result = self.function(row | _decode(text).values if text else dict(row), **options)
        if self.makes == "rows":
            return (self._hidden(each, row, entry) for each in result)
        return self._hidden(result, row, entry) if self.makes == "row" else result

    def _hidden(self, made: Any, given: dict[str, Any], entry: Entry) -> Any:
        if not isinstance(made, Mapping):
            return made
        self.own.update(made.keys() - given.keys() - entry.values.keys())
        keys = [
            key for key in entry.values if key in made and key not in self.own and _same(made[key], entry.values[key])
        ]
        kept = {key: given[key] if key in keys else made[key] for key in made if key in given or key not in keys}
        return kept | {NAME: entry.only(keys).encode()}


def carried_on(output: pa.RecordBatch, batch: pa.RecordBatch, entries: Sequence[bytes | None] | None) -> pa.RecordBatch:
    """A row function's output, with a hidden column if its input had one. `entries` are those of an `Opening`."""
    if not carries(batch.schema):
        return output
    column = pa.nulls(len(output), FIELD.type) if entries is None else pa.array(entries, FIELD.type)
    return output.append_column(batch.field(NAME), column)


def _same(value: Any, parsed: Any) -> bool:
    try:
        return json.dumps(value) == json.dumps(parsed)
    except (TypeError, ValueError):
        return False


def _decode(text: bytes) -> Entry:
    return Entry(*json.loads(text[1:]))


def _entries(column: pa.Array) -> Iterator[tuple[int, Entry]]:
    texts = zip(np.flatnonzero(column.is_valid()).tolist(), column.drop_null().to_pylist(), strict=True)
    return ((row, _decode(text)) for row, text in texts if text)  # a filler row's is empty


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
        "Row functions get every row as it is."
    )


def is_name(key: str) -> bool:
    """Whether a column or a field can have this name."""
    return key != NAME and "\0" not in key and (key.isascii() or key == key.encode(errors="replace").decode())
