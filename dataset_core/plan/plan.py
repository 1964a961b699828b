"""A pipeline as it was written, as frozen data."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from dataset_core.order.outline import Batching, Bucketing
from dataset_core.sources.base import Source
from dataset_core.stages.base import Stage
from dataset_core.stages.builtin import Select

#: What `with_origin` adds. A checkpoint fits a pipeline with them or without.
ORIGIN_COLUMNS = ("_file", "_row")


@dataclass(frozen=True, eq=False)
class Written:
    """One call. `op` is "source", "stage", "take", "skip", "repeat", "mix", "concat", "zip",
    "window", "shard", "enumerate", "cache", "buckets" or "batch".
    """

    op: str
    inputs: tuple["Written", ...] = ()
    source: Source | None = None
    stage: Stage | None = None
    count: int | None = None
    weights: tuple[float, ...] = ()
    until: str = "all"
    names: tuple[str, ...] = ()
    schedule: tuple[tuple[int, tuple[float, ...]], ...] = ()
    options: tuple[tuple[str, Any], ...] = ()  # of "window", "shard", "enumerate" and "cache": fields of their nodes
    origin: bool = False  # of a source: `with_origin` follows it

    def walk(self) -> Iterator["Written"]:
        """The calls of its tree, inputs first."""
        for each in self.inputs:
            yield from each.walk()
        yield self

    @property
    def call(self) -> str:
        """As a checkpoint must agree with it, without its inputs."""
        if self.op == "zip":
            return f"zip({', '.join(self.names)}; until={self.until})"
        if self.options and self.op != "cache":
            return f"{self.op}({', '.join(f'{name}={value!r}' for name, value in self.options)})"
        if self.source or self.op in ("mix", "concat", "batch"):
            return self.source.name if self.source else f"mix(until={self.until})" if self.op == "mix" else self.op
        if isinstance(self.stage, Select) and any(each.origin for each in self.walk()):
            return Select(tuple(name for name in self.stage.columns if name not in ORIGIN_COLUMNS)).structure
        return self.stage.structure if self.stage else f"{self.op}({'' if self.count is None else self.count})"

    def spelled(self, batch: str = "batch") -> str:
        if self.source:
            return self.source.name
        inputs = [each.spelled(batch) for each in self.inputs]
        inputs = [f"{name}={each}" for name, each in zip(self.names, inputs, strict=False)] or inputs
        if self.op in ("mix", "concat", "zip"):
            return f"{self.op}({', '.join(inputs)}{f', until={self.until}' if self.op != 'concat' else ''})"
        if self.op == "buckets":
            return inputs[0]
        return f"{inputs[0]}.{batch if self.op == 'batch' else self.call}"


@dataclass(frozen=True, eq=False)
class Plan:
    root: Written
    batching: Batching | None = None
    skip_budget: int = 0
    bucketing: Bucketing | None = None

    @property
    def sources(self) -> list[Source]:
        return [each.source for each in self.root.walk() if each.source]

    @property
    def stages(self) -> list[Stage]:
        return [each.stage for each in self.root.walk() if each.stage]

    @property
    def structure(self) -> str:
        """All that fixes the order of rows, apart from files, code, mixing weights and the size of a batch."""
        return (self.root.inputs[0] if self.root.op == "batch" else self.root).spelled()
