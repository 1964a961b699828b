"""A group of rows as JSON Lines. The manifest's schema gives them their types back."""

import io
import itertools
import json
import operator
from collections.abc import Iterator

import pyarrow as pa

from dataset_core.arrays.casts import CONVERSION_ERRORS, cast, recast
from dataset_core.arrays.json_values import plain
from dataset_core.arrays.to_arrow import to_arrow
from dataset_core.arrays.to_numpy import as_dicts, to_values
from dataset_core.arrays.types import map_type
from dataset_core.arrays.widening import is_tensor
from dataset_core.errors import SchemaError

_encode = json.JSONEncoder(default=plain, ensure_ascii=False, separators=(",", ":")).encode
_AS_TEXT = (pa.types.is_timestamp, pa.types.is_date, pa.types.is_decimal)
_AS_THEY_ARE = (pa.types.is_null, pa.types.is_boolean, pa.types.is_integer, pa.types.is_floating)


def written_type(field: pa.Field) -> pa.DataType:
    """With strings for times and decimals."""

    def leaf(kind: pa.DataType) -> pa.DataType:
        if any(test(kind) for test in _AS_TEXT):
            return pa.string()
        inner = kind.value_type if is_tensor(kind) else kind
        if inner in (pa.string(), pa.large_string()) or isinstance(inner, pa.JsonType):
            return kind
        if any(test(inner) for test in _AS_THEY_ARE):
            return kind
        raise SchemaError(
            f"JSON Lines has no form for the {kind} in column {field.name!r}. Leave it out with `select`, turn it into "
            'text in a `map`, or save with format="parquet".'
        )

    return map_type(field.type, leaf)


def encode(table: pa.Table) -> bytes:
    columns = [
        to_values(recast(array.combine_chunks(), written_type(field)), field.name)
        for field, array in zip(table.schema, table.columns, strict=True)
    ]
    lines = map(_encode, as_dicts(table.schema.names, columns))
    return "\n".join([*lines, ""]).encode(errors="backslashreplace")  # which is JSON's escape for a lone surrogate


def read(content: bytes, schema: pa.Schema, batch_rows: int) -> Iterator[pa.RecordBatch]:
    lines = io.BytesIO(content)
    while some := list(itertools.islice(lines, batch_rows)):
        try:
            rows, columns = json.loads(b"[%b]" % b",".join(some)), []
            for field in schema:
                kind, values = written_type(field), list(map(operator.itemgetter(field.name), rows))
                columns.append(recast(cast(to_arrow(values, field.name, kind), kind, declared=True), field.type))
        except (KeyError, *CONVERSION_ERRORS) as error:
            raise pa.ArrowInvalid(f"its lines are not those that were saved: {error!r}") from error
        yield pa.RecordBatch.from_arrays(columns, schema=schema)
