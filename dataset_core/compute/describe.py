"""Describing a scan: its splits, the schema after each stage, the size of its rows, and its cut."""

import contextlib
import itertools
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from dataset_core import limits
from dataset_core.arrays import surprises
from dataset_core.arrays.types import is_settled
from dataset_core.compute.bundles import bundle_size, bundled, open_split
from dataset_core.compute.chain import Chain, Passage
from dataset_core.compute.cut import BLOCK_INPUT_BYTES, Measures, choose_cut
from dataset_core.compute.reading import no_rows, take_rows
from dataset_core.errors import DataServiceError, LimitError, SourceError
from dataset_core.plan.plan import Scan
from dataset_core.protos import service_pb2 as pb
from dataset_core.seeds import derive
from dataset_core.sources.base import IndexedSource, Listing, Split
from dataset_core.stages.base import BlockRun
from dataset_core.stages.builtin import Select, Shuffle

SAMPLE_PLACES = 4
SAMPLE_ROWS = 4  # from each place
ENOUGH_ROWS = 8  # out of a function, to tell fixed shapes from ragged ones
PATIENCE_ROWS = 20_000  # read before settling for fewer, or for a column of nothing but None


@dataclass(frozen=True)
class Span:
    """The rows of a split that the scan reads."""

    split: Split
    start: int
    rows: int


@dataclass(frozen=True)
class Prepared:
    """What every executor needs, besides the plan, to compute any block of a scan."""

    spans: list[Span]
    schemas: list[pa.Schema]  # the source's, then each stage's


def describe_scan(scan: Scan, chain: Chain, skip_budget: int, bundles: bool) -> tuple[pb.ScanInfo, Prepared]:
    try:
        listing = scan.source.inspect()
    except DataServiceError:
        raise
    except Exception as error:
        raise SourceError(f"{scan.source.name} cannot list its input: {type(error).__name__}: {error}") from error
    spans = _narrow(listing, scan)
    passage = _sample(scan, chain, listing.schema, spans, skip_budget)
    measures = _measure(scan, passage)
    check_row_size(measures.row_bytes, "the first rows")
    files = list(dict.fromkeys(split.file for split in listing.splits if split.file))
    numbers = {file: number for number, file in enumerate(dict.fromkeys(span.split.file for span in spans))}
    rows = [span.rows for span in spans]
    keep_count = all(stage.keeps_count or isinstance(stage, Shuffle) for stage in scan.stages)
    info = pb.ScanInfo(
        split_rows=rows,
        split_files=[numbers[span.split.file] for span in spans if files],
        counted=scan.source.counted,
        exact=scan.source.counted and keep_count and not skip_budget,
        row_bytes=measures.row_bytes,
        expansion=measures.expansion,
        seed=scan.seed,
        fingerprint=listing.fingerprint,
        summary=f"{'' if scan.source.counted else 'about '}{sum(rows):,} rows"
        + (f" in {len(files):,} files from {files[0]}" if files else ""),
        stages=[scan.source.name, *(stage.label for stage in scan.stages), "store"],
        cut=choose_cut(scan, listing, rows, measures, bundles),
        single_reader=not scan.source.shareable,
    )
    return info, Prepared(spans, _schemas(scan, _needed(scan, listing.schema), passage))


def check_row_size(size: float, where: str) -> None:
    if size > limits.ROW_BYTES:
        raise LimitError(
            f"{where} hold {size:,.0f} bytes each; the limit on a row is {limits.ROW_BYTES:,}. Cut them smaller."
        )


def _narrow(listing: Listing, scan: Scan) -> list[Span]:
    spans, offset = [], 0
    for split in bundled(listing.splits, bundle_size(listing) if scan.source.counted else 0):
        start = max(0, scan.start - offset)
        stop = split.rows if scan.stop is None else min(split.rows, scan.stop - offset)
        if stop > start:
            spans.append(Span(split, start, stop - start))
        offset += split.rows
    return spans


def _needed(scan: Scan, schema: pa.Schema) -> pa.Schema:
    """The columns to read, which are fewer if a `select` comes before any stage that looks at them."""
    first = next((stage for stage in scan.stages if not isinstance(stage, Shuffle)), None)
    return first.output_schema(schema) if scan.source.columnar and isinstance(first, Select) else schema


def _schemas(scan: Scan, schema: pa.Schema, passage: Passage) -> list[pa.Schema]:
    """A function that no row ever reaches has no columns, and neither has anything after it."""
    schemas = [schema]
    for stage, batch in itertools.zip_longest(scan.stages, passage.batches[1:]):
        schema = schema if stage.takes_surprises else surprises.visible(schema)
        schema = stage.output_schema(schema) if len(schema) else schema
        if stage.learns_schema:
            schema = pa.schema([]) if batch is None else batch.schema
        schemas.append(schema)
    return schemas


def _sample(scan: Scan, chain: Chain, schema: pa.Schema, spans: list[Span], skip_budget: int) -> Passage:
    """Runs ever more rows until every function has shown what it returns."""
    best, best_score, seen, bad = Passage([no_rows(schema)]), (-1, 0), 0, 0
    _schemas(scan, schema, best)  # an unknown column is reported before any row is read
    needed = [i + 1 for i, stage in enumerate(scan.stages) if stage.learns_schema]
    unknown = [None] * len(scan.stages)
    with contextlib.closing(_samples(scan, schema, spans, skip_budget)) as samples:
        for batch, file in samples:
            block = BlockRun(file, f"the first rows of {file or scan.source.name}", skip_errors=True)
            passage = chain.run(batch, block, [derive(scan.seed, i) for i in range(len(unknown))], unknown)
            _schemas(scan, schema, passage)
            if block.failure:
                raise block.failure
            outputs: list[Any] = [passage.batches[i] for i in needed]
            rows = min((0 if each is None else len(each) for each in outputs), default=ENOUGH_ROWS)
            settled = rows > 0 and all(is_settled(kind) for each in outputs for kind in each.schema.types)
            seen, bad = seen + len(batch), bad + len(block.skipped)
            if (settled, rows) > best_score:
                best, best_score = passage, (settled, rows)
            if block.first_skipped and not best_score[1] and bad > skip_budget:
                raise block.first_skipped
            if (settled and rows >= ENOUGH_ROWS) or (best_score[1] and seen >= PATIENCE_ROWS):
                break
    return best


def _samples(
    scan: Scan, schema: pa.Schema, spans: list[Span], skip_budget: int
) -> Generator[tuple[pa.RecordBatch, str], None, None]:
    """A few rows from several places; then all the input from its start, in growing batches."""
    source = scan.source

    def batches(span: Span, start: int, size: int) -> Generator[pa.RecordBatch, None, None]:
        reader = open_split(source, span.split, schema, size, skip_budget > 0)
        skipped = 0
        with contextlib.closing(reader):
            while not source.counted or start < span.rows:
                stop = min(start + size, span.rows) if source.counted else start + size
                if isinstance(source, IndexedSource):
                    read = take_rows(source, range(span.start + start, span.start + stop), schema, span.split)
                else:
                    read = reader.read(span.start + start, span.start + stop)
                if read.failure and not len(read.batch):
                    raise read.failure
                batch, skipped = read.batch, skipped + read.skipped
                if read.first_skipped and skipped > skip_budget and not len(batch):
                    raise read.first_skipped
                if not (len(batch) or read.skipped):
                    return
                if len(batch):
                    yield batch
                start += len(batch) + read.skipped
                size = max(size, min(4 * size, 4096, BLOCK_INPUT_BYTES * len(batch) // max(1, batch.nbytes)))

    if not spans:
        return
    wide = SAMPLE_PLACES * SAMPLE_ROWS
    places = [(spans[0], 0, wide)]
    if isinstance(source, IndexedSource) and spans[0].rows > wide:
        last = spans[0].rows - SAMPLE_ROWS
        places = [(spans[0], last * i // (SAMPLE_PLACES - 1), SAMPLE_ROWS) for i in range(SAMPLE_PLACES)]
    elif len(spans) >= SAMPLE_PLACES and any(stage.learns_schema for stage in scan.stages):
        last = len(spans) - 1
        places = [(spans[last * i // (SAMPLE_PLACES - 1)], 0, SAMPLE_ROWS) for i in range(SAMPLE_PLACES)]
    first: list[pa.RecordBatch] = []
    for place in places:
        # Damage further on is reported when the stream gets there, after the good rows.
        with contextlib.suppress(SourceError), contextlib.closing(batches(*place)) as found:
            first += itertools.islice(found, 1)
    if first:
        yield pa.concat_batches(first), spans[0].split.file
    if sum(map(len, first)) < sum(span.rows for span in spans) or not source.counted:
        for span in spans:
            yield from ((batch, span.split.file) for batch in batches(span, 0, 4 * wide))


def _measure(scan: Scan, passage: Passage) -> Measures:
    """Filters count as passing everything, since a sample of sorted data says little about them."""
    filled = [batch for batch in passage.batches if batch is not None and len(batch)]
    if not filled:
        return Measures(1, 1, 1)
    expansion = 1.0
    for stage, before, after in zip(scan.stages, filled, filled[1:], strict=False):
        expansion *= stage.expansion(before, after)
    return Measures(filled[0].nbytes / len(filled[0]), filled[-1].nbytes / len(filled[-1]), expansion)
