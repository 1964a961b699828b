"""A pipeline as frozen data: sources with their block stages, under a tree of stream stages."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from dataset_core.order.outline import Node, Outline
from dataset_core.seeds import derive
from dataset_core.sources.base import IndexedSource, Source
from dataset_core.stages.base import Stage
from dataset_core.stages.builtin import Shuffle

if TYPE_CHECKING:
    from dataset_core.snapshots.writer import Saving


@dataclass(frozen=True, eq=False)
class Scan:
    """Rows `start` to `stop` of a source, and the stages that each block of them goes through."""

    source: Source
    stages: tuple[Stage, ...] = ()
    start: int = 0
    stop: int | None = None
    #: How many stages were written before a `take` or `skip` whose rows depend on the cut. Those alone fix it.
    cut_by: int | None = None
    #: Sets the random draws of one input of `mix` or `concat` apart from the others'. Shuffles ignore it.
    salt: int = 0

    @property
    def shuffles(self) -> list[Shuffle]:
        return [stage for stage in self.stages if isinstance(stage, Shuffle)]

    @property
    def seed(self) -> int:
        return derive(*(shuffle.seed for shuffle in self.shuffles))

    @property
    def fully_permuted(self) -> bool:
        """Whether reading the source in a random order does all that the shuffles ask."""
        if not self.shuffles or not isinstance(self.source, IndexedSource):
            return False
        last = max(i for i, stage in enumerate(self.stages) if isinstance(stage, Shuffle))
        return all(isinstance(s, Shuffle) or (s.row_wise and s.never_adds) for s in self.stages[:last])

    @property
    def structure(self) -> str:
        rows = f"[{self.start}:{'' if self.stop is None else self.stop}]"
        source = self.source.name + ("" if rows == "[0:]" else rows)
        return ".".join([source, *(stage.structure for stage in self.stages)])


@dataclass(frozen=True, eq=False)
class Plan:
    scans: tuple[Scan, ...]
    outline: Outline
    #: If set, blocks go to files, and the stream holds a receipt for each.
    saving: "Saving | None" = None

    @property
    def structure(self) -> str:
        """All that fixes the order of rows, apart from files, code and mixing weights."""

        def spell(node: Node) -> str:
            if node.op == "scan":
                return self.scans[node.count or 0].structure
            if node.op in ("mix", "concat"):
                rule = f", until={node.until}" if node.op == "mix" else ""
                return f"{node.op}({', '.join(map(spell, node.inputs))}{rule})"
            return f"{spell(node.inputs[0])}.{node.op}({'' if node.count is None else node.count})"

        return spell(self.outline.root)
