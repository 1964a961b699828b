"""Stages that call the user's function."""

import abc
import functools
import inspect
import itertools
import operator
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dataset_core.arrays import carried, picks, surprises
from dataset_core.arrays.collecting import Collector, RowError
from dataset_core.arrays.json_values import json_texts
from dataset_core.arrays.libraries import as_columns
from dataset_core.arrays.objects import in_row_form, is_plain, snapshot
from dataset_core.arrays.to_arrow import OPEN, types_of
from dataset_core.arrays.to_numpy import as_dicts
from dataset_core.arrays.unreadable import UnreadableError, column_for_function, values_for_function
from dataset_core.arrays.widening import is_number
from dataset_core.errors import SchemaError
from dataset_core.seeds import Owned, borrowed_globals, new_generator
from dataset_core.stages.base import Stage, StageRun, reaches_row_function
from dataset_core.stages.held import HELD, HeldColumn, without_pickles
from dataset_core.stages.own_generators import survey
from dataset_core.stages.results import Misfit, Results, is_unchanged, joined
from dataset_core.stages.row_order import RowOrder

Columns = dict[str, list[Any]]
Rows = Iterator[dict[str, Any]]
Function = Callable[[Any], Any]
_CALLERS = (__name__, Collector.__module__)


def is_class(function: object) -> bool:
    return isinstance(function.func if isinstance(function, functools.partial) else function, type)


def _unbound(function: Callable[..., Any], name: str) -> inspect.Parameter | None:
    try:
        parameter = inspect.signature(function).parameters.get(name)
    except ValueError:  # some builtins have no signature
        return None
    return None if isinstance(function, functools.partial) and name in function.keywords else parameter


def _wants_epoch(function: Callable[..., Any]) -> bool:
    """Not if it has one of its own, as `lambda row, epoch=epoch` does in a loop over epochs."""
    parameter = _unbound(function, "epoch")
    return parameter is not None and any(parameter.default is each for each in (parameter.empty, None, 0))


class Tool(NamedTuple):
    function: Callable[..., Any]
    wants_rng: bool
    wants_epoch: bool
    owned: Owned
    may_draw: bool

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "Tool":
        return cls(function, _unbound(function, "rng") is not None, _wants_epoch(function), *survey(function))


def _uses_globals(run: StageRun) -> bool:
    """Whether anything in the function, or in the objects that it is given, might draw a number other than by `rng`."""
    return bool(run.tool.may_draw or run.block.held)


@dataclass(frozen=True, eq=False)
class FunctionStage(Stage):
    kind: ClassVar[str]
    learns_schema = True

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

    def set_up(self) -> Tool:
        return Tool.of(self.function() if is_class(self.function) else self.function)

    def borrow(self, run: StageRun) -> AbstractContextManager[Callable[[int], None]]:
        return borrowed_globals(run.tool.owned, quick=run.block.group_rows > 0)

    def bind(self, run: StageRun, seed: int, reseed: Callable[[int], None]) -> Callable[[Any], Any]:
        """The function, with all that it draws from seeded."""
        tool: Tool = run.tool
        if _uses_globals(run):
            reseed(seed)
        function = functools.partial(tool.function, epoch=run.block.epoch) if tool.wants_epoch else tool.function
        if not tool.wants_rng:
            return function
        rng = new_generator(seed, quick=run.block.group_rows > 0)
        return lambda given: function(given, rng=rng)  # a `partial` with a keyword costs 0.2 microseconds more a call


class _RowFunction(FunctionStage):
    takes_objects = True
    takes_surprises = True
    makes: ClassVar[str]

    def inputs(self, batch: pa.RecordBatch, run: StageRun) -> Columns:
        columns = {}
        for name, array, python_lists in surprises.row_columns(batch):
            if array.type != HELD:
                columns[name] = values_for_function(array, name, python_lists)
                continue
            columns[name] = values = run.block.held[name].at(array)
            if types_of(values) & {dict, list, tuple}:
                columns[name] = list(map(in_row_form, values))
        return columns

    def opened(self, batch: pa.RecordBatch, inputs: Columns, run: StageRun) -> tuple[Columns, StageRun]:
        """What to call the function with, so that it sees what JSON rows hold beyond their columns."""
        if not surprises.has_entries(batch):
            return inputs, run
        changed = (each.name for each in run.schema or () if each.name not in inputs or each != batch.field(each.name))
        function = surprises.Opening(run.tool.function, self.makes, {*changed, *self.declared})
        hidden = {surprises.NAME: batch[surprises.NAME].to_pylist()}
        return inputs | hidden, replace(run, tool=run.tool._replace(function=function))

    def call_rows(
        self, columns: Columns, run: StageRun, call: Callable[[Rows, Function], None], made: Callable[[], int] = int
    ) -> NDArray[np.bool_]:
        """Has `call` apply the function to rows. Says which had a result, up to where the block failed or stopped."""
        first, *others = columns.values()
        ahead, good, done = iter(first), np.ones(len(first), bool), 0
        rows = as_dicts(columns, [ahead, *others])
        seeded, function = run.tool.wants_rng or _uses_globals(run), run.tool.function
        with self.borrow(run) as reseed:
            for stretch, seed in run.draws(made, seeded=seeded):
                function = self.bind(run, seed, reseed) if seeded or not done else function
                while done < stretch.stop:
                    try:
                        call(itertools.islice(rows, stretch.stop - done), function)
                        done = stretch.stop
                    except (UnreadableError, RowError):
                        raise
                    except Exception as cause:
                        done = len(first) - operator.length_hint(ahead)
                        if not run.block.reject(run.block.blame(_from_user(cause), self.label, done - 1), done - 1):
                            return good[: done - 1]
                        good[done - 1] = False
        return good[:done]


def _from_user(error: Exception) -> Exception:
    """Leaves out the frames between the one that caught it and the user's function."""
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_next.tb_frame.f_globals.get("__name__") in _CALLERS:
        frames = frames.tb_next
    return error.with_traceback(frames)


def _survivors(good: NDArray[np.bool_], counts: list[int] | list[bool], run: StageRun) -> NDArray[np.int64]:
    """Records how many rows came of each, given those of the `good` ones."""
    every = np.zeros(len(good), np.int64)
    every[good] = np.fromiter(counts, np.int64, len(counts))
    run.block.note_survivors(every)
    return every


class _RowMaker(_RowFunction):
    """Calls the function on each row and builds a batch of the rows that come back."""

    @abc.abstractmethod
    def outputs(self, columns: Columns, run: StageRun, given: Container[int]) -> Columns: ...

    def apply(self, batch: pa.RecordBatch, run: StageRun) -> pa.RecordBatch | None:
        inputs = before = self.inputs(batch, run)
        given = _given(batch, inputs)
        if run.schema is None:  # what is passed along is told by its identity, and the function may change dicts
            given.update(carried.array_ids(inputs))
            before = {name: [snapshot(value, given) for value in values] for name, values in inputs.items()}
        if not (columns := self.outputs(*self.opened(batch, inputs, run), given)):
            return None
        hidden = columns.pop(surprises.NAME, None)
        results = Results(self.declared, None if run.schema is None else surprises.visible(run.schema))
        sources, arrays = dict(zip(batch.schema.names, batch.columns, strict=True)), {}
        for name, kind in results.kinds(columns).items():
            values, source = columns[name], sources.get(name)
            same_type = source is not None and source.type != HELD and (kind is None or kind == source.type)
            if source is not None and same_type and is_unchanged(source.type, before[name], values):
                arrays[name] = source
            else:
                hint = _carried(batch, before, name, values) if kind is None else OPEN
                arrays[name] = self._column(values, name, kind, hint, results, run)
        return surprises.carried_on(results.batch(arrays), batch, hidden)

    def _column(
        self, values: list[Any], name: str, kind: pa.DataType | None, hint: pa.DataType, results: Results, run: StageRun
    ) -> "pa.Array | Misfit":
        """What Arrow would change or cannot hold stays as it is, for as long as no stage needs it in Arrow."""
        may_hold = name not in self.declared and bool(run.later)
        objects = (
            may_hold and reaches_row_function(name, run.later) and not is_plain(values, hint if kind is None else kind)
        )
        if not objects and not (may_hold and kind == HELD):
            try:
                return results.column(values, name, None if kind == HELD else kind, hint)
            except SchemaError as error:
                if not may_hold:
                    if isinstance(error, Misfit):
                        return error
                    raise
        return run.block.held.hold(name, HeldColumn(values, HELD if kind is None else kind, self.label, self.declared))


def _given(batch: pa.RecordBatch, inputs: Columns) -> set[int]:
    """The ids of the objects in the input, and of the memory that its arrays are views of."""
    given = set[int]()
    for kind, values in zip(surprises.visible(batch.schema).types, inputs.values(), strict=True):
        if kind == HELD:
            given.update(map(id, values))
        elif type(values[0]) is np.ndarray and values[0].base is not None:
            given.add(id(values[0].base))
    return given - {id(None)}


def _carried(batch: pa.RecordBatch, before: Columns, name: str, values: list[Any]) -> pa.DataType:
    if name in before:
        return carried.carried_type(batch.schema.field(name).type, before[name], values)
    for source in batch.schema:  # JSON stays so under another name, since no other type holds it
        if isinstance(source.type, pa.JsonType) and json_texts(values) == json_texts(before[source.name]):
            return source.type
    return OPEN


class Map(_RowMaker):
    kind = "map"
    makes = "row"

    @property
    def keeps_count(self) -> bool:
        return True

    def outputs(self, columns: Columns, run: StageRun, given: Container[int]) -> Columns:
        made = Collector(given)
        if not (good := self.call_rows(columns, run, made.extend)).all():
            run.block.note_survivors(good)
        return made.columns


class FlatMap(_RowMaker):
    kind = "flat_map"
    makes = "rows"
    never_adds = False

    def outputs(self, columns: Columns, run: StageRun, given: Container[int]) -> Columns:
        # A generator may change even its input between two rows.
        made, ends = Collector(given if run.schema is None else ()), [0]

        def call(rows: Rows, function: Function) -> None:
            try:
                for row in rows:
                    made.extend(function(row))
                    ends.append(len(made))
            finally:
                made.cut(ends[-1])

        _survivors(self.call_rows(columns, run, call, made.__len__), np.diff(ends).tolist(), run)
        return made.columns


class Filter(_RowFunction):
    kind = "filter"
    makes = "verdict"
    learns_schema = False

    def output_schema(self, schema: pa.Schema) -> pa.Schema:
        return without_pickles(schema)

    def apply(self, batch: pa.RecordBatch, run: StageRun) -> pa.RecordBatch:
        verdicts: list[bool] = []

        def call(rows: Rows, function: Function) -> None:
            for row in rows:
                verdicts.append(not not function(row))  # noqa: SIM208 (twice as quick as `bool`)

        keep = _survivors(self.call_rows(*self.opened(batch, self.inputs(batch, run), run), call), verdicts, run)
        return picks.take(batch, np.flatnonzero(keep))


@dataclass(frozen=True, eq=False)
class MapBatches(FunctionStage):
    kind = "map_batches"
    row_wise = False
    never_adds = False

    batch_size: int | None = None
    arrow: bool = False
    same_rows: bool = False

    @property
    def keeps_count(self) -> bool:
        return self.same_rows

    def apply(self, batch: pa.RecordBatch, run: StageRun) -> pa.RecordBatch | None:
        with self.borrow(run) as reseed:
            return self._call(self.bind(run, run.seed, reseed), batch, run)

    def _call(self, function: Callable[[Any], Any], batch: pa.RecordBatch, run: StageRun) -> pa.RecordBatch | None:
        size = self.batch_size or run.call_rows or len(batch)
        todo = [range(start, min(start + size, len(batch))) for start in range(0, len(batch), size)][::-1]
        outputs: list[pa.RecordBatch] = []
        while todo:
            rows = todo.pop()
            part = picks.cut(batch, rows)
            # A call that fails may have changed its input, which the retries need whole.
            part = picks.copy(part) if run.block.skip_errors else part
            order = RowOrder(part) if run.block.group_rows else None
            names = part.schema.names
            given = {} if self.arrow else dict(zip(names, map(column_for_function, part.columns, names), strict=True))
            inputs = _Inputs(part, _outline(given), {} if self.arrow else _entries(given, deep=run.schema is None))
            try:
                result = function(part if self.arrow else given)
            except UnreadableError:
                raise
            except Exception as cause:
                if run.block.skip_errors and len(rows) > 1:
                    todo += [rows[len(rows) // 2 :], rows[: len(rows) // 2]]
                    continue
                if run.block.reject(run.block.blame(cause, self.label, rows[0] if len(rows) == 1 else None), rows[0]):
                    continue
                break
            output = self._output(as_columns(result), inputs, run)
            made = 0 if output is None else len(output)
            if self.same_rows and made != len(part):
                raise SchemaError(
                    f"it turned {len(part)} rows into {made}, which it may not do after `take`, `skip` or `mix`. "
                    "Write it before them."
                )
            run.block.note(np.array([rows.start, made]))
            if output is not None and made:
                if order is not None and (evidence := order.evidence(output)) is not None:
                    run.block.note(evidence)
                # The function may reuse its output buffer in the next call.
                outputs.append(picks.copy(output) if todo else output)
        return joined(outputs)

    def _output(self, columns: Mapping[str, Any], inputs: "_Inputs", run: StageRun) -> pa.RecordBatch | None:
        if all(map(_is_empty, columns.values())):
            return None
        results, arrays = Results(self.declared, run.schema), {}
        for name, kind in results.kinds(columns).items():
            try:
                arrays[name] = self._column(columns[name], name, kind, inputs, results)
            except Misfit as misfit:
                arrays[name] = misfit
        return results.batch(arrays)

    def _column(
        self, values: Any, name: str, kind: pa.DataType | None, inputs: "_Inputs", results: Results
    ) -> pa.Array:
        if name not in inputs.given:
            return results.column(values, name, kind)
        source, before = inputs.batch[name], inputs.entries[name]
        passed = carried.is_passed_along(inputs.given[name], values)
        if (
            passed
            and isinstance(before, list)
            and (kind is None or kind == source.type)
            and is_unchanged(source.type, before, values)
        ):
            return source
        hint = carried.carried_column_type(source.type, before, values) if kind is None else OPEN
        array = results.column(values, name, kind, hint)
        return (
            carried.with_nulls_of(source, array)
            if passed and (source.null_count or not is_number(source.type))
            else array
        )


class _Inputs(NamedTuple):
    """A batch function's input as it was before the call."""

    batch: pa.RecordBatch
    given: dict[str, Any]  # the very arrays
    entries: dict[str, Any]  # the same, with a list for each flat object array


def _outline(column: Any) -> Any:
    return {name: _outline(each) for name, each in column.items()} if type(column) is dict else column


def _entries(column: Any, *, deep: bool) -> Any:
    if type(column) is dict:
        return {name: _entries(each, deep=deep) for name, each in column.items()}
    if type(column) is not np.ndarray or column.dtype != object or column.ndim > 1:
        return column
    values = column.tolist()
    return list(map(snapshot, values, itertools.repeat(set(carried.array_ids(values))))) if deep else values


def _is_empty(column: Any) -> bool:
    if isinstance(column, Mapping):
        return all(map(_is_empty, column.values()))
    try:
        return not len(column)
    except TypeError:  # a scalar, which is refused with its name
        return False
