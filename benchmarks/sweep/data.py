"""Seeded inputs for `benchmarks.sweep`, made once and kept in the cache."""

import functools
import io
import json
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.formats import data as formats_data
from benchmarks.harness.environments import python_for
from benchmarks.harness.isolation import run_isolated
from benchmarks.harness.rates import warm

LARGE_ROW_BYTES = 20_000_000


def linked(source: Path, folder: Path, count: int) -> None:
    """Gives one file `count` names."""
    for number in range(count):
        os.link(source, folder / f"{number:05}{source.suffix}")


def _parquet(make: Callable[[np.random.Generator], pa.Table], files: int, group_rows: int | None, folder: Path) -> None:
    pq.write_table(make(np.random.default_rng(0)), first := folder / "first.parquet", row_group_size=group_rows)
    linked(first, folder, files - 1)


def _table(rows: int, rng: np.random.Generator) -> pa.Table:
    columns = {"id": np.arange(rows), "label": rng.integers(0, 10, rows)}
    return pa.table(columns | {f"x{i}": rng.normal(size=rows).astype(np.float32) for i in range(8)})


def _holes(rng: np.random.Generator) -> pa.Table:
    table = _table(400_000, rng)
    holed = (pa.array(column.to_numpy(), mask=rng.random(len(table)) < 0.1) for column in table.columns)
    return pa.table(list(holed), names=table.column_names)


def _sounds(rng: np.random.Generator) -> pa.Table:
    import soundfile  # only one case needs the `audio` extra

    def clip(samples: np.ndarray) -> bytes:
        soundfile.write(file := io.BytesIO(), samples, 16_000, "PCM_16", format="WAV")
        return file.getvalue()

    return pa.table({"audio": list(map(clip, rng.normal(0, 0.1, (1024, 16_000))))})


def _json_arrays(folder: Path) -> None:
    rows = [{"id": number, "text": text} for number, text in enumerate(formats_data.documents()[:10_000])]
    (first := folder / "first.json").write_text(json.dumps(rows, indent=2))
    linked(first, folder, 15)


def _token_files(folder: Path) -> None:
    np.random.default_rng(0).integers(0, 50_000, 1 << 24, np.uint16).tofile(first := folder / "first.bin")
    linked(first, folder, 15)


def _narrow(rng: np.random.Generator) -> pa.Table:
    return pa.table({"id": rng.integers(0, 50_000, 5_000_000)})


def _wide(rng: np.random.Generator) -> pa.Table:
    return pa.table({f"x{i}": rng.integers(0, 500, 20_000).astype(np.float32) for i in range(1000)})


def _blobs(rng: np.random.Generator) -> pa.Table:
    return pa.table({"data": [rng.bytes(LARGE_ROW_BYTES) for _ in range(4)]})


def _ragged(rng: np.random.Generator) -> pa.Table:
    lengths = np.ceil(rng.lognormal(np.log(40), 0.8, 60_000)).clip(1, 512).astype(np.int32)
    offsets = np.append(0, lengths.cumsum()).astype(np.int32)
    return pa.table({"tokens": pa.ListArray.from_arrays(offsets, rng.integers(0, 30_000, offsets[-1], np.int32))})


def _texts(rng: np.random.Generator) -> pa.Table:
    texts = [text[:200] for text in formats_data.documents()]
    return pa.table({"user": [rng.bytes(16).hex() for _ in texts], "text": texts})


def _thumbnails(rng: np.random.Generator) -> pa.Table:
    import cv2  # only one case needs the `images` extra

    pictures = (cv2.resize(each, (32, 32)) for each in rng.integers(0, 256, (2000, 8, 8, 3), np.uint8))
    files = [cv2.imencode(".png", each)[1].tobytes() for each in pictures]
    return pa.table({"image": files, "label": rng.integers(0, 10, len(files))})


def _volumes(folder: Path) -> None:
    np.save(first := folder / "first.npy", np.random.default_rng(0).integers(0, 256, (8, LARGE_ROW_BYTES), np.uint8))
    linked(first, folder, 7)


# How to make a file's rows, the number of files, and the rows in a row group (by default, pyarrow's million).
_PARQUET: dict[str, tuple[Callable[[np.random.Generator], pa.Table], int, int | None]] = {
    "tiny": (functools.partial(_table, 1000), 1, None),
    "table": (functools.partial(_table, 400_000), 12, 50_000),
    "one-file": (functools.partial(_table, 4_000_000), 1, None),
    "many-files": (functools.partial(_table, 100), 10_000, None),
    "narrow": (_narrow, 20, None),
    "wide": (_wide, 10, 10_000),
    "blobs": (_blobs, 12, 2),
    "ragged": (_ragged, 20, 20_000),
    "texts": (_texts, 40, 10_000),
    "thumbnails": (_thumbnails, 25, 100),
    "holes": (_holes, 12, 50_000),
    "sounds": (_sounds, 16, 256),
}
_MAKERS: dict[str, Callable[[Path], object]] = {
    **{name: functools.partial(_parquet, *layout) for name, layout in _PARQUET.items()},
    "volumes": _volumes,
    "json-arrays": _json_arrays,
    "token-files": _token_files,
    "nothing": lambda folder: None,
}


def _tfrecords(cache: Path, path: Path) -> None:
    run_isolated(
        [python_for("tensorflow-adaptor", cache), "-m", "benchmarks.sweep.on_tensorflow", path.absolute()], 300
    )


def folder_of(name: str, cache: Path) -> Path:
    """`name` is one of this module's inputs, a file format, or a format after `small-`."""
    if name in _MAKERS:
        return warm(formats_data.cached(cache / "sweep" / name, _MAKERS[name]))
    if name.startswith("small-"):
        return warm(formats_data.small_files_in(cache, name.removeprefix("small-")))
    write = functools.partial(_tfrecords, cache) if name == "tfrecord" else formats_data.WRITERS[name]
    return warm(formats_data.cached(cache / "formats" / name, functools.partial(formats_data.copies, name, write)))
