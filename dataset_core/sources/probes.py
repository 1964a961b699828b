"""Which bytes of a dataset stand for it in a checkpoint. Changing these choices invalidates checkpoints."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from dataset_core.limits import MIB

T = TypeVar("T")

SAMPLED_FILES = 32
PROBED_FILES = 512  # and about as many reads, each of which is a request to a remote store
PROBED_BYTES = 16 * MIB
FEWER_BYTES = 2 * MIB  # where footers or names tell most rewrites apart already
_MOST_PIECES = 64
_END_BYTES = 4096


class Piece(NamedTuple):
    start: int
    size: int


def spread(items: Sequence[T], most: int = SAMPLED_FILES) -> list[T]:
    """A sample that holds the first and the last, and others evenly between."""
    count = min(len(items), most)
    return [items[i * (len(items) - 1) // max(1, count - 1)] for i in range(count)]


def ends(size: int) -> list[Piece]:
    length = min(size, _END_BYTES)
    return [Piece(0, length), Piece(size - length, length)]


def throughout(size: int, files: int, budget: int) -> list[Piece]:
    """All of a file that fits in its share of the budget, or else the middles of equal parts of it.

    A smaller budget makes for fewer reads, not shorter ones.
    """
    share = budget // files
    if size <= share:
        return [Piece(0, size)]
    count = max(1, min(_MOST_PIECES, PROBED_FILES // files, PROBED_FILES * share // PROBED_BYTES))
    length = share // count
    return [Piece(size * (2 * i + 1) // (2 * count) - length // 2, length) for i in range(count)]
