"""The part of a source that one host reads, under a static policy with target_workers="LOCAL"."""

from typing import TYPE_CHECKING

from dataset_core.order.outline import Node
from dataset_core.protos import service_pb2 as pb

if TYPE_CHECKING:
    from dataset_core.order.blocks import Span


def has_file_for_each(info: pb.ScanInfo, shards: int) -> bool:
    return len(set(info.split_files)) >= shards


def own_spans(spans: list["Span"], node: Node, info: pb.ScanInfo) -> list["Span"]:
    """Those of the shards in `node.shards`. Every row is in exactly one shard."""
    count = len(node.shards)
    if node.by_file and not node.sizes.bundle:
        return [span for span in spans if node.shards[info.split_files[span.splits[0]] % count]]
    if node.by_file or not info.counted:
        return [span for number, span in enumerate(spans) if node.shards[number % count]]
    total, offset, found = sum(span.rows for span in spans), 0, []
    ranges = [(total * k // count, total * (k + 1) // count) for k in range(count) if node.shards[k]]
    for span in spans:
        for first, end in ranges:
            if (start := max(0, first - offset)) < (stop := min(span.rows, end - offset)):
                found.append(span._replace(start=span.start + start, rows=stop - start))
        offset += span.rows
    return found
