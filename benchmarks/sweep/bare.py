"""The jobs of `benchmarks.sweep` without the service, in Arrow and NumPy.

An input is a list of pieces, such as row groups. A job turns one piece into blocks of columns, which are then cut
into batches. Rows are shuffled, packed and bucketed only within a piece, which is less than the service does.
"""

import functools
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness.workloads import CORES, Batch
from benchmarks.sweep import functions as user
from dataset_core.stages import packing

RowGroup = tuple[Path, int]

SEQUENCE_LENGTH = 512
BUCKETS = (32, 64, 128, 512)

_rng = np.random.default_rng(0)
_footer = functools.cache(pq.read_metadata)


def row_groups(folder: Path) -> list[RowGroup]:
    return [(path, group) for path in sorted(folder.iterdir()) for group in range(_footer(path).num_row_groups)]


def files(folder: Path) -> list[Path]:
    return sorted(folder.iterdir())


def runs_of_files(folder: Path) -> list[list[Path]]:
    paths = files(folder)
    return [paths[start : start + 64] for start in range(0, len(paths), 64)]


def shares_of_a_file(folder: Path) -> list[tuple[Path, int]]:
    return [(next(folder.iterdir()), share) for share in range(CORES)]


def stored_rows(folder: Path) -> list[tuple[Path, int]]:
    return [(path, row) for path in sorted(folder.iterdir()) for row in range(len(np.load(path, "r")))]


def runs(total: int, size: int) -> Callable[[Path], list[range]]:
    return lambda _: [range(start, min(start + size, total)) for start in range(0, total, size)]


def columns(table: pa.Table) -> Batch:
    return {name: column.to_numpy() for name, column in zip(table.column_names, table.columns, strict=True)}


def table_of(piece: RowGroup, names: Sequence[str] | None = None) -> pa.Table:
    with pq.ParquetFile(piece[0], metadata=_footer(piece[0])) as file:
        return file.read_row_group(piece[1], names, use_threads=False)


def _taken(block: Batch, rows: np.ndarray) -> Batch:
    return {name: column.take(rows, axis=0) for name, column in block.items()}


def _shuffled(block: Batch) -> Batch:
    return _taken(block, _rng.permutation(len(next(iter(block.values())))))


def _rows(block: Batch) -> Iterator[user.Row]:
    return (dict(zip(block, row, strict=True)) for row in zip(*(each.tolist() for each in block.values()), strict=True))


def collated(rows: Iterable[user.Row]) -> Iterator[Batch]:
    def column(name: str, values: list[Any]) -> np.ndarray:
        loose = name == "tokens" or isinstance(values[0], str)
        return np.fromiter(values, object, len(values)) if loose else np.array(values)

    rows = iter(rows)
    while some := list(itertools.islice(rows, 1024)):
        yield {name: column(name, [row[name] for row in some]) for name in some[0]}


def read(piece: RowGroup, names: Sequence[str] | None = None) -> Iterator[Batch]:
    yield columns(table_of(piece, names))


def shuffle(piece: RowGroup) -> Iterator[Batch]:
    return map(_shuffled, read(piece))


def read_file(read_table: Callable[[Path], pa.Table], path: Path) -> Iterator[Batch]:
    yield columns(read_table(path).flatten())


def read_files(read_table: Callable[[Path], pa.Table], paths: list[Path]) -> Iterator[Batch]:
    yield columns(pa.concat_tables(map(read_table, paths)))


def first_table(folder: Path) -> pa.Table:
    return pq.read_table(min(folder.iterdir()))


_held = functools.cache(first_table)


def held_rows(piece: tuple[Path, int]) -> Iterator[Batch]:
    yield columns(_held(piece[0]).slice(piece[1], 50_000))


def shuffle_share(piece: tuple[Path, int]) -> Iterator[Batch]:
    block = columns(table_of((piece[0], 0)))
    yield _taken(block, _rng.permutation(np.arange(piece[1], len(block["id"]), CORES)))


def stored_row(piece: tuple[Path, int]) -> Iterator[Batch]:
    yield {"data": np.array(np.load(piece[0], "r")[piece[1] : piece[1] + 1])}


def ids(run: range) -> Iterator[Batch]:
    yield {"id": np.arange(run.start, run.stop)}


def shuffled_ids(run: range) -> Iterator[Batch]:
    return map(_shuffled, ids(run))


def random_rows(run: range) -> Iterator[Batch]:
    yield _taken(user.arrays(), _rng.integers(len(user.arrays()["label"]), size=len(run)))


_digits = functools.cache(user.Digits)


def random_items(run: range) -> Iterator[Batch]:
    return collated(map(_digits().__getitem__, _rng.integers(len(_digits()), size=len(run)).tolist()))


def generate(run: range) -> Iterator[Batch]:
    return collated(user.events(run.start))


def per_row(apply: Callable[..., Iterable[user.Row]], function: Callable[..., Any], piece: RowGroup) -> Iterator[Batch]:
    return collated(apply(function, _rows(columns(table_of(piece)))))


def flat_map(function: Callable[[user.Row], list[user.Row]], rows: Iterable[user.Row]) -> Iterator[user.Row]:
    return itertools.chain.from_iterable(map(function, rows))


def features(piece: RowGroup) -> Iterator[Batch]:
    return map(user.features, read(piece))


def split_by_number(piece: RowGroup) -> Iterator[Batch]:
    for block in read(piece):
        yield _taken(block, np.flatnonzero(block["id"] * 2_654_435_761 & 0xFFFFFFFF < 0.9 * 2**32))


def split_by_text(piece: RowGroup) -> Iterator[Batch]:
    for block in read(piece):
        hashes = np.fromiter(map(zlib.crc32, map(str.encode, block["user"])), np.int64)
        yield _taken(block, np.flatnonzero(hashes < 0.9 * 2**32))


def pairs_of_row_groups(folder: Path) -> list[tuple[RowGroup, RowGroup]]:
    groups = row_groups(folder)
    return list(zip(groups[::2], groups[1::2], strict=True))


def mix(pair: tuple[RowGroup, RowGroup]) -> Iterator[Batch]:
    first, second = (columns(table_of(piece)) for piece in pair)
    yield {name: np.column_stack([first[name], second[name]]).reshape(-1) for name in first}


def tokens_of(piece: RowGroup) -> tuple[np.ndarray, np.ndarray]:
    """All the tokens end to end, and each document's length."""
    lists = table_of(piece)["tokens"].combine_chunks()
    return lists.flatten().to_numpy(), np.diff(lists.offsets.to_numpy()).astype(np.int64)


def _counting_up(lengths: np.ndarray) -> np.ndarray:
    return np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)


def join(piece: RowGroup) -> Iterator[Batch]:
    tokens = tokens_of(piece)[0]
    yield {"tokens": tokens[: len(tokens) - len(tokens) % SEQUENCE_LENGTH].reshape(-1, SEQUENCE_LENGTH)}


def best_fit(piece: RowGroup) -> Iterator[Batch]:
    """No library offers the fit itself, so that is the service's."""
    tokens, lengths = tokens_of(piece)
    starts, sizes, rows = packing.best_fit(lengths, SEQUENCE_LENGTH)
    filled = np.arange(SEQUENCE_LENGTH) < np.bincount(rows, sizes)[:, np.newaxis]
    positions = _counting_up(sizes)
    block = {name: np.zeros(filled.shape, np.int32) for name in ("tokens", "segment_ids", "positions")}
    block["tokens"][filled] = tokens[np.repeat(starts, sizes) + positions]
    block["segment_ids"][filled] = np.repeat(_counting_up(np.bincount(rows)) + 1, sizes)
    block["positions"][filled] = positions
    yield block


def bucket(piece: RowGroup) -> Iterator[Batch]:
    tokens, lengths = tokens_of(piece)
    buckets = np.searchsorted(BUCKETS, lengths)
    for number, width in enumerate(BUCKETS):
        own = buckets == number
        padded = np.zeros((own.sum(), width), np.int32)
        padded[np.arange(width) < lengths[own, np.newaxis]] = tokens[np.repeat(own, lengths)]
        yield {"tokens": padded, "tokens_length": lengths[own].astype(np.int32)}


def decode(piece: RowGroup) -> Iterator[Batch]:
    import cv2  # only this case needs the `images` extra

    cv2.setNumThreads(1)
    for block in read(piece):
        pixels = [cv2.imdecode(np.frombuffer(each, np.uint8), cv2.IMREAD_COLOR_RGB) for each in block["image"]]
        yield {**block, "image": np.stack(pixels)}
