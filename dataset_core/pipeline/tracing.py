"""Looking into a run: where its rows come from, and what it gave from a checkpoint on."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from dataset_core.checkpoints.changes import Policy
from dataset_core.checkpoints.saved import Checkpoints
from dataset_core.code_digest import code_digest
from dataset_core.compute import local
from dataset_core.order.blocks import State
from dataset_core.order.outline import Share
from dataset_core.order.stream import Stream
from dataset_core.plan.plan import ORIGIN_COLUMNS, Plan, Written
from dataset_core.protos import service_pb2 as pb
from dataset_core.stages.builtin import Select
from dataset_core.stages.functions import Filter


def with_origin(written: Written) -> Written:
    """The sources add the columns, so the stages in between must be ones that are sure to hand them on."""
    from dataset_core.sources.predicates import Where  # it loads pyarrow.dataset, which is slow to import

    if written.source:
        return replace(written, origin=True)
    stage = written.stage
    if written.op == "zip":
        raise ValueError("`with_origin` cannot follow `zip`, whose rows have several. Write it on one of its inputs.")
    if stage and not isinstance(stage, Filter) and (stage.code or not stage.never_adds):
        raise ValueError(
            f"`with_origin` cannot follow `{stage.label}`, which decides what columns there are. Write it straight "
            f"after the source, and hand {' and '.join(ORIGIN_COLUMNS)} on: in a function's row, or "
            "with pack(keep=...)."
        )
    if isinstance(stage, Select | Where) and stage.columns:
        stage = replace(stage, columns=tuple(dict.fromkeys((*stage.columns, *ORIGIN_COLUMNS))))
    return replace(written, stage=stage, inputs=tuple(map(with_origin, written.inputs)))


def start_at(plan: Plan, state: Mapping[str, Any], changed: Policy) -> local.Start:
    def start(description: pb.Description, share: Share) -> tuple[int, Stream, State | None]:
        code = [f"{stage.label} {code_digest(stage)}" for stage in plan.stages if stage.code]
        at = Checkpoints(description, code).load(state, lambda o: Stream(o, description.scans, share), changed)
        return at.epoch, at.stream, at.state and at.state["cursor"]

    return start
