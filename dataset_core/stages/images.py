"""`decode_image`: which part of each image to keep, and the column that the pixels go to."""

import functools
import itertools
import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dataset_core import checks
from dataset_core.arrays.casts import cast
from dataset_core.arrays.padding import axes_of
from dataset_core.arrays.to_arrow import to_arrow
from dataset_core.arrays.to_numpy import to_values
from dataset_core.arrays.types import RaggedTensorType
from dataset_core.errors import SchemaError
from dataset_core.stages.base import StageRun
from dataset_core.stages.decoding import Decode, files_in, holds_files

Box = tuple[int, int, int, int]  # top, left, height, width
Frame = Callable[[int, int], Box]  # of an image's height and width
CHANNELS = {"RGB": 3, "L": 1, "P": 1}
INTERPOLATIONS = ("bilinear", "nearest", "bicubic", "lanczos", "area")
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


def _holds_pixels(kind: pa.DataType, *, indices: bool) -> bool:
    shape, element = axes_of(kind)
    return len(shape) in (2, 3) and bool(pa.types.is_integer(element) if indices else element == pa.uint8())


def _images_in(column: pa.Array, name: str) -> Iterator[Callable[[], Any]]:
    """For each row, a function that gives its file or its pixels, or raises."""
    if holds_files(column.type):
        return files_in(column)
    shape, element = axes_of(column.type)
    if None in shape[1:] and not isinstance(column.type, RaggedTensorType):  # lists within lists
        column = cast(column, RaggedTensorType(element, len(shape)))
    return (functools.partial(_present, pixels) for pixels in to_values(column, name))


def _present(pixels: NDArray[Any] | None) -> NDArray[Any]:
    if pixels is None or not pixels.size:
        raise ValueError("it is null or empty")
    return pixels


@dataclass(frozen=True, eq=False)
class DecodeImage(Decode):
    medium, extra = "image", "images"

    framing: Framing
    flip: bool
    mode: str
    interpolation: str = "bilinear"
    masks: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        """A snapshot is known by a digest of the fields, and those of release 0.2 had neither of these."""
        for name in ("interpolation", "masks"):
            if getattr(self, name) == getattr(DecodeImage, name):
                del vars(self)[name]

    def output_schema(self, schema: pa.Schema) -> pa.Schema:
        for name in (self.source, *self.masks):
            kind = self.column(schema, name).type
            if not (holds_files(kind) or _holds_pixels(kind, indices=name in self.masks or self.mode == "P")):
                raise SchemaError(
                    f"decode_image: column {name!r} is {kind}, and must hold the bytes of image files, or uint8 arrays "
                    "of shape (height, width) or (height, width, channels)"
                )
        for name in self.masks:
            schema = schema.set(schema.get_field_index(name), pa.field(name, self._type()))
        return self.replaced(schema, self._type(CHANNELS[self.mode]))

    def apply(self, batch: pa.RecordBatch, run: StageRun) -> pa.RecordBatch | None:
        schema, size = run.schema or self.output_schema(batch.schema), self.framing.size
        draws = np.concatenate([np.random.default_rng(seed).random((len(rows), _DRAWS)) for rows, seed in run.draws()])
        batch, names = batch[: len(draws)], (self.source, *self.masks)
        outputs = [self._room(len(batch), CHANNELS[self.mode]), *(self._room(len(batch)) for _ in self.masks)]
        rows = zip(*(_images_in(batch[name], name) for name in names), strict=True)
        kept, count, flips = np.zeros(len(batch), bool), 0, (self.flip & (draws[:, 0] < 0.5)).tolist()
        ways = [(self.mode, self.interpolation), *[("P", "nearest")] * len(self.masks)]
        rooms = [output.reshape(*output.shape[:3], -1) if size else [None] * len(batch) for output in outputs]
        for row, (images, frame, flip) in enumerate(zip(rows, self.framing.boxes(draws), flips, strict=True)):
            frame = _alike(frame) if self.masks else frame
            try:
                for name, image, way, output, room in zip(names, images, ways, outputs, rooms, strict=True):
                    pixels = run.tool.decode(image(), *way, frame, flip, room[count])
                    if not size:
                        output[count] = pixels[..., 0] if name in self.masks else pixels
            except Exception as cause:
                if self.reject(batch, name, row, cause, run):
                    continue
                break
            kept[row], count = True, count + 1
        if count < len(batch):
            run.block.note_survivors(kept)
            batch = batch.filter(kept)
        if not count:
            return None
        for name, output in zip((self.target, *self.masks), outputs, strict=True):
            field = schema.field(name)
            array = cast(to_arrow(output[:count], name, field.type), field.type)
            batch = batch.set_column(schema.get_field_index(name), field, array)
        return batch

    def _type(self, *channels: int) -> pa.DataType:
        if self.framing.size is None:
            return RaggedTensorType(pa.uint8(), 2 + len(channels))
        return pa.fixed_shape_tensor(pa.uint8(), (*self.framing.size, *channels))

    def _room(self, count: int, *channels: int) -> Any:
        if self.framing.size is None:
            return [None] * count
        # Arrow's pool reuses its pages, which fresh NumPy memory would not.
        shape = (count, *self.framing.size, *channels)
        return np.frombuffer(pa.allocate_buffer(math.prod(shape)), np.uint8).reshape(shape)


def _alike(frame: Frame) -> Frame:
    """The same, but only for images of the size that it is first asked about."""
    first: list[tuple[int, int]] = []

    def checked(height: int, width: int) -> Box:
        first[:] = first or [(height, width)]
        if first[0] != (height, width):
            raise ValueError(f"its height and width are {(height, width)}, and its image's are {first[0]}")
        return frame(height, width)

    return checked
