"""The workloads as independent pieces of work, for contenders that leave reading to the user.

A piece is a Parquet row group or a run of ids. Rows are shuffled only inside a piece, and leave it as batches or
`whole`, for the trainer to cut: the cheapest ways to use these loaders, though they mix far less than our `shuffle`.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import functions
from benchmarks.harness.workloads import EPOCH_ROWS, WORKLOADS, Batch, input_files

RowGroup = tuple[str, int]
Piece = RowGroup | range

Decode = Callable[[dict[str, Any], np.random.Generator], dict[str, Any]]

_BATCHES_IN_A_RUN = {"tensors": 64, "small": 4096, "epochs": 64}


def list_pieces(workload: str, cache: Path) -> list[Piece]:
    if workload in _BATCHES_IN_A_RUN:
        rows = WORKLOADS[workload].batch_size * _BATCHES_IN_A_RUN[workload]
        return [
            range(start, start + rows) for start in range(0, EPOCH_ROWS if workload == "epochs" else 1024 * rows, rows)
        ]
    files = input_files(workload, cache)
    return [(path, group) for path in files for group in range(pq.read_metadata(path).num_row_groups)]


def shuffle_and_transform(
    workload: str, table: pa.Table, rng: np.random.Generator, decode: Decode = functions.decode_and_crop
) -> Batch:
    """Apply a workload's user function to a table, and shuffle at whichever end that is cheaper."""
    order = rng.permutation(len(table))
    if workload == "clicks":
        features = functions.featurize({name: table[name].to_numpy() for name in table.column_names})
        return {name: column.take(order, axis=0) for name, column in features.items()}
    if workload == "tokens":
        return functions.join_and_cut(table.take(order))
    rows = table.to_pylist()
    crops = [decode(rows[index], rng) for index in order]
    return {name: np.stack([crop[name] for crop in crops]) for name in crops[0]}


def _cut(block: Batch, size: int) -> list[Batch]:
    rows = len(next(iter(block.values())))
    starts = range(0, rows - size + 1, size)
    return [{name: column[start : start + size] for name, column in block.items()} for start in starts]


def cut_up(workload: str, blocks: Iterable[Batch]) -> Iterator[Batch]:
    for block in blocks:
        yield from _cut(block, WORKLOADS[workload].batch_size)


def batches_of(
    workload: str,
    piece: Piece,
    rng: np.random.Generator,
    whole: bool = False,
    decode: Decode = functions.decode_and_crop,
) -> list[Batch]:
    if isinstance(piece, range):
        block = {"id": np.arange(piece.start, piece.stop)}
    else:
        with pq.ParquetFile(piece[0], pre_buffer=False) as file:
            block = shuffle_and_transform(workload, file.read_row_group(piece[1], use_threads=False), rng, decode)
    batches = [block] if whole else _cut(block, WORKLOADS[workload].batch_size)
    return [functions.ready_made_images(batch) for batch in batches] if workload == "tensors" else batches


def share_of(workload: str, pieces: Sequence[Piece], index: int, shares: int, **options: Any) -> Iterator[Batch]:
    """Yield one process's share of the pieces, in a new order each time: for ever, or once for `epochs`."""
    rng = np.random.default_rng(index)
    share = pieces[index::shares]
    while share:
        for position in rng.permutation(len(share)):
            yield from batches_of(workload, share[position], rng, **options)
        if workload == "epochs":
            return
