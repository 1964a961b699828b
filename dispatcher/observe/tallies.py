"""A job's counters, and their growth over time."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from dataset_core.order.outline import Node
from dataset_core.protos import service_pb2 as pb

RECENT_SECONDS = 10  # for rates and verdicts
LONGER_SECONDS = 30  # for the number of workers


@dataclass(frozen=True)
class Tally:
    rows: int = 0  # that trainers received
    bytes: int = 0
    wait_seconds: float = 0.0
    seconds: float = 0.0  # that trainers spent in epochs, waiting or not
    rows_made: int = 0
    useful_seconds: float = 0.0  # of executors, that went into those
    stage_seconds: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, delivered: pb.ReaderStats, made: pb.JobStatus, root: Node | None = None) -> "Tally":
        useful = _useful_seconds(_levels([root] if root else []), dict(made.work))
        received = delivered.rows, delivered.bytes, delivered.wait_seconds, delivered.seconds
        return cls(*received, made.rows, useful, dict(made.stage_seconds))

    def since(self, earlier: "Tally") -> "Tally":
        return Tally(
            self.rows - earlier.rows,
            self.bytes - earlier.bytes,
            self.wait_seconds - earlier.wait_seconds,
            self.seconds - earlier.seconds,
            self.rows_made - earlier.rows_made,
            self.useful_seconds - earlier.useful_seconds,
            {stage: seconds - earlier.stage_seconds.get(stage, 0) for stage, seconds in self.stage_seconds.items()},
        )

    @property
    def wait_share(self) -> float:
        return min(1.0, self.wait_seconds / self.seconds) if self.seconds > 0 else 0.0

    @property
    def delivered_seconds(self) -> float:
        """Of executors, that went into rows which trainers have received."""
        return self.useful_seconds * min(1.0, self.rows / max(1, self.rows_made))


class Series:
    """The latest tallies, about one for each second."""

    def __init__(self, now: float, start: Tally | None = None) -> None:
        self._samples = deque([(now, start or Tally())], maxlen=LONGER_SECONDS + 1)

    def add(self, now: float, tally: Tally) -> None:
        self._samples.append((now, tally))

    def growth(self, seconds: float) -> Tally:
        """Over at most this long, up to the last."""
        return self._samples[-1][1].since(self._first(seconds)[1])

    def rates(self) -> pb.Rates:
        seconds, grown = self._samples[-1][0] - self._first(RECENT_SECONDS)[0], self.growth(RECENT_SECONDS)
        return pb.Rates(
            rows_per_second=grown.rows / (seconds or 1),
            bytes_per_second=grown.bytes / (seconds or 1),
            wait_share=grown.wait_share,
        )

    def _first(self, seconds: float) -> tuple[float, Tally]:
        last = self._samples[-1]
        return next((sample for sample in self._samples if sample[0] >= last[0] - seconds), last)


def _levels(nodes: Iterable[Node]) -> Iterator[Node]:
    for node in nodes:
        yield from [node] if node.op in ("scan", "level", "passes") else _levels(node.inputs)


def _useful_seconds(levels: Iterable[Node], work: Mapping[int, pb.Work]) -> float:
    """A lower level counts as far as its rows were used. A window is read at once, and may last for hours."""
    seconds = 0.0
    for level in levels:
        own, below = work.get(level.number, pb.Work()), list(_levels(level.inputs))
        made = sum(work[each.number].rows for each in below if each.number in work)
        used = min(1.0, own.input_rows / made) if made and level.op == "level" else 1
        seconds += own.seconds + used * _useful_seconds(below, work)
    return seconds
