"""The saved form of a dataset's position. docs/resume.md describes it."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from dataset_core.compute import released
from dataset_core.errors import CheckpointError
from dataset_core.order.blocks import Known, State
from dataset_core.order.outline import Node, Outline, Sizes
from dataset_core.order.stream import Stream
from dataset_core.plan.levels import topped, untopped
from dataset_core.protos import service_pb2 as pb
from dataset_core.seeds import derive

FORMAT_VERSION = 3
_AFRESH = "or start from the beginning of an epoch with set_epoch()"


@dataclass(frozen=True)
class Position:
    epoch: int
    stream: Stream
    state: State | None  # None at the start of the epoch


def _structure(description: pb.Description, *, old: bool) -> str:
    text = description.old_structure if old else description.structure
    return text if len(text) <= 500 else f"{text[:480]}...{derive(text):016x}"


def _sized(outline: Outline) -> list[Node]:
    return [
        node
        for node in untopped(outline).nodes
        if node.op in ("scan", "level", "shuffle", "buckets", "repeat", "passes")
    ]


def save(dataset: pb.Dataset, position: Position) -> dict[str, Any]:
    outline = position.stream.outline
    sizes = (
        {"cuts": released.cuts_of(outline)} if outline.old else {"sizes": [n.sizes.as_dict() for n in _sized(outline)]}
    )
    return {
        "version": FORMAT_VERSION,
        "pipeline": _structure(dataset.description, old=outline.old),
        "inputs": [
            {"fingerprint": scan.fingerprint, "contents": scan.contents, "rows": sum(scan.split_rows)}
            for scan in dataset.description.scans
        ],
        **sizes,
        "epoch": position.epoch,
        "position": json.loads(json.dumps(position.state)),
    }


def load(dataset: pb.Dataset, saved: Mapping[str, Any], stream_of: Callable[[Outline], Stream]) -> Position:
    if not isinstance(saved, Mapping):
        raise TypeError(f"expected the dict that state_dict() gave, got {type(saved).__name__}")
    if saved.get("version") not in range(1, FORMAT_VERSION + 1):
        raise CheckpointError(
            f"the state has format version {saved.get('version')!r} and this release reads 1 to {FORMAT_VERSION}. "
            "Pass what state_dict() returned; if a later release saved it, upgrade dataset-service."
        )
    try:
        description, state = dataset.description, json.loads(json.dumps(saved["position"]))
        _check_same(description, saved)
        outline = (
            released.outline(description, saved["cuts"]) if "cuts" in saved else _outline(description, saved["sizes"])
        )
        numbers = [saved["epoch"], *(value for node in outline.nodes for value in vars(node.sizes).values())]
        if min(numbers) < 0 or not all(node.sizes.block_rows for node in outline.nodes if node.op == "scan"):
            raise ValueError("its sizes or its epoch are impossible")
        stream = stream_of(outline)
        if state is not None:
            state = state if saved["version"] == FORMAT_VERSION else released.position(outline, state)
            stream.resumed(outline.root, state["cursor"])
            stream.check(outline.root, state["cursor"], Known(()))
            state["row"] = int(state["row"])
        return Position(int(saved["epoch"]), stream, state)
    except CheckpointError:
        raise
    except (LookupError, TypeError, ValueError) as error:
        raise CheckpointError(f"the state is damaged ({error!r}). Use another, {_AFRESH}.") from error


def _check_same(description: pb.Description, saved: Mapping[str, Any]) -> None:
    if saved["pipeline"] != _structure(description, old="cuts" in saved):
        raise CheckpointError(
            f"the state was saved for {saved['pipeline']}, and this pipeline is {_structure(description, old=False)}. "
            f"Restore those stages and seeds, {_AFRESH}."
        )
    for old, scan in zip(saved["inputs"], description.scans, strict=True):
        rewritten = scan.contents and old.get("contents") and old["contents"] != scan.contents
        if old["fingerprint"] != scan.fingerprint or rewritten:
            raise CheckpointError(
                f"the input has changed: it had {old['rows']:,} rows, and now has {scan.summary}. Read "
                f"exactly the files that pipeline.files listed when the state was saved, {_AFRESH}."
            )


def _outline(description: pb.Description, sizes: list[dict[str, Any]]) -> Outline:
    outline = untopped(Outline.from_json(description.outline))
    if outline.old:
        raise CheckpointError(
            f"the dataset was registered with an earlier release, and has its order. Register it again, {_AFRESH}."
        )
    saved = {node.number: Sizes(**each) for node, each in zip(_sized(outline), sizes, strict=True)}
    return topped(
        outline.with_root(outline.root.changed(lambda node: node.resized(saved.get(node.number, node.sizes))))
    )
