"""What every contender of `benchmarks.sweep` is given, and the trainer that times it. It needs only NumPy."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness.measure import touch_pages
from benchmarks.harness.rates import steady_rate
from benchmarks.harness.workloads import CORES, Batch

Job = Callable[[Any], Iterable[Batch]]


@dataclass(frozen=True)
class Trial:
    """A case without its pipeline, so that a peer's environment can unpickle it."""

    name: str
    folder: Path
    seconds: float
    batch_size: int
    job: Job | None
    pieces: Sequence[Any]
    tf_data: str | None
    adaptor: str | None
    epochs: bool

    def share(self, core: int) -> Sequence[Any]:
        return self.pieces[core % len(self.pieces) :: CORES]

    def batches(self, pieces: Iterable[Any]) -> Iterator[Batch]:
        for block in itertools.chain.from_iterable(map(self.job, pieces)):
            for start in range(0, rows_in(block), self.batch_size):
                yield {name: column[start : start + self.batch_size] for name, column in block.items()}


@dataclass(frozen=True)
class Timing:
    rate: float
    """In rows a second."""
    form: dict[str, str]
    """Each column's kind of value and number of axes, which the contenders must agree on."""


def rows_in(batch: dict[str, Any]) -> int:
    return len(next(iter(batch.values())))


def bytes_in(batch: Batch) -> int:
    return sum(sum(map(len, each)) if each.dtype == object else each.nbytes for each in batch.values())


def _as_arrays(batch: dict[str, Any], prefix: str = "") -> Batch:
    """A framework's tensors as arrays, and the fields of a struct as columns."""
    arrays = {}
    for name, value in batch.items():
        if isinstance(value, dict):
            arrays |= _as_arrays(value, f"{prefix}{name}.")
        else:
            arrays[prefix + name] = np.asarray(value)
    return arrays


def form_of(batch: dict[str, Any]) -> dict[str, str]:
    return {name: f"{each.dtype.kind}{each.ndim}" for name, each in _as_arrays(batch).items() if name != "_valid"}


def consume(batch: Batch) -> int:
    touch_pages(batch)
    return rows_in(batch)


def train(batches: Iterator[dict[str, Any]], seconds: float) -> Timing:
    """Takes the batches as fast as they come, and reads from every page."""
    first = next(batches)
    form, plain = form_of(first), all(isinstance(each, np.ndarray) for each in first.values())
    del first  # It may pin a buffer that the contender would otherwise reuse.
    return Timing(steady_rate(map(consume, batches if plain else map(_as_arrays, batches)), seconds), form)
