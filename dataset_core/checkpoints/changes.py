"""Carrying a saved position over to a pipeline that may have changed.

Parts are paired by their names, or else by their places. A part that is as it was, but for weights, named inputs, added
files or a longer `take`, is *kept*: each row still comes once. Any other goes on or starts again as the user says.

A stage may be part of the way through a group or a window, whose rows are then *owed* by all that lies beneath it.
A change there must wait for those rows, by a replay. Where it cannot, they have to be passed over.
"""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from dataset_core.checkpoints import parts, places
from dataset_core.checkpoints.parts import Part
from dataset_core.checkpoints.sources import Record
from dataset_core.errors import CheckpointError
from dataset_core.order import eras
from dataset_core.order.blocks import State
from dataset_core.order.outline import Edition, Node, Sizes
from dataset_core.order.stream import Stream, pass_lap

Path = tuple[str, ...]
Policy = str | Mapping[str, str] | None


class Owed(CheckpointError):
    """A change cannot wait for the rows that a later stage has begun."""

    def __init__(self, path: Path, what: str) -> None:
        super().__init__(
            f"{what}, but the saved position lies within a group or window of a later stage, such as a filter, `pack` "
            "or `shuffle`, which could then not be finished"
        )
        self.path = path


class Made(NamedTuple):
    node: Node
    state: State | None
    change: tuple[Path, str] | None = None  # one of those in it: where, and what in words


@dataclass(frozen=True)
class Above:
    """What the stages above a node ask of it."""

    lap: int
    owed: float = 0
    oldest: float = math.inf  # the earliest era that they replay
    through: int = 0  # the input row of a level at which `owed` ends, if a window knows that
    past: str = ""  # the "mix" or "series" that `owed` has come through, beneath which it is only a bound


@dataclass
class Changes:
    stream: Stream  # of the pipeline as it is now
    era: int  # in which the position was saved
    policy: Policy
    parked: list[Record]  # the named inputs that are left out
    afresh: bool  # whether the position is the start of an epoch
    refusals: list[tuple[Path, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def policy_for(self, path: Path) -> str | None:
        if not isinstance(self.policy, Mapping):
            return self.policy
        named = (self.policy.get("/".join(path[:length])) for length in range(len(path), 0, -1))
        return next(filter(None, named), None)

    def part(self, path: Path, old: Record, new: Part, state: State | None, above: Above) -> Made:
        editions = new.source and "source" in old and self._editions(old, new)
        found = self._differences(path, old, new, editions or None)
        if not found:
            try:
                return self._kept(path, old, new, editions or [], 0, state, above)
            except Owed as owed:
                if above.owed or not (path or new.source):
                    raise
                found = [str(owed)]
        if not (policy := self.policy_for(path)):
            self.refusals += [(path, each) for each in found]
            return Made(new.nodes[0], None)
        if above.owed:
            raise Owed(path, f"{label(path)} has changed")
        change = (path, f"{label(path)} has changed")
        if policy == "restart" or state is None:
            self.notes += [f"{label(path)} starts again, as {found[0]}"] * (state is not None)
            return Made(new.nodes[0], None, change)
        return self._continued(path, old, new, editions or [], state, above)._replace(change=change)

    def _editions(self, old: Record, new: Part) -> list[Edition] | None:
        assert new.source is not None
        return new.source.editions(old["source"], Sizes(**old["nodes"][-1]["sizes"]), self.era + 1)

    def _differences(self, path: Path, old: Record, new: Part, editions: list[Edition] | None) -> list[str]:
        found = parts.differing_calls(old["calls"], new.calls)
        if new.source and "source" in old and not editions:
            found.append(new.source.difference(old["source"]))
        if not found and not _joins_alike(old, new):
            found.append(f"the state was saved for {len(old['inputs'])} other inputs of `{new.nodes[-1].op}`")
        ops = [[op.replace("passes", "repeat") for op in each] for each in _ops(old, new)]
        if not found and (ops[0] != ops[1] or (new.source and old["order"] != new.order)):
            found.append("its rows have other places")
        if not found and self.policy_for(path):
            mended = (now for then, now in zip(old["code"], new.code, strict=True) if then != now)
            found += [f"the code of {each.rpartition(' ')[0]} has changed" for each in mended]
        return found

    # ---- Parts that are kept

    def _kept(
        self, path: Path, old: Record, new: Part, editions: list[Edition], at: int, state: State | None, above: Above
    ) -> Made:
        """From the part's node number `at` down."""
        state, stretches = eras.unwrapped(state)
        unread = eras.unread(stretches)
        oldest = min([above.oldest, *(era for _, era, _ in stretches)])
        above = replace(above, owed=above.owed + unread, oldest=oldest, through=0 if unread else above.through)
        if at == new.head:
            made = self._head(path, old, new, editions, state, above)
        elif at == len(new.nodes) - 1:
            made = self._joined(path, old, new, state, above)
        else:
            made = self._stage(path, old, new, editions, at, state, above)
        return made._replace(state=eras.replayed(made.state, stretches))

    def _stage(
        self, path: Path, old: Record, new: Part, editions: list[Edition], at: int, state: State | None, above: Above
    ) -> Made:
        saved = old["nodes"][at]
        node = new.nodes[at].resized(Sizes(**saved.get("sizes", {})))
        if node.op == "passes":
            lap = pass_lap(node, above.lap, state["row"]) if state else above.lap
            begun = replace(above, lap=lap, owed=above.owed + (state["within"] if state else 0), past="series")
            below = self._kept(path, old, new, editions, at + 1, None, begun)
            if not below.change:
                return Made(replace(node, inputs=(below.node,)), state)
            node = replace(node.resized(Sizes()), inputs=(below.node,))
            return Made(node, state and places.as_repeat(state, self.era), below.change)
        asked = self._asked(node, state, above)
        below = self._kept(path, old, new, editions, at + 1, state and state["of"], asked)
        node, change, inner = replace(node, inputs=(below.node,)), below.change, below.state
        if node.op == "take":
            change = change or (None if saved["setting"] == node.count else (path, "a `take` is extended"))
            node = replace(node, earlier=self._history(saved, saved["setting"] != node.count, above))
        if below.change and asked.owed and node.op in ("level", "shuffle", "buckets"):
            if asked.owed == math.inf or state is None:
                raise Owed(*below.change)
            inner, stretches = eras.unwrapped(inner)
            # An earlier replay has fewer rows than it says if the stream ended within it.
            rest = int(asked.owed) - sum(rows for rows, _, passed in stretches if below.node.endless and not passed)
            inner = eras.replayed(inner, stretches + [[rest, self.era, False]] * (rest > 0))
            if "took" in state and state["took"][0] < math.prod(state["shape"]):
                state = {**state, "most": state["took"][0], "counts": None}
        return Made(node, state and {**state, "of": inner}, change)

    def _asked(self, node: Node, state: State | None, above: Above) -> Above:
        """What a node with one input asks of that."""
        owed, below = above.owed, replace(above, through=0)
        if node.op == "repeat":
            return replace(below, lap=pass_lap(node, above.lap, state["pass"] if state else 0), past="series")
        if node.op in ("take", "steps"):
            return below
        if node.op == "skip":
            return replace(below, owed=owed and (owed if state and state["row"] else math.inf))
        # A replay beneath this node would be missing from the next pass, or could end before its stream does.
        unsure = owed and (owed == math.inf or above.past == "series" or (above.past and not node.endless))
        if unsure or state is None or node.op not in ("level", "shuffle", "buckets"):
            return replace(below, owed=owed and math.inf)
        if node.op == "level":
            group = self.stream.group_rows(node)
            rows = (state["within"] + owed) * (group if node.wrapped and not node.inputs[0].wrapped else 1)
            if not node.keeps_count:
                rows = (above.through - state["row"] if above.through else math.inf) if owed else bool(rows)
            return replace(below, owed=rows if rows == math.inf else math.ceil(rows / group) * group, past="")
        size, (took, through) = math.prod(state["shape"]), state.get("took", (0, 0))
        within = not owed or state["row"] + owed <= took or 0 < took < size
        rows = math.ceil((state["row"] + owed) / size) * size
        return replace(below, owed=rows, through=through * within, past="")

    def _history(self, saved: Record, changed: bool, above: Above) -> tuple[tuple[int, Any], ...]:
        """A node's earlier settings, as far as a replay above it can ask for them."""
        earlier = [*saved.get("earlier", ()), *[(self.era, saved["setting"])] * changed]
        return tuple((last, setting) for last, setting in earlier if last >= self._oldest(above))

    def _oldest(self, above: Above) -> float:
        return min(above.oldest, self.era if above.owed else math.inf)

    def _head(
        self, path: Path, old: Record, new: Part, editions: list[Edition], state: State | None, above: Above
    ) -> Made:
        grew = editions[-1].era > self.era
        if grew and self.afresh:
            return Made(new.nodes[new.head], None, (path, f"{label(path)} has grown"))
        saved = old["nodes"][new.head :]
        sizes = [Sizes(**each["sizes"]) for each in saved]
        grown = state if saved[0].get("grown") else state and {"first": 0, "last": 0, "skipped": 0, "of": state}
        nodes = list(map(Node.resized, new.nodes[new.head :], sizes))
        node = places.with_editions(nodes, editions, grown, self._oldest(above))
        if grew:
            self.notes.append(f"{label(path)} has grown. The new rows come at the end of the pass that is under way")
        return Made(node, grown if node.grown else state, (path, f"{label(path)} has grown") if grew else None)

    def _joined(self, path: Path, old: Record, new: Part, state: State | None, above: Above) -> Made:
        node, saved = new.nodes[-1], old["nodes"][-1]
        if node.op == "mix":
            return self._mix(path, old, new, state, above)
        states: list[State | None] = [None] * len(new.inputs)
        if state and node.op == "concat":
            states[state["pass"]] = state["of"]
        states = state["of"] if state and node.op != "concat" else states
        asked = replace(above, through=0, past="series" if saved["op"] == "concat" else above.past or "mix")
        made = [
            self.part((*path, each.name), was, each, its, asked)
            for was, each, its in zip(old["inputs"], new.inputs, states, strict=True)
        ]
        inner = made[state["pass"]].state if state and node.op == "concat" else [each.state for each in made]
        change = next(filter(None, (each.change for each in made)), None)
        return Made(replace(node, inputs=tuple(each.node for each in made)), state and {**state, "of": inner}, change)

    def _mix(self, path: Path, old: Record, new: Part, state: State | None, above: Above) -> Made:
        node, saved, before = new.nodes[-1], old["nodes"][-1], {each["name"]: each for each in old["inputs"]}
        if state and "rows" not in state:
            state = {**state, "rows": state["taken"], "row": sum(state["taken"])}
        if "setting" not in saved:
            then = replace(node, weights=tuple(state["weights"]), schedule=()) if state else node
            saved = {"setting": then.setting}
        settings = [saved["setting"], *(setting for _, setting in saved.get("earlier", ()))]
        read = {name for phases in settings for _, pairs in phases for name, weight in pairs if weight}
        place = {name: i for i, name in enumerate(before)}

        def then_of(key: str, name: str, default: object = None) -> Any:
            return state[key][place[name]] if state and name in place else default

        made, rows = [], []
        for each in new.inputs:
            inner, was = (*path, each.name), before.get(each.name)
            its, given = then_of("of", each.name), then_of("rows", each.name, 0)
            if was is None and (parked := self._unpark(inner, above.lap)):
                was, its, given = parked["part"], parked["cursor"], parked["rows"]
            asked = replace(above, owed=above.owed if each.name in read else 0, through=0, past=above.past or "mix")
            made.append(self.part(inner, was, each, its, asked) if was else Made(each.nodes[0], None))
            rows.append(given)
        for name in (name for name in before if name not in node.keys and state):
            if above.owed and name in read:
                advice = "weight 0 keeps its place too, and loses nothing"
                raise Owed((*path, name), f"{label((*path, name))} is left out ({advice})")
            kept = {"part": before[name], "cursor": then_of("of", name), "rows": then_of("rows", name)}
            self.parked.append({"path": [*path, name], "lap": f"{above.lap:x}", **kept})
        change = next(filter(None, (each.change for each in made)), None)
        change = change or (None if saved["setting"] == node.setting else (path, "the weights of `mix` have changed"))
        earlier = tuple(  # an input that is left out has no share in a replay, even if it is back by then
            (last, [[row, [pair for pair in pairs if pair[0] in node.keys]] for row, pairs in phases])
            for last, phases in self._history(saved, change is not None, above)
        )
        node = replace(node, inputs=tuple(each.node for each in made), earlier=earlier)
        if state is None:
            return Made(node, None, change)
        lists = {key: [then_of(key, name, 0) for name in node.keys] for key in ("weights", "taken")}
        ended = [i for i, name in enumerate(node.keys) if place.get(name) in state["ended"]]
        # An input that has ended may have grown since. With no replay to wait for, it is asked again at once.
        changed_in = [last for last, _ in saved.get("earlier", ())] + [self.era] * (change is not None)
        if ended and any(state.get("era", 0) <= last < self._oldest(above) for last in changed_in):
            ended, lists["taken"] = [], [0] * len(made)
        return Made(node, {**state, **lists, "ended": ended, "rows": rows, "of": [m.state for m in made]}, change)

    def _unpark(self, path: Path, lap: int) -> Record | None:
        """Its place is of no use in another pass of the mix."""
        found = [each for each in self.parked if tuple(each["path"]) == path]
        self.parked = [each for each in self.parked if each not in found]
        return next((each for each in found if each["lap"] == f"{lap:x}"), None)

    # ---- Parts that go on from their place in what lies beneath them

    def _continued(
        self, path: Path, old: Record, new: Part, editions: list[Edition], state: State, above: Above
    ) -> Made:
        ops = {*itertools.chain(*_ops(old, new))} & {"window", "shard", "enumerate"}
        if ops or any(node.cache is not None for node in new.nodes):
            self.refusals.append((path, f"it cannot continue through `{min(ops, default='cache')}`, only restart"))
            return Made(new.nodes[0], None)
        place, bottom = places.Place.of(old["nodes"], state), new.nodes[-1]
        lap = place.lap(new.nodes, above.lap)
        note = f"passes over {'up to ' * bool(place.lost)}{place.lost:,} rows"
        if new.source is None and _joins_alike(old, new):
            inner = eras.skipped(place.bottom, place.rows, self.era)
            below = self._kept(path, old, new, [], len(new.nodes) - 1, inner, replace(above, lap=lap))
            nodes, inner, grown = [*new.nodes[:-1], below.node], below.state, None
        elif editions and old["order"] == new.order:
            sizes = Sizes(**old["nodes"][-1]["sizes"])
            nodes, grown = [*new.nodes[:-1], bottom.resized(sizes)], place.grown
            if (inner := place.bottom) is None:
                inner, grown = (
                    self.stream.start_of(bottom),
                    grown | dict.fromkeys(("first", "last"), editions[-1].number),
                )
            inner = {**inner, "row": inner["row"] + place.rows, "counts": None}
        elif new.source and "source" in old:
            inner, rows = place.leap(self.stream, bottom, old["source"], lap)
            nodes, editions, grown = new.nodes, [], None
            note = f"passes over {rows:,} rows of its new order, so that some rows of this pass may repeat or be missed"
        else:
            self.refusals.append((path, f"it cannot continue, as the state was saved for {'.'.join(old['calls'])}"))
            return Made(new.nodes[0], None)
        self.notes.append(f"{label(path)} continues, and {note}")
        return Made(*place.beneath(self.stream, nodes, new.head, editions, grown, inner))


def label(path: Path) -> str:
    return f"input {'/'.join(path)!r}" if path else "the pipeline"


def _ops(old: Record, new: Part) -> tuple[list[str], list[str]]:
    return [each["op"] for each in old["nodes"]], [each.op for each in new.nodes]


def _joins_alike(old: Record, new: Part) -> bool:
    saved, node = old["nodes"][-1], new.nodes[-1]
    if saved["op"] != node.op or saved.get("named", False) != bool(node.names):
        return False
    return bool(node.names) or len(old["inputs"]) == len(new.inputs)
