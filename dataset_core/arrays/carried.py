"""What a result keeps of its input column's type. Python's values have no width, and NumPy's no zone and no nulls."""

import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from dataset_core.arrays import nested
from dataset_core.arrays.json_values import json_texts
from dataset_core.arrays.to_arrow import OPEN, end_to_end, types_of
from dataset_core.arrays.types import HeldType, has_fields, is_list, is_ragged


def array_ids(value: Any) -> Iterator[int]:
    """Of the arrays in dicts and lists."""
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from array_ids(item)
    elif isinstance(value, np.ndarray):
        yield id(value)


def carried_type(kind: pa.DataType, before: list[Any], after: list[Any]) -> pa.DataType:
    """The parts of `kind` whose values were passed along, with OPEN for the others. It looks only at a sample."""
    before, after = ([value for value in values if value is not None] for values in (before, after))
    kinds = types_of(after)
    if isinstance(kind, HeldType):
        return OPEN
    if not after:
        return kind
    if isinstance(kind, pa.JsonType):
        return kind if _stays_json(before, after) else OPEN
    if pa.types.is_struct(kind) and kinds == {dict}:
        keys = set(end_to_end(after))
        fields = [(field, operator.methodcaller("get", field.name)) for field in kind if field.name in keys]
        return pa.struct([(f.name, carried_type(f.type, [*map(get, before)], [*map(get, after)])) for f, get in fields])
    if pa.types.is_map(kind) and kinds == {list} and all(map(_is_pair, pairs := end_to_end(after))):
        old, second = end_to_end(before), operator.itemgetter(1)
        return pa.map_(kind.key_type, carried_type(kind.item_type, [*map(second, old)], [*map(second, pairs)]))
    if is_list(kind) and kinds == {list} and types_of(before) <= {list}:
        inner = carried_type(kind.value_type, end_to_end(before), end_to_end(after))
        if not is_ragged(kind) and set(map(len, after)) == {kind.list_size}:
            return pa.list_(inner, kind.list_size)
        return (pa.large_list if pa.types.is_large_list(kind) else pa.list_)(inner)
    # Small integers are shared objects, so a computed one may well be some other row's.
    in_place = int not in kinds or len(after) != len(before) or after == before
    if in_place and set(map(id, after)) <= set(map(id, before)):
        return kind
    return kind if pa.types.is_timestamp(kind) and kinds == {np.datetime64} else OPEN


def carried_column_type(kind: pa.DataType, before: Any, after: Any) -> pa.DataType:
    """Likewise for a column of a batch. In `before`, a list stands for an object array."""
    if has_fields(kind) and isinstance(after, dict):
        shared = [field for field in kind if field.name in after]
        return pa.struct([(f.name, carried_column_type(f.type, before[f.name], after[f.name])) for f in shared])
    objects = isinstance(after, np.ndarray) and after.dtype == object
    if isinstance(before, list) and (isinstance(after, list) or (objects and after.ndim == 1)):
        found = carried_type(kind, before, list(after))
        # An object array of arrays is a ragged column, whatever their lengths happen to be.
        return pa.list_(OPEN) if found == OPEN and objects and is_ragged(kind) and _are_flat(after) else found
    if not (isinstance(before, np.ndarray) and isinstance(after, np.ndarray)):
        return OPEN
    same_form = (after.dtype, after.shape[1:]) == (before.dtype, before.shape[1:])
    return kind if same_form or (pa.types.is_timestamp(kind) and after.dtype.kind == "M" and after.ndim == 1) else OPEN


def settled(hint: pa.DataType, found: pa.DataType) -> pa.DataType:
    """`hint`, with what was `found` wherever it is open."""
    if pa.types.is_struct(hint) and pa.types.is_struct(found):
        hints = {field.name: field.type for field in hint}
        kind = pa.struct([(field.name, settled(hints.get(field.name, OPEN), field.type)) for field in found])
        return hint if kind == hint else kind
    if pa.types.is_map(hint) and pa.types.is_map(found):
        return pa.map_(hint.key_type, settled(hint.item_type, found.item_type))
    if is_list(hint) and is_list(found):
        inner = settled(hint.value_type, found.value_type)
        return pa.large_list(inner) if pa.types.is_large_list(hint) else pa.list_(inner, getattr(hint, "list_size", -1))
    return found if hint == OPEN else hint


def is_passed_along(before: Any, after: Any) -> bool:
    if isinstance(before, dict) and isinstance(after, dict):
        return any(is_passed_along(before[key], after[key]) for key in before.keys() & after.keys())
    return after is before


def with_nulls_of(old: pa.Array, new: pa.Array) -> pa.Array:
    """A column that was passed along has NaN for a null float, and null fields for a null struct. This undoes that."""
    kind = old.type
    if len(old) != len(new) or not len(new):
        return new
    if pa.types.is_struct(kind) and pa.types.is_struct(new.type):
        olds, fields = nested.struct_parts(old), nested.struct_parts(new)
        fields |= {name: with_nulls_of(olds[name], fields[name]) for name in olds.keys() & fields.keys()}
        valid = np.logical_or.reduce([nested.valid_rows(each) for each in (old, *fields.values())])
        return nested.make_structs(fields, len(new), valid & nested.valid_rows(new), new.type)
    if kind != new.type:
        return new
    if pa.types.is_floating(kind) and old.null_count:
        return nested.with_nulls(new, nested.valid_rows(old) | ~np.isnan(new.to_numpy(zero_copy_only=False)))
    if isinstance(kind, pa.BaseExtensionType) and kind.storage_type.num_fields:
        return pa.ExtensionArray.from_storage(kind, with_nulls_of(old.storage, new.storage))
    if is_list(kind):
        items = with_nulls_of(old.flatten(), before := new.flatten())
        if items is not before:
            valid = nested.valid_rows(new)
            lists = nested.make_lists(kind, nested.list_parts(new.filter(valid))[0], items)
            return lists.take(pa.array(valid.cumsum() - 1, mask=~valid)) if new.null_count else lists
    return new


def _is_pair(value: Any) -> bool:
    return type(value) is tuple and len(value) == 2


def _are_flat(values: Any) -> bool:
    return all(value is None or (isinstance(value, np.ndarray) and value.ndim == 1) for value in values)


def _stays_json(before: list[Any], after: list[Any]) -> bool:
    """It does unless the function has made arrays, or scalars or flat lists of one type, out of it."""
    texts, kinds = json_texts(after), types_of(after)
    if texts is None or not kinds <= {dict, list, str, int, float, bool}:
        return False
    leaves = types_of(end_to_end(after)) if kinds == {list} else kinds
    return len(leaves) != 1 or leaves <= {dict, list} or texts <= (json_texts(before) or set())
