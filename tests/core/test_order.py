"""The arithmetic that fixes the order of rows."""

import itertools
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

from dataset_core.arrays import picks
from dataset_core.arrays.bulky import BULKY_BYTES
from dataset_core.order.blocks import Block, BlockId, Known
from dataset_core.order.cursor import Need
from dataset_core.order.outline import Node, Outline, Share, Sizes
from dataset_core.order.permutations import interleave, permute, space_out
from dataset_core.order.stream import Stream
from dataset_core.protos import service_pb2 as pb


@pytest.mark.parametrize("seed", range(40))
def test_any_range_of_the_interleave_matches_the_whole_merge(seed):
    rng = np.random.default_rng(seed)
    counts = rng.integers(0, rng.choice([3, 50, 2000]), rng.integers(2, 40))
    counts[0] += 1
    counts[:] = counts if seed % 4 else counts[0]
    merged = sorted(((row + 0.5) / count, block, row) for block, count in enumerate(counts) for row in range(count))
    expected = [block << 32 | row for _, block, row in merged]
    edges = np.unique([0, *rng.integers(0, len(expected), 12), len(expected)])
    assert [ref for pair in itertools.pairwise(edges) for ref in interleave(counts, *pair)] == expected


@pytest.mark.parametrize("size", [1, 4097, 2**17, 2**17 + 1, 2**18])
def test_ranges_of_a_permutation_cover_everything_once(size):
    parts = [permute(np.arange(start, min(size, start + 999)), size, 7) for start in range(0, size, 999)]
    order = np.concatenate(parts)
    assert np.array_equal(np.sort(order), np.arange(size))
    if size > 1:
        assert abs(np.corrcoef(order, np.arange(size))[0, 1]) < 0.05
        assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.05


def test_the_blocks_of_a_split_are_evenly_far_apart():
    sizes = [3] * 50
    order = space_out([*sizes, 0], 1)
    assert sorted(order) == list(range(150)) and not np.array_equal(order, space_out(sizes, 2))
    assert all(len(set(order[start : start + 50] // 3)) == 50 for start in range(100))
    assert set(order[:50] % 3) == {0, 1, 2}


@pytest.mark.parametrize("width", [1, BULKY_BYTES])
def test_gathering_gives_the_rows_in_order(width):
    batch = pa.record_batch({"id": range(6), "data": [bytes([i]) * width for i in range(6)]})
    order = np.array([4, 0, 5, 2, 2, 1])
    assert picks.gather(list(map(picks.Part.whole, [batch[:2], batch[2:2], batch[2:]])), order).equals(
        batch.take(order)
    )


@pytest.mark.parametrize("kind", [pa.list_(pa.int8()), pa.large_list(pa.float64()), pa.list_(pa.bool_())])
@pytest.mark.parametrize(
    "lists", [[[1], [], [0, 1, 1], [0], [1, 0]], [[]] * 5, [[1], None, [0], [], [1]], [[None]] * 5]
)
@pytest.mark.parametrize("rows", [[3, 1, 1, 0], [0], []])
def test_taking_lists_gives_what_arrow_gives(kind, lists, rows):
    whole = pa.array(lists, pa.list_(pa.int64())).cast(kind)
    shifted = type(whole).from_arrays(whole.offsets, pa.concat_arrays([whole.values] * 2)[len(whole.values) :])
    batch, rows = pa.record_batch({"id": range(5), "a": whole, "b": shifted})[1:], np.array(rows, np.int32)
    (taken := picks.take(batch, rows)).validate(full=True)
    assert taken.equals(batch.take(rows))


@pytest.mark.parametrize("seed", range(20))
def test_grouping_references_loses_nothing(seed):
    rng = np.random.default_rng(seed)
    refs = rng.integers(0, 4, 30) << 32 | rng.integers(0, 10, 30)
    refs = np.unique(refs) if seed % 2 else refs
    picked = picks.group(refs)
    joined = np.array([batch << 32 | int(row) for batch, rows in picked.pieces for row in rows])
    assert np.array_equal(joined if picked.order is None else joined[picked.order], refs)


@pytest.mark.parametrize(("stretch", "parts"), [(1, 2), (1.2, 3), (2, 4)])
def test_the_look_ahead_expects_splits_to_be_as_long_as_the_last_ones(stretch, parts):
    node = Node("scan", 0, sizes=Sizes(block_rows=10, sequential=True), keeps_count=False)
    stream = Stream(Outline(node), [pb.ScanInfo(split_rows=[20, 20])], Share(1, "keep", 0, 1))
    wanted = []
    planner = SimpleNamespace(stretch=lambda _: stretch, want=lambda name, _: wanted.append(name[3:]) or Block(name))
    stream.cursor(0, None, Known(())).prepare(Need(1, 100, 1e9), planner)
    assert wanted == [(split, part) for split in (0, 1) for part in range(parts)]


def test_a_split_that_outlasts_its_estimate_does_not_cancel_the_blocks_of_the_next():
    node = Node("scan", 0, sizes=Sizes(block_rows=10, sequential=True), keeps_count=False)
    stream = Stream(Outline(node), [pb.ScanInfo(split_rows=[20, 20, 20])], Share(1, "keep", 0, 1))
    under_way = {BlockId(0, 0, 0, split, part) for split in (0, 1) for part in (0, 1)}
    wanted = []

    class Planner:
        def stretch(self, scan):
            return 1

        def want(self, name, need):
            if need and need.met and name not in under_way:
                return None
            wanted.append(name[3:])
            return Block(name, pb.Outcome(rows=10, last=False) if name in under_way and not name.split else None)

    stream.cursor(0, None, Known(())).prepare(Need(1, 3, 1e9), Planner())
    assert wanted == [(0, 0), (0, 1), (0, 2), (1, 0), (1, 1)]
