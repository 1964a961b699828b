"""Seeded Arrow files for `benchmarks.padded`, made once and kept in the cache. Each has the one column `x`."""

import io
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import soundfile

from benchmarks.formats.data import cached
from benchmarks.harness.rates import warm
from benchmarks.sweep.data import linked

FILES = 16


def _lists(lengths: np.ndarray, items: pa.Array) -> pa.Array:
    return pa.ListArray.from_arrays(np.append(0, lengths.cumsum()).astype(np.int32), items)


def _tokens(rng: np.random.Generator) -> pa.Array:
    lengths = np.ceil(rng.lognormal(np.log(40), 0.8, 65_536)).clip(1, 512).astype(int)
    return _lists(lengths, pa.array(rng.integers(0, 50_000, lengths.sum(), np.int32)))


def _frames(rng: np.random.Generator) -> pa.Array:
    lengths = rng.integers(100, 1000, 256)
    return _lists(lengths, pa.FixedSizeListArray.from_arrays(rng.random(lengths.sum() * 80, np.float32), 80))


def _clips(file_format: str, rate: int) -> Callable[[np.random.Generator], pa.Array]:
    def clip(rng: np.random.Generator) -> bytes:
        times = np.arange(rng.integers(rate, 10 * rate)) / rate
        sound = 0.3 * np.sin(2 * np.pi * rng.uniform(100, 400) * times) + rng.normal(0, 0.01, len(times))
        soundfile.write(file := io.BytesIO(), sound, rate, "PCM_16", format=file_format)
        return file.getvalue()

    return lambda rng: pa.array([clip(rng) for _ in range(256)])


# How to make a file's rows, and the rows in each of its record batches.
_INPUTS = {
    "tokens": (_tokens, 4096),
    "frames": (_frames, 64),
    "wav": (_clips("WAV", 16_000), 64),
    "flac": (_clips("FLAC", 44_100), 64),
}


def folder_of(name: str, cache: Path) -> Path:
    def write(folder: Path) -> None:
        make, rows = _INPUTS[name]
        table = pa.table({"x": make(np.random.default_rng(0))})
        with pa.ipc.new_file(first := folder / "first.arrow", table.schema) as writer:
            writer.write_table(table, rows)
        linked(first, folder, FILES - 1)

    return warm(cached(cache / "padded" / name, write))
