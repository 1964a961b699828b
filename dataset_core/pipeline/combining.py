"""Combining pipelines."""

import math
import numbers
from collections.abc import Iterable
from dataclasses import replace

from dataset_core import checks
from dataset_core.pipeline.building import Pipeline
from dataset_core.plan.plan import Plan, Written

__all__ = ["concat", "mix"]

SMALLEST_SHARE = 1e-9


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


def mix(pipelines: Iterable[Pipeline], weights: Iterable[float] | None = None, *, until: str = "all") -> Pipeline:
    """Interleaves the pipelines' rows in proportion to `weights`, which are equal by default.

    With `until="all"`, an input that runs out drops out and the others go on, so every row comes once.
    With `until="first"` the mix ends there. Give an input `.repeat()` to keep its share for ever.
    """
    inputs = _inputs("mix", pipelines)
    shares = _shares([1] * len(inputs) if weights is None else weights, len(inputs))
    return _combined(Written("mix", weights=shares, until=checks.choice("until", until, ("all", "first"))), inputs)


def _inputs(name: str, pipelines: object) -> list[Pipeline]:
    if isinstance(pipelines, Pipeline) or not isinstance(pipelines, Iterable):
        raise TypeError(f"`{name}` takes a list of pipelines, got {pipelines!r}")
    inputs = list(pipelines)
    if not inputs:
        raise ValueError(f"`{name}` needs at least one pipeline")
    for number, pipeline in enumerate(inputs):
        if not isinstance(pipeline, Pipeline):
            raise TypeError(f"input {number} of `{name}` must be a pipeline, got {pipeline!r}")
        if last := "batch" if pipeline.plan.batching else "bucket_by_length" if pipeline.plan.bucketing else None:
            raise ValueError(f"input {number} of `{name}` has a `{last}`. Write `{name}([...]).{last}(...)`.")
    return inputs


def _shares(weights: object, count: int) -> tuple[float, ...]:
    listed = list(weights) if isinstance(weights, Iterable) else [None]
    if not all(isinstance(weight, numbers.Real) for weight in listed):
        raise TypeError(f"weights must be a list of numbers, got {weights!r}")
    values = [float(weight) for weight in listed if weight is not None]
    if len(values) != count:
        raise ValueError(f"there are {count} pipelines but {len(values)} weights")
    total = sum(values)
    if not 0 < total < math.inf or min(values) < 0:
        raise ValueError(f"weights must be finite, none below 0 and not all 0, got {values}")
    if any(0 < value / total < SMALLEST_SHARE for value in values):
        raise ValueError(f"each weight must be 0 or at least {SMALLEST_SHARE} of their sum, got {values}")
    # Rounded, so that [7, 3] and [0.7, 0.3] are the same mix.
    return tuple(float(f"{value / total:.12g}") for value in values)


def _combined(call: Written, inputs: list[Pipeline]) -> Pipeline:
    if len(inputs) == 1:
        return inputs[0]
    root = replace(call, inputs=tuple(pipeline.plan.root for pipeline in inputs))
    return Pipeline(Plan(root, skip_budget=sum(pipeline.plan.skip_budget for pipeline in inputs)))
