"""The arithmetic that fixes the order of rows."""

import itertools

import numpy as np
import pytest

from dataset_core.arrays import picks
from dataset_core.order.permutations import interleave, permute_range


@pytest.mark.parametrize("seed", range(40))
def test_any_range_of_the_interleave_matches_the_whole_merge(seed):
    rng = np.random.default_rng(seed)
    counts = rng.integers(0, rng.choice([3, 50, 2000]), rng.integers(2, 40))
    counts[0] += 1
    merged = sorted(((row + 0.5) / count, block, row) for block, count in enumerate(counts) for row in range(count))
    expected = [block << 32 | row for _, block, row in merged]
    edges = np.unique([0, *rng.integers(0, len(expected), 12), len(expected)])
    assert [ref for pair in itertools.pairwise(edges) for ref in interleave(counts, *pair)] == expected


@pytest.mark.parametrize("size", [1, 4096, 4097, 8192, 100_003])
def test_ranges_of_a_permutation_cover_everything_once(size):
    parts = [permute_range(range(start, min(size, start + 999)), size, 7) for start in range(0, size, 999)]
    order = np.concatenate(parts)
    assert np.array_equal(np.sort(order), np.arange(size))
    if size > 1:
        assert abs(np.corrcoef(order, np.arange(size))[0, 1]) < 0.05
        assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.05


@pytest.mark.parametrize("seed", range(20))
def test_grouping_references_loses_nothing(seed):
    rng = np.random.default_rng(seed)
    refs = rng.integers(0, 4, 30) << 32 | rng.integers(0, 10, 30)
    refs = np.unique(refs) if seed % 2 else refs
    picked = picks.group(refs)
    joined = np.array([batch << 32 | int(row) for batch, rows in picked.pieces for row in rows])
    assert np.array_equal(joined if picked.order is None else joined[picked.order], refs)
