"""How blocks are named, and how a split is cut into them."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

from dataset_core.limits import MIB

_KEY = struct.Struct("<HIQIQ")


class BlockId(NamedTuple):
    """With the plan and the cut, this fixes a block's contents."""

    scan: int
    copy: int  # which worker's copy, under parallel_epochs
    lap: int  # the epoch, mixed with the pass of each `repeat`
    split: int
    part: int

    @property
    def key(self) -> bytes:
        return _KEY.pack(*self)

    def run(self, run_blocks: int) -> tuple[int, ...]:
        """Names the blocks that one reader gives in turn: this many, or with 0 all of the split's."""
        return (*self[:4], self.part // run_blocks if run_blocks else 0)

    @classmethod
    def from_key(cls, key: bytes) -> "BlockId":
        return cls(*_KEY.unpack(key))


def bundle_rows(split_rows: Sequence[int], bundle: int) -> Sequence[int]:
    """The rows of each split that blocks are named after, under a cut that reads `bundle` splits as one."""
    return [sum(split_rows[at : at + bundle]) for at in range(0, len(split_rows), bundle)] if bundle else split_rows


def count_parts(split_rows: int, block_rows: int) -> int:
    """How many blocks a split has. A short remainder joins the block before it."""
    return max(1, (split_rows + block_rows // 2) // block_rows) if split_rows else 0


def count_runs(split_parts: list[int], run_blocks: int) -> list[int]:
    """How many times each split is read, unless the cut is sequential."""
    return [-(-parts // run_blocks) for parts in split_parts] if run_blocks else split_parts


def run_stop(split_parts: int, run_blocks: int, part: int) -> int:
    """The part after the last of this one's run. With `run_blocks` 0, the run is the whole split."""
    return min(split_parts, (part // run_blocks + 1) * run_blocks) if run_blocks else split_parts


def part_rows(split_rows: int, block_rows: int, part: int) -> range:
    last = part + 1 >= count_parts(split_rows, block_rows)
    return range(part * block_rows, split_rows if last else (part + 1) * block_rows)


def handy_rows(row_bytes: float) -> float:
    """How many rows to handle at once: few enough to stay in cache, and enough to outweigh a message.

    Large rows are only ever copied, at several GB/s, so it takes more of their bytes to do that.
    """
    return max(8 * MIB, min(256 * row_bytes, 32 * MIB)) / max(1.0, row_bytes)
