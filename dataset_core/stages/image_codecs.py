"""Decoding one image. Importing this loads the optional codecs.

Pillow reads every header, and decodes whatever is not an upright, whole RGB or grey JPEG. Those go to
libjpeg-turbo through simplejpeg, which is given only the rows down to the crop's last. OpenCV resizes.
"""

import io
from collections.abc import Callable
from typing import Any

import cv2
import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from dataset_core.stages.images import Box

Pixels = NDArray[Any]

# Some of Pillow's other readers run outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM")
_COLOUR_SPACES = {"RGB": "RGB", "L": "GRAY"}
_FRAME_MARKERS = (0xC0, 0xC1, 0xC2)  # baseline, extended and progressive
_END_MARKER = b"\xff\xd9"
_CONTEXT_ROWS = 16  # colour is interpolated from the rows below


def decode(data: bytes | None, mode: str, frame: Callable[[int, int], Box], flip: bool, out: Pixels | None) -> Pixels:
    """The box that `frame(height, width)` picks from the upright image, scaled into `out` if that is given."""
    if not data:
        raise ValueError("it is null or empty")
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
    except UnidentifiedImageError:
        raise ValueError(f"it starts with {data[:12]!r}, and is none of {', '.join(_FORMATS)}") from None
    if image.format in ("JPEG", "MPO"):
        pixels = _from_jpeg(data, image, mode, frame, out)
    else:
        pixels = _from_pillow(image, mode)
        pixels = _cropped(pixels, frame(*pixels.shape[:2]), 1)
    if out is None:
        return pixels[:, ::-1] if flip else pixels
    # Linear interpolation skips pixels when it shrinks by two or more.
    far = pixels.shape[0] >= 2 * out.shape[0] or pixels.shape[1] >= 2 * out.shape[1]
    cv2.resize(pixels, (out.shape[1], out.shape[0]), out, interpolation=cv2.INTER_AREA if far else cv2.INTER_LINEAR)
    if flip:
        cv2.flip(out, 1, out)
    return out


def _from_jpeg(
    data: bytes, image: Image.Image, mode: str, frame: Callable[[int, int], Box], out: Pixels | None
) -> Pixels:
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    width, height = image.size
    box = frame(width, height) if orientation in (5, 6, 7, 8) else frame(height, width)
    spare = 1 if out is None else min(box[2] // out.shape[0], box[3] // out.shape[1])
    shrink = next((each for each in (8, 4, 2) if each <= spare), 1)  # other factors are slower than none
    if orientation == 1 and image.mode in _COLOUR_SPACES and data.endswith(_END_MARKER) and (at := _height_at(data)):
        # A decoder that is told of fewer rows stops there. It warns of the bytes left over, hence not strict.
        rows = min(height, box[0] + box[2] + _CONTEXT_ROWS)
        view = memoryview(data)
        shorter = b"".join((view[:at], rows.to_bytes(2, "big"), view[at + 2 :]))
        try:
            pixels = simplejpeg.decode_jpeg(
                shorter,
                _COLOUR_SPACES[mode],
                min_height=-(-rows // shrink),
                min_width=-(-width // shrink),
                strict=False,
            )
        except ValueError:  # such as a rare chroma subsampling, which Pillow reads
            pass
        else:
            if pixels.shape[:2] == (-(-rows // shrink), -(-width // shrink)):
                return _cropped(pixels, box, shrink)
    drafted = image.draft(None, (width // shrink, height // shrink))
    return _cropped(_from_pillow(image, mode), box, round(width / drafted[1][2]) if drafted else 1)


def _height_at(data: bytes) -> int | None:
    """Where the frame's header holds the height. Walking the segments passes over those of thumbnails."""
    at = 2
    while at + 9 < len(data) and data[at] == 0xFF and data[at + 1] not in (0xDA, 0xFF):
        if data[at + 1] in _FRAME_MARKERS:
            return at + 5
        at += 2 + int.from_bytes(data[at + 2 : at + 4], "big")
    return None


def _from_pillow(image: Image.Image, mode: str) -> Pixels:
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format != "TIFF"):  # `convert` would clip these
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise ValueError("its pixels are 32-bit numbers of no known range, so it needs a `map` of your own")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.atleast_3d(np.asarray(image.convert(mode)))


def _cropped(pixels: Pixels, box: Box, shrink: int) -> Pixels:
    top, left, rows, columns = box
    top, left, bottom, right = ((edge + shrink // 2) // shrink for edge in (top, left, top + rows, left + columns))
    return pixels[top:bottom, left:right]
