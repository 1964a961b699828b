"""Choosing the size of blocks and windows. The choice depends on the data, never on time or the cluster."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from dataset_core.compute.bundles import FEWEST_BUNDLES, bundle_size
from dataset_core.errors import LimitError
from dataset_core.limits import MIB
from dataset_core.order.blocks import bundle_rows, count_parts, count_runs, handy_rows
from dataset_core.plan.plan import Scan
from dataset_core.protos import service_pb2 as pb
from dataset_core.sources.base import IndexedSource, Listing

BLOCK_INPUT_BYTES = 32 * MIB
BLOCK_ROWS = 1 << 18
BLOCKS_OF_COSTLY_DATA = 128
TINY_BLOCK_BYTES = MIB // 4
MOST_PACKED_BLOCK_BYTES = 64 * MIB

WINDOW_BYTES = 256 * MIB
WINDOW_ROWS = 40_000  # a window with fewer needs more places to mix as well
FEWEST_PLACES = 20
PLACES = 32
MANY_PLACES = 256
MOST_PLACES = 2048
LARGE_ROWS_IN_A_BLOCK = 16
MOST_REREAD_BLOCK_BYTES = 16 * MIB
MOST_RUN_BLOCKS = 8
OPEN_READERS_BYTES = 512 * MIB


@dataclass(frozen=True)
class Measures:
    input_bytes: float  # of an input row
    row_bytes: float  # of an output row
    expansion: float  # output rows for each input row


def choose_cut(scan: Scan, listing: Listing, split_rows: list[int], measures: Measures, bundles: bool) -> pb.Cut:
    bundle = 0
    if bundles and scan.source.shareable and not scan.source.counted:
        bundle = bundle_size(listing, FEWEST_BUNDLES if scan.shuffles else BLOCKS_OF_COSTLY_DATA)
    cut = _cut_splits(scan, listing, bundle_rows(split_rows, bundle), measures)
    cut.bundle = bundle
    return cut


def _cut_splits(scan: Scan, listing: Listing, split_rows: Sequence[int], measures: Measures) -> pb.Cut:
    """Sizes here are in input rows."""
    total, largest = max(1, sum(split_rows)), max(split_rows, default=1)
    made = max(1.0, measures.row_bytes * measures.expansion)  # output bytes for each input row
    sequential = not isinstance(scan.source, IndexedSource)
    rows = min(BLOCK_ROWS, handy_rows(made), BLOCK_INPUT_BYTES / max(1.0, measures.input_bytes))
    if costly := list(filter(None, [scan.source.block_rows, *(stage.block_rows for stage in scan.stages)])):
        spread = largest if len(split_rows) >= PLACES else total / BLOCKS_OF_COSTLY_DATA
        least, limit = max(suits.start for suits in costly), min(suits.stop for suits in costly)
        # Rows that are tiny before and after are seldom slow, and a block costs as much as a thousand of them.
        limit = max(limit, min(4 * limit, int(TINY_BLOCK_BYTES / max(made, measures.input_bytes))))
        rows = min(rows, max(spread, least), limit)
    fewest = max((stage.fewest_outputs for stage in scan.stages), default=0) / measures.expansion
    fewest = min(fewest, MOST_PACKED_BLOCK_BYTES / max(made, measures.input_bytes))

    def settle(rows: float) -> int:
        rows = max(rows, fewest)
        # A split that is nearly one block is read whole, so that no reader stays open for the rest.
        whole = sequential and scan.source.counted and rows <= largest <= 2 * rows
        return largest if whole else _power_of_two(rows)

    if not scan.shuffles or scan.fully_permuted:
        return pb.Cut(block_rows=settle(rows), sequential=sequential)

    asked = scan.shuffles[-1].window_rows
    window = asked / measures.expansion if asked else WINDOW_BYTES / made
    large_rows = not asked and window < WINDOW_ROWS
    handy, rows = rows, min(rows, window / (MANY_PLACES if large_rows else PLACES))
    block_rows = settle(rows)
    if large_rows and sequential and scan.source.counted:
        # Few fit in a window, so they come from many places, even if that means reading a split again.
        floor = largest * measures.input_bytes / listing.rereads / max(made, measures.input_bytes)
        floor = max(floor, min(LARGE_ROWS_IN_A_BLOCK, MOST_REREAD_BLOCK_BYTES / made))
        if floor * made <= MOST_REREAD_BLOCK_BYTES:
            window, sequential = window * (1.5 if floor > rows else 1), False
            # A second block from one split adds nothing to a window, and costs another reading.
            share = math.ceil(total / len(split_rows or [0]) / math.ceil(total / window))
            block_rows = max(settle(max(rows, floor)), min(share, int(handy)))
    parts = [count_parts(size, block_rows) for size in split_rows]
    mean_rows = total / max(1, sum(parts))
    most: float = MOST_PLACES if asked else MANY_PLACES
    if not (asked or large_rows):  # small rows mix well in half the memory, given enough places
        most = min(most, max(FEWEST_PLACES, window / 2 / mean_rows))
    cut = pb.Cut(block_rows=block_rows, window_blocks=max(1, round(min(window / mean_rows, most))))
    if sequential:
        cut.sequential, cut.open_splits = True, _open_splits(len(split_rows), listing.reader_bytes)
    elif not isinstance(scan.source, IndexedSource):
        room = OPEN_READERS_BYTES / max(1.0, measures.input_bytes) - 2 * largest  # two are being read
        cut.run_blocks, cut.open_splits = _runs(parts, cut.window_blocks, room / mean_rows)
    return cut


def check_inherited(cut: pb.Cut, info: pb.ScanInfo, stage: str) -> None:
    """Refuses a cut made for earlier stages if the later ones make rows too large for it."""
    block_rows = min(cut.block_rows, max(bundle_rows(info.split_rows, cut.bundle), default=0))
    rows = min(block_rows * max(1, cut.window_blocks), sum(info.split_rows))
    size = rows * info.expansion * info.row_bytes
    if size > 4 * WINDOW_BYTES:
        raise LimitError(
            f"{stage} comes after `take` or `skip`, so it would have to make {size / MIB:,.0f} MiB of rows at a time. "
            "Write it before them, or use split() for a holdout."
        )


def _power_of_two(rows: float) -> int:
    """Blocks then hold whole batches of the usual sizes, and small changes in a sample seldom move the cut."""
    return 1 << round(math.log2(max(1.0, rows)))


def _runs(parts: list[int], window_blocks: int, spare_blocks: float) -> tuple[int, int]:
    """How many blocks to take from one reading of a split, and how many such runs are open.

    All but the first block of each wait in an executor, as they were read, for the next windows.
    """
    best, fewest = (0, 0), sum(parts)
    for run_blocks in range(2, MOST_RUN_BLOCKS + 1):
        runs = sum(count_runs(parts, run_blocks))
        open_runs = math.ceil(runs / max(1, runs // window_blocks))
        if runs < fewest and open_runs * (run_blocks - 1) <= spare_blocks:
            best, fewest = (run_blocks, open_runs), runs
    return best


def _open_splits(splits: int, reader_bytes: int) -> int:
    """As many as memory allows, evened out so that the last few splits are not read on their own."""
    most = min(PLACES, max(8, OPEN_READERS_BYTES // max(1, reader_bytes)))
    return math.ceil(splits / max(1, round(splits / most)))
