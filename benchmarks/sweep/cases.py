"""The cases of `benchmarks.sweep`: each is one job, written as a pipeline and as bare code."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import dataset_client as dc
from benchmarks.formats import bare as formats_bare
from benchmarks.sweep import bare, bare_verbs
from benchmarks.sweep import functions as user
from benchmarks.sweep.trial import Job, Trial


@dataclass(frozen=True)
class Case:
    what: str
    input: str
    batch_size: int
    pipeline: Callable[[Path], dc.Pipeline] = dc.read_parquet
    job: Job | None = bare.read  # it is pickled, so no lambda
    pieces: Callable[[Path], Sequence[Any]] = bare.row_groups
    tf_data: str | None = None  # the same job in `sweep_tensorflow`
    protocol: str = "shm"
    adaptor: str | None = None
    epochs: bool = False  # whether the trainer starts each epoch itself, or reads one endless stream
    one_shape: bool = True  # of all its batches; Ray Data cuts across blocks, and so cannot keep shapes apart

    def served(self, folder: Path) -> dc.Pipeline:
        rows = self.pipeline(folder)
        if rows.plan.batching:
            return rows
        # Nothing but `batch` may follow `bucket_by_length`, so such a pipeline has its `repeat` already.
        return (rows if self.epochs or rows._endless else rows.repeat()).batch(self.batch_size)

    def trial(self, name: str, folder: Path, seconds: float) -> Trial:
        pieces = self.pieces(folder)
        return Trial(name, folder, seconds, self.batch_size, self.job, pieces, self.tf_data, self.adaptor, self.epochs)


def _then(transform: str, *arguments: Any, **options: Any) -> Callable[[Path], dc.Pipeline]:
    return lambda folder: getattr(dc.read_parquet(folder), transform)(*arguments, **options)


def _map(function: Callable[[user.Row], user.Row], what: str, source: str) -> Case:
    return Case(what, source, 256, _then("map", function), functools.partial(bare.per_row, map, function))


def _split(key: str) -> Callable[[Path], dc.Pipeline]:
    return lambda folder: dc.read_parquet(folder).split(0.9, key=key)[0]


def _halves(folder: Path) -> list[dc.Pipeline]:
    paths = sorted(folder.iterdir())
    return [dc.read_parquet(paths[::2]), dc.read_parquet(paths[1::2])]


def _zipped(folder: Path) -> dc.Pipeline:
    first, second = _halves(folder)
    return dc.zip(first.select("id", "x0"), second.select("label", "x1"))


def _tables(what: str, source: str, read: Callable[[Path], dc.Pipeline], read_table: Callable[[Path], Any]) -> Case:
    return Case(what, source, 4096, read, functools.partial(bare.read_file, read_table), bare.files)


def _tiny_files(rows: int, source: str, read: Callable[[Path], dc.Pipeline], read_table: Callable[[Path], Any]) -> Case:
    job = functools.partial(bare.read_files, read_table)
    return Case(f"10,000 files of {rows} rows", source, 256, read, job, bare.runs_of_files)


_SELECTED = ["x0", "label"]
_SMALL = Case("rows of 8 bytes", "nothing", 1024, lambda _: dc.range(10**8), bare.ids, bare.runs(10**8, 2**16))
_RAGGED = Case("lists of 1 to 512 tokens", "ragged", 256)
_FEATURES = Case("tanh of 8 floats", "table", 256, _then("map_batches", user.features), bare.features)
_VOLUMES = Case("rows of 20 MB from .npy", "volumes", 1, dc.read_numpy, bare.stored_row, bare.stored_rows)
_EXAMPLES = Case("40 numbers", "tfrecord", 4096, dc.read_tfrecord, None, bare.files, "examples")

CASES = {
    "rows-1k": Case(
        "1,000 rows, shuffled, epoch by epoch",
        "tiny",
        32,
        _then("shuffle"),
        bare.shuffle_share,
        bare.shares_of_a_file,
        epochs=True,
    ),
    "rows-100m": Case("100 million rows of one 8-byte column", "narrow", 4096),
    "rows-100m-shuffled": Case("the same, shuffled", "narrow", 4096, _then("shuffle"), bare.shuffle),
    "columns-1000": Case("1,000 float columns", "wide", 256),
    "columns-1000-shuffled": Case("the same, shuffled", "wide", 256, _then("shuffle"), bare.shuffle),
    "20mb-npy": _VOLUMES,
    "20mb-parquet": Case("rows of 20 MB from Parquet", "blobs", 1),
    "batch-1": Case("10 columns", "table", 1),
    "batch-65536": Case("10 columns", "table", 65_536),
    "files-1": Case("one file, in row groups of a million", "one-file", 4096),
    "files-10000": _tiny_files(100, "many-files", dc.read_parquet, formats_bare.parquet),
    "files-10000-csv": _tiny_files(20, "small-csv", dc.read_csv, formats_bare.csv),
    "files-10000-jsonl": _tiny_files(20, "small-jsonl", dc.read_json, formats_bare.json_lines),
    "parquet": _tables("40 numbers", "parquet", dc.read_parquet, formats_bare.parquet),
    "arrow": _tables("40 numbers", "arrow", dc.read_arrow, formats_bare.arrow),
    "csv": _tables("40 numbers", "csv", dc.read_csv, formats_bare.csv),
    "jsonl": _tables("documents of 1 KB", "jsonl", dc.read_json, formats_bare.json_lines),
    "jsonl.gz": _tables("documents of 1 KB", "jsonl.gz", dc.read_json, formats_bare.json_lines),
    "txt": Case("lines of 1 KB", "txt", 4096, dc.read_text, formats_bare.text, bare.files),
    "tar": Case("30 KB and a label", "tar", 256, dc.read_webdataset, formats_bare.tar, bare.files),
    "folder": Case("files of 30 KB", "folder", 256, dc.read_files, formats_bare.folder, bare.files),
    "npy": Case("784 floats", "npy", 256, dc.read_numpy, formats_bare.npy, bare.files),
    "json-array": Case("1 KB each, indented", "json-arrays", 256, dc.read_json, bare_verbs.json_array, bare.files),
    "read_tokens": Case(
        "512 tokens, shuffled",
        "token-files",
        256,
        lambda at: dc.read_tokens(at, bare.SEQUENCE_LENGTH).shuffle(),
        bare_verbs.sequences,
        bare.files,
    ),
    "tfrecord": replace(
        _EXAMPLES, what="records, not parsed", pipeline=functools.partial(dc.read_tfrecord, raw=True), tf_data="records"
    ),
    "tf.Example": _EXAMPLES,
    "select": Case(
        "2 of 10 columns", "table", 4096, _then("select", _SELECTED), functools.partial(bare.read, names=_SELECTED)
    ),
    "map": _map(user.scale, "one of 10 numbers changed", "table"),
    "map-text": _map(user.clean, "200 characters to upper case", "texts"),
    "map-ragged": _map(user.crop, "lists cut to 32 tokens", "ragged"),
    "map_batches": _FEATURES,
    "filter": Case(
        "half of the rows",
        "table",
        256,
        _then("filter", user.is_even),
        functools.partial(bare.per_row, filter, user.is_even),
    ),
    "flat_map": Case(
        "a text to 8 words",
        "texts",
        256,
        _then("flat_map", user.words),
        functools.partial(bare.per_row, bare.flat_map, user.words),
    ),
    "shuffle": Case("10 columns", "table", 4096, _then("shuffle"), bare.shuffle),
    "shuffle-text": Case("texts of 200 characters", "texts", 256, _then("shuffle"), bare.shuffle),
    "split": Case("by an integer", "table", 4096, _split("id"), bare.split_by_number),
    "split-text": Case("by a key of 32 characters", "texts", 256, _split("user"), bare.split_by_text),
    "skip-take": Case(
        "4 million rows of a `concat`", "table", 4096, lambda at: dc.concat(_halves(at)).skip(100_000).take(4_000_000)
    ),
    "mix": Case("two equal sources", "table", 4096, lambda at: dc.mix(_halves(at)), bare.mix, bare.pairs_of_row_groups),
    "pack-join": Case("to 512 tokens", "ragged", 32, _then("pack", bare.SEQUENCE_LENGTH, segments=False), bare.join),
    "pack-best-fit": Case(
        "to 512 tokens, with segments",
        "ragged",
        32,
        _then("pack", bare.SEQUENCE_LENGTH, method="best_fit"),
        bare.best_fit,
    ),
    "bucket_by_length": Case(
        "4 buckets",
        "ragged",
        64,
        lambda at: dc.read_parquet(at).repeat().bucket_by_length("tokens", bare.BUCKETS),
        bare.bucket,
        one_shape=False,
    ),
    "decode_image": Case("PNG files of 32 by 32", "thumbnails", 100, _then("decode_image", size=32), bare.decode),
    "decode_audio": Case(
        "WAV files of 1 s", "sounds", 32, _then("decode_audio", sample_rate=16_000), bare_verbs.decode_audio
    ),
    "fill_null": Case("a tenth of 10 columns", "holes", 4096, _then("fill_null", 0), bare_verbs.fill_null),
    "with_origin": Case("10 columns", "table", 4096, _then("with_origin"), bare_verbs.with_origin),
    "batch-map": Case(
        "mixup of each batch",
        "table",
        bare_verbs.BATCH,
        lambda at: dc.read_parquet(at).repeat().batch(bare_verbs.BATCH).map(user.mixup),
        bare_verbs.mixup,
    ),
    "padded_batch": Case(
        "lists of 1 to 512 tokens",
        "ragged",
        bare_verbs.BATCH,
        lambda at: dc.read_parquet(at).repeat().padded_batch(bare_verbs.BATCH),
        bare_verbs.padded,
        one_shape=False,
    ),
    "window": Case("16 rows of 10 columns", "table", 1024, _then("window", bare_verbs.WINDOW), bare_verbs.windows),
    "enumerate": Case("10 columns", "table", 4096, _then("enumerate"), bare_verbs.numbered),
    "shard": Case("a quarter of 10 columns", "table", 4096, _then("shard", bare_verbs.SHARDS, 0), bare_verbs.shard),
    "zip": Case("two sources of 2 columns", "table", 4096, _zipped, bare_verbs.zipped, bare.pairs_of_row_groups),
    "cache": Case(
        "after tanh of 8 floats",
        "table",
        4096,
        lambda at: dc.read_parquet(at).map_batches(user.features).cache(),
        bare_verbs.cached,
    ),
    **{
        f"{protocol}-{name}": replace(case, protocol=protocol)
        for name, case in (("small", _SMALL), ("ragged", _RAGGED))
        for protocol in ("shm", "tcp", "grpc")
    },
    "range-shuffled": replace(
        _SMALL, what="100 million ids", pipeline=lambda _: dc.range(10**8).shuffle(), job=bare.shuffled_ids
    ),
    "from_numpy": Case(
        "32 floats and a label, shuffled",
        "nothing",
        256,
        lambda _: dc.from_numpy(user.arrays()).shuffle(),
        bare.random_rows,
        bare.runs(500_000, 4096),
    ),
    "from_arrow": Case(
        "10 columns",
        "table",
        256,
        lambda at: dc.from_arrow(bare.first_table(at)),
        bare.held_rows,
        lambda at: [(at, start) for start in range(0, 400_000, 50_000)],
    ),
    "from_indexable": Case(
        "28 by 28 floats and a label, shuffled",
        "nothing",
        64,
        lambda _: dc.from_indexable(user.Digits()).shuffle(),
        bare.random_items,
        bare.runs(60_000, 1024),
    ),
    "from_generator": Case(
        "3 values, in 64 shards",
        "nothing",
        256,
        lambda _: dc.from_generator(user.events, 64, shard_rows=user.SHARD_ROWS),
        bare.generate,
        bare.runs(64, 1),
    ),
    **{
        f"{adaptor}{suffix}": replace(case, adaptor=adaptor)
        for adaptor in ("torch", "jax", "ray")
        for suffix, case in (("", _FEATURES), ("-20mb", _VOLUMES))
    },
    "tensorflow": replace(_EXAMPLES, what="`tf.Example` of 40 numbers", batch_size=256, adaptor="tensorflow"),
    "tensorflow-20mb": replace(_VOLUMES, tf_data="stored rows", adaptor="tensorflow"),
}
