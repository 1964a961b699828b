"""The stage of `fill_null`."""

import contextlib
import datetime
import decimal
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from dataset_core.arrays import nested
from dataset_core.arrays.casts import CONVERSION_ERRORS, cast
from dataset_core.arrays.objects import to_pickles
from dataset_core.arrays.to_arrow import make_batch, to_arrow
from dataset_core.arrays.types import PickledType, RaggedTensorType, is_list, is_ragged, numpy_dtype
from dataset_core.errors import SchemaError
from dataset_core.stages.base import Stage, StageRun
from dataset_core.stages.held import HELD


@dataclass(frozen=True, eq=False)
class FillNull(Stage):
    """`value` is for every column that can hold it, unless it is a dict by column. `a.b` names a struct's field."""

    value: Any

    @classmethod
    def of(cls, value: Any) -> "FillNull":
        named = isinstance(value, Mapping)
        if named and not (value and all(isinstance(name, str) for name in value)):
            raise ValueError(f"fill_null needs a value, or a dict from column name to value, got {value!r}")
        for each in value.values() if named else [value]:
            if each is None:
                raise ValueError("fill_null needs a value to put in place of None, got None")
            try:
                to_arrow([each], "")
            except SchemaError:
                raise TypeError(f"fill_null needs a value that a column can hold, got {each!r}") from None
        return cls(dict(sorted(value.items())) if named else value)

    @property
    def structure(self) -> str:
        return f"fill_null({self.value!r})"

    @property
    def label(self) -> str:
        return "fill_null"

    @property
    def keeps_count(self) -> bool:
        return True

    def reads(self, column: str) -> bool:
        return False

    def output_schema(self, schema: pa.Schema) -> pa.Schema:
        arrays = {field.name: pa.nulls(0, field.type) for field in schema}
        for name, value in self.value.items() if isinstance(self.value, dict) else ():
            found = _filled_fields(arrays, {name: value})
            if found is None:
                kind = self.column(schema, name if name in arrays else name.partition(".")[0]).type
                raise SchemaError(f"fill_null: nothing at {name!r} can hold {value!r}; the column is {kind}")
        if (filled := _filled_fields(arrays, self.value)) is None:
            kinds = {field.name: str(field.type) for field in schema}
            raise SchemaError(f"fill_null: no column can hold {self.value!r}; the columns are {kinds}")
        return make_batch(filled).schema

    def apply(self, batch: pa.RecordBatch, run: StageRun) -> pa.RecordBatch:
        for name in run.block.held.among(batch):
            column = run.block.held[name]
            for value in _values_for(name, self.value):
                column.values = _filled_objects(column.values, column.kind, value)
        filled = _filled_fields(dict(zip(batch.schema.names, batch.columns, strict=True)), self.value)
        return batch if filled is None else make_batch(filled)


def _values_for(name: str, value: Any) -> list[Any]:
    """What applies to this column or field."""
    if not isinstance(value, dict):
        return [value]
    inner = {key.removeprefix(f"{name}."): each for key, each in value.items() if key.startswith(f"{name}.")}
    return [inner] * bool(inner) + ([value[name]] if name in value else [])


def _filled_fields(fields: dict[str, pa.Array], value: Any) -> dict[str, pa.Array] | None:
    """None if no field can hold the value."""
    changed: dict[str, pa.Array] = {}
    for name, field in fields.items():
        for each in _values_for(name, value):
            if (filled := _filled(changed.get(name, field), each)) is not None:
                changed[name] = filled
    return fields | changed if changed else None


def _filled(array: pa.Array, value: Any) -> pa.Array | None:
    """With the value in each null, at any depth, whose type can hold it. None if there is no such type."""
    kind = array.type
    if kind == HELD:
        return array
    if pa.types.is_struct(kind) and kind.num_fields:
        fields = _filled_fields(nested.struct_parts(array), value)
        return None if fields is None else nested.make_structs(fields, len(array))
    if (one := _as_one(value, kind)) is not None:
        if not array.null_count:
            return cast(array, one.type)
        places = np.where(nested.valid_rows(array), np.arange(len(array)), len(array))
        return pa.concat_arrays([cast(array, one.type), one]).take(places)
    if isinstance(kind, pa.FixedShapeTensorType):
        storage = _filled(array.storage, value)
        return None if storage is None else pa.ExtensionArray.from_storage(kind, storage)
    if isinstance(kind, RaggedTensorType):
        parts = nested.struct_parts(array.storage)
        if (data := _filled(parts["data"], value)) is None:
            return None
        return pa.ExtensionArray.from_storage(
            kind, nested.make_structs(parts | {"data": data}, len(array), nested.validity(array))
        )
    if not is_list(kind):
        return None
    items, valid = nested.list_parts(array)[1], nested.validity(array)
    if valid is not None and not is_ragged(kind):  # a null of a fixed size is so many null items
        items, valid = nested.with_nulls(items, valid.repeat(kind.list_size)), None
    filled = _filled(items, value)
    return None if filled is None else nested.with_items(array, filled, valid)


def _as_one(value: Any, kind: pa.DataType) -> pa.Array | None:
    """The value as one row of this type. A float may be rounded, and nothing else may change."""
    if isinstance(kind, PickledType):
        return to_pickles([value], "", kind) if kind.form == HELD or _as_one(value, kind.form) is not None else None
    number = numpy_dtype(kind).kind in "biufV" and isinstance(value, int | float | np.number)
    with contextlib.suppress(*CONVERSION_ERRORS, ArithmeticError):
        if pa.types.is_decimal(kind) and isinstance(value, float):
            value = decimal.Decimal(str(value))
        if (
            isinstance(value, datetime.date)
            and not isinstance(value, datetime.datetime)
            and pa.types.is_timestamp(kind)
        ):
            value = np.datetime64(value, "s")
        one = to_arrow([value], "", kind)
        floats = is_list(kind) and numpy_dtype(kind.value_type).kind == "f" and is_list(one.type)
        return one if pa.types.is_null(kind) else cast(one, kind, declared=number or floats)
    return None


def _filled_objects(values: list[Any], kind: pa.DataType, value: Any) -> list[Any]:
    """For a column that is held as objects, which are not looked into unless they are dicts."""
    if pa.types.is_struct(kind):
        dicts = [each for each in values if type(each) is dict]
        for field in kind:
            for each in _values_for(field.name, value):
                having = [row for row in dicts if field.name in row]
                filled = _filled_objects([row[field.name] for row in having], field.type, each)
                for row, item in zip(having, filled, strict=True):
                    row[field.name] = item
    elif kind == HELD or _as_one(value, kind) is not None:
        return [value if each is None else each for each in values]
    return values
