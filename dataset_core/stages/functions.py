"""Stages that call the user's function."""

import abc
import functools
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from dataset_core.arrays import picks
from dataset_core.arrays.to_arrow import columns_of, conform, make_batch, to_arrow
from dataset_core.arrays.to_numpy import to_columns, to_rows
from dataset_core.arrays.types import holds_json
from dataset_core.errors import SchemaError
from dataset_core.seeds import borrowed_globals
from dataset_core.stages.base import Stage, StageRun

_SKIPPED: list[Any] = []  # stands for a skipped row's result: false, and no rows


def is_class(function: object) -> bool:
    return isinstance(function.func if isinstance(function, functools.partial) else function, type)


def _wants_rng(function: Callable[..., Any]) -> bool:
    try:
        parameter = inspect.signature(function).parameters.get("rng")
    except ValueError:  # some builtins have no signature
        return False
    bound = isinstance(function, functools.partial) and "rng" in function.keywords
    return parameter is not None and not bound


@dataclass(frozen=True, eq=False)
class FunctionStage(Stage):
    kind: ClassVar[str]
    learns_schema = True
    block_rows = range(1, 1024)

    function: Callable[..., Any]
    declared: Mapping[str, pa.DataType] = field(default_factory=dict)

    @property
    def structure(self) -> str:
        return self.kind

    @property
    def label(self) -> str:
        function = getattr(self.function, "func", self.function)
        return f"{self.kind}({getattr(function, '__name__', type(function).__name__)})"

    @property
    def code(self) -> Callable[..., Any]:
        return self.function

    def set_up(self) -> tuple[Callable[..., Any], bool]:
        function = self.function() if is_class(self.function) else self.function
        return function, _wants_rng(function)

    def bind(self, run: StageRun, seed: int, reseed: Callable[[int], None]) -> Callable[[Any], Any]:
        """The function, with all that it draws from seeded."""
        function: Callable[..., Any]
        function, wants_rng = run.tool
        reseed(seed)
        return functools.partial(function, rng=np.random.default_rng(seed)) if wants_rng else function

    def call_rows(self, rows: Sequence[Any], run: StageRun, finish: Callable[[Any], Any] | None = None) -> list[Any]:
        """The results, each passed through `finish`, up to the row at which the block fails or stops."""
        results: list[Any] = []
        made = counted = 0

        def rows_made() -> int:
            nonlocal made, counted
            made, counted = made + (0 if self.never_adds else sum(map(len, results[counted:]))), len(results)
            return made

        with borrowed_globals() as reseed:
            for stretch, seed in run.draws(rows_made):
                function = self.bind(run, seed, reseed)
                while len(results) < stretch.stop:
                    try:
                        for row in rows[len(results) : stretch.stop]:
                            results.append(finish(function(row)) if finish else function(row))
                    except Exception as cause:
                        if not run.block.reject(run.block.blame(cause, self.label, len(results)), len(results)):
                            return results
                        results.append(_SKIPPED)
        return results

    def build(self, columns: Mapping[str, Any], source: pa.Schema, carried: set[str], run: StageRun) -> pa.RecordBatch:
        """The output batch. While the schema is learned, `carried` columns keep their input types."""
        planned = run.schema
        if planned is None:
            if unknown := self.declared.keys() - columns.keys():
                raise SchemaError(f"schema= names {sorted(unknown)}, but the function returns {list(columns)}")
            carried |= {field.name for field in source if holds_json(field.type)}
            kinds = {name: source.field(name).type if name in carried else None for name in columns}
            kinds.update(self.declared)
        elif columns.keys() == set(planned.names):
            kinds = dict(zip(planned.names, planned.types, strict=True))
        else:
            raise SchemaError(f"the columns are {list(columns)} here, but {planned.names} in the schema")
        arrays = {}
        for name, kind in kinds.items():
            arrays[name] = array = to_arrow(columns[name], name, kind)
            if kind is not None and array.type != kind:
                # A float32 became a Python float on its way in, and may go back.
                rounding = name in source.names and source.field(name).type == kind
                arrays[name] = conform(array, kind, name, declared=name in self.declared, rounding=rounding)
        return make_batch(arrays)


class _RowMaker(FunctionStage):
    """Calls the function on each row and builds a batch of the rows that come back."""

    @abc.abstractmethod
    def outputs(self, rows: list[dict[str, Any]], run: StageRun) -> list[Any]: ...

    def apply(self, batch: pa.RecordBatch, run: StageRun) -> pa.RecordBatch | None:
        rows = list(to_rows(batch))
        inputs = columns_of(rows) if run.schema is None else {}  # before the function changes the dicts
        outputs = self.outputs(rows, run)
        if not outputs:
            return None
        columns = columns_of(outputs)
        carried = {name for name in inputs.keys() & columns.keys() if _keeps_type(inputs[name], columns[name])}
        return self.build(columns, batch.schema, carried, run)


def _keeps_type(before: list[Any], after: list[Any]) -> bool:
    """Python's scalars have no width, so one passed along, or a float, takes its column's again."""
    return set(map(id, after)) <= set(map(id, before)) or set(map(type, before + after)) == {float}


class Map(_RowMaker):
    kind = "map"

    @property
    def keeps_count(self) -> bool:
        return True

    def outputs(self, rows: list[dict[str, Any]], run: StageRun) -> list[Any]:
        skipped = len(run.block.skipped)
        results = self.call_rows(rows, run)
        if len(run.block.skipped) == skipped:
            return results
        kept = [result is not _SKIPPED for result in results]
        run.block.note_survivors(np.array(kept))
        return list(itertools.compress(results, kept))


class FlatMap(_RowMaker):
    kind = "flat_map"
    never_adds = False

    def outputs(self, rows: list[dict[str, Any]], run: StageRun) -> list[Any]:
        def expand(made: Any) -> list[Any]:
            # Copies, since a generator may yield one dict again and again, changing it in between.
            return [dict(each) if isinstance(each, dict) else each for each in made]

        results = self.call_rows(rows, run, expand)
        run.block.note_survivors(np.array(list(map(len, results))))
        return list(itertools.chain.from_iterable(results))


class Filter(FunctionStage):
    kind = "filter"
    learns_schema = False

    def apply(self, batch: pa.RecordBatch, run: StageRun) -> pa.RecordBatch:
        results = self.call_rows(list(to_rows(batch)), run, bool)
        keep = np.fromiter(map(bool, results), bool)
        run.block.note_survivors(keep)
        return picks.take(batch, np.flatnonzero(keep))


@dataclass(frozen=True, eq=False)
class MapBatches(FunctionStage):
    kind = "map_batches"
    row_wise = False
    never_adds = False
    block_rows = range(16, 65536)

    batch_size: int | None = None
    arrow: bool = False
    same_rows: bool = False

    @property
    def keeps_count(self) -> bool:
        return self.same_rows

    def apply(self, batch: pa.RecordBatch, run: StageRun) -> pa.RecordBatch | None:
        with borrowed_globals() as reseed:
            return self._call(self.bind(run, run.seed, reseed), batch, run)

    def _call(self, function: Callable[[Any], Any], batch: pa.RecordBatch, run: StageRun) -> pa.RecordBatch | None:
        size = self.batch_size or run.call_rows or len(batch)
        todo = [range(start, min(start + size, len(batch))) for start in range(0, len(batch), size)][::-1]
        outputs: list[pa.RecordBatch] = []
        while todo:
            rows = todo.pop()
            part = picks.cut(batch, rows)
            # A call that fails may have changed its input, which the retries need whole.
            part = picks.gather([part], None) if run.block.skip_errors else part
            given = part if self.arrow else to_columns(part)
            inputs = {} if self.arrow else dict(given)
            try:
                result = function(given)
            except Exception as cause:
                if run.block.skip_errors and len(rows) > 1:
                    todo += [rows[len(rows) // 2 :], rows[: len(rows) // 2]]
                    continue
                if run.block.reject(run.block.blame(cause, self.label, rows[0] if len(rows) == 1 else None), rows[0]):
                    continue
                break
            output = self._output(result, inputs, part, run)
            run.block.note(np.array([rows.start, len(output)]))
            # The function may reuse its output buffer in the next call.
            outputs.append(picks.gather([output], None) if todo else output)
            if run.schema is None and len(output):
                run = replace(run, schema=output.schema)
        outputs = [output for output in outputs if len(output)]
        return pa.concat_batches(outputs) if len(outputs) > 1 else next(iter(outputs), None)

    def _output(self, result: Any, inputs: dict[str, Any], part: pa.RecordBatch, run: StageRun) -> pa.RecordBatch:
        if isinstance(result, pa.RecordBatch | pa.Table):
            result = dict(zip(result.schema.names, result.columns, strict=True))
        if not isinstance(result, Mapping):
            raise SchemaError(f"expected a dict of arrays, a RecordBatch or a Table, got {type(result).__name__}")
        carried = {name for name in inputs.keys() & result.keys() if result[name] is inputs[name]}
        output = self.build(result, part.schema, carried, run)
        if self.same_rows and len(output) != len(part):
            raise SchemaError(
                f"it turned {len(part)} rows into {len(output)}, which it may not do after `take`, `skip` or `mix`. "
                "Write it before them."
            )
        return output
