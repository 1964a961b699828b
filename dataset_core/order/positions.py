"""What can be told from a position, or done to it, without computing a block."""

import math
from collections.abc import Callable
from typing import NamedTuple

from dataset_core.order import eras
from dataset_core.order.blocks import State
from dataset_core.order.cursor import Context, Ledger, Sink
from dataset_core.order.outline import Node
from dataset_core.order.stream import Stream, inputs_at


class Settled(NamedTuple):
    cursor: State | None
    passed: int  # at most this many rows are left out


def position(stream: Stream, epoch: int, row: int, cursor: State, ledger: Ledger) -> State:
    """What a checkpoint holds of a cursor. `ledger` knows the blocks that it was last in.

    Should an input of a `mix` or `concat` be gone on resuming, no group or window above it could be made again.
    So the place after those is worked out now, while it can be.
    """
    root, context = stream.outline.root, Context(stream, ledger)
    settled = _settled(stream, root, epoch, cursor, context) if not stream.copies else None
    extra = {"settled": settled._asdict()} if settled and settled.cursor != cursor and not context.blocked else {}
    return {"row": row, "cursor": cursor, **extra}


def exact_cursor(position: State) -> State:
    """The cursor in which each `mix` is closest to the last row that was delivered."""
    settled = position.get("settled")
    cursor: State = settled["cursor"] if settled and not settled["passed"] else position["cursor"]
    return cursor


def _settled(stream: Stream, node: Node, lap: int, state: State | None, context: Context) -> Settled:
    state, stretches = eras.unwrapped(state)
    if not state or len(node.inputs) != 1 or node.op in ("mix", "passes") or not node.uses("mix", "concat"):
        return Settled(eras.replayed(state, stretches), 0)
    ((inner, below, inner_lap),) = inputs_at(node, state, lap)
    rows = passed = 0
    if node.op == "level" and state["within"]:
        rows = state["within"] if node.keeps_count else stream.group_rows(node)
        passed = 0 if node.keeps_count else rows
        state = {**state, "row": state["row"] + rows, "within": 0, "counts": None}
    elif node.op in ("shuffle", "buckets") and state["row"]:
        rows = state["took"][0] if "took" in state else math.prod(state["shape"])
        passed = rows - state["row"] if node.op == "shuffle" else rows
        state = {**stream.start_of(node), "pool": state["pool"] + 1}
    if rows:
        cursor = eras.restored(stream.build(inner, context, 0, inner_lap), below)
        cursor.advance(rows, Sink(listed=False))
        below = cursor.state()
    beneath = _settled(stream, inner, inner_lap, below, context)
    return Settled(eras.replayed({**state, "of": beneath.cursor}, stretches), passed + beneath.passed)


def after_steps(stream: Stream, start: State | None, steps: int) -> State:
    """The position some steps on. Their rows are passed over, as far down as it takes to count them."""
    root = stream.outline.root
    rows = steps * stream.share.in_rows_of(root).step
    cursor = start["cursor"] if start else stream.start_of(root)
    return {"row": (start["row"] if start else 0) + rows, "cursor": _skipped(stream, root, cursor, rows)}


def _skipped(stream: Stream, node: Node, state: State | None, rows: int) -> State | None:
    era, counts_below = stream.outline.era, node.op == "level" and node.keeps_count and not node.grown
    if not (state and counts_below) or "replay" in state or (node.aligned and node.stages):
        return eras.skipped(state, rows, era)
    group = stream.group_rows(node)
    each = group if node.wrapped and not node.inputs[0].wrapped else 1  # input rows for a row
    groups, rest = divmod((state["within"] + rows) * each, group)
    if not groups:
        return eras.skipped(state, rows, era)
    below = _skipped(stream, node.inputs[0], state["of"], groups * group)
    moved = {**state, "row": state["row"] + groups * group, "within": 0, "counts": None, "of": below}
    return eras.skipped(moved, rest, era)


def inputs_of(stream: Stream, epoch: int, reached: Callable[[], State | None]) -> dict[str, dict[str, int]]:
    """The rows that each named input has given in this epoch, and the passes that it has finished."""
    root = stream.outline.root
    if not root.has_names:
        return {}
    cursor = (position := reached()) and exact_cursor(position)
    found = dict.fromkeys(_names(root), (0, 0))
    if not stream.copies:
        found |= stream.tallies(root, cursor, 0, epoch)
    for copy, each in zip(cursor["copies"], cursor["of"], strict=True) if cursor and stream.copies else ():
        for name, (rows, passes) in stream.tallies(root, each, copy, epoch).items():
            found[name] = (found[name][0] + rows, found[name][1] + passes)
    return {name: {"rows": rows, "passes": passes} for name, (rows, passes) in found.items()}


def _names(node: Node) -> list[str]:
    if not node.names:
        return [name for each in node.inputs for name in _names(each)]
    inputs = zip(node.names, node.inputs, strict=True)
    return [path for name, each in inputs for path in (name, *(f"{name}/{inner}" for inner in _names(each)))]
