"""How far ahead of its cursor a reader asks for blocks."""

from collections.abc import Collection

from dataset_client.control.reading import Reading
from dataset_core.limits import MIB
from dataset_core.order.chunks import Chunker
from dataset_core.protos import service_pb2 as pb

BLOCKS_PER_EXECUTOR = 8
BYTES_PER_EXECUTOR = 256 * MIB
SMALL_BLOCKS = 96  # are wanted ahead as long as together they hold under SMALL_BYTES
SMALL_BYTES = 128 * MIB
MOST_BLOCKS = 16_384


def blocks_ahead(
    reading: Reading,
    chunker: Chunker,
    workers: Collection[pb.WorkerInfo],
    share: int,
    in_use: int,
    rows: float,
    wanted: Collection[bytes],
) -> list[bytes]:
    """Enough for two windows at a time and for `share` executors to be busy, within `rows` and half of the stores.

    Blocks that are `wanted` already stay so when fewer would do, as they may have been computed.
    """
    scans = reading.scans
    executors, room = sum(w.executors for w in workers), sum(w.store_bytes for w in workers) / 2
    window = sum(info.cut.window_blocks or 1 for info in scans) * (max(1, len(workers)) if reading.copies else 1)
    largest = max(info.cut.block_rows * info.expansion * info.row_bytes for info in scans)
    each = int(max(3, min(BLOCKS_PER_EXECUTOR, BYTES_PER_EXECUTOR / max(1, largest))))
    for info, parts in zip(scans, chunker.context.parts, strict=True):
        if info.cut.sequential and not info.cut.window_blocks and len(parts) > 1:
            each = max(each, parts[0])  # an executor is of most use on a split of its own
    count = max(2 * window, window + each * min(executors, share or executors)) - min(in_use, 2 * window)
    ahead: list[bytes] = []
    size = 0.0
    for forecast in chunker.cursor.upcoming():
        key = forecast.block.key
        enough = len(ahead) >= count and (size >= SMALL_BYTES or len(ahead) >= SMALL_BLOCKS or window > 1)
        if (enough and key not in wanted) or size > room or rows <= 0 or len(ahead) >= MOST_BLOCKS:
            break
        ahead.append(key)
        size += forecast.bytes
        rows -= forecast.rows
    return ahead
