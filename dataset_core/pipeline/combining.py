"""Combining pipelines."""

import math
import numbers
from collections.abc import Iterable, Mapping
from dataclasses import replace

from dataset_core import checks
from dataset_core.pipeline.building import Pipeline
from dataset_core.plan.plan import Plan, Written
from dataset_core.stages.naming import Name

__all__ = ["concat", "mix", "zipped"]

SMALLEST_SHARE = 1e-9
Weights = Iterable[float] | Mapping[str, float]


def concat(pipelines: Pipeline | Iterable[Pipeline], *more: Pipeline) -> Pipeline:
    """The rows of each pipeline, one after the other. They must have the same columns."""
    inputs = _inputs("concat", [pipelines, *more] if isinstance(pipelines, Pipeline) or more else pipelines)
    for number, pipeline in enumerate(inputs[:-1]):
        if pipeline._endless:
            raise ValueError(
                f"input {number} of `concat` is endless, so the next would never be read. "
                "Give it a `take`, or write `concat(...).repeat()`."
            )
    return _combined(Written("concat"), inputs)


def mix(
    pipelines: Iterable[Pipeline] | Mapping[str, Pipeline],
    weights: Weights | None = None,
    *,
    until: str = "all",
    schedule: Mapping[int, Weights] | None = None,
    name_column: str | None = None,
) -> Pipeline:
    """Interleaves the pipelines' rows in proportion to `weights`, which are equal by default.

    With `until="all"`, an input that runs out drops out and the others go on, so every row comes once.
    With `until="first"` the mix ends there. Give an input `.repeat()` to keep its share for ever.

    `schedule` has the weights from given rows of the mix on. Inputs in a dict have names, by which their weights are
    given, `stats()` counts them and a checkpoint finds them. `name_column` adds a column with each row's.
    """
    names = checks.names("the names of `mix`", list(pipelines)) if isinstance(pipelines, Mapping) else ()
    inputs = _inputs("mix", pipelines.values() if isinstance(pipelines, Mapping) else pipelines, names)
    if not isinstance(schedule, Mapping | None):
        raise TypeError(f"schedule must be a dict of weights by the row that they begin at, got {schedule!r}")
    phases = {0: _shares([1] * len(inputs) if weights is None else weights, len(inputs), names, "weights")}
    for row, later in (schedule or {}).items():
        shares = _shares(later, len(inputs), names, f"the weights of schedule[{row!r}]")
        if checks.integer("each row of schedule", row) == 0 and weights is not None and shares != phases[0]:
            raise ValueError(f"weights={weights!r} and schedule[0]={later!r} both begin at row 0. Keep one of them.")
        phases[int(row)] = shares
    if name_column is not None:
        if not names:
            raise ValueError('name_column needs inputs with names, as in mix({"web": web, "books": books})')
        stages = (Name(checks.text("name_column", name_column), name) for name in names)
        inputs = [each._with(root=_named(each.plan.root, stage)) for each, stage in zip(inputs, stages, strict=True)]
    first, until = phases.pop(0), checks.choice("until", until, ("all", "first"))
    call = Written("mix", weights=first, until=until, names=names, schedule=tuple(sorted(phases.items())))
    return _combined(call, inputs)


def zipped(
    pipelines: Pipeline | Iterable[Pipeline] | Mapping[str, Pipeline], *more: Pipeline, strict: bool = True
) -> Pipeline:
    """Puts the pipelines' rows side by side. Those in a dict each become one column, which holds a dict.

    Inputs of unequal length are an error. With `strict=False`, the shortest ends them all.
    """
    names = checks.names("the names of `zip`", list(pipelines)) if isinstance(pipelines, Mapping) else ()
    listed = pipelines.values() if isinstance(pipelines, Mapping) else pipelines
    inputs = _inputs("zip", [pipelines, *more] if isinstance(pipelines, Pipeline) or more else listed, names)
    return _combined(Written("zip", until="all" if strict else "first", names=names), inputs)


def _named(written: Written, stage: Name) -> Written:
    """Before the calls that only count rows, where it shares a level with the input's other stages."""
    if written.op in ("repeat", "take", "skip"):
        return replace(written, inputs=(_named(written.inputs[0], stage),))
    return Written("stage", (written,), stage=stage)


def _inputs(name: str, pipelines: object, names: tuple[str, ...] = ()) -> list[Pipeline]:
    if isinstance(pipelines, Pipeline) or not isinstance(pipelines, Iterable):
        raise TypeError(f"`{name}` takes a list of pipelines, got {pipelines!r}")
    inputs = list(pipelines)
    if not inputs:
        raise ValueError(f"`{name}` needs at least one pipeline")
    for number, pipeline in zip(map(repr, names or range(len(inputs))), inputs, strict=True):
        if not isinstance(pipeline, Pipeline):
            raise TypeError(f"input {number} of `{name}` must be a pipeline, got {pipeline!r}")
        if last := "batch" if pipeline.plan.batching else "bucket_by_length" if pipeline.plan.bucketing else None:
            raise ValueError(f"input {number} of `{name}` has a `{last}`. Write `{name}([...]).{last}(...)`.")
    return inputs


def _shares(weights: object, count: int, names: tuple[str, ...], what: str) -> tuple[float, ...]:
    if isinstance(weights, Mapping):
        if unknown := [name for name in weights if name not in names]:
            known = f"the inputs are {list(names)}" if names else "the inputs have no names; give `mix` a dict of them"
            raise ValueError(f"{what} name the input {unknown[0]!r}, but {known}")
        if missing := [name for name in names if name not in weights]:
            raise ValueError(f"{what} leave out the input {missing[0]!r}. Give it 0 if it is not to be read.")
        weights = [weights[name] for name in names]
    listed = list(weights) if isinstance(weights, Iterable) else [None]
    if not all(isinstance(weight, numbers.Real) for weight in listed):
        raise TypeError(f"{what} must be a list of numbers, or a dict of them by name, got {weights!r}")
    values = [float(weight) for weight in listed if weight is not None]
    if len(values) != count:
        raise ValueError(f"there are {count} pipelines but {len(values)} {what.removeprefix('the ')}")
    total = sum(values)
    if not 0 < total < math.inf or min(values) < 0:
        raise ValueError(f"{what} must be finite, none below 0 and not all 0, got {values}")
    if any(0 < value / total < SMALLEST_SHARE for value in values):
        raise ValueError(f"each weight must be 0 or at least {SMALLEST_SHARE} of their sum, got {values}")
    # Rounded, so that [7, 3] and [0.7, 0.3] are the same mix.
    return tuple(float(f"{value / total:.12g}") for value in values)


def _combined(call: Written, inputs: list[Pipeline]) -> Pipeline:
    if len(inputs) == 1 and not call.names:
        return inputs[0]
    root = replace(call, inputs=tuple(pipeline.plan.root for pipeline in inputs))
    return Pipeline(Plan(root, skip_budget=sum(pipeline.plan.skip_budget for pipeline in inputs)))
