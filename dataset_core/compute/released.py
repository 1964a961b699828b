"""The order of checkpoint formats 1 and 2, and the plans that releases before 0.3 stored.

It is the same engine, with every stage on level 0 under the saved *cut*, and one seed for each block.
"""

import contextlib
import itertools
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dataset_core.arrays import picks
from dataset_core.compute.bundles import bundle_size, source_of
from dataset_core.compute.reading import Read, SplitReader
from dataset_core.errors import SourceError
from dataset_core.limits import MIB
from dataset_core.order.blocks import BlockId, State
from dataset_core.order.outline import Node, Outline, Sizes
from dataset_core.order.permutations import ROW_BITS, interleave
from dataset_core.plan import pickles
from dataset_core.plan.levels import narrowed, topped
from dataset_core.plan.plan import Plan, Written
from dataset_core.protos import service_pb2 as pb
from dataset_core.seeds import derive
from dataset_core.sources.base import IndexedSource, Listing, Source, Split
from dataset_core.stages.base import Stage, StageRun
from dataset_core.stages.bucketing import Bucket
from dataset_core.stages.builtin import Select, Shuffle
from dataset_core.stages.functions import MapBatches

CUT = ("block_rows", "window_blocks", "open_splits", "sequential", "bundle", "run_blocks")


# ---- Plans


def upgraded(plan: Any) -> Plan:
    """A stored plan, as the calls that make it."""

    def written(node: Any) -> Written:
        if node.op != "scan":
            return Written(node.op, tuple(map(written, node.inputs)), None, None, node.count, node.weights, node.until)
        scan = plan.scans[node.count]
        made = Written("source", source=scan.source)
        made = made if scan.stop is None else Written("take", (made,), count=scan.stop)
        made = Written("skip", (made,), count=scan.start) if scan.start else made
        for stage in scan.stages:
            made = Written("stage", (made,), stage=stage)
        return made

    if isinstance(plan, Plan):
        return plan
    root, batching = written(plan.outline.root), plan.outline.batching
    root = Written("batch", (root,)) if batching else root
    return Plan(root, batching, plan.outline.skip_budget, plan.outline.bucketing)


def as_registered(listings: list[Listing], earlier: pb.Description) -> list[Listing]:
    """Leaves out the files that have been added since the dataset was registered."""
    kept = []
    for listing, scan, prepared in zip(listings, earlier.scans, pickles.loads(earlier.prepared), strict=True):
        if listing.fingerprint != scan.fingerprint:
            files = {each.file for span in prepared.spans for each in getattr(span.split, "members", [span.split])}
            splits = [split for split in listing.splits if split.file in files]
            same = not scan.counted or sum(split.rows for split in splits) == sum(scan.split_rows)
            if not same or len(splits) == len(listing.splits) or files != {split.file for split in splits}:
                raise SourceError(
                    f"the input ({scan.summary}) changed after the dataset was registered; register it again"
                )
            listing = replace(listing, splits=splits, fingerprint=scan.fingerprint, contents="")
        kept.append(listing)
    return kept


class _Lowering:
    """Moves every stage down to the sources, as those releases did when a pipeline was built."""

    def __init__(self, plan: Plan) -> None:
        self.sources, self.stages = plan.sources, plan.stages
        self._source_numbers, self._stage_numbers = itertools.count(), itertools.count()

    def node(self, written: Written) -> Node:
        """Raises ValueError for what they refused."""
        inputs = tuple(map(self.node, written.inputs))
        if source := written.source:
            return Node(
                "scan", next(self._source_numbers), indexed=isinstance(source, IndexedSource), keeps_count=False
            )
        if written.op not in ("stage", "take", "skip", "repeat", "mix", "concat", "buckets"):
            raise ValueError("a stage follows `batch`, or they had no such call")
        if stage := written.stage:
            return self._extended(inputs[0], stage, next(self._stage_numbers))
        node = Node(written.op, written.count, inputs, written.weights, written.until)
        if written.op in ("mix", "concat"):
            return _salted(node, next(node.walk()).count or 0)
        plain = all(isinstance(self.stages[number], Select) for number in next(node.walk()).stages)
        return (plain and written.op in ("take", "skip", "repeat") and self.narrowed(node)) or node

    def narrowed(self, root: Node) -> Node | None:
        def absorb(node: Node) -> Node:
            if node.op in ("take", "skip") and node.inputs[0].op == "scan":
                return narrowed(node.inputs[0], node.op, node.count or 0)
            return node

        scan, *others = (node for node in root.walk() if node.op == "scan")
        if (
            others
            or not self.sources[scan.count or 0].counted
            or not all(self.stages[n].keeps_count for n in scan.stages)
        ):
            return None
        return None if (root := root.changed(absorb)).uses("take", "skip") else root

    def spelled(self, node: Node) -> str:
        if node.op == "scan":
            rows = f"[{node.start}:{'' if node.stop is None else node.stop}]"
            source = self.sources[node.count or 0].name + ("" if rows == "[0:]" else rows)
            return ".".join([source, *(self.stages[number].structure for number in node.stages)])
        if node.op in ("mix", "concat"):
            return (
                f"{node.op}({', '.join(map(self.spelled, node.inputs))}{f', until={node.until}' * (node.op == 'mix')})"
            )
        return f"{self.spelled(node.inputs[0])}.{node.op}({'' if node.count is None else node.count})"

    def _extended(self, root: Node, stage: Stage, number: int) -> Node:
        in_place = stage.keeps_count and not isinstance(stage, Bucket)
        base = root if in_place or not root.uses("take", "skip") else self.narrowed(root)
        in_place |= isinstance(stage, MapBatches) and (base is None or root.uses("mix"))
        base = root if in_place else base
        if base is None or (root.uses("mix") and not (in_place or isinstance(stage, Bucket))):
            raise ValueError("a stage follows `take`, `skip` or `mix`")
        if isinstance(stage, Shuffle) and base.op != "scan":
            raise ValueError("a shuffle follows a stream stage")
        return base.changed(lambda node: replace(node, stages=(*node.stages, number)) if node.op == "scan" else node)


def _salted(node: Node, first: int) -> Node:
    """Numbers the sources under a `mix` or `concat`. Those under a `take` or `skip` keep the draws that they had."""
    if node.op == "scan":
        return replace(node, salt=(node.count or 0) - first)
    if node.op in ("take", "skip"):
        return node
    return replace(node, inputs=tuple(_salted(each, first) for each in node.inputs))


def _lowered(plan: Plan) -> tuple[_Lowering, Node] | None:
    lowering = _Lowering(plan)
    with contextlib.suppress(ValueError):
        return lowering, lowering.node(plan.root.inputs[0] if plan.root.op == "batch" else plan.root)
    return None


class Saved(NamedTuple):
    """What a snapshot's recipe was made from."""

    structure: str
    stages: list[Stage]
    selects: tuple[Stage | None, ...]  # for each source, the `select` that narrowed what was read of it


def saved_as(plan: Plan) -> Saved | None:
    """None if those releases could not save the plan."""
    if not (found := _lowered(plan)):
        return None
    lowering, root = found
    root = lowering.narrowed(root) or root
    if root.uses("take", "skip", "mix"):
        return None
    chains = [[lowering.stages[number] for number in node.stages] for node in root.walk() if node.op == "scan"]
    firsts = (next((stage for stage in chain if not isinstance(stage, Shuffle)), None) for chain in chains)
    selects = tuple(
        first if isinstance(first, Select) and source.columnar and source.name != "read_files" else None
        for first, source in zip(firsts, lowering.sources, strict=True)
    )
    return Saved(lowering.spelled(root), list(itertools.chain(*chains)), selects)


def describe(plan: Plan, listings: Sequence[Listing], description: pb.Description) -> None:
    """Adds the outline that an old checkpoint's cuts complete."""

    def finish(node: Node, depth: int) -> Node:
        if node.op == "buckets":
            node = replace(node, sizes=Sizes(window_rows=int(256 * MIB / row_bytes)))
        if node.op != "scan":
            below = depth + (node.op in ("take", "skip", "repeat"))
            return replace(node, seed=depth, inputs=tuple(finish(each, below) for each in node.inputs))
        stages = [lowering.stages[number] for number in node.stages]
        shuffles = [(i, stage.seed) for i, stage in enumerate(stages) if isinstance(stage, Shuffle)]
        before = stages[: shuffles[-1][0]] if shuffles else []
        scattered = (
            shuffles and node.indexed and all(isinstance(s, Shuffle) or (s.row_wise and s.never_adds) for s in before)
        )
        counted, bundle = lowering.sources[node.count or 0].counted, bundle_size(listings[node.count or 0])
        in_place = all(
            isinstance(stage, Shuffle) or (stage.keeps_count and not isinstance(stage, Bucket)) for stage in stages
        )
        return replace(
            node,
            seed=derive(*(seed for _, seed in shuffles)),
            shuffled="rows" if scattered else "",
            row_bytes=row_bytes,
            labels=(lowering.sources[node.count or 0].name, *(stage.label for stage in stages), "store"),
            keeps_count=counted and in_place and not plan.skip_budget,
            sizes=Sizes(bundle=bundle if counted and bundle >= 4 else 0),
        )

    if found := _lowered(plan):
        lowering, root = found
        row_bytes = max(
            1.0, Outline.from_json(description.outline).root.row_bytes or max(s.row_bytes for s in description.scans)
        )
        description.old_structure = lowering.spelled(root)
        made = Outline(root, plan.batching, plan.skip_budget, plan.bucketing, old=True)
        description.old_outline = made.with_root(finish(root, 0)).to_json()


# ---- Checkpoints


def outline(description: pb.Description, cuts: Sequence[Mapping[str, int]]) -> Outline:
    def cut(node: Node) -> Node:
        if node.op != "scan":
            return node
        sizes = Sizes(**cuts[node.count or 0])  # type: ignore[arg-type]
        return replace(node, sizes=replace(sizes, bundle=sizes.bundle or node.sizes.bundle))

    found = Outline.from_json(description.old_outline)
    return topped(found.with_root(found.root.changed(cut)))


def cuts_of(made: Outline) -> list[dict[str, int]]:
    return [node.sizes.as_dict() for node in made.nodes if node.op == "scan"]


def position(made: Outline, saved: State) -> State:
    """A position of those formats, in the cursors that go on top now."""

    def wrapped(node: Node) -> State:
        if node.op == "level":
            return {"row": 0, "within": 0, "counts": None, "skipped": 0, "of": wrapped(node.inputs[0])}
        return {"row": 0, "dropped": 0, "of": wrapped(node.inputs[0])} if node.op == "steps" else cursor

    cursor = scan = json.loads(json.dumps(saved["cursor"]))
    skipped = saved["skipped"]
    while "of" in scan:
        if "pool" in scan:  # its digest was of the blocks, and its count of bad rows leaves out the pool's own
            skipped = skipped if scan["skipped"] is None else scan["skipped"]
            scan.update(counts=None, skipped=0)
        scan = scan["of"][0] if isinstance(scan["of"], list) else scan["of"]
    scan["skipped"] = skipped
    return {"row": saved["row"], "cursor": wrapped(made.root)}


# ---- Blocks


def seeds(node: Node, stages: Sequence[Stage], block: BlockId) -> list[int | None]:
    seed, salt = derive(node.seed, 0, *block[1:]), [node.salt] if node.salt else []
    return [
        (None if node.shuffled else derive(seed, i)) if isinstance(stage, Shuffle) else derive(seed, i, *salt)
        for i, stage in enumerate(stages)
    ]


def spread(places: NDArray[np.int64], size: int) -> NDArray[np.int64]:
    """Maps a range of `range(size)` to rows from all over it, sorted."""
    stride = next(each for each in itertools.count(size * 618 // 1000) if math.gcd(each, size) == 1)
    return np.sort(places * stride % size)


def read_spread(source: Source, split: Split, schema: pa.Schema, rows: NDArray[np.int64]) -> Read:
    parts = []
    with contextlib.closing(SplitReader(source_of(source, split), split, schema, len(rows))) as reader:
        for start in range(rows[0], rows[-1] + 1, len(rows)):
            stop = min(start + len(rows), int(rows[-1]) + 1)
            if (read := reader.read(start, stop)).failure:
                return Read(read.batch.slice(0, 0), last=False, failure=read.failure)
            parts.append(picks.take(read.batch, rows[(rows >= start) & (rows < stop)] - start))
    return Read(pa.concat_batches(parts), last=False)


@dataclass(frozen=True, eq=False)
class _SpreadBuckets(Bucket):
    """Spreads each bucket's rows evenly over the block."""

    row_wise = False

    def apply(self, batch: pa.RecordBatch, run: StageRun) -> pa.RecordBatch | None:
        rows = super().apply(batch, run) if run.whole else None
        if rows is None or (buckets := run.block.buckets) is None:
            return None
        run.block.note(buckets)
        counts = np.bincount(buckets)
        filled = np.flatnonzero(counts)
        run.block.buckets = np.take(filled.astype(np.uint8), interleave(counts[filled], 0, len(rows)) >> ROW_BITS)
        order = np.empty(len(rows), np.int64)
        order[np.argsort(run.block.buckets, kind="stable")] = np.argsort(buckets, kind="stable")
        return picks.take(rows, order)


def stage_of(stage: Stage) -> Stage:
    return _SpreadBuckets(stage.bucketing, stage.truncate) if isinstance(stage, Bucket) else stage
