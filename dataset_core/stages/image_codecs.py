"""Decoding one image. Importing this loads the optional codecs.

Ordinary JPEGs go to libjpeg-turbo through simplejpeg, which is given only the rows down to the crop's last.
OpenCV decodes small, plain PNGs and resizes. Pillow decodes everything else.
"""

import io
import struct
from typing import Any, NamedTuple

import cv2
import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from dataset_core.stages.images import CHANNELS, Box, Frame

Pixels = NDArray[Any]

# Some of Pillow's other readers run outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM")
_COLOUR_SPACES = {"RGB": "RGB", "L": "GRAY"}
_FILTERS = {"bicubic": Image.Resampling.BICUBIC, "lanczos": Image.Resampling.LANCZOS, "area": Image.Resampling.BOX}
_FRAME_MARKERS = (0xC0, 0xC1, 0xC2)  # baseline, extended and progressive
_START_MARKER, _END_MARKER, _SCAN_MARKER = b"\xff\xd8", b"\xff\xd9", 0xDA
_SEGMENT = struct.Struct(">BBHBHHB")  # a marker, a size, and what follows them in a frame's header
_PLAIN_PIXELS = 1 << 26  # larger images go through Pillow's check for decompression bombs
_PNG_START, _PNG_HEADER, _CHUNK = b"\x89PNG", struct.Struct(">16xIIBB7x"), struct.Struct(">I4s")
_SMALL_PNG_PIXELS = 1 << 14  # beyond this, setting Pillow up costs little beside the decoding


class _Header(NamedTuple):
    height: int
    width: int
    height_at: int  # its place in the file


def decode(data: bytes | Pixels, mode: str, interpolation: str, frame: Frame, flip: bool, out: Pixels | None) -> Pixels:
    """The box that `frame(height, width)` picks from the upright image, scaled into `out` if that is given."""
    pixels = _box(data, mode, frame, None if interpolation == "nearest" else out)  # which must not average
    if out is None:
        return pixels[:, ::-1] if flip else pixels
    if pixels.shape == out.shape:
        out[...] = pixels
    elif interpolation == "bilinear":
        _resize(pixels, out)
    elif interpolation == "nearest":
        cv2.resize(pixels, out.shape[1::-1], out, interpolation=cv2.INTER_NEAREST_EXACT)
    else:  # OpenCV's would alias when they shrink
        out[...] = np.atleast_3d(np.asarray(_as_image(pixels).resize(out.shape[1::-1], _FILTERS[interpolation])))
    if flip:
        cv2.flip(out, 1, out)
    return out


def _box(data: bytes | Pixels, mode: str, frame: Frame, out: Pixels | None) -> Pixels:
    """A JPEG's may come at a smaller scale, which is still no smaller than `out`."""
    if isinstance(data, np.ndarray):
        pixels = np.atleast_3d(data)
        if pixels.shape[2] > 4:
            raise ValueError(f"its shape is {data.shape}; the channels must come last, and be 4 at most")
        pixels = _cropped(pixels, frame(*pixels.shape[:2]), 1)
        if mode == "P":
            return _indices(pixels)
        return pixels if pixels.shape[2] == CHANNELS[mode] else _upright(_as_image(pixels), mode)
    quick = None
    if mode != "P":
        quick = _plain_png(data, mode, frame) if data.startswith(_PNG_START) else _quickly(data, mode, frame, out)
    return _with_pillow(data, mode, frame, out) if quick is None else quick


def _as_image(pixels: Pixels) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _indices(pixels: Pixels) -> Pixels:
    if pixels.shape[2] != 1 or pixels.dtype.kind not in "biu":
        raise ValueError(f"it has {pixels.shape[2]} channel(s) of {pixels.dtype}, and indices need a palette or grey")
    if pixels.dtype != np.uint8 and not 0 <= pixels.min() <= pixels.max() <= 255:
        raise ValueError(f"its values run from {pixels.min()} to {pixels.max()}, and indices must fit in uint8")
    return (pixels != 0 if pixels.dtype == bool else pixels).astype(np.uint8, copy=False)


def _resize(pixels: Pixels, out: Pixels) -> None:
    """Linear interpolation is several times faster than averaging, but aliases once it skips many pixels."""
    height, width = out.shape[:2]
    less, more = sorted((pixels.shape[0] / height, pixels.shape[1] / width))
    far = less + more > 4.5 or more > 2 * max(1, less)
    if far and less < 1:  # OpenCV averages only if neither side grows
        shrunk = min(width, pixels.shape[1]), min(height, pixels.shape[0])
        pixels, far = cv2.resize(pixels, shrunk, interpolation=cv2.INTER_AREA), False
    cv2.resize(pixels, (width, height), out, interpolation=cv2.INTER_AREA if far else cv2.INTER_LINEAR)


def _plain_jpeg(data: bytes) -> _Header | None:
    """The header of a whole, upright, 8-bit colour or grey JPEG. Walking the segments passes over thumbnails."""
    if not (data.startswith(_START_MARKER) and data.endswith(_END_MARKER)):
        return None
    at, header = 2, None
    while at + 10 <= len(data):
        sign, marker, size, bits, height, width, channels = _SEGMENT.unpack_from(data, at)
        if sign != 0xFF or marker == 0xFF:
            return None
        if marker == _SCAN_MARKER:
            return header
        if marker in _FRAME_MARKERS and bits == 8 and channels in (1, 3) and 0 < height * width <= _PLAIN_PIXELS:
            header = _Header(height, width, at + 5)
        if data.startswith(b"Exif", at + 4):
            (exif := Image.Exif()).load(data[at + 4 : at + 2 + size])
            if exif.get(ExifTags.Base.Orientation, 1) != 1:
                return None
        at += 2 + size
    return None


def _shrink(box: Box, out: Pixels | None) -> int:
    """How many times smaller a JPEG may be decoded. Factors other than these are slower than none."""
    spare = 1 if out is None else min(box[2] // out.shape[0], box[3] // out.shape[1])
    return 8 if spare >= 8 else 4 if spare >= 4 else 2 if spare >= 2 else 1


def _quickly(data: bytes, mode: str, frame: Frame, out: Pixels | None) -> Pixels | None:
    """None leaves the image to Pillow, which reads rarer kinds of JPEG and has the last word on damage."""
    try:
        if not (header := _plain_jpeg(data)):
            return None
        box = frame(header.height, header.width)
        shrink = _shrink(box, out)
        # A decoder that is told of fewer rows stops there. Colour is interpolated from two more.
        rows, view, at = min(header.height, box[0] + box[2] + 2 * shrink), memoryview(data), header.height_at
        shorter = b"".join((view[:at], rows.to_bytes(2, "big"), view[at + 2 :]))
        shape = -(-rows // shrink), -(-header.width // shrink)
        pixels = simplejpeg.decode_jpeg(  # not strict, since it warns of the bytes that are left over
            shorter, _COLOUR_SPACES[mode], min_height=shape[0], min_width=shape[1], strict=False
        )
    except (ValueError, SyntaxError, struct.error):  # the last two are Pillow's, for a damaged EXIF segment
        return None
    return _cropped(pixels, box, shrink) if pixels.shape[:2] == shape else None


def _plain_png(data: bytes, mode: str, frame: Frame) -> Pixels | None:
    """A small, whole, 8-bit PNG in this mode or in grey, with nothing but pixels. None leaves it to Pillow."""
    at, last, kind = _PNG_HEADER.size, len(data) - _CHUNK.size, b""
    while at <= last:
        size, kind = _CHUNK.unpack_from(data, at)
        if kind not in (b"IDAT", b"IEND", b"pHYs"):  # others may hold transparency or an orientation
            return None
        at += size + 12  # with its size, kind and checksum
    if kind != b"IEND":
        return None
    width, height, bits, colours = _PNG_HEADER.unpack_from(data)
    if bits != 8 or colours not in ((0, 2) if mode == "RGB" else (0,)) or width * height > _SMALL_PNG_PIXELS:
        return None
    pixels = cv2.imdecode(
        np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB if mode == "RGB" else cv2.IMREAD_GRAYSCALE
    )
    return None if pixels is None else _cropped(pixels.reshape(height, width, -1), frame(height, width), 1)


def _with_pillow(data: bytes, mode: str, frame: Frame, out: Pixels | None) -> Pixels:
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
    except UnidentifiedImageError:
        raise ValueError(f"it starts with {data[:12]!r}, and is none of {', '.join(_FORMATS)}") from None
    if image.format not in ("JPEG", "MPO"):
        pixels = _upright(image, mode)
        return _cropped(pixels, frame(*pixels.shape[:2]), 1)
    width, height = image.size
    on_its_side = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    box = frame(width, height) if on_its_side else frame(height, width)
    shrink = _shrink(box, out)
    drafted = image.draft(None, (width // shrink, height // shrink))
    return _cropped(_upright(image, mode), box, round(width / drafted[1][2]) if drafted else 1)


def _upright(image: Image.Image, mode: str) -> Pixels:
    ImageOps.exif_transpose(image, in_place=True)
    if mode == "P":
        return _indices(np.atleast_3d(np.asarray(image)))
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format != "TIFF"):  # `convert` would clip these
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise ValueError("its pixels are 32-bit numbers of no known range, so it needs a `map` of your own")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.atleast_3d(np.asarray(image.convert(mode)))


def _cropped(pixels: Pixels, box: Box, shrink: int) -> Pixels:
    if box[2:] == pixels.shape[:2] and shrink == 1:
        return pixels
    top, left = box[0] + shrink // 2, box[1] + shrink // 2
    return pixels[top // shrink : (top + box[2]) // shrink, left // shrink : (left + box[3]) // shrink]
