"""Functions of whole batches. Their results may have any shapes, so each is stored *wrapped*, as one row."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from dataset_core.arrays.casts import CONVERSION_ERRORS, cast
from dataset_core.arrays.libraries import as_columns
from dataset_core.arrays.nested import list_parts, make_structs
from dataset_core.arrays.to_arrow import OPEN, make_batch, to_arrow
from dataset_core.arrays.to_numpy import to_numpy
from dataset_core.arrays.types import ArraySpec, Spec, fixed_shape, spec_of
from dataset_core.errors import SchemaError
from dataset_core.stages.base import Stage, StageRun
from dataset_core.stages.functions import FunctionStage

VALID = "_valid"
_VALUES, _SHAPE = "\0values", "\0shape"


def _is_array(kind: pa.DataType) -> bool:
    return bool(kind.num_fields) and kind.field(0).name == _VALUES


def is_wrapped(kind: pa.DataType) -> bool:
    return _is_array(kind) or bool(pa.types.is_struct(kind) and kind.num_fields and is_wrapped(kind.field(0).type))


def _as(values: pa.Array, kind: pa.DataType, name: str, *, declared: bool) -> pa.Array:
    try:
        return cast(values, kind, declared=declared)
    except CONVERSION_ERRORS as error:
        raise SchemaError(
            f"{name!r} holds {values.type} here, which does not fit {kind}: {error}. Return one dtype for every batch."
        ) from error


def _wrap(value: Any, name: str, declared: pa.DataType | None, planned: pa.DataType | None) -> pa.Array:
    if isinstance(value, Mapping):
        kinds = {} if planned is None or _is_array(planned) else {field.name: field.type for field in planned}
        children = [_wrap(each, f"{name}.{key}", None, kinds.get(key)) for key, each in value.items()]
        return pa.StructArray.from_arrays(children, list(value))
    single = isinstance(value, str | bytes) or not (getattr(value, "ndim", 1) and hasattr(value, "__len__"))
    values = to_arrow(
        [value.item() if hasattr(value, "detach") else value] if single else value, name, declared or OPEN
    )
    shape = [] if single else [len(values)]
    if declared is not None:
        values = _as(values, declared, name, declared=True)
    else:
        sizes, inner = fixed_shape(values.type)
        while values.type != inner:
            values = values.storage if isinstance(values, pa.ExtensionArray) else _items(values)
        shape += sizes
    if planned is not None and _is_array(planned):
        values = _as(values, planned.field(0).type.value_type, name, declared=False)
    bounds, sizes_array = _extent(len(values), tuple(shape))
    flat = pa.Array.from_buffers(pa.large_list(values.type), 1, [None, bounds], children=[values])
    # The number of axes is part of the type, for `element_spec`.
    return make_structs({_VALUES: flat, f"{_SHAPE}{len(shape)}": sizes_array}, 1)


def _items(lists: pa.Array) -> pa.Array:
    return lists.flatten() if lists.null_count else list_parts(lists)[1]


@functools.lru_cache(256)
def _extent(count: int, shape: tuple[int, ...]) -> tuple[pa.Buffer, pa.Array]:
    """The bounds of one list of so many values, and a shape. Making them costs as much as a cheap function."""
    return pa.py_buffer(np.array([0, count], np.int64)), pa.array([shape], pa.list_(pa.int64()))


def _unwrap(array: pa.Array, name: str, row: int) -> Any:
    if not _is_array(array.type):
        return {field.name: _unwrap(array.field(i), name, row) for i, field in enumerate(array.type)}
    values, shape = array.field(0)[row].values, tuple(array.field(1)[row].as_py())
    column = to_numpy(values, name)
    return column if isinstance(column, dict) else column.reshape(shape + column.shape[1:])


def unwrap(batches: pa.RecordBatch, row: int, *, arrow: bool = False) -> Any:
    """What a function returned for one batch."""
    columns = {
        name: _unwrap(array, name, row) for name, array in zip(batches.schema.names, batches.columns, strict=True)
    }
    return make_batch({name: to_arrow(values, name) for name, values in columns.items()}) if arrow else columns


def wrapped_spec(kind: pa.DataType) -> Spec:
    if not _is_array(kind):
        return {field.name: wrapped_spec(field.type) for field in kind}
    spec: ArraySpec | dict[str, Spec]
    spec = spec_of(kind.field(0).type.value_type, (None,) * int(kind.field(1).name.removeprefix(_SHAPE)))
    return spec


@dataclass(frozen=True, eq=False)
class MapStep(Stage):
    """`map` after `batch`. A group is one consumer's batch."""

    row_wise = False
    learns_schema = True

    stage: FunctionStage
    #: Makes batches of gathered rows, given their size and whether in Arrow. None if a function has wrapped them.
    finish: Callable[[pa.RecordBatch, int, bool], Iterator[Any]] | None = None

    @property
    def structure(self) -> str:
        return self.stage.structure

    @property
    def label(self) -> str:
        return self.stage.label

    @property
    def code(self) -> Callable[..., Any]:
        return self.stage.code

    def set_up(self) -> Any:
        return self.stage.set_up()

    def apply(self, batch: pa.RecordBatch, run: StageRun) -> pa.RecordBatch | None:
        arrow = getattr(self.stage, "arrow", False)
        given = next(self.finish(batch, len(batch), arrow)) if self.finish else unwrap(batch, 0, arrow=arrow)
        with self.stage.borrow(run) as reseed:
            result = self.stage.bind(run, run.seed, reseed)(given)
        if not (result := as_columns(result)):
            raise SchemaError("after `batch` a function must return a batch, as all consumers take every step")
        planned = {} if run.schema is None else dict(zip(run.schema.names, run.schema.types, strict=True))
        if planned and planned.keys() != set(result.keys()):
            raise SchemaError(f"the columns are {list(result)} here, but {list(planned)} in the schema")
        columns = {}
        for name in planned or result:
            columns[name] = _wrap(result[name], name, self.stage.declared.get(name), planned.get(name))
            if planned and columns[name].type != planned[name]:
                raise SchemaError(
                    f"{name!r} is {wrapped_spec(columns[name].type)} here, but {wrapped_spec(planned[name])} in the "
                    "first batch. Its sizes may differ between batches, but not its number of axes or its keys."
                )
        return make_batch(columns)
