"""A plan in one process. Executors and `list(pipeline)` both describe it and compute its blocks through this class."""

import functools
from dataclasses import replace

import pyarrow as pa

from dataset_core.compute import released
from dataset_core.compute.batches import finished
from dataset_core.compute.blocks import Computer
from dataset_core.compute.chain import Chain
from dataset_core.compute.describe import Describer, Prepared, list_sources
from dataset_core.order.outline import Node, Outline, Share
from dataset_core.order.stream import Stream
from dataset_core.plan import pickles
from dataset_core.plan.levels import outline_of
from dataset_core.plan.plan import Plan, Written
from dataset_core.protos import service_pb2 as pb
from dataset_core.sources.python import feeding
from dataset_core.stages.base import Stage
from dataset_core.stages.steps import MapStep

KEPT_STREAMS = 4


def _fed(written: Written, later: tuple[Stage, ...]) -> Written:
    """Tells each source which stages its rows meet."""
    if written.source:
        return replace(written, source=feeding(written.source, later))
    later = (written.stage, *later) if written.stage else later if written.op in ("take", "skip", "repeat") else ()
    return replace(written, inputs=tuple(_fed(each, later) for each in written.inputs))


class Runner:
    def __init__(self, plan: Plan) -> None:
        plan = released.upgraded(plan)
        self._plan = replace(plan, root=_fed(plan.root, ()))
        self._stages = self._plan.stages
        self._chains: dict[tuple[tuple[int, ...], bool], Chain] = {}
        self._computers: dict[tuple[str, Share], Computer] = {}
        self._description, self._prepared = pb.Description(), Prepared([], [], {})
        #: What a release before 0.3 made of it, whose files and order it keeps.
        self.earlier: pb.Description | None = None

    def describe(self, batch_rows: int = 0) -> pb.Description:
        plan, earlier = self._plan, self.earlier
        listings = list_sources(plan.sources)
        listings = released.as_registered(listings, earlier) if earlier else listings
        describer = Describer(plan, listings, self._chain, batch_rows or (plan.batching.size if plan.batching else 1))
        description = describer.describe()
        released.describe(plan, listings, description)
        if earlier:
            cuts = [{name: getattr(scan.cut, name) for name in released.CUT} for scan in earlier.scans]
            description.outline = released.outline(description, cuts).to_json()
        return description

    def adopt(self, description: pb.Description) -> None:
        """Takes the description, whichever process made it, as the basis of all blocks."""
        self.close()
        self._description, self._prepared = description, pickles.loads(description.prepared)

    def computer(self, outline: str, share: Share, epoch: int = 0) -> Computer:
        """A checkpoint brings its own sizes, so readers of one dataset may differ in their outlines."""
        key = (outline, replace(share, index=0))
        if key not in self._computers:
            if len(self._computers) >= KEPT_STREAMS:
                self._computers.pop(next(iter(self._computers))).close()
            stream = Stream(Outline.from_json(outline), self._description.scans, share)
            filler = pa.ipc.open_stream(self._description.filler).read_next_batch()
            chain_of = functools.partial(self._chain, old=stream.outline.old)
            self._computers[key] = Computer(stream, self._plan, self._prepared, filler, chain_of)
        self._computers[key].epoch = epoch
        return self._computers[key]

    def close(self) -> None:
        while self._computers:
            self._computers.popitem()[1].close()

    def _chain(self, node: Node, *, old: bool = False) -> Chain:
        """What stages set up is kept from describing to computing."""
        if (node.stages, old) not in self._chains:
            stages = [self._stages[number] for number in node.stages]
            first = next((stage for stage in stages if isinstance(stage, MapStep)), None)
            if first and not node.inputs[0].wrapped:
                stages[stages.index(first)] = replace(first, finish=functools.partial(finished, outline_of(self._plan)))
            self._chains[node.stages, old] = Chain(list(map(released.stage_of, stages)) if old else stages)
        return self._chains[node.stages, old]
