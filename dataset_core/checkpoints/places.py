"""A part's place in what lies beneath it, which outlasts a change of its stages."""

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace

from dataset_core.checkpoints.sources import Record
from dataset_core.order import eras
from dataset_core.order.blocks import Known, State
from dataset_core.order.cursor import Context
from dataset_core.order.outline import Edition, Node, Sizes
from dataset_core.order.scan import ScanCursor
from dataset_core.order.stream import Stream, pass_lap


@dataclass
class Place:
    bottom: State | None = None  # of its scan, or of the node that joins its inputs
    rows: int = 0  # from there to the end of every group and window that was begun
    lost: int = 0  # at most this many of those were not delivered
    grown: State = field(default_factory=lambda: {"first": 0, "last": 0, "skipped": 0})
    counters: dict[str, list[State]] = field(default_factory=lambda: defaultdict(list))  # by op, from the top down

    @classmethod
    def of(cls, nodes: list[Record], top: State) -> "Place":
        place, through, whole = cls(), 0, True
        state: State | None = top
        for saved in nodes:
            state = place._unwrapped(state)
            if state and saved.get("grown"):
                place.grown, state = state, place._unwrapped(state["of"])
            if state is None or saved is nodes[-1]:
                break
            op, begun = saved["op"], 0
            if op == "passes":
                state, op = place._unwrapped(as_repeat(state, 0)) or {}, "repeat"
            if op in ("repeat", "take", "skip"):
                rows = {"row": state["row"] + place.rows} if op != "repeat" else {}
                place.counters[op].append(state | rows)
            elif op == "level" and not saved.get("drops"):
                place.rows += state["within"]
            elif op == "level" and (state["within"] or place.rows):
                group, rows_in = saved["sizes"].get("group_rows", 1), through - state["row"] if through else 1
                place.rows, whole = math.ceil(rows_in / group) * group, False
            elif op in ("shuffle", "buckets") and state["row"]:
                (place.rows, begun), whole = state.get("took", (math.prod(state["shape"]), 0)), False
            state, through = state["of"], begun
        place.bottom, place.lost = state, 0 if whole else place.rows
        return place

    def lap(self, nodes: list[Node], lap: int) -> int:
        """That of the lowest of these nodes."""
        repeats = (node for node in nodes if node.op in ("repeat", "passes"))
        for node, state in zip(repeats, self.counters["repeat"], strict=False):
            lap = pass_lap(node, lap, state["pass"])
        return lap

    def leap(self, stream: Stream, scan: Node, source: Record, lap: int) -> tuple[State, int]:
        """About as many rows into a scan that has another order, and how many that is."""
        cursor, at = ScanCursor(Context(stream, Known(())), scan, 0, lap), self.bottom or {"window": 0, "row": 0}
        rows = source["rows"] * min(at["window"], source.get("windows", 1)) // source.get("windows", 1)
        rows = cursor.leap(rows + at["row"] + self.rows)
        return cursor.state(), rows

    def beneath(
        self,
        stream: Stream,
        nodes: list[Node],
        head: int,
        editions: list[Edition],
        grown: State | None,
        at: State | None,
    ) -> tuple[Node, State | None]:
        """These nodes, at their start but for what they count, above the lowest of them in the state `at`."""
        nodes = [node.resized(Sizes()) if node.op == "passes" else node for node in nodes]
        counters = {op: iter(states) for op, states in self.counters.items()}
        kept = [next(counters.get(node.op, iter(())), {}) for node in nodes]
        made, state = nodes[-1], at
        for number in reversed(range(len(nodes))):
            if number < len(nodes) - 1:
                own = kept[number] or stream.start_of(nodes[number])
                if nodes[number].op == "repeat" and nodes[number].count:
                    own = {**own, "pass": min(own["pass"], (nodes[number].count or 0) - 1)}
                made, state = replace(nodes[number], inputs=(made,)), {**own, "of": state}
            if number == head and editions and grown:
                made = with_editions(nodes[head:], editions, {**grown, "of": state}, math.inf)
                state = {**grown, "of": state} if made.grown else state
        return made, state

    def _unwrapped(self, state: State | None) -> State | None:
        state, stretches = eras.unwrapped(state)
        self.rows += eras.unread(stretches)
        return state


def as_repeat(passes: State, era: int) -> State | None:
    """The same position in a `repeat` whose blocks do not hold whole passes."""
    state = {"pass": passes["row"], "rows": False, "skipped": passes["skipped"], "of": None}
    return eras.skipped(state, passes["within"], era)


def with_editions(head: list[Node], editions: list[Edition], grown: State | None, oldest: float) -> Node:
    """Joins these nodes, from the top down, over a scan of the editions that a pass or a replay can still ask for."""
    first = max((each.number for each in editions if each.era <= oldest), default=editions[0].number)
    first = min(first, grown["first"]) if grown and grown["of"] else first
    live = tuple(each for each in editions if each.number >= first) if editions[-1].number else ()
    node = replace(head[-1], editions=live, sizes=editions[-1].sizes)
    for above in reversed(head[:-1]):
        node = replace(above, inputs=(node,))
    return replace(node, grown=bool(live))
