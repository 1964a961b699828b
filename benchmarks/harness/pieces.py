"""The workloads as independent pieces of work, for contenders that leave reading to the user.

A piece is a Parquet row group or a run of ids. Rows are shuffled only inside a piece, and leave it as whole
batches: the cheapest way to use these loaders, though it mixes far less than our `shuffle`.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import functions
from benchmarks.harness.workloads import EPOCH_ROWS, WORKLOADS, Batch, input_files

RowGroup = tuple[str, int]
Piece = RowGroup | range

_BATCHES_IN_A_RUN = 64


def list_pieces(workload: str, cache: Path) -> list[Piece]:
    if workload in ("tensors", "small", "epochs"):
        rows = WORKLOADS[workload].batch_size * _BATCHES_IN_A_RUN
        return [
            range(start, start + rows) for start in range(0, EPOCH_ROWS if workload == "epochs" else 1024 * rows, rows)
        ]
    files = input_files(workload, cache)
    return [(path, group) for path in files for group in range(pq.read_metadata(path).num_row_groups)]


def shuffle_and_transform(workload: str, table: pa.Table, rng: np.random.Generator) -> Batch:
    """Apply a workload's user function to a table, and shuffle at whichever end that is cheaper."""
    order = rng.permutation(len(table))
    if workload == "clicks":
        features = functions.featurize({name: table[name].to_numpy() for name in table.column_names})
        return {name: column.take(order, axis=0) for name, column in features.items()}
    if workload == "tokens":
        return functions.join_and_cut(table.take(order))
    rows = table.to_pylist()
    crops = [functions.decode_and_crop(rows[index], rng) for index in order]
    return {name: np.stack([crop[name] for crop in crops]) for name in crops[0]}


def _cut(block: Batch, size: int) -> list[Batch]:
    rows = len(next(iter(block.values())))
    starts = range(0, rows - size + 1, size)
    return [{name: column[start : start + size] for name, column in block.items()} for start in starts]


def batches_of(workload: str, piece: Piece, rng: np.random.Generator) -> list[Batch]:
    size = WORKLOADS[workload].batch_size
    if isinstance(piece, range):
        batches = _cut({"id": np.arange(piece.start, piece.stop)}, size)
        return [functions.ready_made_images(batch) for batch in batches] if workload == "tensors" else batches
    path, group = piece
    with pq.ParquetFile(path) as file:
        table = file.read_row_group(group, use_threads=False)
    return _cut(shuffle_and_transform(workload, table, rng), size)


def share_of(workload: str, pieces: Sequence[Piece], index: int, shares: int) -> Iterator[Batch]:
    """Yield one process's share of the pieces, in a new order each time: for ever, or once for `epochs`."""
    rng = np.random.default_rng(index)
    share = pieces[index::shares]
    while share:
        for position in rng.permutation(len(share)):
            yield from batches_of(workload, share[position], rng)
        if workload == "epochs":
            return
