"""The part of a plan that holds no code: stream stages and batching. Clients read it by dataset id."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Any

from dataset_core.errors import ConflictError

VERSION = 1


@dataclass(frozen=True)
class Node:
    """A stream stage, or at a leaf (`op` "scan") the source whose number is `count`."""

    op: str
    count: int | None = None
    inputs: tuple["Node", ...] = ()

    @property
    def endless(self) -> bool:
        if self.op == "repeat" and not self.count:
            return self.count is None
        return self.op != "take" and any(node.endless for node in self.inputs)

    def uses(self, *ops: str) -> bool:
        return self.op in ops or any(node.uses(*ops) for node in self.inputs)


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
class Outline:
    root: Node
    batching: Batching | None = None
    skip_budget: int = 0

    def to_json(self) -> str:
        return json.dumps({"version": VERSION, **dataclasses.asdict(self)})

    @classmethod
    def from_json(cls, text: str) -> "Outline":
        def node(fields: dict[str, Any]) -> Node:
            return Node(**{**fields, "inputs": tuple(map(node, fields["inputs"]))})

        fields = json.loads(text)
        if fields["version"] != VERSION:
            raise ConflictError(
                f"the dataset has format version {fields['version']}, and this release reads {VERSION}; "
                "upgrade dataset-service"
            )
        batching = fields["batching"] and Batching(**fields["batching"])
        return cls(node(fields["root"]), batching, fields["skip_budget"])
