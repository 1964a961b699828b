"""One schema for a dataset of many files."""

import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

import pyarrow as pa

from dataset_core.arrays.casts import recast
from dataset_core.arrays.types import map_type, plain_type
from dataset_core.arrays.widening import spell_schema
from dataset_core.errors import SchemaError

_PANDAS_INDEX = re.compile(r"__index_level_\d+__|Unnamed: 0")


def unify(schemas: dict[str, pa.Schema], columns: Sequence[str] | None, *, sparse: bool = False) -> pa.Schema:
    """One schema for all files: columns may be reordered or widened, and missing only if the format is `sparse`."""
    distinct: dict[pa.Schema, str] = {}
    for schema, run in itertools.groupby(schemas, schemas.get):  # comparing is far quicker than hashing
        distinct.setdefault(schema, next(run))
    fields = []
    for name in columns or _shared_names(list(distinct)):
        field, origin = None, ""
        for schema, file in distinct.items():
            if sparse and name not in schema.names:
                continue
            if schema.names.count(name) != 1:
                problem = "is repeated in" if name in schema.names else "is not in"
                holder = next((f", but is in {distinct[each]}" for each in distinct if name in each.names), "")
                raise SchemaError(
                    f"column {name!r} {problem} {file}, which has {schema.names}{holder * (name not in schema.names)}. "
                    "Pass columns=[...] with names that every file has once."
                )
            both = [pa.schema([each]) for each in (field, schema.field(name)) if each is not None]
            try:
                field = pa.unify_schemas(both, promote_options="permissive").field(0)
            except pa.ArrowException:
                raise SchemaError(
                    f"column {name!r} is {both[0].types[0]} in {origin} but {both[1].types[0]} in {file}. "
                    "Rewrite one of them, or leave the column out with columns=[...]."
                ) from None
            origin = origin or file
        if field is None:
            found = list(dict.fromkeys(name for schema in distinct for name in schema.names))
            raise SchemaError(
                f"column {name!r} is not in the first rows of {next(iter(schemas))}, which have {found}. "
                f"If it comes later, declare it: schema={{{name!r}: <pyarrow type>}}."
            )
        fields.append(field)
    return pa.schema(fields)


def _shared_names(schemas: list[pa.Schema]) -> list[str]:
    """pandas writes its unnamed index for some frames and not for others. It is a column only if all have it."""
    names = dict.fromkeys(name for schema in schemas for name in schema.names)
    return [name for name in names if not _PANDAS_INDEX.fullmatch(name) or all(name in each.names for each in schemas)]


def with_index(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """Adds pandas' index as nulls, for a file without one where every sampled file had it."""
    for field in schema:
        if _PANDAS_INDEX.fullmatch(field.name) and field.name not in batch.schema.names:
            batch = batch.append_column(field, pa.nulls(len(batch), field.type))
    return batch


def cast(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """Arrow cannot look values up in a dictionary of views, as polars writes, so those become plain first."""

    def leaf(each: pa.DataType) -> pa.DataType:
        return pa.dictionary(each.index_type, plain_type(each)) if pa.types.is_dictionary(each) else each

    try:
        return recast(array, kind)
    except pa.ArrowNotImplementedError:
        return array.cast(map_type(array.type, leaf)).cast(kind)


def settle(
    schemas: dict[str, pa.Schema], columns: Sequence[str] | None, declared: Mapping[str, pa.DataType]
) -> pa.Schema:
    """The schema of a format whose rows name their own columns. Declared types win, and need no sample."""
    names = columns or [*dict.fromkeys([*(name for each in schemas.values() for name in each.names), *declared])]
    open_names = [name for name in names if name not in declared]
    learned = unify(schemas, open_names, sparse=True) if open_names else pa.schema([])
    return pa.schema([(name, declared[name] if name in declared else learned.field(name).type) for name in names])


def refuse_new(names: Iterable[str], schema: pa.Schema, place: str) -> None:
    if new := [name for name in names if name not in schema.names]:
        raise SchemaError(
            f"{place} has {new[0]!r}, which the rows that set the schema lack. Declare it with "
            f"schema={{{new[0]!r}: <pyarrow type>}}, or leave it out with columns={schema.names}."
        )


def advice(kinds: Mapping[str, pa.DataType]) -> str:
    """The argument to paste."""
    return f"schema={spell_schema(kinds)}"


def first_bad(rows: pa.Array, attempt: Callable[[pa.Array], object]) -> int:
    """The row that makes `attempt` fail with a ValueError, found by halving."""
    start, stop = 0, len(rows)
    while stop - start > 1:
        middle = (start + stop) // 2
        try:
            attempt(rows[:middle])
            start = middle
        except ValueError:
            stop = middle
    return start
