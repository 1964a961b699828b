"""The cursor of `bucket_by_length`.

It takes a *pool* of whole steps from the stream, sorts it by bucket, cuts it into steps again and shuffles those.
What is left of one bucket shares a step with the next, so no row waits for a later pool and none is made up.
A step is as wide as its widest row, which every consumer can tell from the blocks' counts.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dataset_core.arrays.picks import ROW_BITS, Refs
from dataset_core.errors import CheckpointError
from dataset_core.limits import MIB
from dataset_core.order.cursor import Context, Counted, Cursor, Forecast, State
from dataset_core.order.permutations import interleave, permutation
from dataset_core.seeds import derive

#: References from this cursor carry their row's bucket above this bit.
BUCKET_SHIFT = 56
MOST_BUCKETS = 127
STEPS_PER_BUCKET = 32
POOL_BYTES = 256 * MIB


def layout(bucket_rows: Sequence[int]) -> NDArray[np.uint8]:
    """The bucket of each row of a block. They are spread evenly, so that any part of a block is like the whole."""
    counts = np.array(bucket_rows)
    filled = np.flatnonzero(counts)
    return np.take(filled.astype(np.uint8), interleave(counts[filled], 0, int(counts.sum())) >> ROW_BITS)


@dataclass(frozen=True, eq=False)
class Pool:
    blocks: list[Counted]
    refs: Refs
    digest: str

    def __deepcopy__(self, memo: object) -> "Pool":
        return self


class Buckets(Cursor):
    def __init__(self, context: Context, inner: Cursor, buckets: int, seed: int) -> None:
        self._context, self._inner, self._seed = context, inner, seed
        fitting = POOL_BYTES / max(1.0, *(info.row_bytes for info in context.scans)) / context.step
        self._usual_steps = max(1, min(STEPS_PER_BUCKET * buckets, int(fitting)))
        self._layouts: dict[tuple[int, ...], NDArray[np.uint8]] = {}
        self._number = 0
        self._begin()

    def _begin(self) -> None:
        """Notes all that is needed to make the next pool again, even for a reader with another step."""
        self._pool: Pool | None = None
        self._step, self._steps, self._row = self._context.step, self._usual_steps, 0
        self._before: State = self._inner.state()
        self._skipped: int | None = None
        self._digest: str | None = None

    def advance(self, count: int, sink: list[Refs] | None) -> int:
        moved = 0
        while moved < count:
            size = self._step * self._steps
            if self._pool is None and sink is None and not self._row and count - moved > size:
                size = self._inner.advance(size, None)  # passed over without being sorted
                moved += size
            elif rows := min(count - moved, len((pool := self._pool or self._load()).refs) - self._row):
                if sink is not None:
                    first = self._context.first_slot(pool, pool.blocks)
                    sink.append(pool.refs[self._row : self._row + rows] + (first << ROW_BITS))
                self._row += rows
                moved += rows
                continue
            else:
                size = len(pool.refs)
            if not size:
                break
            self._number += 1
            self._begin()
        return moved

    def available(self) -> int:
        return len(self._pool.refs) - self._row if self._pool else 0

    def in_use(self) -> list[Counted]:
        return [*(self._pool.blocks if self._pool and self.available() else []), *self._inner.in_use()]

    def upcoming(self) -> Iterator[Forecast]:
        return self._inner.upcoming()

    def state(self) -> State:
        return {
            "pool": self._number,
            "shape": [self._steps, self._step],
            "row": self._row,
            "skipped": self._skipped,
            "counts": self._digest,
            "of": self._before,
        }

    def restore(self, state: State) -> None:
        self._inner.restore(state["of"])
        self._before, self._number, self._row = state["of"], state["pool"], state["row"]
        self._skipped, self._digest = state["skipped"], state["counts"]
        if self._row:
            self._steps, self._step = state["shape"]
            self._context.replaying = True

    def _load(self) -> Pool:
        context = self._context
        if self._skipped is not None:  # the saved total includes this pool's bad rows, which are counted again
            context.skipped = self._skipped
        self._skipped = context.skipped
        parts: list[Refs] = [np.empty(0, np.int64)]
        self._inner.advance(self._step * self._steps, parts)
        refs, context.replaying = np.concatenate(parts), False
        slots, owners = np.unique(refs >> ROW_BITS, return_inverse=True)
        blocks, rows = [context.blocks[slot] for slot in slots], refs & ((1 << ROW_BITS) - 1)
        counts = [tuple(counted.outcome.bucket_rows) for counted in blocks]
        self._layouts = {key: self._layouts[key] if key in self._layouts else layout(key) for key in counts}
        table = np.concatenate([np.empty(0, np.uint8), *map(self._layouts.__getitem__, counts)])
        buckets = table[np.cumsum([0, *map(sum, counts)])[owners] + rows]
        order = np.argsort(buckets, kind="stable")
        whole = order[: len(order) - len(order) % self._step].reshape(-1, self._step)
        whole[:] = whole[permutation(len(whole), derive(self._seed, self._number))]
        refs = (buckets.astype(np.int64) << BUCKET_SHIFT | owners << ROW_BITS | rows)[order]
        digest = f"{derive(sorted((b.block[:], b.outcome.digest) for b in blocks), rows.tobytes()):016x}"
        if self._row and digest != self._digest:
            raise CheckpointError(
                "the rows that `bucket_by_length` was sorting at the saved position have other lengths now. Restore "
                "the function that makes them, or start the epoch afresh with set_epoch()."
            )
        self._pool, self._digest = Pool(blocks, refs, digest), digest
        return self._pool
