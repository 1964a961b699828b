"""Random pipelines, each with a model of it: plain Python that shares no code with the engine.

The model is told one thing, which is the order that each `shuffle` gives its rows in.
"""

import functools
import io
import itertools
import wave
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import pyarrow as pa
from PIL import Image

import dataset_client as dc


@dataclass(frozen=True)
class Numbers(dc.Source):
    """Splits of consecutive ids."""

    name = "numbers"

    sizes: tuple[int, ...]
    guesses: tuple[int, ...]

    def inspect(self):
        firsts = itertools.accumulate(self.sizes, initial=0)
        splits = [
            dc.Split(guess, f"split {i}", (first, size))
            for i, (guess, first, size) in enumerate(zip(self.guesses, firsts, self.sizes, strict=False))
        ]
        return dc.Listing(pa.schema([("id", pa.int64())]), splits, repr(self))

    def read(self, split, schema, batch_rows):
        first, size = split.locator
        for start in range(0, size, 7):
            yield pa.record_batch({"id": np.arange(first + start, first + min(size, start + 7))})


class UncountedNumbers(Numbers):
    counted = False


@dataclass
class Drawn:
    pipeline: dc.Pipeline
    model: Callable[[], list[int]]  # each call is the next pass
    repeats: bool = False


def numbers(rng):
    sizes = tuple(rng.randint(1, 30) for _ in range(rng.randint(1, 5)))
    kind = rng.choice([Numbers, UncountedNumbers, None])
    guesses = sizes if kind is Numbers else tuple(rng.randint(1, 30) for _ in sizes)
    return dc.Pipeline.from_source(kind(sizes, guesses)) if kind else dc.range(sum(sizes)), sum(sizes)


def draw(rng, stages, source=numbers, *, may_repeat=True, more=()):
    """A source and this many stages, in any order. There is one `repeat` at most. `more` may be COSTLY."""
    pipeline, size = source(rng)
    drawn = Drawn(pipeline, lambda: list(range(size)))
    for _ in range(stages):
        ops = [*(op for op in ROW_OPS if op not in COSTLY), *more, "shuffle", "shuffle", "take", "skip"]
        ops += ["mix", "concat", "zip", "cache"]
        op = rng.choice(ops + ["repeat"] * (may_repeat and not drawn.repeats))
        if op in ("mix", "concat", "zip"):
            drawn = _combined(op, drawn, draw(rng, rng.randint(0, 2), source, may_repeat=False), rng)
        else:
            drawn = _extended(op, drawn, rng)
    return drawn


def _twice(row):
    return [{"id": row["id"]}, {"id": row["id"] + 500}] if row["id"] % 3 else []


def _as_sound(row):
    """A WAV file whose samples are the bytes of the id."""
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 1, 8000, 0, "NONE", ""))
        sound.writeframes(row["id"].to_bytes(4))
    return {"audio": file.getvalue()}


def _as_picture(row):
    """A mask whose pixels are the bytes of the id."""
    Image.frombytes("L", (4, 1), row["id"].to_bytes(4)).save(file := io.BytesIO(), "PNG")
    return {"image": np.zeros((1, 4, 3), np.uint8), "mask": file.getvalue()}


def _decoded(pipeline, encode, decode, digits):
    return decode(pipeline.map(encode)).map(lambda row: {"id": int.from_bytes(digits(row).astype(np.uint8).tobytes())})


def _packed_whole(pipeline):
    """Each row is a document, and one in four is too long."""
    documents = pipeline.map(lambda row: {**row, "tokens": [1] * (1 + row["id"] % 4)})
    packed = documents.pack(3, method="join", overflow="drop", keep="id")
    return packed.flat_map(lambda row: [{"id": each} for each in row["id"].tolist()])


def _ends(window):
    return {"id": window["id"][0] + 3 * window["id"][-1]}


ROW_OPS = {
    "map": (lambda p: p.map(lambda row: {"id": row["id"] + 1}), lambda rows: [x + 1 for x in rows]),
    "filter": (lambda p: p.filter(lambda row: row["id"] % 5 != 1), lambda rows: [x for x in rows if x % 5 != 1]),
    "flat_map": (lambda p: p.flat_map(_twice), lambda rows: [y for x in rows if x % 3 for y in (x, x + 500)]),
    "map_batches": (
        lambda p: p.map_batches(lambda batch: {"id": batch["id"][batch["id"] % 7 != 2] * 2}),
        lambda rows: [x * 2 for x in rows if x % 7 != 2],
    ),
    "select": (lambda p: p.select("id"), list),
    "pack": (_packed_whole, lambda rows: [x for x in rows if x % 4 != 3]),
    "decode_audio": (
        lambda p: _decoded(p, _as_sound, dc.Pipeline.decode_audio, lambda r: r["audio"] * 128 + 128),
        list,
    ),
    "decode_image": (
        lambda p: _decoded(p, _as_picture, lambda q: q.decode_image(mask="mask"), lambda r: r["mask"]),
        list,
    ),
    "shard": (lambda p: p.shard(3, 1), lambda rows: rows[1::3]),
    "enumerate": (
        lambda p: p.enumerate().map(lambda row: {"id": row["id"] + row["index"]}),
        lambda rows: [x + i for i, x in enumerate(rows)],
    ),
    "window": (
        lambda p: p.window(3, 2).map(_ends),
        lambda rows: [rows[i] + 3 * rows[i + 2] for i in range(0, len(rows) - 2, 2)],
    ),
    "window by key": (
        lambda p: p.enumerate().map(lambda row: row | {"key": row["index"] // 5}).window(3, 2, key="key").map(_ends),
        lambda rows: [rows[i] + 3 * rows[i + 2] for i in range(len(rows) - 2) if i % 5 in (0, 2)],
    ),
}

COSTLY = ("pack", "decode_audio", "decode_image")


def _extended(op, below, rng):
    pipeline, model, count = below.pipeline, below.model, rng.randint(1, 60 if op == "take" else 9)
    if op == "cache":
        return Drawn(pipeline.cache(), functools.cache(model), below.repeats)
    if op in ROW_OPS:
        stage, plain = ROW_OPS[op]
        return Drawn(stage(pipeline), lambda: plain(model()), below.repeats)
    if op == "take":
        return Drawn(pipeline.take(count), lambda: model()[:count], below.repeats)
    if op == "skip":
        return Drawn(pipeline.skip(count), lambda: model()[count:], below.repeats)
    if op == "repeat":
        return Drawn(pipeline.repeat(2), lambda: model() + model(), True)
    shuffled = pipeline.shuffle(count, window_rows=rng.choice([None, 5, 40]))
    order = (row["id"] for row in shuffled.repeat(2))

    def shuffle():
        rows = model()
        ordered = list(itertools.islice(order, len(rows)))
        assert sorted(ordered) == sorted(rows)
        return ordered

    return Drawn(shuffled, shuffle, below.repeats)


def _combined(op, first, second, rng):
    if op == "concat":
        return Drawn(dc.concat(first.pipeline, second.pipeline), lambda: first.model() + second.model(), first.repeats)
    if op == "zip":
        pairs = dc.zip({"a": first.pipeline, "b": second.pipeline}, strict=False)
        sums = pairs.map(lambda row: {"id": row["a"]["id"] + 2 * row["b"]["id"]})
        return Drawn(sums, lambda: list(map(lambda a, b: a + 2 * b, first.model(), second.model())), first.repeats)
    weights, until = rng.choice([(1, 1), (3, 1), (1, 7)]), rng.choice(["all", "first"])

    def mix():
        # Row k of an input comes at the time (k + 1/2) / weight. None stands for the first that is missing.
        timed = sorted(
            (Fraction(2 * k + 1, weight), i, row)
            for i, (rows, weight) in enumerate(zip((first.model(), second.model()), weights, strict=True))
            for k, row in enumerate([*rows, None])
        )
        rows = [row for _, _, row in timed]
        return rows[: rows.index(None)] if until == "first" else [row for row in rows if row is not None]

    return Drawn(dc.mix([first.pipeline, second.pipeline], weights, until=until), mix, first.repeats)


def steps(rows, size, consumers, remainder):
    """For each step, each consumer's batch without its fillers."""
    step = size * consumers
    count = len(rows) // step if remainder == "drop" else -(-len(rows) // step)
    return [[rows[s * step + i * size :][:size] for i in range(consumers)] for s in range(count)]


def boxes_of(number):
    return [[number, row] for row in range(number % 6)]


def with_boxes(pipeline):
    kinds = {"boxes": pa.list_(pa.list_(pa.int64(), 2))}
    return pipeline.map(lambda row: {**row, "boxes": boxes_of(row["id"])}, schema=kinds)


def padded(batch, length):
    return [(boxes_of(number) + [[-1, -1]] * length)[:length] for number in batch]
