"""The parts of a pipeline, as they are now and as a checkpoint holds them. `plan.catalog` says what a part is."""

import difflib
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from dataset_core.checkpoints.sources import Record, Source
from dataset_core.order.outline import Node
from dataset_core.plan.catalog import Catalog
from dataset_core.protos import service_pb2 as pb
from dataset_core.seeds import derive

SIZED = ("scan", "level", "shuffle", "buckets", "repeat", "passes")
#: Nodes that may be run again from their start on what a source has gained.
_RUN_AGAIN = ("scan", "level", "shuffle", "buckets")


@dataclass(frozen=True)
class Part:
    name: str
    calls: list[str]
    code: list[str]
    nodes: list[Node]  # from the top down to the scan, or to the node that joins `inputs`
    inputs: list["Part"]
    source: Source | None

    @classmethod
    def of(cls, root: Node, description: pb.Description, catalog: Catalog | None, code: Sequence[str]) -> "Part":
        """Without a catalog, nothing is known of its calls and its files."""

        def part(name: str, node: Node, written: dict[str, Any]) -> Part:
            nodes = [node]
            while len(node.inputs) == 1 and node.op != "mix":
                nodes.append(node := node.inputs[0])
            inputs = list(map(part, node.keys, node.inputs, written.get("inputs") or itertools.repeat({})))
            number = node.count or 0
            files = catalog.files(number) if catalog and not inputs else None
            source = None if inputs else Source(node, description.scans[number], files)
            own = [code[each] for each in written.get("code", ())]
            return cls(name, written.get("calls", []), own, nodes, inputs, source)

        return part("", root, catalog.top if catalog else {})

    def walk(self) -> Iterator["Part"]:
        for each in self.inputs:
            yield from each.walk()
        yield self

    def paths(self) -> Iterator[str]:
        for each in self.inputs:
            yield from (each.name, *(f"{each.name}/{path}" for path in each.paths()))

    @property
    def head(self) -> int:
        """Where, among `nodes`, those begin that are run on each edition of its source."""
        below = itertools.takewhile(lambda n: n.op in _RUN_AGAIN and n.counts == "rows", reversed(self.nodes))
        return len(self.nodes) - len(list(below))

    @property
    def order(self) -> str:
        """Changes with what gives a scan's rows their places, apart from its files, its sizes and where it stops."""
        scan = self.nodes[-1]
        stages = [call for call in self.calls[1:] if not call.startswith(("take(", "skip("))][: len(scan.stages)]
        dropping = [call for call in stages if call.startswith(("split(", "where("))]
        return f"{derive(self.calls[:1], scan.seed, scan.shuffled, scan.start, dropping):016x}"

    def record(self) -> Record:
        def own(node: Node) -> Record:
            fields = {"drops": not node.keeps_count, "grown": node.grown, "named": bool(node.names)}
            history = {"setting": node.setting} if node.setting is not None else {}
            sizes = {"sizes": node.sizes.as_dict()} if node.op in SIZED else {}
            extra = fields | {"earlier": list(map(list, node.earlier))}
            return {"op": node.op, **sizes, **history, **{name: value for name, value in extra.items() if value}}

        rest = {"source": self.source.record(), "order": self.order} if self.source else {}
        inputs = [each.record() for each in self.inputs]
        nodes = list(map(own, self.nodes))
        return {"name": self.name, "calls": self.calls, "code": self.code, "nodes": nodes, "inputs": inputs, **rest}


def in_turn(record: Record) -> Iterator[Record]:
    """A part's record and those of its inputs, in the order of `Node.walk`."""
    for each in record["inputs"]:
        yield from in_turn(each)
    yield record


def sized_nodes(record: Record) -> list[Record]:
    return [node for part in in_turn(record) for node in reversed(part["nodes"]) if node["op"] in SIZED]


def differing_calls(then: list[str], now: list[str]) -> list[str]:
    """In words. A `take` may have been extended."""
    if len(then) == len(now):
        now = [old if _extends(old, new) else new for old, new in zip(then, now, strict=True)]
    found = []
    for kind, first, stop, now_first, now_stop in difflib.SequenceMatcher(None, then, now).get_opcodes():
        old, new = ".".join(then[first:stop]), ".".join(now[now_first:now_stop])
        words = {"replace": f"the state was saved for {old}, and this pipeline has {new}"}
        words |= {"delete": f"the state was saved for {old}, which is gone", "insert": f"{new} is new"}
        found += [words[kind]] if kind in words else []
    return found


def _extends(then: str, now: str) -> bool:
    old, new = (re.fullmatch(r"take\((\d+)\)", call) for call in (then, now))
    return bool(old and new and int(new[1]) > int(old[1]))
