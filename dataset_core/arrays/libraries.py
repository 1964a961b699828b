"""Other libraries' arrays and tables. None is imported here: whoever made such a value has done that."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dataset_core.arrays.types import BFloat16Type, numpy_dtype
from dataset_core.errors import SchemaError


def is_instance(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_array_type(kind: type) -> bool:
    return (hasattr(kind, "__array_interface__") or hasattr(kind, "__array__")) and not issubclass(kind, np.generic)


def as_array(value: Any) -> NDArray[Any]:
    if not is_instance(value, "torch", "Tensor"):
        array: NDArray[Any] = np.asanyarray(value)
        return array
    torch = sys.modules["torch"]
    if value.dtype == torch.bfloat16:
        bits: NDArray[Any] = as_array(value.detach().view(torch.int16)).view(numpy_dtype(BFloat16Type()))
        return bits
    return np.asarray(value.numpy(force=True))


def as_arrow(column: Any) -> Any:
    """A column in Arrow, if NumPy would lose its nulls, categories or time zone. Anything else as it is."""
    if is_instance(column, "pandas", "Series"):
        if not isinstance(column.dtype, np.dtype):
            return pa.array(column)
        values = column.to_numpy()
        return np.where(column.isna(), np.array(None), values) if column.dtype == object else values
    return pa.chunked_array(column) if is_instance(column, "polars", "Series") else column


def as_columns(table: Any) -> Mapping[str, Any]:
    """What a batch function returned, by column."""
    if isinstance(table, Mapping):
        return table
    if is_instance(table, "pandas", "DataFrame"):
        pairs = [(name, as_arrow(column)) for name, column in table.items()]
    elif hasattr(table, "__arrow_c_stream__") and hasattr(table, "columns"):
        table = table if isinstance(table, pa.RecordBatch | pa.Table) else pa.table(table)
        pairs = list(zip(table.schema.names, table.columns, strict=True))
    else:
        raise SchemaError(
            f"expected a dict of arrays, a DataFrame, a RecordBatch or a Table, got {type(table).__name__}. "
            "Return {} for no rows."
        )
    if len(columns := dict(pairs)) < len(pairs):
        raise SchemaError(f"each column needs a name of its own, got {[name for name, _ in pairs]}")
    return columns
