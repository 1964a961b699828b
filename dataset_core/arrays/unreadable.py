"""What a function is given for a column that has no NumPy or Python form, so that only using it is an error."""

from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
from numpy.lib.mixins import NDArrayOperatorsMixin

from dataset_core.arrays.nested import struct_parts
from dataset_core.arrays.to_numpy import to_numpy, to_values
from dataset_core.arrays.types import has_fields
from dataset_core.errors import SchemaError

_NO_FORM = (pa.ArrowException, OverflowError, LookupError, ValueError)


class UnreadableError(SchemaError):
    """A function used such a column. The fault is the column's, so `skip_errors` does not cover it."""


class Unreadable(NDArrayOperatorsMixin):
    """It may be dropped or passed along. Whatever looks at its values raises."""

    def __init__(self, array: pa.Array, name: str, cause: Exception) -> None:
        self.arrow, self._name, self._cause = array, name, cause

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        known = isinstance(self._cause, SchemaError)
        raise UnreadableError(self._cause if known else f"column {self._name!r} cannot be read: {self._cause}")

    __array__ = __array_ufunc__ = __array_function__ = _refuse
    __bool__ = __iter__ = __float__ = __index__ = __str__ = __setitem__ = _refuse

    def __getitem__(self, rows: Any) -> Any:
        self._refuse()

    def __len__(self) -> int:
        self._refuse()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    def __repr__(self) -> str:
        return f"<unreadable: {self._cause}>"

    def copy(self) -> "Unreadable":
        return self


class UnreadableColumn(Unreadable):
    """In a batch, its rows may also be counted and picked. Those that are picked may well have a form."""

    def __len__(self) -> int:
        return len(self.arrow)

    def __getitem__(self, rows: Any) -> Any:
        if isinstance(rows, tuple) or (picked := np.arange(len(self))[rows]).ndim != 1:
            self._refuse()
        return column_for_function(self.arrow.take(picked), self._name)


def column_for_function(array: pa.Array, name: str) -> Any:
    if has_fields(array.type):
        return {field: column_for_function(child, f"{name}.{field}") for field, child in struct_parts(array).items()}
    try:
        return to_numpy(array, name)
    except _NO_FORM as error:
        return UnreadableColumn(array, name, error)


def values_for_function(array: pa.Array, name: str, python_lists: bool = False) -> list[Any]:
    """Halves the column until the rows at fault are alone, so that the others have their values."""
    try:
        return to_values(array, name, python_lists)
    except _NO_FORM as error:
        if len(array) == 1:
            return [Unreadable(array, name, error)]
    half = len(array) // 2
    return [value for part in (array[:half], array[half:]) for value in values_for_function(part, name, python_lists)]
