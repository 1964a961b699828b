"""The saved form of a dataset's position. docs/resume.md describes it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dataset_core.errors import CheckpointError
from dataset_core.order.cursor import State
from dataset_core.protos import service_pb2 as pb
from dataset_core.seeds import derive

FORMAT_VERSION = 2  # 1 differs only in lacking `bundle` and `run_blocks`, which were 0
_CUT = ("block_rows", "window_blocks", "open_splits", "sequential", "bundle", "run_blocks")
_AFRESH = "or start from the beginning of an epoch with set_epoch()"


@dataclass(frozen=True)
class Position:
    epoch: int
    cuts: Sequence[pb.Cut]
    state: State | None  # None at the start of the epoch


def _structure(dataset: pb.Dataset) -> str:
    text = dataset.structure
    return text if len(text) <= 500 else f"{text[:480]}...{derive(text):016x}"


def _is_impossible(cut: pb.Cut) -> bool:
    return cut.block_rows < 1 or cut.bundle < 0 or cut.run_blocks < 0


def save(dataset: pb.Dataset, position: Position) -> dict[str, Any]:
    return {
        "version": FORMAT_VERSION,
        "pipeline": _structure(dataset),
        "inputs": [
            {"fingerprint": scan.fingerprint, "rows": sum(scan.split_rows)} for scan in dataset.description.scans
        ],
        "cuts": [{name: getattr(cut, name) for name in _CUT} for cut in position.cuts],
        "epoch": position.epoch,
        "position": json.loads(json.dumps(position.state)),
    }


def load(dataset: pb.Dataset, saved: Mapping[str, Any]) -> Position:
    if not isinstance(saved, Mapping):
        raise TypeError(f"expected the dict that state_dict() gave, got {type(saved).__name__}")
    if saved.get("version") not in range(1, FORMAT_VERSION + 1):
        raise CheckpointError(
            f"the state has format version {saved.get('version')!r} and this release reads 1 to {FORMAT_VERSION}. "
            "Pass what state_dict() returned; if a later release saved it, upgrade dataset-service."
        )
    try:
        if saved["pipeline"] != _structure(dataset):
            raise CheckpointError(
                f"the state was saved for {saved['pipeline']}, and this pipeline is {_structure(dataset)}. "
                f"Restore those stages and seeds, {_AFRESH}."
            )
        for old, scan in zip(saved["inputs"], dataset.description.scans, strict=True):
            if old["fingerprint"] != scan.fingerprint:
                raise CheckpointError(
                    f"the input has changed: it had {old['rows']:,} rows, and now has {scan.summary}. Read "
                    f"exactly the files that pipeline.files listed when the state was saved, {_AFRESH}."
                )
        cuts = [pb.Cut(**cut) for cut in saved["cuts"]]
        if len(cuts) != len(saved["inputs"]) or saved["epoch"] < 0 or any(map(_is_impossible, cuts)):
            raise ValueError("its cuts or its epoch are impossible")
        return Position(int(saved["epoch"]), cuts, json.loads(json.dumps(saved["position"])))
    except CheckpointError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"the state is damaged ({error!r}). Use another, {_AFRESH}.") from error
