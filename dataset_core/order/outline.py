"""The part of a plan that holds no code: stream stages and batching. Clients read it by dataset id."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dataset_core.errors import ConflictError

VERSION = 1


@dataclass(frozen=True)
class Node:
    """A stream stage, or at a leaf (`op` "scan") the source whose number is `count`.

    For "buckets", `count` is how many there are.
    """

    op: str
    count: int | None = None
    inputs: tuple["Node", ...] = ()
    weights: tuple[float, ...] = ()  # of a mix; they sum to 1
    until: str = "all"  # or "first": which of its inputs a mix outlasts

    @property
    def read_inputs(self) -> list["Node"]:
        return [node for i, node in enumerate(self.inputs) if not self.weights or self.weights[i]]

    @property
    def endless(self) -> bool:
        if self.op == "repeat" and not self.count:
            return self.count is None
        enough = all if self.until == "first" else any
        return self.op != "take" and enough(node.endless for node in self.read_inputs)

    def uses(self, *ops: str) -> bool:
        return self.op in ops or any(node.uses(*ops) for node in self.inputs)

    def scans_under(self, *ops: str) -> set[int]:
        """The sources whose rows pass through one of these stages."""
        if self.op == "scan":
            return {self.count or 0} if "scan" in ops else set()
        return {scan for node in self.inputs for scan in node.scans_under(*(("scan",) if self.op in ops else ops))}

    def renumbered(self, first_scan: int) -> "Node":
        if self.op == "scan":
            return dataclasses.replace(self, count=first_scan + (self.count or 0))
        return dataclasses.replace(self, inputs=tuple(node.renumbered(first_scan) for node in self.inputs))

    def all_weights(self) -> list[list[float]]:
        """Those of every mix in the tree."""
        own = [list(self.weights)] if self.weights else []
        return own + [weights for node in self.inputs for weights in node.all_weights()]


@dataclass(frozen=True)
class Batching:
    size: int
    is_global: bool
    remainder: str

    def per_consumer(self, consumers: int) -> int:
        if self.is_global and self.size % consumers:
            raise ValueError(f"global_size={self.size} cannot be divided among num_consumers={consumers}")
        return self.size // consumers if self.is_global else self.size

    def __str__(self) -> str:
        return f"batch({'global_size=' * self.is_global}{self.size}, remainder={self.remainder!r})"


@dataclass(frozen=True)
class Bucketing:
    """The columns that a consumer pads, and the lengths that it may pad them to."""

    columns: tuple[str, ...]
    lengths: tuple[int, ...]
    pad: float | Mapping[str, float]


@dataclass(frozen=True)
class Outline:
    root: Node
    batching: Batching | None = None
    skip_budget: int = 0
    bucketing: Bucketing | None = None

    @property
    def closed_by(self) -> str | None:
        """The stage after which no transform may come."""
        return "batch" if self.batching else "bucket_by_length" if self.bucketing else None

    def to_json(self) -> str:
        return json.dumps({"version": VERSION, **dataclasses.asdict(self)})

    @classmethod
    def from_json(cls, text: str) -> "Outline":
        def node(fields: dict[str, Any]) -> Node:
            inputs, weights = tuple(map(node, fields["inputs"])), tuple(fields.get("weights", ()))
            return Node(**{**fields, "inputs": inputs, "weights": weights})

        fields = json.loads(text)
        if fields["version"] != VERSION:
            raise ConflictError(
                f"the dataset has format version {fields['version']}, and this release reads {VERSION}; "
                "upgrade dataset-service"
            )
        batching = fields["batching"] and Batching(**fields["batching"])
        if bucketing := fields.get("bucketing"):
            bucketing = Bucketing(tuple(bucketing["columns"]), tuple(bucketing["lengths"]), bucketing["pad"])
        return cls(node(fields["root"]), batching, fields["skip_budget"], bucketing)
