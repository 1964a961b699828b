"""Permutations and the interleaving of blocks. Checkpoints depend on these never changing."""

import functools
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from dataset_core.seeds import derive, scramble

#: Rows of several blocks. Each has its block's number above ROW_BITS, and its row there below.
Refs = NDArray[np.int64]
ROW_BITS = 32


def _draws(seed: int) -> np.random.RandomState:
    # NumPy promises a fixed stream for RandomState, and none for Generator.
    return np.random.RandomState(np.random.PCG64(seed))


def permutation(size: int, seed: int) -> NDArray[np.int64]:
    return _draws(seed).permutation(size)


def space_out(sizes: Sequence[int], seed: int) -> NDArray[np.int64]:
    """A permutation of groups that lie end to end, in which each group's members are evenly far apart."""
    counts = np.array(sizes, np.int64)
    members = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    phases = np.repeat(_draws(seed).random_sample(len(counts)), counts)
    return np.argsort((members / np.repeat(counts, counts) + phases) % 1, kind="stable")


def permute(places: NDArray[np.int64], size: int, seed: int) -> NDArray[np.int64]:
    """Some entries of a permutation of `range(size)`. Unless it is small, the rest is not built."""
    if size <= 1 << 17:
        return _small_permutation(size, seed)[places]
    return _feistel(places, size, seed)


_small_permutation = functools.lru_cache(8)(permutation)


def _feistel(places: NDArray[np.int64], size: int, seed: int) -> NDArray[np.int64]:
    """The network permutes the smallest square that holds `size`; the few values beyond it go round again."""
    side = math.isqrt(size - 1) + 1
    keys, half = [np.uint64(derive(seed, turn)) for turn in range(4)], np.uint64(32)

    def mixed(right: NDArray[np.int64], key: np.uint64) -> NDArray[np.int64]:
        return ((scramble(right.view(np.uint64) ^ key) >> half) * np.uint64(side) >> half).view(np.int64)

    tables = [mixed(np.arange(side), key) for key in keys] if side < len(places) else None

    def encrypt(values: NDArray[np.int64]) -> NDArray[np.int64]:
        left = values // side
        right = values - left * side
        for turn, key in enumerate(keys):
            left += tables[turn].take(right) if tables else mixed(right, key)
            total = left.view(np.uint64)
            left, right = right, np.minimum(total, total - side).view(np.int64)  # a negative difference wraps
        return left * side + right

    result = encrypt(places)
    outside = np.flatnonzero(result >= size)
    while len(outside):
        result[outside] = encrypt(result[outside])
        outside = outside[result[outside] >= size]
    return result


def interleave(counts: NDArray[np.int64], start: int, stop: int) -> Refs:
    """Rows `start` to `stop` of the merge of blocks on `(row + 0.5) / count`; ties go to the earlier block."""
    if len(counts) == 1:
        return np.arange(start, stop)
    if counts.min() == counts.max():  # every row is a tie
        first, skipped = divmod(start, len(counts))
        turns = np.arange(first, -(-stop // len(counts)))[:, np.newaxis] | np.arange(len(counts)) << ROW_BITS
        return turns.reshape(-1)[skipped : skipped + stop - start]
    # Cutting every block at one fraction is off by less than a row in each, so a margin covers the edges.
    total, margin = int(counts.sum()), 2 * len(counts)
    low, high = (
        np.floor(np.clip(edge / total, 0, 1) * counts + 0.5).astype(np.int64)
        for edge in (start - margin, stop + margin)
    )
    sizes = high - low
    places = np.arange(sizes.sum())
    rows = places + np.repeat(low - (sizes.cumsum() - sizes), sizes)
    keys = ((rows + 0.5) / np.repeat(counts / 2**31, sizes)).astype(np.int64)
    keys <<= 32
    keys |= places
    keys.sort()
    before = int(low.sum())
    rows |= np.repeat(np.arange(len(counts)) << ROW_BITS, sizes)
    refs: Refs = rows[keys[start - before : stop - before] & 0xFFFFFFFF]
    return refs
