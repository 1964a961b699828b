"""Columns of `pa.json_()`, for values too irregular for any other type. Each is stored as its JSON text."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from dataset_core.errors import SchemaError


def plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"JSON has no form for a {type(value).__name__}")


_encode = json.JSONEncoder(default=plain).encode  # its ASCII escapes let a lone surrogate into Arrow's UTF-8


def to_json(values: Sequence[Any], kind: pa.DataType | None = None) -> pa.Array:
    """A column of these values. None is a null."""
    kind = pa.json_() if kind is None else kind
    texts = np.fromiter(map(_encode, values), object, len(values))
    return pa.ExtensionArray.from_storage(kind, pa.array(texts, kind.storage_type, mask=texts == "null"))


def json_texts(values: Sequence[Any]) -> set[str] | None:
    """The distinct texts of these values, or None if JSON cannot hold one."""
    try:
        return set(map(_encode, values))
    except (TypeError, ValueError):
        return None


def from_json(array: pa.Array, name: str) -> list[Any]:
    """The parsed values. One call parses them all, several times faster than one for each."""
    texts = array.storage.fill_null("null").to_numpy(zero_copy_only=False)
    try:
        values: list[Any] = json.loads(f"[{','.join(texts)}]")
        if len(values) != len(texts):
            raise ValueError("one holds no value, or several")
    except ValueError as error:
        raise SchemaError(
            f"column {name!r} has the type JSON, but not every text in it is JSON: {error}. "
            "Leave it out with `select`, or use batch_format='arrow'."
        ) from None
    return values
