"""The saved form of a position."""

import functools
import json
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dataset_core import checks
from dataset_core.checkpoints import parts
from dataset_core.checkpoints.changes import Above, Changes, Made, Owed, Path, Policy, label
from dataset_core.checkpoints.parts import Part
from dataset_core.checkpoints.sources import Record
from dataset_core.compute import released
from dataset_core.errors import CheckpointError
from dataset_core.order.blocks import Known, State
from dataset_core.order.outline import Outline
from dataset_core.order.positions import exact_cursor
from dataset_core.order.stream import Stream
from dataset_core.plan.catalog import Catalog
from dataset_core.plan.levels import topped, untopped
from dataset_core.protos import service_pb2 as pb
from dataset_core.seeds import derive

FORMAT_VERSION = 3
POLICIES = ("continue", "restart")
_AFRESH = "or start from the beginning of an epoch with set_epoch()"
_log = logging.getLogger("dataset_service")


@dataclass(frozen=True)
class Position:
    epoch: int
    stream: Stream
    state: State | None  # None at the start of the epoch
    parked: Sequence[Record] = ()  # the places of the named inputs that are left out


class Checkpoints:
    """Those of one described pipeline. `code` has a label and a digest for each of its functions."""

    def __init__(self, description: pb.Description, code: Sequence[str]) -> None:
        self._description, self._code = description, code
        self._catalog = Catalog(description.catalog) if description.catalog else None
        self._pipeline = functools.lru_cache(2)(self._pipeline_as_json)

    @property
    def files(self) -> list[str]:
        scans = self._description.scans
        return self._catalog.names if self._catalog else sorted(file for scan in scans for file in scan.files)

    def save(self, position: Position) -> dict[str, Any]:
        own = {"epoch": position.epoch, "position": position.state, "parked": list(position.parked)}
        saved: dict[str, Any] = json.loads(self._pipeline(position.stream.outline)) | json.loads(json.dumps(own))
        return saved

    def load(self, saved: Mapping[str, Any], stream_of: Callable[[Outline], Stream], changed: Policy) -> Position:
        if not isinstance(saved, Mapping):
            raise TypeError(f"expected the dict that state_dict() gave, got {type(saved).__name__}")
        if saved.get("version") not in range(1, FORMAT_VERSION + 1):
            raise CheckpointError(
                f"the state has format version {saved.get('version')!r} and this release reads 1 to {FORMAT_VERSION}. "
                "Pass what state_dict() returned; if a later release saved it, upgrade dataset-service."
            )
        policy = _checked(changed)
        try:
            saved = json.loads(json.dumps(dict(saved)))
            outline = untopped(self._outline(saved))
            new = self._part(outline, blind="parts" not in saved)
            old = _inflated(saved, new, outline)
            unknown = policy.keys() - {*_paths(old), *new.paths()} if isinstance(policy, dict) else set()
            if not unknown:
                return _position(saved, old, new, outline, stream_of, policy)
        except CheckpointError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise CheckpointError(f"the state is damaged ({error!r}). Use another, {_AFRESH}.") from error
        raise ValueError(f"changed= names {min(unknown)!r}, but the inputs are {list(new.paths())}")

    def _part(self, outline: Outline, *, blind: bool = False) -> Part:
        return Part.of(outline.root, self._description, None if blind or outline.old else self._catalog, self._code)

    def _structure(self, *, old: bool) -> str:
        text = self._description.old_structure if old else self._description.structure
        return text if len(text) <= 500 else f"{text[:480]}...{derive(text):016x}"

    def _pipeline_as_json(self, outline: Outline) -> str:
        record = self._part(untopped(outline)).record()
        sizes = [node.pop("sizes") for node in parts.sized_nodes(record)]
        inputs = [part.pop("source") for part in parts.in_turn(record) if "source" in part]
        fields = {"version": FORMAT_VERSION, "pipeline": self._structure(old=outline.old), "inputs": inputs}
        order = {"cuts": released.cuts_of(outline)} if outline.old else {"sizes": sizes}
        return json.dumps({**fields, **order, "parts": record, "era": outline.era})

    def _outline(self, saved: Mapping[str, Any]) -> Outline:
        """As the pipeline is now. Only the parts that a state lists can be compared one by one."""
        old = "cuts" in saved
        if (old or "parts" not in saved or not self._catalog) and saved["pipeline"] != self._structure(old=old):
            raise CheckpointError(
                f"the state was saved for {saved['pipeline']}, and this pipeline is {self._structure(old=False)}. "
                f"Restore those stages and seeds, {_AFRESH}."
            )
        if old:
            return released.outline(self._description, saved["cuts"])
        if (outline := Outline.from_json(self._description.outline)).old:
            raise CheckpointError(
                f"the dataset was registered with an earlier release, and has its order. Register it again, {_AFRESH}."
            )
        return outline


def _checked(changed: Policy) -> str | dict[str, str] | None:
    if isinstance(changed, Mapping):
        return {str(name): checks.choice(f"changed[{name!r}]", each, POLICIES) for name, each in changed.items()}
    return None if changed is None else checks.choice("changed", changed, POLICIES)


def _paths(part: Record, prefix: str = "") -> Iterator[str]:
    for each in part["inputs"]:
        yield prefix + each["name"]
        yield from _paths(each, f"{prefix}{each['name']}/")


def _inflated(saved: Mapping[str, Any], new: Part, outline: Outline) -> Record:
    """The saved parts, each with its sizes and its source. What is not known of them is taken to be as it is now."""
    record: Record = saved.get("parts") or new.record()
    sizes = (
        [node.sizes.as_dict() for node in outline.nodes if node.op in parts.SIZED] if outline.old else saved["sizes"]
    )
    for node, own in zip(parts.sized_nodes(record), sizes, strict=True):
        node["sizes"] = own
        if min([0, *own.values()]) < 0 or (node["op"] == "scan" and not own.get("block_rows")):
            raise ValueError("its sizes are impossible")
    for part, source in zip((each for each in parts.in_turn(record) if "order" in each), saved["inputs"], strict=True):
        part["source"] = source
    for part in () if "parts" in saved else parts.in_turn(record):
        part["nodes"][-1].pop("setting", None)  # a mix's state has its weights
    for part, now in () if new.calls and record["calls"] else zip(parts.in_turn(record), new.walk(), strict=True):
        part.update(calls=now.calls, code=now.code, **({"order": now.order} if now.source else {}))
    return record


def _position(
    saved: Mapping[str, Any],
    old: Record,
    new: Part,
    outline: Outline,
    stream_of: Callable[[Outline], Stream],
    policy: Policy,
) -> Position:
    state, epoch, era, plain = saved["position"], int(saved["epoch"]), saved.get("era", 0), stream_of(outline)
    if epoch < 0:
        raise ValueError("its epoch is impossible")
    if state is not None and saved["version"] < FORMAT_VERSION:
        state = released.position(topped(outline), state)
    was_topped = state is not None and "within" in state["cursor"] and old["nodes"][0]["op"] not in ("level", "passes")

    def attempt(cursor: State | None) -> tuple[Changes, Made]:
        changes = Changes(plain, era, policy, list(saved.get("parked", ())), afresh=state is None)
        return changes, changes.part((), old, new, cursor["of"] if cursor and was_topped else cursor, Above(epoch))

    cursor = state and exact_cursor(state)
    try:
        changes, made = attempt(cursor)
        if not made.change and state and cursor is not state["cursor"]:
            changes, made = attempt(cursor := state["cursor"])
    except Owed as owed:
        if "settled" not in state:
            raise CheckpointError(f"{owed}. Resume without that change, {_AFRESH}.") from None
        if not Changes(plain, era, policy, [], afresh=False).policy_for(owed.path):
            raise CheckpointError(
                f'{owed}. Pass changed="continue" to load_state_dict() to pass over the rest of it, which is at most '
                f"{state['settled']['passed']:,} rows."
            ) from None
        changes, made = attempt(cursor := state["settled"]["cursor"])
        changes.notes.append(f"it passes over up to {state['settled']['passed']:,} rows that a later stage had begun")
    if changes.refusals:
        raise _refusal(changes.refusals)
    stream = stream_of(topped(replace(outline, era=era + bool(made.change)).with_root(made.node)))
    root, top = stream.outline.root, made.state
    if top and root.op == "level" and not root.stages:
        top = {**(cursor if was_topped else {"row": 0, "within": 0, "counts": None, "skipped": 0}), "of": top}
    stream.check(root, top, Known(()))
    for note in changes.notes:
        _log.warning("On resuming, %s.", note)
    if top is None:
        return Position(epoch, stream, None, changes.parked)
    kept = {"settled": state["settled"]} if "settled" in state and not made.change else {}
    return Position(epoch, stream, {"row": int(state["row"]), "cursor": top, **kept}, changes.parked)


def _refusal(refusals: list[tuple[Path, str]]) -> CheckpointError:
    lines = "".join(f"\n- {label(path)}: {what}" for path, what in refusals)
    named = next((path for path, _ in refusals if path), None)
    by_name = f' Each can be given by name too, as in changed={{{"/".join(named)!r}: "continue"}}.' if named else ""
    return CheckpointError(
        f"the state does not fit this pipeline:{lines}\nUndo that, or pass changed= to load_state_dict(): "
        f'changed="continue" goes on from the same place in the source, and changed="restart" begins what has '
        f"changed again.{by_name}"
    )
