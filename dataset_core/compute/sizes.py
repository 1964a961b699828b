"""Settling the order's parameters. They follow from the files and from explicit arguments.

A sample of the functions' output counts only where nothing else can: for the size of a `map_batches` call, of what
`pack` packs together, of a saved file, and of a window of rows that a stage has made many times larger.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from dataset_core.limits import MIB
from dataset_core.order.blocks import Spans, handy_rows
from dataset_core.order.cutting import ROOMY_BYTES
from dataset_core.order.outline import Node, Outline, Share, Sizes
from dataset_core.order.stream import Stream
from dataset_core.protos import service_pb2 as pb
from dataset_core.snapshots.writer import Write
from dataset_core.stages.base import Stage
from dataset_core.stages.builtin import Shuffle
from dataset_core.stages.functions import MapBatches

DRAW_ROWS = 32
FEWEST_GROUPS = 128  # so that small, costly data fills many cores
PLACES = 32  # that a window has rows from
WINDOW_ROWS = 40_000  # a window has more if they fit in its least bytes, and fewer if not in its most
LEAST_WINDOW_BYTES = 128 * MIB  # twice that of counted files, which are quicker to read
MOST_WINDOW_BYTES = 1024 * MIB  # the inputs of a mix share this
MIXED_WINDOWS = 2  # together, they have this many times the rows and the places that each would have alone
WHOLE = 1 << 30  # rows, as good as all


@dataclass
class Measures:
    """What the sample showed of one node."""

    row_bytes: float = 1  # of an output row
    work_bytes: float = 1  # the most that an input row takes at any stage
    expansion: float = 1  # output rows for each input row; filters count as passing everything
    fewest_rows: float = 0  # input rows that a stage needs together
    call_rows: float = math.inf  # if its calls are slow
    seconds: float = 0  # for an input row


@dataclass(frozen=True)
class SourceSizes:
    row_bytes: float  # the mean, as read
    scale: float  # how much larger rows are than the metadata says
    bundle: int
    reader_bytes: int


def settle(
    outline: Outline,
    stages: Sequence[Stage],
    scans: Sequence[pb.ScanInfo],
    sources: Sequence[SourceSizes],
    measures: Mapping[int, Measures],
) -> Outline:
    """`outline` has the sizes that `unsettled` gives."""
    stream = Stream(outline, scans, Share(1, "keep", 0, 1))

    def source_bytes(node: Node) -> float:
        return max(32.0, *(sources[each.count or 0].row_bytes for each in node.walk() if each.op == "scan"))

    def window_rows(node: Node, share: float, row_bytes: float = 0) -> float:
        """Of a node's input as it was read, or of rows that a stage has made this large."""
        counted = not row_bytes and all(scans[each.count or 0].counted for each in node.walk() if each.op == "scan")
        row_bytes = row_bytes or source_bytes(node)
        alone = max(LEAST_WINDOW_BYTES * (1 + counted), WINDOW_ROWS * row_bytes)
        return min(MOST_WINDOW_BYTES * share, alone * min(1, MIXED_WINDOWS * share)) / row_bytes

    def visit(node: Node, share: float, window: float) -> Node:
        """`window` is that of a shuffle above which relies on this node's blocks coming in a random order."""
        sizes, own = node.sizes, measures[node.number]
        if node.op == "scan":
            asked = [stage.window_rows for stage in map(stages.__getitem__, node.stages) if isinstance(stage, Shuffle)]
            places = PLACES if asked and asked[-1] else max(2, round(PLACES * min(1, MIXED_WINDOWS * share)))
            window = window or (asked and asked[-1]) or window_rows(node, share)
            sizes = _of_scan(node, stream.spans(node), scans[node.count or 0], sources[node.count or 0], window, places)
        elif node.op == "level":
            own_stages = [stages[number] for number in node.stages]
            sizes = _of_level(own_stages, stream.estimate(node.inputs[0]), source_bytes(node), own)
        elif node.op in ("shuffle", "buckets"):
            window = min(window_rows(node, share), 1 << 20)
            larger = own.row_bytes > 4 * source_bytes(node) and window_rows(node, share, own.row_bytes) < window
            window = _power_of_two(window_rows(node, share, own.row_bytes) if larger else window)
            window = (node.count or window) if node.op == "shuffle" else window
            # After `batch` it counts steps, whose size it must not depend on.
            sizes = Sizes(window_rows=node.count or PLACES if node.counts == "steps" else int(window))
            expansion = measures[node.inputs[0].number].expansion
            window /= expansion if larger or expansion > 4 else 1
        elif node.op == "repeat" and _is_tiny(node, stream, measures):
            sizes = Sizes(group_rows=1)
        reaches = node.op in ("shuffle", "level") and next(node.walk()).shuffled == "blocks"
        share /= len(node.inputs) if node.op == "mix" else 1
        node = replace(node.resized(sizes), inputs=tuple(visit(each, share, window * reaches) for each in node.inputs))
        return replace(node, inputs=(replace(node.inputs[0], stored=False),)) if reads_itself(node) else node

    def reads_itself(node: Node) -> bool:
        """Whether a level does without level 0. Its groups are then so large that no split is read more than twice."""
        if not (node.aligned and node.inputs[0].exact and node.inputs[0].sizes.sequential):
            return False
        spans = Spans(node.inputs[0], scans[node.inputs[0].count or 0])
        return spans.blocks == len(spans.spans) and all(each.rows <= 2 * node.sizes.group_rows for each in spans.spans)

    return outline.with_root(visit(outline.root, 1, 0))


def unsettled(bundle: int) -> Sizes:
    """Enough to tell a scan's spans."""
    return Sizes(block_rows=WHOLE, bundle=bundle)


def _is_tiny(node: Node, stream: Stream, measures: Mapping[int, Measures]) -> bool:
    rows = sum(stream.spans(each).rows for each in node.walk() if each.op == "scan")
    expansion = math.prod(max(1.0, measures[each.number].expansion) for each in node.walk())
    if any(each.cache is not None for each in node.walk()):
        return False
    return rows * expansion <= DRAW_ROWS and node.counts == "rows" and not node.inputs[0].uses("repeat", "mix")


def _of_scan(node: Node, spans: Spans, info: pb.ScanInfo, source: SourceSizes, window: float, places: int) -> Sizes:
    if node.indexed and node.shuffled != "blocks":
        return node.sizes
    largest = max((span.rows for span in spans.spans), default=1)
    handy = handy_rows(source.row_bytes)
    rows = min(handy, max(1, window / places)) if node.shuffled else handy
    if info.single_reader:  # its rows are made by the user's code, which may be slow
        rows = min(rows, DRAW_ROWS * FEWEST_GROUPS, max(2 * DRAW_ROWS, spans.rows / FEWEST_GROUPS))
    # A split is read whole, which is far quicker, even if that halves a window's places.
    whole = largest <= (2 * rows if info.single_reader else 4 * handy)
    whole &= not node.shuffled or round(window / largest) >= places / 2
    block_rows = largest if info.counted and rows <= largest and whole else _power_of_two(rows)
    if info.single_reader and whole and len(spans.spans) >= PLACES:  # enough shards to fill many cores
        block_rows = max(block_rows, _power_of_two(largest))
    block_bytes = 2 * block_rows * source.row_bytes / source.scale
    if not (info.counted or info.single_reader or node.shuffled):
        block_rows *= 2  # text costs more in messages, and in batches that span two blocks, than it gains from a cache
    sizes = replace(
        node.sizes,
        block_rows=block_rows,
        block_bytes=int(block_bytes if info.counted else max(16 * MIB, 2 * block_bytes)),
        sequential=not node.indexed,
    )
    if not node.shuffled:
        return sizes
    blocks = Spans(replace(node, sizes=sizes), info).blocks
    most = min(places, max(8, MOST_WINDOW_BYTES // 2 // max(1, source.reader_bytes)))
    # Evened out, so that the last few splits are not read on their own.
    open_splits = math.ceil(len(spans.spans) / max(1, round(len(spans.spans) / most)))
    window_blocks = max(1, round(min(window * blocks / max(1, spans.rows), 8 * PLACES)))
    return replace(sizes, window_blocks=window_blocks if node.shuffled == "rows" else 1, open_splits=open_splits)


def _of_level(stages: Sequence[Stage], rows: float, source_bytes: float, measures: Measures) -> Sizes:
    if any(isinstance(stage, Write) for stage in stages):
        return Sizes(group_rows=4 * _power_of_two(handy_rows(max(source_bytes, measures.work_bytes))), draw_rows=1)
    draw = 1 << int(math.log2(max(1, min(DRAW_ROWS, rows / FEWEST_GROUPS, MIB / source_bytes))))
    call = max(handy_rows(measures.work_bytes), ROOMY_BYTES / 2 / max(1, measures.work_bytes))
    call = _power_of_two(min(call, 1 << 16, max(16, 2 * rows / FEWEST_GROUPS), measures.call_rows))
    batched = next((number for number, stage in enumerate(stages) if isinstance(stage, MapBatches)), None)
    if measures.fewest_rows:
        group = max(draw, _power_of_two(min(measures.fewest_rows, 8 * handy_rows(measures.work_bytes))))
    elif batched is not None:
        size = getattr(stages[batched], "batch_size", None) or call
        # Functions before it keep the draws that they have without it.
        group = math.lcm(draw, size) if any(stage.code for stage in stages[:batched]) else size * -(-draw // size)
    else:
        group = draw if any(stage.code or not stage.keeps_count for stage in stages) else 1
    return Sizes(group_rows=group, draw_rows=draw, call_rows=call if batched is not None else 0)


def _power_of_two(rows: float) -> int:
    """Blocks then hold whole batches of the usual sizes, and small changes in a sample seldom move a size."""
    return 1 << round(math.log2(max(1.0, rows)))
