"""The part of a plan that holds no code: the tree of cursors, and the batching. It is all that fixes the order."""

import dataclasses
import functools
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from dataset_core.errors import ConflictError

VERSION = 2


@dataclass(frozen=True)
class Sizes:
    """A node's share of the order's parameters. They are settled once for a job, and a checkpoint carries them."""

    block_rows: int = 0  # of a source's block
    block_bytes: int = 0  # a block has fewer rows where they would be larger than this
    bundle: int = 0  # this many tiny splits are read as one
    window_blocks: int = 0  # a source's blocks that are interleaved; 0 if they stay in its order
    open_splits: int = 0  # a window draws on this many in turn
    sequential: bool = False  # a split's blocks follow each other; else each can be read on its own
    run_blocks: int = 0  # only in the order of checkpoint format 2
    window_rows: int = 0  # of a stream that is shuffled or sorted
    group_rows: int = 0  # the input rows of a level that are computed together
    draw_rows: int = 0  # and those that share a seed
    call_rows: int = 0  # the most that `map_batches` gets

    def as_dict(self) -> dict[str, int]:
        return {name: value for name, value in vars(self).items() if value}


#: Ranges of numbers, each as its start and its stop.
Runs = list[list[int]]
#: From which row of a mix on its inputs have which weights. The inputs are in the order that breaks ties.
Phases = list[tuple[int, list[tuple[str, float]]]]


@dataclass(frozen=True)
class Edition:
    """What a scan read from one era on."""

    number: int
    era: int
    files: Runs  # among those that the source has now
    units: Runs  # their splits; of an indexed source, their rows
    stop: int | None
    sizes: Sizes
    density: float = 0  # what the rows of an uncounted source were estimated from,
    sampled: Runs = field(default_factory=list)  # but for these splits, each run followed by its estimate


@dataclass(frozen=True, eq=False)
class Node:
    """A stream.

    `op` is one of
    - "scan": the blocks of the source whose number is `count`, from row `start` to `stop`
    - "level": ranges of its input, each gathered and put through `stages`
    - "passes": a `repeat` of so few rows that a block holds whole passes
    - "steps": its input, filled up or cut to whole steps
    - "window": `count` rows of one `key`, every `shift` rows; "shard": every `shift`-th row from `start` on
    - "zip", whose inputs may be its `fields`, or "enumerate", which adds the column `key`
    - "shuffle" (of `count` rows at a time, if that was asked for), "buckets" (`count` of them),
      "mix", "concat", "repeat", "take" or "skip"
    """

    op: str
    count: int | None = None
    inputs: tuple["Node", ...] = ()
    weights: tuple[float, ...] = ()  # of a mix; they sum to 1
    until: str = "all"  # or "first": which of its inputs a mix outlasts
    names: tuple[str, ...] = ()  # of a mix's inputs, if they have any
    schedule: tuple[tuple[int, tuple[float, ...]], ...] = ()  # a mix's later weights, by the row that they begin at
    fields: tuple[str, ...] = ()
    shift: int = 1
    key: str = ""
    cache: str | None = None  # of a level that is computed once for all passes: its folder, or "" for the stores
    stages: tuple[int, ...] = ()  # by their numbers in the plan
    seed: int = 0
    salt: int = 0  # sets the draws of one input of `mix` or `concat` apart from the others'
    start: int = 0
    stop: int | None = None
    shuffled: str = ""  # of a scan: "blocks" or "rows", if those come in a random order
    shards: tuple[bool, ...] = ()  # of a scan: it is divided into this many, and those that are true are read
    by_file: bool = False  # whether they are made of whole files
    indexed: bool = False  # of a scan: any rows can be read at once
    stored: bool = True  # False for a scan whose rows are read by the level above it
    origin: bool = False  # of a scan: it adds each row's file and number
    keeps_count: bool = True
    counts: str = "rows"  # or "steps", after `batch`
    wrapped: bool = False  # each of its rows is a whole batch
    sizes: Sizes = field(default_factory=Sizes)
    number: int = 0  # in the outline
    # What a checkpoint brings, if the pipeline has changed since the stream began.
    earlier: tuple[tuple[int, Any], ...] = ()  # the `setting` that it had up to the end of each era
    editions: tuple[Edition, ...] = ()  # of a scan
    grown: bool = False  # its stream is made once for each edition of its source
    # What the sample showed of an input row, and names for people: getting the rows, each stage, then storing.
    row_bytes: float = 0
    row_seconds: float = 0
    labels: tuple[str, ...] = ()

    def walk(self) -> Iterator["Node"]:
        """The nodes of its tree, inputs first."""
        for node in self.inputs:
            yield from node.walk()
        yield self

    def lineage(self) -> Iterator["Node"]:
        """The nodes that its seeds may depend on: as `walk`, but for the inputs of a mix that come and go by name."""
        for node in () if self.names else self.inputs:
            yield from node.lineage()
        yield self

    def changed(self, change: Callable[["Node"], "Node"]) -> "Node":
        """The tree with `change` applied in the order of `walk`."""
        return change(dataclasses.replace(self, inputs=tuple(node.changed(change) for node in self.inputs)))

    def resized(self, sizes: Sizes) -> "Node":
        """A `repeat` with a size for its groups is computed in whole passes."""
        if self.op not in ("repeat", "passes"):
            return dataclasses.replace(self, sizes=sizes)
        op = "passes" if sizes.group_rows else "repeat"
        return dataclasses.replace(self, op=op, sizes=sizes, keeps_count=op == "repeat" or self.inputs[0].exact)

    def uses(self, *ops: str) -> bool:
        return any(node.op in ops for node in self.walk())

    @property
    def read_inputs(self) -> list["Node"]:
        weights = [self.weights, *(later for _, later in self.schedule)]
        return [node for i, node in enumerate(self.inputs) if not self.weights or any(each[i] for each in weights)]

    @property
    def keys(self) -> tuple[str, ...]:
        """What its inputs are known by."""
        return self.names or self.fields or tuple(map(str, range(len(self.inputs))))

    @functools.cached_property
    def setting(self) -> Any:
        """What may change on a resume, as JSON values: the phases of a `mix`, or the count of a `take`."""
        if self.op != "mix":
            return self.count if self.op == "take" else None
        phases = ((0, self.weights), *self.schedule)
        return [[row, list(map(list, zip(self.keys, weights, strict=True)))] for row, weights in phases]

    def setting_in(self, era: float) -> Any:
        return next((setting for last, setting in self.earlier if era <= last), self.setting)

    @property
    def endless(self) -> bool:
        if self.op in ("repeat", "passes") and not self.count:
            return self.count is None
        if self.schedule and self.until == "all":
            return any(node.endless for node, weight in zip(self.inputs, self.schedule[-1][1], strict=True) if weight)
        enough = all if self.until == "first" else any
        return self.op != "take" and enough(node.endless for node in self.read_inputs)

    @functools.cached_property
    def exact(self) -> bool:
        """Whether every count is known without computing a block."""
        return self.keeps_count and all(node.exact for node in self.inputs)

    @functools.cached_property
    def has_names(self) -> bool:
        return bool(self.names) or any(node.has_names for node in self.inputs)

    @functools.cached_property
    def has_blocks(self) -> bool:
        return self.stored if self.op in ("scan", "level", "passes") else any(n.has_blocks for n in self.inputs)

    @functools.cached_property
    def has_only_blocks(self) -> bool:
        """Whether the level above it reads no source itself."""
        return self.stored if self.op in ("scan", "level", "passes") else all(n.has_only_blocks for n in self.inputs)

    @property
    def stride(self) -> float:
        """How many rows of the blocks beneath it are passed for each of its own."""
        if self.op in ("scan", "level", "passes"):
            return 1
        return self.shift * max(node.stride for node in self.inputs)

    @property
    def contiguous(self) -> bool:
        """Whether its stream is ranges of stored blocks, end to end."""
        if self.op in ("concat", "repeat", "take", "skip"):
            return all(node.contiguous for node in self.inputs)
        if self.cache is not None:  # a trainer may write to the block that it gets
            return False
        return self.op in ("level", "passes") or (self.op == "scan" and self.stored and self.sizes.window_blocks <= 1)

    @property
    def aligned(self) -> bool:
        """Whether this level's groups start afresh in each block of a source, and so never span two places."""
        return self.op == "level" and self.inputs[0].op == "scan" and self.inputs[0].sizes.window_blocks <= 1

    @property
    def window_rows(self) -> int:
        return self.sizes.window_rows or self.sizes.window_blocks * self.sizes.block_rows

    def all_weights(self) -> list[list[Any]]:
        return [[*node.weights, *node.schedule] for node in self.walk() if node.weights]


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
    """The columns that are padded, and the lengths that they may be padded to."""

    columns: tuple[str, ...]
    lengths: tuple[int, ...]
    pad: float | Mapping[str, float]
    others: tuple[tuple[int, ...], ...] = ()  # if the columns after the first have lengths of their own
    tokens: int = 0  # if batches are sized by how many of the first column's they hold

    @property
    def limits(self) -> dict[str, tuple[int, ...]]:
        """Each column's length in each bucket."""
        others = self.others or [self.lengths] * (len(self.columns) - 1)
        return dict(zip(self.columns, [self.lengths, *others], strict=True))


@dataclass(frozen=True)
class Share:
    """One consumer's batch of each step."""

    size: int
    remainder: str
    index: int
    consumers: int

    @classmethod
    def of(cls, batching: Batching | None, index: int = 0, consumers: int = 1) -> "Share":
        if consumers > 1 and (batching is None or batching.remainder == "keep"):
            raise ValueError(
                f"with num_consumers={consumers}, every consumer needs a full batch at every step: "
                'end the pipeline with batch(n, remainder="drop") or batch(n, remainder="pad")'
            )
        if batching is None:
            return cls(1, "keep", index, consumers)
        return cls(batching.per_consumer(consumers), batching.remainder, index, consumers)

    @property
    def step(self) -> int:
        return self.size * self.consumers

    def steps_in(self, rows: int) -> int:
        return rows // self.step if self.remainder == "drop" else -(-rows // self.step)

    def in_rows_of(self, node: Node) -> "Share":
        return dataclasses.replace(self, size=1) if node.wrapped else self


@dataclass(frozen=True, eq=False)
class Outline:
    root: Node
    batching: Batching | None = None
    skip_budget: int = 0
    bucketing: Bucketing | None = None
    old: bool = False  # whether it gives the order of checkpoint formats 1 and 2
    era: int = 0  # how many resumes have changed it

    @functools.cached_property
    def nodes(self) -> list[Node]:
        return list(self.root.walk())

    def with_root(self, root: Node) -> "Outline":
        numbers = iter(range(sum(1 for _ in root.walk())))
        return dataclasses.replace(self, root=root.changed(lambda n: dataclasses.replace(n, number=next(numbers))))

    def to_json(self) -> str:
        blank = vars(Node(""))

        def plain(node: Node) -> dict[str, Any]:
            fields = {name: getattr(node, name) for name, default in blank.items() if getattr(node, name) != default}
            return {**fields, "inputs": list(map(plain, node.inputs)), "sizes": node.sizes.as_dict()}

        rest = {name: getattr(self, name) for name in ("batching", "skip_budget", "bucketing", "old", "era")}
        return json.dumps({"version": VERSION, "root": plain(self.root), **rest}, default=vars)

    @staticmethod
    @functools.lru_cache(64)
    def from_json(text: str) -> "Outline":
        def node(fields: dict[str, Any]) -> Node:
            lists = ("shards", "weights", "names", "fields", "stages", "labels")
            tuples = {name: tuple(fields.get(name, ())) for name in lists}
            tuples["schedule"] = tuple((row, tuple(weights)) for row, weights in fields.get("schedule", ()))
            tuples["earlier"] = tuple(map(tuple, fields.get("earlier", ())))
            tuples["editions"] = tuple(
                Edition(**{**each, "sizes": Sizes(**each["sizes"])}) for each in fields.get("editions", ())
            )
            sizes = Sizes(**fields.get("sizes", {}))
            return Node(**{**fields, **tuples, "inputs": tuple(map(node, fields["inputs"])), "sizes": sizes})

        fields = json.loads(text)
        if fields["version"] > VERSION:
            raise ConflictError(
                f"the dataset has format version {fields['version']}, and this release reads 1 to {VERSION}; "
                "upgrade dataset-service"
            )
        batching = fields["batching"] and Batching(**fields["batching"])
        if bucketing := fields.get("bucketing"):
            tuples = {name: tuple(bucketing[name]) for name in ("columns", "lengths")}
            bucketing = Bucketing(**bucketing | tuples | {"others": tuple(map(tuple, bucketing.get("others", ())))})
        rest = {name: fields[name] for name in ("skip_budget", "old", "era") if name in fields}
        return Outline(node(fields["root"]), batching, bucketing=bucketing, **rest)
