"""The functions that start a pipeline."""

import builtins
from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa

from dataset_core import checks
from dataset_core.arrays.to_arrow import make_batch, to_arrow
from dataset_core.arrays.types import plain_schema
from dataset_core.pipeline import Pipeline
from dataset_core.sources.files import FileSet, PathArg
from dataset_core.sources.memory import RangeSource, TableSource
from dataset_core.sources.parquet import ParquetSource

__all__ = ["from_arrow", "from_numpy", "range", "read_parquet"]


def read_parquet(paths: PathArg, columns: str | Iterable[str] | None = None, *, filesystem: Any = None) -> Pipeline:
    """Reads a file, a folder, a glob, or a list of those. Only `columns` are decoded."""
    names = None if columns is None else checks.names("columns", columns)
    if names == ():
        raise ValueError("columns must name at least one column, or be None for all")
    return Pipeline.from_source(ParquetSource(FileSet.of(paths, filesystem), names))


def from_arrow(data: Any) -> Pipeline:
    """Reads a copy of a Table, a RecordBatch, or anything else that exports an Arrow stream."""
    if not hasattr(data, "__arrow_c_stream__"):
        raise TypeError(f"expected a pyarrow Table or RecordBatch, got {type(data).__name__}")
    table = data if isinstance(data, pa.Table) else pa.table(data)
    if not checks.names("the table's columns", table.schema.names):
        raise ValueError("the table has no columns")
    return Pipeline.from_source(TableSource.of(table.cast(plain_schema(table.schema))))


def from_numpy(arrays: Mapping[str, Any] | Any) -> Pipeline:
    """Reads a copy of a dict of arrays, whose first axis is the rows. One array becomes the column `data`."""
    columns = arrays if isinstance(arrays, Mapping) else {"data": arrays}
    return from_arrow(make_batch({name: to_arrow(values, name) for name, values in columns.items()}))


def range(start: int, stop: int | None = None, step: int = 1) -> Pipeline:
    """The integers of Python's `range`, in the int64 column `id`."""
    bounds = (0, start) if stop is None else (start, stop)
    values = builtins.range(*(checks.integer("each bound of range", n, None) for n in (*bounds, step)))
    if max(abs(values.start), abs(values.stop), abs(values.stop - values.start)) >= 1 << 63:
        raise ValueError(f"{values} does not fit in int64")
    return Pipeline.from_source(RangeSource(values))
