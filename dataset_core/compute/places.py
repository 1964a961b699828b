"""Saying where a block's rows come from."""

from collections.abc import Callable, Mapping, Sequence

from dataset_core.arrays.picks import Rows
from dataset_core.compute.gathering import Gathering
from dataset_core.compute.scans import Scan
from dataset_core.order.blocks import Block
from dataset_core.order.cursor import Sink
from dataset_core.order.outline import Node
from dataset_core.order.permutations import ROW_BITS
from dataset_core.order.stream import Stream
from dataset_core.stages.base import Stage
from dataset_core.stages.builtin import Shuffle


class Places:
    def __init__(self, stream: Stream, scans: Mapping[int, Scan], stages_of: Callable[[Node], Sequence[Stage]]) -> None:
        self._stream, self._nodes, self._scans, self._stages_of = stream, stream.outline.nodes, scans, stages_of

    def of_block(self, block: Block) -> str:
        node, sink = self._nodes[block.id.node], Sink(listed=False)
        if node.op == "scan":
            return self._scans[node.number].place(block.id)
        if node.op == "passes":
            return f"passes {block.id.part} to {block.stop - 1} of `repeat`"
        self._stream.below(block.id, block.anchor, block.known).advance(block.input_rows, sink)
        first = int(sink.parts[0][0]) % (1 << ROW_BITS) if sink.parts else 0
        return self._words(node, list(sink.blocks), first, block.input_rows)[1]

    def of_rows(self, node: Node, inputs: Gathering, start: int, stop: int) -> tuple[str, str]:
        """The file of some of a block's input rows, and their place in words."""
        block, row = inputs.origin(start) or (inputs.blocks[0], 0)
        return self._words(node, [block, *inputs.blocks[1:]], row, stop - start)

    def of_row(self, inputs: Gathering, row: int) -> tuple[str, str] | None:
        block, row = inputs.origin(row) or (None, 0)
        if block is None or block.outcome is None or (scan := self._scans.get(block.id.node)) is None:
            return None
        stages = self._stages_of(self._nodes[block.id.node])
        if block.outcome.skipped or not all(stage.keeps_count or isinstance(stage, Shuffle) for stage in stages):
            return scan.split(block.id).label, f"one of {scan.place(block.id)}"
        row = int(self.before_shuffle(block, range(row, row + 1))[0])
        if self._nodes[block.id.node].sizes.sequential and self._nodes[block.id.node].stored:
            return scan.trace(block.id, block.outcome.first_row + row)
        return scan.trace(block.id, int(scan.numbers(block.id, range(row, row + 1))[0]))

    def before_shuffle(self, block: Block, rows: Rows) -> Rows:
        """Where some rows of a block of level 0 lay before it was permuted."""
        assert block.outcome is not None
        for stage in self._stages_of(self._nodes[block.id.node]):
            if isinstance(stage, Shuffle):
                order = self._scans[block.id.node].order(block.id, block.outcome.rows)
                rows = order[rows.start : rows.stop] if isinstance(rows, range) else order[rows]
        return rows

    def of_first_row(self, node: Node, inputs: Gathering) -> tuple[str, int | None]:
        """What a block's input rows come from, and the number there of the first, if the others follow it."""
        block, row = inputs.origin(0) or (None, 0)
        if block and (found := self._in_source(node, block)):
            return found[0], found[1] + row
        return f"the stream from {self._stream.scans[next(node.walk()).count or 0].summary}", None

    def _in_source(self, node: Node, block: Block) -> tuple[str, int] | None:
        below, outcome = node.inputs[0], block.outcome
        if not (node.aligned and outcome and (below.indexed or below.shuffled != "rows")):
            return None
        scan = self._scans[below.number]
        first = scan.split(block.id).first_row + outcome.first_row if below.stored else scan.first_row(block.id)
        return scan.name(block.id), first

    def _words(self, node: Node, blocks: Sequence[Block], first: int, count: int) -> tuple[str, str]:
        """`first` is the place of the first row in the first block."""
        if not blocks or (scan := self._scans.get(blocks[0].id.node)) is None:
            return "", f"{count} rows from {self._stream.scans[next(node.walk()).count or 0].summary}"
        block = blocks[0]
        file = scan.split(block.id).label
        if found := self._in_source(node, block):
            return file, f"rows {found[1] + first} to {found[1] + first + count - 1} of {found[0]}"
        others = f" and {len(blocks) - 1} other places" if len(blocks) > 1 else ""
        return file, f"{count} rows from {scan.place(block.id)}{others}"
