"""The functions that start a pipeline. docs/sources.md describes each format.

`paths` is a file, a folder, a glob, or a list of those; `filesystem` is one of pyarrow.fs or fsspec. A format's
module is imported when it is used, so that importing the package stays quick.
"""

import builtins
import codecs
import functools
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from dataset_core import checks
from dataset_core.arrays.to_arrow import make_batch, to_arrow
from dataset_core.arrays.types import plain_schema
from dataset_core.code_digest import code_digest
from dataset_core.pipeline.building import Declared, Pipeline, _declared
from dataset_core.sources import python, schemas, streams
from dataset_core.sources.base import IndexedSource, Listing, Source, Split
from dataset_core.sources.files import FileSet, PathArg
from dataset_core.sources.memory import RangeSource, TableSource
from dataset_core.sources.parquet import ParquetSource

__all__ = [
    "IndexedSource",
    "Listing",
    "Source",
    "Split",
    "from_arrow",
    "from_generator",
    "from_indexable",
    "from_numpy",
    "range",
    "read_arrow",
    "read_csv",
    "read_files",
    "read_json",
    "read_numpy",
    "read_parquet",
    "read_text",
    "read_tfrecord",
    "read_tokens",
    "read_webdataset",
]

Names: TypeAlias = str | Iterable[str] | None


def read_parquet(
    paths: PathArg, columns: Names = None, *, filter: Any = None, partitioning: bool = True, filesystem: Any = None
) -> Pipeline:
    """Only `columns` are decoded. Folders named key=value become columns, unless `partitioning` is off.

    `filter` is a pyarrow expression or a list such as [("year", ">=", 2020)]. Partitions and row groups that
    cannot match it are not read.
    """
    found, names = FileSet.of(paths, filesystem), _names("columns", columns)
    if filter is None:
        return Pipeline.from_source(ParquetSource(found, names, None, partitioning))
    from dataset_core.sources.predicates import Predicate, Where

    predicate = Predicate.of(filter)
    return Pipeline.from_source(ParquetSource(found, names, predicate, partitioning))._then(Where(predicate, names))


def read_arrow(
    paths: PathArg, columns: Names = None, *, compression: str | None = "infer", filesystem: Any = None
) -> Pipeline:
    """Reads Arrow IPC files or streams, such as Feather files and those of Hugging Face datasets."""
    from dataset_core.sources.arrow_ipc import MappedArrowSource, StreamedArrowSource

    found = FileSet.of(paths, filesystem)
    wrapped = compression not in ("infer", None) or any(p.endswith(tuple(streams.SUFFIXES)) for p in found.patterns)
    if wrapped or filesystem is not None or any("://" in pattern for pattern in found.patterns):
        return Pipeline.from_source(StreamedArrowSource(found, *_stream_options(compression, columns)))
    return Pipeline.from_source(MappedArrowSource(found, _names("columns", columns)))


def read_csv(
    paths: PathArg,
    columns: Names = None,
    *,
    schema: Declared = None,
    delimiter: str | None = None,
    names: Names = None,
    header: bool | None = None,
    skip_rows: int = 0,
    quote: str | None = '"',
    escape: str | None = None,
    skip_spaces: bool = False,
    empty_rows: str | None = None,
    null_values: Iterable[str] | None = None,
    decimal: str = ".",
    thousands: str | None = None,
    encoding: str = "utf-8",
    compression: str | None = "infer",
    filesystem: Any = None,
) -> Pipeline:
    """Reads CSV or TSV. `schema` declares some columns' types; `names` is for files without a header.

    A first row that looks like data is refused, unless `header=True` says that it is the header.
    """
    from dataset_core.sources.csv_text import CsvSource
    from dataset_core.sources.csv_values import NULL_VALUES, Notation

    marks = {"delimiter": delimiter, "quote": quote, "escape": escape, "decimal": decimal, "thousands": thousands}
    for name, mark in marks.items():
        if mark is not None and (len(checks.text(name, mark)) > 1 or not mark.isascii() or mark in "\r\n"):
            raise ValueError(f"{name} must be one ASCII character, not a line end, got {mark!r}")
    if header not in (None, names is None):
        raise ValueError(
            "pass header=True for a file with a header, or names=[...] for one without. To replace a header, pass "
            f"names=[...] and skip_rows=1. Got header={header!r} and names={names!r}"
        )
    if empty_rows not in (None, "skip", "keep"):
        raise ValueError(f'empty_rows must be "skip" or "keep", got {empty_rows!r}')
    if decimal == thousands:
        raise ValueError(f"decimal and thousands must differ, got {decimal!r} for both")
    nulls = tuple([null_values] if isinstance(null_values, str) else null_values or ())
    if not all(isinstance(each, str) for each in nulls):
        raise TypeError(f"null_values must be strings, got {null_values!r}")
    return Pipeline.from_source(
        CsvSource(
            FileSet.of(paths, filesystem),
            *_stream_options(compression, columns, schema, encoding),
            delimiter,
            quote,
            escape,
            _names("names", names),
            checks.integer("skip_rows", skip_rows),
            Notation(NULL_VALUES if null_values is None else ("", *nulls), decimal, thousands),
            bool(header),
            bool(skip_spaces),
            empty_rows,
        )
    )


def read_json(
    paths: PathArg,
    columns: Names = None,
    *,
    schema: Declared = None,
    encoding: str = "utf-8",
    compression: str | None = "infer",
    filesystem: Any = None,
) -> Pipeline:
    """Reads JSON Lines, or one array of objects. A key that a row lacks is null; `schema` declares some columns' types.

    Row functions get what `json.loads` gives, whatever the first rows showed. Irregular columns are `pa.json_()`.
    """
    from dataset_core.sources.json_lines import JsonSource

    options = _stream_options(compression, columns, schema, encoding)
    return Pipeline.from_source(JsonSource(FileSet.of(paths, filesystem), *options))


def read_text(
    paths: PathArg, *, encoding: str = "utf-8", compression: str | None = "infer", filesystem: Any = None
) -> Pipeline:
    """A row for each line, blank ones too, without its ending, in the column `text`."""
    from dataset_core.sources.text import TextSource

    options = _stream_options(compression, encoding=encoding)
    return Pipeline.from_source(TextSource(FileSet.of(paths, filesystem), *options))


def read_tfrecord(
    paths: PathArg,
    columns: Names = None,
    *,
    schema: Declared = None,
    raw: bool = False,
    compression: str | None = "infer",
    filesystem: Any = None,
) -> Pipeline:
    """A column for each feature of `tf.Example`, or with `raw` each record's bytes in the column `record`."""
    from dataset_core.sources.tfrecord import TFRecordSource

    if raw and (columns is not None or schema is not None):
        raise ValueError("raw=True gives the one column `record`, so it takes neither columns nor schema")
    options = _stream_options(compression, columns, schema)
    return Pipeline.from_source(TFRecordSource(FileSet.of(paths, filesystem), *options, raw))


def read_webdataset(
    paths: PathArg,
    columns: Names = None,
    *,
    schema: Declared = None,
    split_at: str | None = None,
    compression: str | None = "infer",
    filesystem: Any = None,
) -> Pipeline:
    """A row for each sample: `__key__`, and a column for each suffix.

    A suffix starts at a name's first dot. Where that looks wrong, `split_at` must say "first" or "last".
    """
    from dataset_core.sources.webdataset import WebDatasetSource

    if split_at is not None:
        checks.choice("split_at", split_at, ("first", "last"))
    options = _stream_options(compression, columns, schema)
    return Pipeline.from_source(WebDatasetSource(FileSet.of(paths, filesystem), *options, split_at))


def read_files(
    paths: PathArg, *, labels: bool | Iterable[str] = False, extensions: Names = None, filesystem: Any = None
) -> Pipeline:
    """A row for each file, with `path` and `bytes`.

    `labels=True` adds `label_name`, the file's class folder, and `label`, its place among the sorted names. A list
    of names fixes the numbers instead.
    """
    from dataset_core.sources.folders import FolderSource

    suffixes = _names("extensions", extensions)
    suffixes = suffixes and tuple("." + each.lower().lstrip(".") for each in suffixes)
    classes = labels if isinstance(labels, bool) else checks.names("labels", labels)
    return Pipeline.from_source(FolderSource(FileSet.of(paths, filesystem), suffixes, classes))


def read_numpy(paths: PathArg | Mapping[str, PathArg], *, filesystem: Any = None) -> Pipeline:
    """Reads .npy files, whose first axis is the rows, as the column `data`; or a dict of column names to paths."""
    from dataset_core.sources.npy import NumpySource

    columns = paths if isinstance(paths, Mapping) else {"data": paths}
    _names("the columns", list(columns))
    return Pipeline.from_source(NumpySource({name: FileSet.of(each, filesystem) for name, each in columns.items()}))


def read_tokens(paths: PathArg, length: int, dtype: Any = None, *, filesystem: Any = None) -> Pipeline:
    """Cuts files of token ids into sequences of `length`, in the column `tokens`. What is left of each is not read.

    `dtype` is that of flat files, uint16 by default. Megatron's .idx, or a header of NumPy or llm.c, gives its own.
    """
    from dataset_core.sources.tokens import TokenSource

    try:
        kind = None if dtype is None else np.dtype(dtype)
    except (TypeError, ValueError):
        kind = np.dtype(object)
    if kind is not None and kind.kind not in "iu":
        raise ValueError(f'dtype must be one of NumPy\'s integer types, such as "uint16" or "int32", got {dtype!r}')
    return Pipeline.from_source(TokenSource(FileSet.of(paths, filesystem), checks.integer("length", length, 1), kind))


def from_indexable(dataset: Any, columns: Names = None, *, schema: Declared = None) -> Pipeline:
    """Reads any picklable object with `__len__` and `__getitem__`. `columns` names the values of a tuple."""
    if not (hasattr(type(dataset), "__len__") and hasattr(type(dataset), "__getitem__")):
        raise TypeError(f"expected an object with __len__ and __getitem__, got {type(dataset).__name__}")
    if isinstance(dataset, str | bytes | os.PathLike):
        raise TypeError(f"expected a dataset, got {dataset!r}; files are read with the read_ functions")
    # Hugging Face datasets know their own version.
    source = python.IndexSource(len(dataset), str(getattr(dataset, "_fingerprint", type(dataset).__name__)))
    lookup = functools.partial(python.get_item, dataset, _names("columns", columns))
    return Pipeline.from_source(source)._then(python.GetItem(lookup, _declared(schema)))


def from_generator(
    function: Callable[..., Iterable[Any]],
    shards: int | Iterable[Any] | None = None,
    *,
    shard_rows: int = 10_000,
    columns: Names = None,
    schema: Declared = None,
) -> Pipeline:
    """The rows that `function(shard)` yields for each shard, or that `function()` yields.

    It must yield the same rows each time it is called. `shard_rows` is a guess at their number, for planning.
    """
    if not callable(function):
        raise TypeError(f"expected a generator function, which workers can call again, got {function!r}")
    if isinstance(shards, str | bytes):
        raise TypeError(f"shards must be a number or a list, got {shards!r}")
    if shards is not None and not isinstance(shards, Iterable):
        shards = builtins.range(checks.integer("shards", shards, 1))
    listed = None if shards is None else tuple(shards)
    if listed == ():
        raise ValueError("the list of shards is empty")
    rows = checks.integer("shard_rows", shard_rows, 1)
    version = code_digest([function, listed, re.sub(r" at 0x\w+", "", repr(listed))])  # a Path shows only in its repr
    source = python.GeneratorSource(function, listed, rows, _names("columns", columns), _declared(schema), version)
    return Pipeline.from_source(source)


def from_arrow(data: Any) -> Pipeline:
    """Reads a copy of a Table, a RecordBatch, or anything else that exports an Arrow stream."""
    if not hasattr(data, "__arrow_c_stream__"):
        raise TypeError(f"expected a pyarrow Table or RecordBatch, got {type(data).__name__}")
    table = data if isinstance(data, pa.Table) else pa.table(data)
    if not checks.names("the table's columns", table.schema.names):
        raise ValueError("the table has no columns")
    schema = plain_schema(table.schema)
    columns = list(map(schemas.cast, table.columns, schema.types))
    return Pipeline.from_source(TableSource.of(pa.Table.from_arrays(columns, schema=schema)))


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


def _names(what: str, given: Names) -> tuple[str, ...] | None:
    names = None if given is None else checks.names(what, given)
    if names == ():
        raise ValueError(f"{what} must name at least one column, or be None for all")
    return names


def _stream_options(
    compression: str | None, columns: Names = None, schema: Declared = None, encoding: str = "utf-8"
) -> tuple[str | None, tuple[str, ...] | None, dict[str, pa.DataType], str]:
    """The fields that follow `paths` in a StreamSource."""
    if compression is not None:
        checks.choice("compression", compression, ["infer", *dict.fromkeys(streams.SUFFIXES.values())])
    try:
        encoding = codecs.lookup(checks.text("encoding", encoding)).name
    except LookupError:
        raise ValueError(f"encoding must be one that Python knows, such as 'cp1252', got {encoding!r}") from None
    return compression, _names("columns", columns), _declared(schema), encoding
