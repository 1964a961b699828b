"""Parquet's INT96 timestamps, which Spark, Hive and Impala write.

They hold any date to the nanosecond, and no Arrow type does. Arrow lets a date outside 1677 to 2262 wrap if it reads
nanoseconds, and drops digits if it reads microseconds. Reading both ways shows whether either has happened.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dataset_core.errors import SourceError

#: Opens a file's ParquetReader for a unit.
Opener = Callable[[str], Any]

_BATCH_ROWS = 1 << 16


class _Needs(NamedTuple):
    """A column's first value, if any, that only each unit holds."""

    column: str
    us: np.datetime64 | None
    ns: np.datetime64 | None


def leaves(metadata: pq.FileMetaData) -> list[int]:
    return [i for i in range(metadata.num_columns) if metadata.schema.column(i).physical_type == "INT96"]


def starts_fine(opener: Opener, columns: Sequence[str] | None) -> bool:
    """Whether the first rows of these columns need nanoseconds."""
    reader = opener("ns")
    wanted = [i for i in leaves(reader.metadata) if columns is None or reader.column_paths[i][0] in columns]
    first = next(_survey(opener, range(reader.num_row_groups), wanted), [])
    return any(needs.ns is not None for needs in first)


def check(opener: Opener, file: str, group: int, read: Sequence[int], unit: str) -> None:
    """Raises if `unit` would change a value of these leaves."""
    wanted = sorted(set(read).intersection(leaves(opener("ns").metadata)))
    for needs in (needs for batch in _survey(opener, [group], wanted) for needs in batch):
        if (value := needs.ns if unit == "us" else needs.us) is not None:
            problem = "has nanoseconds" if unit == "us" else "lies outside the years 1677 to 2262"
            raise SourceError(
                f"column {needs.column!r} of {file} holds the INT96 timestamp {value} in row group {group}, which "
                f"{problem}, but the files' first rows set the type to timestamp[{unit}]. Leave the column out with "
                "columns=[...], or rewrite the files in microseconds: "
                "pq.write_table(pq.read_table(file, coerce_int96_timestamp_unit='us'), new_file)."
            )


def _survey(opener: Opener, groups: Sequence[int], wanted: list[int]) -> Iterator[list[_Needs]]:
    if not wanted:
        return
    both = (opener(unit).iter_batches(_BATCH_ROWS, list(groups), wanted, use_threads=False) for unit in ("us", "ns"))
    for coarse, fine in zip(*both, strict=True):
        yield [_needs(name, _values(coarse[name]), _values(fine[name])) for name in coarse.schema.names]


def _needs(column: str, us: Any, ns: Any) -> _Needs:
    whole, rest = np.divmod(ns.view(np.int64), 1000)
    wrapped = whole != us.view(np.int64)
    return _Needs(column, next(iter(us[wrapped]), None), next(iter(ns[(rest != 0) & ~wrapped]), None))


def _values(array: pa.Array) -> Any:
    """All the timestamps in it, however they are nested."""
    if pa.types.is_map(array.type):
        return _values(array.values)
    if pa.types.is_struct(array.type):
        found = [_values(child) for child in array.flatten()]
        return np.concatenate([each for each in found if len(each)] or found[:1])
    if pa.types.is_nested(array.type):
        return _values(array.flatten())
    return (array.drop_null() if pa.types.is_timestamp(array.type) else pa.array([], pa.timestamp("us"))).to_numpy()
