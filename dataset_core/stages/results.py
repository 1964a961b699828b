"""Holding what a function returns to the dataset's schema, and learning that schema from a sample."""

import contextlib
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from dataset_core.arrays.carried import settled
from dataset_core.arrays.casts import CONVERSION_ERRORS, cast
from dataset_core.arrays.to_arrow import OPEN, make_batch, to_arrow, unite
from dataset_core.arrays.types import is_list, numpy_dtype
from dataset_core.arrays.widening import common_type, spell_schema
from dataset_core.errors import SchemaError


class Misfit(SchemaError):
    """A column disagrees with the schema. `wanted` would hold both its values and the earlier ones."""

    def __init__(self, problem: str, wanted: Mapping[str, pa.DataType], declared: Mapping[str, pa.DataType]) -> None:
        advice = f", or declare schema={spell_schema({**declared, **wanted})}" if wanted else ""
        super().__init__(f"{problem}. Return one type and shape throughout{advice}.")
        self.problem, self.wanted = problem, wanted


class Results:
    """Stores the columns of one output. `planned` is None while the schema is learned."""

    def __init__(self, declared: Mapping[str, pa.DataType], planned: pa.Schema | None) -> None:
        self.declared, self._planned = declared, planned

    def kinds(self, columns: Mapping[str, Any]) -> dict[str, pa.DataType | None]:
        """The columns in the schema's order, each with its type if that is known."""
        if self._planned is None:
            if unknown := self.declared.keys() - columns.keys():
                raise SchemaError(f"schema= names {sorted(unknown)}, but the function returns {list(columns)}")
            return {name: self.declared.get(name) for name in columns}
        names = self._planned.names
        if columns.keys() != set(names):
            raise SchemaError(f"the columns are {list(columns)} here, but {names} in the schema")
        return dict(zip(names, self._planned.types, strict=True))

    def column(self, values: Any, name: str, kind: pa.DataType | None, carried: pa.DataType = OPEN) -> pa.Array:
        """With no `kind`, it has the type of its values, but for what it has `carried` over from the input."""
        array = to_arrow(values, name, carried if kind is None else kind)
        if kind is None:
            with contextlib.suppress(*CONVERSION_ERRORS):
                return cast(array, settled(carried, array.type))
            return array
        try:
            return cast(array, kind, declared=name in self.declared)
        except CONVERSION_ERRORS as error:
            reason = f" ({error})" if str(error) else ""
            problem = f"column {name!r} is {array.type} here, but {kind} in the dataset's schema{reason}"
            raise Misfit(problem, _wanted(name, kind, array.type), self.declared) from None

    def batch(self, arrays: Mapping[str, "pa.Array | Misfit"]) -> pa.RecordBatch:
        """Names every column that does not fit, so that one `schema=` settles them all."""
        if misfits := [each for each in arrays.values() if isinstance(each, Misfit)]:
            wanted = {name: kind for misfit in misfits for name, kind in misfit.wanted.items()}
            raise Misfit("; ".join(misfit.problem for misfit in misfits), wanted, self.declared)
        return make_batch(arrays)


def is_unchanged(kind: pa.DataType, before: Sequence[Any], after: Sequence[Any]) -> bool:
    """Whether a column of scalars was passed along whole. Then its Arrow array can be, too."""
    scalars = not getattr(kind, "storage_type", kind).num_fields and not isinstance(kind, pa.JsonType)
    return scalars and len(before) == len(after) and all(map(operator.is_, before, after))


def joined(outputs: Sequence[pa.RecordBatch]) -> pa.RecordBatch | None:
    """Outputs end to end. While the schema is learned they may differ, and get types that hold them all."""
    if len(outputs) < 2:
        return next(iter(outputs), None)
    schema = outputs[0].schema
    if all(output.schema.equals(schema) for output in outputs):
        return pa.concat_batches(outputs)
    for output in outputs:
        Results({}, schema).kinds(dict.fromkeys(output.schema.names))
    arrays = {}
    for name in schema.names:
        try:
            arrays[name] = unite([output[name] for output in outputs])
        except CONVERSION_ERRORS as error:
            raise Misfit(f"column {name!r} cannot be stored: {error}", {}, {}) from None
    return make_batch(arrays)


def _wanted(name: str, planned: pa.DataType, found: pa.DataType) -> dict[str, pa.DataType]:
    if (kind := common_type(planned, found)) is not None:
        return {name: kind}
    return {name: pa.json_()} if _suits_json(planned) and _suits_json(found) else {}


def _suits_json(kind: pa.DataType) -> bool:
    if is_list(kind) or pa.types.is_struct(kind):
        return all(_suits_json(kind.field(i).type) for i in range(kind.num_fields))
    return numpy_dtype(kind).kind in "biuf" or kind in (pa.null(), pa.string(), pa.large_string(), pa.json_())
