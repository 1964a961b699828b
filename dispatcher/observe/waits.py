"""What a job that gets no rows is waiting for, in words."""

import itertools
from collections.abc import Sequence

from dataset_core.order.blocks import Block, BlockId
from dataset_core.order.cursor import Sink
from dataset_core.order.permutations import ROW_BITS
from dataset_core.order.stream import Stream
from dataset_core.protos import service_pb2 as pb
from dispatcher.datasets import Registered
from dispatcher.scheduling.cluster import Attempt
from dispatcher.state.jobs import Job


def which_workers(settings: pb.JobSettings, barred: int) -> str:
    """What sets those that can serve a job apart, to follow the word "worker"."""
    tags = settings.worker_tags
    return (
        (f" with the tag{'s' * (len(tags) > 1)} {', '.join(tags)}" if tags else "")
        + (" on the trainer's host" if settings.target_workers == "LOCAL" else "")
        + (" on which it has not failed" if barred else "")
    )


def of_dataset(dataset: Registered, now: float) -> str:
    return f"the first rows of {dataset.record.summary or dataset.record.structure}{_who(dataset.attempts, now)}"


def of_job(job: Job, now: float) -> str:
    """Of the blocks that hold a trainer up, the one that has been under way for longest."""
    awaited = [entry for ledger in job.ledgers() for entry in ledger.awaited if not entry.settled]
    if not awaited:
        told = any(place.reader.unfetched for client in job.clients.values() for place in client.readings.values())
        if told:
            return "a trainer to fetch rows that are ready on the workers"
        return "the job's other consumers" if len(job.clients) > 1 else "its next rows"
    entry = min(awaited, key=lambda entry: (entry.attempts[0].began if entry.attempts else now, entry.rank))
    stages = ", ".join(entry.node.labels[1:-1])
    more = f", and {len(awaited) - 1:,} more block{'s' * (len(awaited) > 2)}" if len(awaited) > 1 else ""
    return f"{_place(entry.ledger.stream, entry)}{stages and f' through {stages}'}{_who(entry.attempts, now)}{more}"


def _who(attempts: Sequence[Attempt], now: float) -> str:
    if not attempts:
        return " (no executor is free)"
    first = attempts[0]
    doing = "running" if first.slot.queue[0] is first else "queued"
    return f" ({doing} on {first.slot.worker.info.address}, given to it {now - first.began:.0f} s ago)"


def _place(stream: Stream, block: Block, *, lower: bool = False) -> str:
    """Of a `lower` block, only where its first rows come from."""
    node, sink = stream.outline.nodes[block.id.node], Sink(listed=False)
    if node.op == "scan":
        return _rows(stream, block.id, 0, None)
    if node.op == "passes":
        return f"passes {block.id.part:,} to {block.stop - 1:,} of `repeat`"
    stream.below(block.id, block.anchor, block.known).advance(block.input_rows, sink)
    if not sink.blocks:
        return f"{block.input_rows:,} rows"
    first, below = next(iter(sink.blocks)), node.inputs[0]
    in_place = node.aligned and below.shuffled != "rows" and not (below.stages and not below.keeps_count)
    if in_place and len(sink.blocks) == 1 and sink.parts:
        return _rows(stream, first.id, int(sink.parts[0][0]) % (1 << ROW_BITS), block.input_rows)
    if lower:
        return _place(stream, first, lower=True)
    others = f" and {len(sink.blocks) - 1:,} other places" if len(sink.blocks) > 1 else ""
    return f"{block.input_rows:,} rows from among {_place(stream, first, lower=True)}{others}"


def _rows(stream: Stream, block: BlockId, skip: int, count: int | None) -> str:
    """Some rows of a block of level 0, or all."""
    node = stream.outline.nodes[block.node]
    scan, spans = stream.scans[node.count or 0], stream.spans(node)
    span, rows = spans.spans[block.split], spans.rows_of(block)
    split, name, first = span.splits[0], node.labels[0] if node.labels else "the source", 0
    if scan.files:
        file, last = scan.split_files[split], scan.split_files[span.splits[-1]]
        name = scan.files[file] + (f" on to {scan.files[last]}" if last != file else "")
        earlier = itertools.takewhile(lambda other: scan.split_files[other] == file, reversed(range(split)))
        first = scan.split_first_rows[split] if scan.counted else sum(scan.split_rows[other] for other in earlier)
    first += span.start + rows.start + skip
    shuffled = "the shuffled " * (node.indexed and node.shuffled == "rows")
    return f"{'about ' * (not scan.counted)}rows {first:,} to {first + (count or len(rows)) - 1:,} of {shuffled}{name}"
