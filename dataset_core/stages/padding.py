"""`padded_batch`: a check of each row before `batch`, where one can be named and left out, and the padding after."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from dataset_core import checks
from dataset_core.arrays import nested
from dataset_core.arrays.padding import Arrays, Ints, Shape, axes_of, can_pad, padded_field, padding_of, type_for
from dataset_core.arrays.types import has_fields
from dataset_core.errors import SchemaError
from dataset_core.stages import sequences
from dataset_core.stages.base import Stage, StageRun
from dataset_core.stages.steps import VALID

#: For the first axis of every column whose rows differ in shape, or for the leading axes of some columns.
Sizes: TypeAlias = int | Mapping[str, int | Sequence[int | None] | None] | None
_Checked: TypeAlias = Mapping[str | None, Shape]  # None stands for every column
_Column: TypeAlias = tuple[pa.Field, pa.Array]


def _leaves(table: pa.Table) -> pa.Table:
    """With the fields of structs as columns, named as in `objects.bbox`."""
    return _leaves(table.flatten()) if any(map(has_fields, table.schema.types)) else table


def _leaves_of(schema: pa.Schema) -> pa.Schema:
    return _leaves(pa.Table.from_batches([], schema)).schema


def checked_sizes(argument: str, sizes: Sizes) -> _Checked:
    def shape(value: object) -> Shape:
        each = value if isinstance(value, list | tuple) else [value]
        return tuple(None if size in (None, -1) else checks.integer(f"a size in {argument}", size, 1) for size in each)

    if isinstance(sizes, Mapping):
        return {checks.text(f"a key of {argument}", name): shape(value) for name, value in sizes.items()}
    if isinstance(sizes, list | tuple):
        raise TypeError(f"{argument} must be one size, or a dict such as {{'boxes': (100, 4)}}, got {sizes!r}")
    return {} if sizes is None else {None: shape(sizes)}


@dataclass(frozen=True, eq=False)
class _Padding(Stage):
    shapes: _Checked
    multiple: _Checked
    pad: sequences.Padding
    bucketed: tuple[str, ...]  # the columns that `bucket_by_length` pads

    @property
    def label(self) -> str:
        return "padded_batch"

    @property
    def keeps_count(self) -> bool:
        return True

    def targets(self, schema: pa.Schema) -> dict[str, Shape]:
        """The columns to pad, with the sizes that all batches have."""
        schema = _leaves_of(schema)
        named = [self.column(schema, name).name for name in {**self.shapes, **self.multiple} if name]
        fields = [
            field
            for field in schema
            if field.name in named
            or (can_pad(field.type) and None in axes_of(field.type)[0] and field.name not in self.bucketed)
        ]
        sequences.check_arrays(self.label, fields, self.pad)
        return {field.name: self._target(field) for field in fields}

    def asked(self, sizes: _Checked, field: pa.Field) -> Shape:
        shape, rank = sizes.get(field.name, sizes.get(None, ())), len(axes_of(field.type)[0])
        if len(shape) > rank and not pa.types.is_null(axes_of(field.type)[1]):
            raise SchemaError(f"{self.label}: the rows of {field.name!r} have {rank} axes, and {shape} has more")
        return (*shape, *[None] * rank)[:rank]

    def _target(self, field: pa.Field) -> Shape:
        if field.name in self.bucketed:
            raise SchemaError(f"{self.label}: `bucket_by_length` pads {field.name!r}, so leave it out here")
        axes = zip(
            self.asked(self.shapes, field), axes_of(field.type)[0], self.asked(self.multiple, field), strict=True
        )
        return tuple(fixed or (own and -(-own // (step or 1)) * (step or 1)) for fixed, own, step in axes)


class Fit(_Padding):
    """Refuses a row that is larger than its fixed shape."""

    @property
    def structure(self) -> str:
        return "padded_batch(shapes=)"

    @property
    def may_reject(self) -> bool:
        return True

    def apply(self, batch: pa.RecordBatch, run: StageRun) -> pa.RecordBatch | None:
        targets = {name: shape for name, shape in self.targets(batch.schema).items() if any(shape)}
        leaves = _leaves(pa.table(batch))
        shapes = {name: Arrays.of(leaves[name].chunk(0), name).shapes for name in targets}
        over = {name: (shapes[name] > [size or np.inf for size in targets[name]]).sum(axis=1) for name in targets}

        def error(row: int) -> SchemaError:
            name = next(name for name in over if over[name][row])
            return SchemaError(
                f"{self.label}: {run.block.where(row)} has the shape {tuple(shapes[name][row].tolist())} in {name!r}, "
                f"which does not fit {targets[name]}. Give a larger shape, cut such rows in a `map`, or pass over "
                "them with skip_errors(n)."
            )

        return run.block.without(batch, np.flatnonzero(sum(over.values(), np.zeros(len(batch)))), error)


class Pad(_Padding):
    """It is given whole batches, and leaves their rows as rows, with one shape in each batch."""

    learns_schema = True  # for the sizes of a batch without a value

    @property
    def structure(self) -> str:
        return "padded_batch"

    def output_schema(self, schema: pa.Schema) -> pa.Schema:
        added = [each for name in self.targets(schema) for each in self._added(name)]
        sequences.check_added(self.label, _leaves_of(schema), added)
        return schema

    def apply(self, batch: pa.RecordBatch, run: StageRun) -> pa.RecordBatch | None:
        targets, size = self.targets(batch.schema), run.block.group_rows or len(batch)
        planned = None if run.schema is None else _leaves_of(run.schema)

        def within(fields: Iterable[pa.Field], arrays: Iterable[pa.Array], prefix: str) -> list[_Column]:
            columns, added = list[_Column](), list[_Column]()
            for field, array in zip(fields, arrays, strict=True):
                name = prefix + field.name
                if name in targets:
                    wanted = planned.field(name) if planned else targets[name]
                    made = self._padded(field.with_name(name), array, wanted, batch[VALID], size)
                    made = [(each.with_name(each.name.removeprefix(prefix)), values) for each, values in made]
                    columns, added = columns + made[:1], added + made[1:]
                elif has_fields(field.type) and any(each.startswith(f"{name}.") for each in targets):
                    inner, values = zip(*within(field.type, array.flatten(), f"{name}."), strict=True)
                    struct = pa.StructArray.from_arrays(values, fields=inner)
                    columns.append((field.with_type(struct.type), struct))
                else:
                    columns.append((field, array))
            return columns + added

        rows = batch.drop_columns(VALID)  # which stays last
        fields, arrays = zip(*within(rows.schema, rows.columns, ""), (batch.field(VALID), batch[VALID]), strict=True)
        return pa.RecordBatch.from_arrays(list(arrays), schema=pa.schema(fields))

    def _padded(
        self, given: pa.Field, array: pa.Array, made: "pa.Field | Shape", valid: pa.Array, size: int
    ) -> list[_Column]:
        """The column, then those that it gains. `made` is only a shape while the field is being learned."""
        name, pad = given.name, sequences.pad_of(self.pad, given.name)
        arrays = Arrays.of(array, name, pad)
        if isinstance(made, tuple):
            spare = tuple(np.maximum(1, arrays.shapes.max(axis=0)).tolist())
            made = padded_field(name, type_for(arrays.element, made), made, spare)
        padded = arrays.padded(self._shapes(arrays.shapes, given, made, valid, size), pad).as_arrow(made.type, name)
        own = arrays.shapes.astype(np.int32)
        sizes = pa.array(own[:, 0]), nested.fixed_lists(pa.array(own.ravel()), own.shape)
        added = zip(self._added(name), sizes, strict=False)
        return [(made, padded), *((pa.field(each, values.type), values) for each, values in added)]

    def _added(self, name: str) -> list[str]:
        later = None in self.shapes.get(name, ())[1:] or any(self.multiple.get(name, ())[1:])
        return [f"{name}_length", f"{name}_shape"][: 1 + later]

    def _shapes(self, own: Ints, given: pa.Field, made: pa.Field, valid: pa.Array, size: int) -> Ints:
        """What each row is padded to."""
        fixed, spare = padding_of(made) or ((), ())
        longest = own.reshape(-1, size, len(fixed)).max(axis=1)
        # Empty lists and fillers do not know their later axes, and a model needs them all the same.
        longest[:, 1:] = np.where(longest[:, :1] + longest[:, 1:], longest[:, 1:], spare[1:])
        longest[:, 0] = np.maximum(longest[:, 0], ~valid.fill_null(False).to_numpy(zero_copy_only=False)[::size])
        steps = np.array([step or 1 for step in self.asked(self.multiple, given)])
        known = np.array([each or 0 for each in fixed])
        shapes: Ints = np.where(known, known, -(-longest // steps) * steps).repeat(size, axis=0)
        if valid.null_count and fixed[0] is None:
            shapes[:, 0] = np.where(nested.valid_rows(valid), shapes[:, 0], own[:, 0])  # no room is spent on no row
        return shapes
