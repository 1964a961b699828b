"""Sorting the stages of a plan into levels."""

import itertools
from dataclasses import replace

from dataset_core.order.folds import FOLDS
from dataset_core.order.outline import Node, Outline
from dataset_core.plan.plan import Plan, Written
from dataset_core.seeds import derive
from dataset_core.snapshots.writer import Write
from dataset_core.sources.base import IndexedSource
from dataset_core.stages.base import Stage
from dataset_core.stages.bucketing import Bucket
from dataset_core.stages.builtin import Shuffle
from dataset_core.stages.steps import MapStep


def outline_of(plan: Plan) -> Outline:
    """Its sizes are left for describing to settle, and so is the level that may have to go on top."""
    root = _Sorter(plan).node(plan.root.inputs[0] if plan.root.op == "batch" else plan.root)
    return Outline(root, plan.batching, plan.skip_budget, plan.bucketing).with_root(salted(root))


def topped(outline: Outline) -> Outline:
    """Adds a level without stages, unless consumers can take the stream as ranges of blocks already."""
    root = in_steps(outline.root) if outline.bucketing else outline.root
    if not root.contiguous:
        root = Node("level", inputs=(root,), counts=root.counts, wrapped=root.wrapped)
        root = replace(root, row_bytes=next(root.walk()).row_bytes, labels=("gather", "store"))
    return outline.with_root(root)


def untopped(outline: Outline) -> Outline:
    root = outline.root
    added = root.op == "level" and not root.stages and root.cache is None
    return outline.with_root(root.inputs[0]) if added else outline


def in_steps(node: Node) -> Node:
    return node if node.counts == "steps" else Node("steps", inputs=(node,), counts="steps")


def salted(node: Node, first: int = 0, *, inside: bool = False) -> Node:
    """Gives each input of `mix`, `concat` and `zip` draws of its own, unless they could change the rows that it takes.

    They follow from the number of its first source, or from its name, as other inputs may then come and go.
    """
    if node.op in ("take", "skip") and inside:
        return node
    inside |= node.op in ("mix", "concat", "zip")
    sources = (sum(each.op == "scan" or bool(each.names) for each in inner.lineage()) for inner in node.inputs)
    firsts = [derive(first, name) for name in node.names] or itertools.accumulate(sources, initial=first)
    inputs = tuple(salted(each, its, inside=inside) for each, its in zip(node.inputs, firsts, strict=False))
    return replace(node, inputs=inputs, salt=first if inside else 0)


def narrowed(scan: Node, op: str, count: int) -> Node:
    """A scan of only the rows that a `take` or `skip` leaves."""
    edge = scan.start + count if scan.stop is None else min(scan.start + count, scan.stop)
    return replace(scan, stop=edge) if op == "take" else replace(scan, start=edge)


def _as_level(node: Node) -> Node:
    return node if node.op == "level" else Node("level", inputs=(node,))


def _folded(written: Written, inputs: tuple[Node, ...]) -> Node:
    node = Node(written.op, inputs=inputs, until=written.until, fields=written.names, **dict(written.options))
    if node.op == "window" and node.key:  # the blocks of a level tell of their keys
        node = replace(node, inputs=(_as_level(inputs[0]),), keeps_count=False)
    return node if node.op == "shard" else Node("level", inputs=(node,))


class _Sorter:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._sources, self._stages = plan, plan.sources, plan.stages
        self._source_numbers, self._stage_numbers = itertools.count(), itertools.count()

    def node(self, written: Written) -> Node:
        inputs = tuple(map(self.node, written.inputs))
        if source := written.source:
            indexed, number = isinstance(source, IndexedSource), next(self._source_numbers)
            scan = Node("scan", number, indexed=indexed, stored=not indexed, keeps_count=source.counted)
            return replace(scan, origin=written.origin)
        below = inputs[0]
        if written.stage:
            stage, number = written.stage, next(self._stage_numbers)
            return self._shuffle(below, stage, number) if isinstance(stage, Shuffle) else self._stage(below, number)
        if written.op == "batch":
            return in_steps(below)
        if written.op in (*FOLDS, "shard"):
            return _folded(written, inputs)
        if written.op == "cache":
            return replace(_as_level(below), **dict(written.options))
        if written.op in ("take", "skip") and self._is_plain(below):
            return narrowed(below, written.op, written.count or 0)
        if written.op == "buckets" and any(isinstance(stage, Bucket) and stage.by_tokens for stage in self._stages):
            return Node("buckets", written.count, inputs, keeps_count=False)
        # Counted from below, so that a later stage changes no pass.
        repeats = sum(node.op == "repeat" for node in below.lineage()) if written.op == "repeat" else 0
        rule = {"weights": written.weights, "until": written.until, "seed": repeats}
        rule |= {"names": written.names, "schedule": written.schedule}
        return Node(written.op, written.count, inputs, counts=below.counts, wrapped=below.wrapped, **rule)  # type: ignore[arg-type]

    def _is_plain(self, node: Node) -> bool:
        return node.op == "scan" and node.keeps_count and not node.shuffled

    def _stage(self, below: Node, number: int) -> Node:
        stage = self._stages[number]
        skips = stage.may_reject and self._plan.skip_budget
        keeps_count = isinstance(stage, MapStep) or (stage.keeps_count and not skips)
        # Level 0 has blocks of a fixed size, so it takes only what is as quick as reading and makes nothing larger.
        cheap = stage.row_wise and stage.never_adds and not stage.may_reject and not isinstance(stage, Bucket)
        on_scan = below.op == "scan" and below.stored and cheap and (stage.keeps_count or not below.shuffled)
        if not on_scan and (below.op != "level" or below.cache is not None or isinstance(stage, Write)):
            below = Node("level", inputs=(below,), counts=below.counts, wrapped=below.wrapped)
        return replace(
            below,
            stages=(*below.stages, number),
            keeps_count=below.keeps_count and keeps_count,
            wrapped=below.wrapped or isinstance(stage, MapStep),
        )

    def _shuffle(self, below: Node, stage: Shuffle, number: int) -> Node:
        """A shuffle reaches down to its source where it can, as a window alone mixes only what lies close."""
        if below.cache is not None:  # what is cached is shuffled too, though only once
            once = self._shuffle(replace(below, cache=None), stage, number)
            below = replace(_as_level(once.inputs[0] if once.op == "shuffle" else once), cache=below.cache)
            return Node("shuffle", stage.window_rows, (below,), seed=stage.seed)
        if below.op == "level" and below.inputs[0].op == "window" and not below.stages:  # they overlap until gathered
            return replace(below, inputs=(Node("shuffle", stage.window_rows, below.inputs, seed=stage.seed),))
        below = self._sliced_at_source(below) or below
        level = below if below.op == "level" else None
        scan = below.inputs[0] if level else below
        stages: list[Stage] = [self._stages[each] for each in (level.stages if level else ())]
        if scan.op == "scan" and all(each.row_wise and each.never_adds for each in stages):
            seed = derive(scan.seed, stage.seed) if scan.shuffled else derive(stage.seed)
            scan = replace(scan, shuffled="rows", seed=seed, stages=scan.stages + (number,) * scan.stored)
            return replace(level, inputs=(scan,)) if level else scan
        if level and scan.op == "scan" and not scan.shuffled:
            below = replace(level, inputs=(replace(scan, shuffled="blocks", seed=derive(stage.seed)),))
        return Node("shuffle", stage.window_rows, (below,), seed=stage.seed, counts=below.counts, wrapped=below.wrapped)

    def _sliced_at_source(self, node: Node) -> Node | None:
        """The same rows with `take` and `skip` moved into the source, if every stage between keeps each in place."""
        if self._is_plain(node):
            return node
        if node.op not in ("take", "skip", "level") or not node.keeps_count or node.counts == "steps":
            return None
        if node.cache is not None:
            return None
        if (below := self._sliced_at_source(node.inputs[0])) is None:
            return None
        scan, stages = (below.inputs[0], below.stages) if below.op == "level" else (below, ())
        scan = scan if node.op == "level" else narrowed(scan, node.op, node.count or 0)
        return Node("level", inputs=(scan,), stages=stages + node.stages) if stages + node.stages else scan
