"""The type that a column of parsed JSON values has, and the Arrow array of values that have a type.

Each function takes a whole column and goes down it level by level. A value is *nested* if it lies in an object, or
in a list within a list. Nested numbers keep their own types; others are int64 or float64 as their column is.
"""

import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from dataset_core.arrays.json_values import to_json
from dataset_core.arrays.surprises import is_name
from dataset_core.arrays.types import is_ragged
from dataset_core.sources import json_arrow
from dataset_core.sources.bad_records import failing

_DEEPEST = 16  # Arrow's IPC refuses types that go much deeper
_NONE = type(None)


def infer(values: Sequence[Any]) -> pa.DataType:
    """The type that holds every value as it is, or JSON if they are irregular or show no type."""
    try:
        kind = _infer(values, 0)
    except ValueError:
        return pa.json_()
    return pa.json_() if _has_other_numbers(values, kind) else kind


def _infer(values: Sequence[Any], depth: int) -> pa.DataType:
    kinds = set(map(type, values)) - {_NONE}
    if kinds == {list} and depth < _DEEPEST:
        return pa.list_(_infer(_flat(values), depth + 1))
    if kinds == {dict} and depth < _DEEPEST:
        objects = _present(values)
        keys = objects[0].keys()
        if keys and all(map(is_name, keys)) and all(map(keys.__eq__, map(dict.keys, objects))):
            return pa.struct([(key, _infer([each[key] for each in objects], depth + 1)) for key in keys])
    elif kinds == {int}:
        return Builder().build(values, pa.int64() if max(_present(values)) < 2**63 else pa.uint64()).type
    elif kinds:
        return (
            Builder().build(values, pa.string() if str in kinds else pa.bool_() if bool in kinds else pa.float64()).type
        )
    raise ValueError("they have no one type")


def inexact(values: Sequence[Any], kind: pa.DataType) -> list[int]:
    """Which values fit an inferred type, but would come back from it with other keys or nested numbers."""

    def check(some: Sequence[Any]) -> None:
        if _has_other_numbers(some, kind) or _has_other_keys(some, kind):
            raise ValueError("one would change")

    return failing(values, check)


def _has_other_numbers(values: Sequence[Any], kind: pa.DataType, nested: bool = False) -> bool:
    if pa.types.is_list(kind):
        return _has_other_numbers(_flat(values), kind.value_type, nested or pa.types.is_list(kind.value_type))
    if pa.types.is_struct(kind):
        return any(_has_other_numbers(_child(values, field.name), field.type, True) for field in kind)
    return nested and pa.types.is_floating(kind) and int in map(type, values)


def _has_other_keys(values: Sequence[Any], kind: pa.DataType) -> bool:
    if pa.types.is_list(kind):
        return _has_other_keys(_flat(values), kind.value_type)
    if not pa.types.is_struct(kind):
        return False
    if set(map(tuple, _present(values))) - {tuple(kind.names)}:
        return True
    return any(_has_other_keys(_child(values, field.name), field.type) for field in kind if field.type.num_fields)


@dataclass(frozen=True)
class Builder:
    """A `declared` type may round numbers and take anything as text. If `prunes`, it also drops keys that it lacks."""

    declared: bool = False
    prunes: bool = False

    def build(self, values: Sequence[Any], kind: pa.DataType) -> pa.Array:
        """Raises ValueError if a value does not fit."""
        try:
            return self._build(values, kind)
        except (OverflowError, pa.ArrowException) as error:
            raise ValueError(str(error)) from None

    def _build(self, values: Sequence[Any], kind: pa.DataType) -> pa.Array:
        if not (kinds := set(map(type, values)) - {_NONE}):
            return pa.nulls(len(values), kind)
        if isinstance(kind, pa.JsonType):
            return to_json(values, kind)
        if (is_ragged(kind) or pa.types.is_fixed_size_list(kind)) and kinds == {list}:
            ends = np.fromiter((len(each or ()) for each in values), np.int64, len(values)).cumsum()
            inner = self._build(_flat(values), kind.value_type)
            return pa.LargeListArray.from_arrays(np.append(0, ends), inner, mask=_nulls(values)).cast(kind)
        if pa.types.is_struct(kind) and kinds == {dict}:
            if not self.prunes and (new := set().union(*_present(values)) - set(kind.names)):
                raise UnexpectedFieldError(min(new))
            children = [self._build(_child(values, field.name), field.type) for field in kind]
            return pa.Array.from_buffers(kind, len(values), [_valid(values)], children=children)
        if pa.types.is_floating(kind) and kinds <= {int, float}:
            return self._floats(values, kinds).cast(kind)
        if kind in (pa.string(), pa.large_string()):
            if self.declared and kinds != {str}:
                values, kinds = [each if isinstance(each, str | None) else _text(each) for each in values], {str}
            if kinds == {str}:
                return pa.array(values, kind)
        elif (pa.types.is_integer(kind) and kinds == {int}) or (kind == pa.bool_() and kinds == {bool}):
            return pa.array(values, kind)
        elif self.declared:  # times, decimals and the like are spelled as Arrow's parser has them
            lines = "".join(json.dumps({"value": each}) + "\n" for each in values).encode()
            return json_arrow.read(lines, pa.schema({"value": kind}), "error")["value"]
        raise ValueError(f"a value is not {kind}")

    def _floats(self, values: Sequence[Any], kinds: set[type]) -> pa.Array:
        if int in kinds:
            given, values = values, [None if each is None else float(each) for each in values]
            if not self.declared and any(type(a) is int and a != b for a, b in zip(given, values, strict=True)):
                raise ValueError("a float would lose digits")
        return pa.array(values, pa.float64())


class UnexpectedFieldError(ValueError):
    """An object has this key, which its struct lacks."""


def wider(values: Sequence[Any], kind: pa.DataType) -> pa.DataType:
    """A type for a column of this kind, which some of these values do not fit."""
    inner = kind.value_type if pa.types.is_list(kind) else kind
    found = infer(values)
    if inner == pa.int64() and found in (
        each if inner is kind else pa.list_(each) for each in (pa.float64(), pa.uint64())
    ):
        return found
    return pa.json_()


def _text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _present(values: Sequence[Any]) -> list[Any]:
    return [each for each in values if each is not None]


def _flat(lists: Sequence[Any]) -> list[Any]:
    return list(itertools.chain.from_iterable(filter(None, lists)))


def _child(objects: Sequence[Any], key: str) -> list[Any]:
    return [each.get(key) if each else None for each in objects]


def _nulls(values: Sequence[Any]) -> pa.Array:
    return pa.array([each is None for each in values], pa.bool_())


def _valid(values: Sequence[Any]) -> pa.Buffer:
    return pa.array([each is not None for each in values], pa.bool_()).buffers()[1]
