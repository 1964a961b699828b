"""`decode_image`: which part of each image to keep, and the column that the pixels go to."""

import functools
import itertools
import math
import numbers
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dataset_core import checks
from dataset_core.arrays.to_arrow import to_arrow
from dataset_core.arrays.types import RaggedTensorType
from dataset_core.errors import SchemaError, ShippingError, SourceError
from dataset_core.stages.base import Stage, StageRun

Box = tuple[int, int, int, int]  # top, left, height, width
Frame = Callable[[int, int], Box]  # of an image's height and width
CHANNELS = {"RGB": 3, "L": 1}
_CROP_ATTEMPTS = 10
_DRAWS = 3 + 2 * _CROP_ATTEMPTS  # for each image: the flip, the crop's place, then an area and a ratio per attempt


@dataclass(frozen=True)
class Framing:
    """The part of an image that is scaled to `size`."""

    size: tuple[int, int] | None
    crop: str
    resize: int | None
    scale: tuple[float, float]
    ratio: tuple[float, float]

    @classmethod
    def of(cls, size: Any, crop: str, resize: int | None, scale: Any, ratio: Any) -> "Framing":
        checks.choice("crop", crop, ("center", "random", "none"))
        if size is not None:
            sides = size if isinstance(size, tuple | list) else (size, size)
            if len(sides) != 2:
                raise ValueError(f"size must be a side or (height, width), got {size!r}")
            size = tuple(checks.integer("size", side, 1) for side in sides)
        elif crop == "random" or resize is not None:
            raise ValueError('crop="random" and resize= need the output\'s size, such as size=224')
        if resize is not None:
            if crop != "center":
                raise ValueError(f'resize= is for crop="center", got crop={crop!r}; size= alone sets the output')
            resize = checks.integer("resize, which the crop must fit in,", resize, max(size))
        return cls(size, crop, resize, _interval("scale", scale, 1), _interval("ratio", ratio, math.inf))

    def boxes(self, draws: NDArray[np.float64]) -> Iterator[Frame]:
        """For each row of draws, the function that picks an image's box."""
        if self.crop == "random":
            return (functools.partial(self._random, each) for each in draws.tolist())
        return itertools.repeat(functools.cache(self._fixed), len(draws))

    def _fixed(self, height: int, width: int) -> Box:
        if self.size is None or self.crop == "none":
            return 0, 0, height, width
        rows, columns = self.size
        zoom = min(height, width) / self.resize if self.resize else min(height / rows, width / columns)
        return _centred(height, width, rows * zoom, columns * zoom)

    def _random(self, draws: Sequence[float], height: int, width: int) -> Box:
        (least, most), (narrowest, widest) = self.scale, self.ratio
        for area_draw, ratio_draw in zip(draws[3::2], draws[4::2], strict=True):
            area = height * width * (least + (most - least) * area_draw)
            ratio = narrowest * (widest / narrowest) ** ratio_draw
            rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < rows <= height and 0 < columns <= width:
                return int(draws[1] * (height - rows + 1)), int(draws[2] * (width - columns + 1)), rows, columns
        return _centred(height, width, width / narrowest, height * widest)


def _centred(height: int, width: int, rows: float, columns: float) -> Box:
    rows, columns = min(height, max(1, round(rows))), min(width, max(1, round(columns)))
    return (height - rows) // 2, (width - columns) // 2, rows, columns


def _interval(name: str, value: Any, most: float) -> tuple[float, float]:
    if not (isinstance(value, tuple | list) and len(value) == 2 and all(isinstance(v, numbers.Real) for v in value)):
        raise TypeError(f"{name} must be a pair of numbers, got {value!r}")
    if not (0 < value[0] <= value[1] <= most and math.isfinite(value[1])):
        raise ValueError(f"{name} must be (low, high) with 0 < low <= high <= {most}, got {value!r}")
    return float(value[0]), float(value[1])


def _has_paths(kind: pa.DataType) -> bool:
    return bool(pa.types.is_struct(kind) and "path" in kind.names)


def _from_path(image: pa.Scalar) -> bytes | None:
    """Hugging Face stores an image that is a local file as its path alone."""
    if not (image.is_valid and _has_paths(image.type) and (path := image["path"].as_py())):
        return None
    if not os.path.isabs(path):
        raise ValueError(
            f"it holds no bytes, only the path {path!r}, which is not an absolute one on a disk. Put the file's bytes "
            "in the column with a `map` first"
        )
    if not os.path.isfile(path):
        raise ValueError(f"it holds no bytes, only the path {path!r}, and this worker has no such file")
    with open(path, "rb") as file:
        return file.read()


@dataclass(frozen=True, eq=False)
class DecodeImage(Stage):
    source: str
    target: str
    framing: Framing
    flip: bool
    mode: str

    @property
    def structure(self) -> str:
        return "decode_image"

    @property
    def keeps_count(self) -> bool:
        return True

    @property
    def code(self) -> Callable[..., Any]:
        """Its options count as code: a job's clients must agree on them, and a resumed run may change them."""
        return self.apply

    def set_up(self) -> Callable[..., Any]:
        try:
            from dataset_core.stages.image_codecs import decode
        except ImportError as error:
            raise ShippingError(
                f"decode_image needs its codecs: install dataset-service with the extra `images` on workers ({error})"
            ) from error
        return decode

    def output_schema(self, schema: pa.Schema) -> pa.Schema:
        kind = self.column(schema, self.source).type
        inner = kind.field("bytes").type if pa.types.is_struct(kind) and "bytes" in kind.names else kind
        by_path = pa.types.is_null(inner) and _has_paths(kind)
        if not (inner in (pa.binary(), pa.large_binary()) or pa.types.is_fixed_size_binary(inner) or by_path):
            raise SchemaError(f"decode_image: column {self.source!r} is {kind}, and must hold the bytes of image files")
        if self.target != self.source and self.target in schema.names:
            raise SchemaError(f"decode_image: the column {self.target!r} exists already; pass another name as to=")
        size, channels = self.framing.size, CHANNELS[self.mode]
        pixels = pa.fixed_shape_tensor(pa.uint8(), (*size, channels)) if size else RaggedTensorType(pa.uint8(), 3)
        return schema.set(schema.get_field_index(self.source), pa.field(self.target, pixels))

    def apply(self, batch: pa.RecordBatch, run: StageRun) -> pa.RecordBatch | None:
        schema, size = run.schema or self.output_schema(batch.schema), self.framing.size
        files = column = batch[self.source]
        files = files.flatten()[files.type.get_field_index("bytes")] if pa.types.is_struct(files.type) else files
        images: Any = [None] * len(batch)
        if size:  # Arrow's pool reuses its pages, which fresh NumPy memory would not
            shape = (len(batch), *size, CHANNELS[self.mode])
            images = np.frombuffer(pa.allocate_buffer(math.prod(shape)), np.uint8).reshape(shape)
        kept, count = np.zeros(len(batch), bool), 0
        draws = np.concatenate([np.random.default_rng(seed).random((len(rows), _DRAWS)) for rows, seed in run.draws()])
        batch, files, kept = batch[: len(draws)], files[: len(draws)], kept[: len(draws)]
        flips = (self.flip & (draws[:, 0] < 0.5)).tolist()
        for row, (file, frame, flip) in enumerate(zip(files, self.framing.boxes(draws), flips, strict=True)):
            try:
                pixels = run.tool(
                    file.as_py() or _from_path(column[row]), self.mode, frame, flip, images[count] if size else None
                )
            except Exception as cause:
                if run.block.reject(self._unreadable(batch, row, cause, run), row):
                    continue
                break
            if not size:
                images[count] = pixels
            kept[row], count = True, count + 1
        if count < len(batch):
            run.block.note_survivors(kept)
            batch = batch.filter(kept)
        if not count:
            return None
        place = schema.get_field_index(self.target)
        return batch.set_column(place, schema.field(place), to_arrow(images[:count], self.target, schema.types[place]))

    def _unreadable(self, batch: pa.RecordBatch, row: int, cause: Exception, run: StageRun) -> SourceError:
        names = "".join(f" ({batch[name][row]})" for name in ("path", "__key__") if name in batch.schema.names)
        error = SourceError(
            f"decode_image cannot read {self.source!r} in {run.block.where(row)}{names}: {cause}. "
            "Remove the image, or pass over such rows with skip_errors(n)."
        )
        error.__cause__ = cause
        return error
