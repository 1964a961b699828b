"""Seeded inputs for `benchmarks.formats` and the sweep's file sources, made once and kept in the cache."""

import functools
import gzip
import io
import json
import shutil
import sys
import tarfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

FILES = 16
SMALL_FILES = 10_000


def cached(folder: Path, make: Callable[[Path], object]) -> Path:
    if not folder.exists():
        print(f"Writing {folder}", file=sys.stderr)
        partial = folder.with_name(folder.name + ".partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        make(partial)
        partial.rename(folder)
    return folder


@functools.cache
def _clicks() -> pa.Table:
    """A label, 13 floats and 26 ids."""
    rng, rows = np.random.default_rng(0), 100_000
    columns = {"label": rng.integers(0, 2, rows)}
    columns |= {f"dense_{i}": rng.lognormal(1, 1.5, rows).round(3) for i in range(13)}
    columns |= {f"id_{i}": rng.integers(0, 10 ** (1 + i % 9), rows) for i in range(26)}
    return pa.table(columns)


@functools.cache
def documents() -> list[str]:
    """About a kilobyte each, of words with a natural spread of frequencies."""
    rng = np.random.default_rng(0)
    words = np.array(["".join(map(chr, rng.integers(97, 123, rng.integers(2, 10)))) for _ in range(30_000)], object)
    return [" ".join(words[(30_000 ** rng.random(rng.integers(20, 280))).astype(int)]) for _ in range(30_000)]


@functools.cache
def _json_lines() -> bytes:
    rows = ({"id": i, "text": text, "meta": {"score": i % 97 / 97}} for i, text in enumerate(documents()))
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def _pictures(count: int) -> list[bytes]:
    """Stand-ins of a small JPEG's size; nothing decodes them."""
    rng = np.random.default_rng(0)
    return [rng.bytes(size) for size in rng.integers(10_000, 50_000, count)]


def _arrow(path: Path) -> None:
    with pa.ipc.new_stream(path, _clicks().schema) as writer:
        writer.write_table(_clicks(), 1000)  # as Hugging Face datasets does


def _tar(path: Path) -> None:
    with tarfile.open(path, "w") as archive:
        for number, picture in enumerate(_pictures(1000)):
            for suffix, content in (("jpg", picture), ("cls", b"%d" % number)):
                info = tarfile.TarInfo(f"{number:06}.{suffix}")
                info.size = len(content)
                archive.addfile(info, io.BytesIO(content))


def _folder(path: Path) -> None:
    path.mkdir()
    for number, picture in enumerate(_pictures(1000)):
        (path / f"{number}.jpg").write_bytes(picture)


WRITERS: dict[str, Callable[[Path], object]] = {
    "parquet": lambda path: pq.write_table(_clicks(), path),
    "arrow": _arrow,
    "csv": lambda path: pyarrow.csv.write_csv(_clicks(), path),
    "jsonl": lambda path: path.write_bytes(_json_lines()),
    "jsonl.gz": lambda path: path.write_bytes(gzip.compress(_json_lines(), 6)),
    "txt": lambda path: path.write_text("\n".join(documents())),
    "tar": _tar,
    "folder": _folder,
    "npy": lambda path: np.save(path, np.random.default_rng(0).random((10_000, 784), np.float32)),
}


def copies(suffix: str, write: Callable[[Path], object], folder: Path) -> None:
    write(first := folder / f"00.{suffix}")
    for number in range(1, FILES):
        (shutil.copytree if first.is_dir() else shutil.copyfile)(first, folder / f"{number:02}.{suffix}")


def large_gzip(folder: Path) -> None:
    """2 GB on disk."""
    member = gzip.compress(_json_lines(), 6)
    with open(folder / "large.jsonl.gz", "wb") as file:
        while file.tell() < 2e9:
            file.write(member)


def large_row_group(folder: Path) -> None:
    """1 GB in one row group."""
    rng, rows = np.random.default_rng(0), 8_000_000
    table = pa.table({f"c{i}": rng.integers(0, 2**63, rows) for i in range(16)})
    pq.write_table(table, folder / "large.parquet", row_group_size=rows, use_dictionary=False)


def _small_files(suffix: str, folder: Path) -> None:
    table = pa.table({"id": range(20), "text": [text[:40] for text in documents()[:20]]})
    sink = io.BytesIO()
    if suffix == "jsonl":
        sink.write("".join(json.dumps(row) + "\n" for row in table.to_pylist()).encode())
    else:
        (pq.write_table if suffix == "parquet" else pyarrow.csv.write_csv)(table, sink)
    for number in range(SMALL_FILES):
        (folder / f"{number:05}.{suffix}").write_bytes(sink.getvalue())


def small_files_in(cache: Path, suffix: str) -> Path:
    return cached(cache / "formats" / f"small-{suffix}", functools.partial(_small_files, suffix))
