"""Prints a dataset's schema and first rows, or reads all of it through the service and reports the throughput."""

import argparse
import ast
import inspect
import reprlib
import time
from collections.abc import Callable
from pathlib import PurePosixPath
from typing import Any

from dataset_client.registration import distribute
from dataset_core import checks, settings
from dataset_core.errors import redact
from dataset_core.pipeline import readers
from dataset_core.pipeline.building import Pipeline
from dataset_core.sources import files, streams

_SUFFIXES = {
    "parquet": (".parquet", ".pq"),
    "arrow": (".arrow", ".arrows", ".feather", ".ipc"),
    "csv": (".csv", ".tsv"),
    "json": (".jsonl", ".ndjson", ".json"),
    "text": (".txt",),
    "tfrecord": (".tfrecord", ".tfrecords", ".tfrec"),
    "webdataset": (".tar", ".tgz"),
    "numpy": (".npy",),
    "tokens": (),  # any file may be named .bin
    "files": (".jpg", ".jpeg", ".png", ".webp", ".wav", ".flac", ".mp3"),
}


def configure(parser: settings.Parser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a file, a folder, a glob or a URI")
    parser.setting("--format", "the files' format, if their names do not tell", choices=list(_SUFFIXES))
    parser.setting("--columns", "comma-separated columns to read", type=settings.comma_list)
    parser.setting("--rows", "how many rows to print", 5, type=int)
    parser.setting("--all", "read everything through the service and report the throughput", False)
    parser.add_argument(
        "--option",
        action="append",
        default=[],
        type=_option,
        metavar="NAME=VALUE",
        help="an argument of the format's read_ function, such as skip_rows=2; may be repeated",
    )


def run(flags: argparse.Namespace) -> None:
    read: Callable[..., Pipeline] = getattr(readers, f"read_{flags.format or _format_of(flags.paths)}")
    options = dict(flags.option) | ({"columns": flags.columns} if flags.columns else {})
    known = list(inspect.signature(read).parameters)[1:]
    if unknown := options.keys() - set(known):
        raise ValueError(f"{read.__name__} has no option {min(unknown)!r}; it has {', '.join(known)}")
    try:
        pipeline = read(flags.paths, **options)
    except TypeError as error:
        raise ValueError(error) from None
    if flags.all:
        _measure(pipeline, flags)
    else:
        _show(pipeline, checks.integer("--rows", flags.rows))


def _option(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, got {text!r}")
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, value.replace("\\t", "\t")


def _format_of(paths: list[str]) -> str:
    def told(name: str) -> str | None:
        # Shards are often numbered after the suffix, as in train.tfrecord-00000-of-00008.
        suffixes = [suffix.partition("-")[0] for suffix in PurePosixPath(name.lower()).suffixes]
        last = next((each for each in reversed(suffixes) if each == ".tgz" or each not in streams.SUFFIXES), "")
        return next((format for format, own in _SUFFIXES.items() if last in own), None)

    found = {told(path) for path in paths}
    if None in found:
        names = [file.name for file in files.FileSet.of(paths).find(files.data_files(".csv", ".json", ".txt"))]
        found = {told(name) for name in names} - {None}
        found = found - {"csv", "json", "text"} or found  # those lie beside other formats as notes
    if len(found) != 1:
        shown = redact(paths[0], whole_queries=True)
        raise ValueError(f"the names in {shown} do not tell one format. Pass --format {'|'.join(_SUFFIXES)}")
    return str(found.pop())


def _show(pipeline: Pipeline, rows: int) -> None:
    """Reads in this process, so it needs no cluster."""
    short = reprlib.Repr()
    short.maxstring = short.maxother = 80
    short.maxlist = short.maxdict = 8
    batch: Any = next(pipeline.take(max(1, rows)).batch(max(1, rows)).iterate(batch_format="arrow"), None)
    if batch is None:
        print("no rows")
        return
    print(*(f"{field.name}: {field.type}" for field in batch.schema), "", sep="\n")
    for row in batch[:rows].to_pylist():
        print("  ".join(f"{name}={short.repr(value)}" for name, value in row.items()))


def _measure(pipeline: Pipeline, flags: argparse.Namespace) -> None:
    began = time.perf_counter()
    access: dict[str, Any] = {"tls": tls} if (tls := settings.tls_of(flags)) else {}
    with distribute(pipeline.batch(1024), flags.dispatcher, batch_format="arrow", **access) as dataset:
        print(*(f"{field.name}: {field.type}" for field in dataset.schema), "", sep="\n")
        ready = time.perf_counter()
        rows = sum(map(len, dataset))
        seconds, megabytes = time.perf_counter() - ready, dataset.stats()["bytes"] / 1e6
    print(f"{rows:,} rows, {megabytes:,.1f} MB in {seconds:.2f} s, after {ready - began:.2f} s to start")
    print(f"{rows / seconds:,.0f} rows/s, {megabytes / seconds:,.1f} MB/s")
