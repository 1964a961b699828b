"""Looking at a pipeline from a notebook: its calls, its schema and its first rows."""

import contextlib
from collections.abc import Generator
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import pyarrow as pa

from dataset_core.arrays.to_arrow import unite
from dataset_core.compute.batches import BatchMaker
from dataset_core.compute.runner import Runner
from dataset_core.order.outline import Outline, Share
from dataset_core.plan import names
from dataset_core.plan.plan import Plan, Written
from dataset_core.stages.padding import Fit, Pad


def calls(plan: Plan) -> str:
    """As its user wrote them, with paths and the names of functions. It touches no file."""
    labels = dict(zip(map(id, plan.stages), names.of_stages(plan.stages), strict=True))

    def shown(written: Written) -> Written:
        stand_in: Any = SimpleNamespace()
        if written.source:
            stand_in.name = names.of_input(Plan(written))
            return replace(written, source=stand_in)
        if isinstance(written.stage, Fit | Pad):
            return shown(written.inputs[0])
        if stage := written.stage:
            stand_in.structure = labels[id(stage)] if stage.code else stage.structure
        return replace(written, inputs=tuple(map(shown, written.inputs)), stage=stage and stand_in)

    batch = str(plan.batching)
    if plan.batching and plan.bucketing and plan.bucketing.tokens:
        batch = f"batch(tokens={plan.bucketing.tokens}, remainder={plan.batching.remainder!r})"
    batch = "padded_" * any(isinstance(stage, Pad) for stage in plan.stages) + batch
    return shown(plan.root).spelled(batch) + (f".skip_errors({plan.skip_budget})" if plan.skip_budget else "")


def schema_of(plan: Plan) -> pa.Schema | None:
    """None if a function makes its batches, which may then have any shapes."""
    with contextlib.closing(Runner(plan)) as runner:
        description = runner.describe()
    outline = Outline.from_json(description.outline)
    maker = BatchMaker.of(outline, Share.of(plan.batching), "arrow", description)
    return None if outline.root.wrapped else maker.output_schema


def first_rows(batches: Generator[pa.RecordBatch, None, None], count: int) -> pa.Table | None:
    """None if there is no batch."""
    found, rows = [], 0
    with contextlib.closing(batches):
        for batch in batches:
            found.append(batch[: count - rows])
            if (rows := rows + len(batch)) >= count:
                break
    if not found:
        return None
    return pa.table({field.name: unite([each[field.name] for each in found], field.type) for field in found[0].schema})
