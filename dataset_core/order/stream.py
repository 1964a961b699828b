"""An epoch's stream of rows: its tree of cursors, its length, and positions in it."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from dataset_core.order import windows
from dataset_core.order.blocks import Block, BlockId, Known, State, handy_rows
from dataset_core.order.budgets import Budget, Budgeted
from dataset_core.order.cursor import Context, Cursor, Ledger, Sink
from dataset_core.order.editions import AllSpans, Grown
from dataset_core.order.eras import restored, unwrapped
from dataset_core.order.folds import Sliding, Zip
from dataset_core.order.level import LevelCursor
from dataset_core.order.mix import Mix, rows_until_first_ends
from dataset_core.order.outline import Node, Outline, Share
from dataset_core.order.scan import ScanCursor
from dataset_core.order.series import Copies, Counter, Series, Slice, Tallies
from dataset_core.protos import service_pb2 as pb
from dataset_core.seeds import derive

STEPS_PER_BUCKET = 32


def pass_lap(node: Node, lap: int, turn: int) -> int:
    return derive(lap, node.seed, turn) if turn else lap


class Stream:
    """Everything that the order depends on, but for the epoch and the blocks' counts."""

    def __init__(self, outline: Outline, scans: Sequence[pb.ScanInfo], share: Share, copies: bool = False) -> None:
        self.outline, self.scans, self.share, self.copies = outline, scans, share, copies
        self.spans = functools.cache(lambda node: AllSpans(node, scans[node.count or 0]))
        self.estimate = functools.cache(self._estimate)
        self._remembered: dict[tuple[Any, ...], Any] = {}

    @functools.cached_property
    def top_nodes(self) -> set[int]:
        """Those whose blocks consumers read."""

        def tops(node: Node) -> set[int]:
            return {node.number} if node.op in ("scan", "level", "passes") else set().union(*map(tops, node.inputs))

        return tops(self.outline.root)

    def remember(self, key: tuple[Any, ...], make: Callable[[], Any]) -> Any:
        """For what is costly to work out and the same for every cursor in one pass."""
        value = self._remembered[key] = self._remembered.pop(key, None) or make()
        if len(self._remembered) > 64 + 4 * len(self.scans):
            del self._remembered[next(iter(self._remembered))]
        return value

    def group_rows(self, node: Node) -> int:
        """After `batch`, a group is one consumer's batch."""
        return self.share.in_rows_of(node.inputs[0]).size if node.counts == "steps" else node.sizes.group_rows or 1

    def cursor(self, epoch: int, state: State | None, ledger: Ledger) -> Cursor:
        context, root = Context(self, ledger), self.outline.root
        if not self.copies:
            return restored(self.build(root, context, 0, epoch), state)
        step = self.share.in_rows_of(root).step
        rows = min(handy_rows(max(info.row_bytes for info in self.scans)), self.estimate(root) / 16)
        turn = max(1, int(rows) // self.share.step) * step
        return restored(Copies(context, lambda copy: self.build(root, context, copy, epoch), turn), state)

    def start_of(self, node: Node) -> State:
        return self.build(node, Context(self, Known(())), 0, 0).state()

    def below(self, place: BlockId, anchor: State | None, ledger: Ledger) -> Cursor:
        """A cursor in the input of an upper block."""
        node, context = self.outline.nodes[place.node], Context(self, ledger)
        if node.op == "passes":
            return restored(Counter(context, node.count), anchor)
        return restored(self.build(node.inputs[0], context, place.copy, place.lap), anchor)

    def anchor_in(self, block: Block, row: int) -> State:
        """The state of the cursor below at an input row of this block."""
        if row not in block.anchors:
            cursor = self.below(block.id, block.anchor, block.known)
            if row > block.id.part:
                cursor.advance(row - block.id.part, Sink(listed=False))
            block.anchors = {row: cursor.state(), **{at: s for at, s in block.anchors.items() if at == block.stop}}
        return block.anchors[row]

    def state_after(self, epoch: int, anchor: State | None, rows: int, known: Known) -> State:
        """The state of the top cursor some rows on from an anchor."""
        cursor = self.cursor(epoch, anchor, known)
        if rows:
            cursor.advance(rows, Sink(listed=False))
        return cursor.state()

    def build(self, node: Node, context: Context, copy: int, lap: int) -> Cursor:
        """A cursor at the start of `node`'s stream."""
        if node.grown:
            return Grown(context, next(node.walk()), lambda edition: self._build(node, context, edition, lap))
        return self._build(node, context, copy, lap)

    def _build(self, node: Node, context: Context, copy: int, lap: int) -> Cursor:
        if node.op == "scan":
            return ScanCursor(context, node, copy, lap)
        if node.op in ("level", "passes"):
            return LevelCursor(context, node, copy, lap if node.cache is None else 0)
        if node.op == "zip":
            lengths = list(map(self.length, node.inputs))
            return Zip(context, node, lambda i: self.build(node.inputs[i], context, copy, lap), lengths)
        if node.op == "mix":
            return Mix(context, node, lambda c, i: self.build(node.inputs[i], c, copy, lap))
        if node.op in ("concat", "repeat"):

            def child(turn: int) -> Cursor:
                if node.op == "concat":
                    return self.build(node.inputs[turn], context, copy, lap)
                return self.build(node.inputs[0], context, copy, pass_lap(node, lap, turn))

            return Series(context, node, child, lambda state: self.tallies(node, state, copy, lap))
        below = windows.Below(lambda: self.build(node.inputs[0], context, copy, lap), node.inputs[0].exact)
        unit, step = self._unit(node), self.share.step
        if node.op in ("window", "shard"):
            return Sliding(node, below.build, copy, lap)
        if node.op == "steps":
            return windows.Steps(below, step, self.share.remainder)
        if node.op == "shuffle":
            return windows.Shuffle(below, node.sizes.window_rows, unit, derive(node.seed, copy, lap))
        if node.op == "buckets":
            seeds = [each.seed for each in node.lineage() if each.op == "scan"]
            if (how := self.outline.bucketing) and how.tokens:
                budget = Budget(how.tokens, self.share.consumers)
                rows = max(step, min(STEPS_PER_BUCKET * sum(budget.step_rows(how.lengths)), node.sizes.window_rows))
                return Budgeted(below, rows, how.lengths, budget, derive(copy, lap, *seeds))
            steps = max(1, min(STEPS_PER_BUCKET * (node.count or 1), node.sizes.window_rows // step))
            return windows.Buckets(below, steps, step, derive(copy, lap, *seeds))
        return Slice(below.build(), node, unit)

    def length(self, node: Node | None = None) -> float | None:
        """The rows in one copy of the stream, which may be infinite, if that is known without running it."""
        root = node or self.outline.root
        return math.inf if root.endless else self._rows(root, exactly=True)

    def _estimate(self, node: Node) -> float:
        """The rows that it would have if every stage kept their number."""
        return self._rows(node, exactly=False) or 0

    def check(self, node: Node, state: State | None, ledger: Ledger) -> None:
        """Raises what restoring any cursor of the tree would. A level restores the one below only when it must."""
        restored(self.build(node, Context(self, ledger), 0, 0), state)
        for inner, its, _ in inputs_at(node, state, 0):
            self.check(inner, its, ledger)

    def tallies(self, node: Node, state: State | None, copy: int, lap: int) -> Tallies:
        """Those of a mix within a named input are under "outer/inner"."""
        if not node.has_names or (state := own_state(node, state)) is None:
            return {}
        found = list(state.get("inputs", ()))
        for i, (inner, its, inner_lap) in enumerate(inputs_at(node, state, lap)):
            prefix = f"{node.names[i]}/" if node.names else ""
            if node.names:
                passes = self._passes(inner, its, copy, inner_lap, ended=i in state["ended"])
                found.append((node.names[i], state["rows"][i], passes))
            found += [(prefix + name, *each) for name, each in self.tallies(inner, its, copy, inner_lap).items()]
        totals: Tallies = {}
        for name, rows, passes in found:
            before = totals.get(name, (0, 0))
            totals[name] = (before[0] + rows, before[1] + passes)
        return totals

    def _passes(self, node: Node, state: State | None, copy: int, lap: int, *, ended: bool) -> int:
        """A cursor learns that a pass is over only from the next row, so it is asked for one if that costs nothing."""
        if node.exact and not node.uses("passes") and not ended:
            cursor = restored(self.build(node, Context(self, Known(())), copy, lap), state)
            ended = not cursor.advance(1, None) and not cursor.context.blocked
            state = cursor.state()
        while node.op not in ("repeat", "passes") and len(node.inputs) == 1 and state:
            ended &= node.op != "take" or not node.uses("repeat", "passes")
            node, state = node.inputs[0], (own_state(node, state) or {}).get("of") if node.op != "mix" else None
        if node.op not in ("repeat", "passes") or (state := own_state(node, state)) is None:
            return int(ended)
        return int(state["row"] if node.op == "passes" else state["pass"] + ended)

    def _unit(self, node: Node) -> int:
        return self.share.in_rows_of(node).step if node.counts == "steps" else 1

    def _rows(self, node: Node, *, exactly: bool) -> float | None:
        if node.count == 0 and node.op in ("take", "repeat", "passes"):
            return 0
        lengths = [rows for inner in node.read_inputs if (rows := self._rows(inner, exactly=exactly)) is not None]
        if len(lengths) < len(node.read_inputs) or (exactly and not node.keeps_count):
            return None
        if node.op == "scan":
            return self.spans(node).rows
        if node.op == "zip":
            return min(lengths)
        if node.op in ("window", "shard") and lengths[0] < math.inf:
            return len(range(node.start, int(lengths[0]) - (node.count or 1) + 1, node.shift))
        if node.schedule:  # it ends where it does by that, unless every input is read to its end
            whole = node.until == "all" and sum(map(bool, node.schedule[-1][1])) == len(lengths)
            return sum(lengths) if whole or not exactly else None
        if node.until == "first":
            return rows_until_first_ends(lengths, [*filter(None, node.weights)])
        rows, count = sum(lengths), math.inf if node.count is None else node.count * self._unit(node)
        if node.op in ("repeat", "passes"):
            return rows and rows * (node.count or math.inf)
        if node.op in ("take", "skip"):
            return min(rows, count) if node.op == "take" else max(0, rows - count)
        if node.op == "steps" and rows < math.inf:
            return self.share.steps_in(int(rows)) * self.share.step
        return rows / self.share.size if node.wrapped and not node.inputs[0].wrapped else rows


def own_state(node: Node, state: State | None) -> State | None:
    """That of the node's own cursor, without the replays and editions around it."""
    state = unwrapped(state)[0]
    return unwrapped(state["of"] if state and node.grown else state)[0]


def inputs_at(node: Node, state: State | None, lap: int) -> list[tuple[Node, State | None, int]]:
    """The inputs that are being read, each with its state and its lap."""
    if (state := own_state(node, state)) is None or node.op in ("scan", "passes"):
        return []
    if isinstance(state["of"], list):
        return [(inner, its, lap) for inner, its in zip(node.inputs, state["of"], strict=True)]
    lap = pass_lap(node, lap, state["pass"]) if node.op == "repeat" else lap if node.cache is None else 0
    return [(node.inputs[state["pass"] if node.op == "concat" else 0], state["of"], lap)]
