"""The user functions, shared by every contender that runs Python."""

import math
from typing import Any

import cv2
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks.harness.workloads import (
    CROP_AREA,
    CROP_ASPECT,
    DENSE_COLUMNS,
    HASH_BUCKETS,
    ID_COLUMNS,
    IMAGE_SHAPE,
    IMAGE_SIDE,
    SEQUENCE_LENGTH,
    Batch,
)

_READY_MADE: Batch = {}


def ready_made_images(block: Batch) -> Batch:
    """Return an image for each id, as a view of memory that this process has already filled."""
    rows = len(block["id"])
    if "image" not in _READY_MADE or len(_READY_MADE["image"]) < rows:
        image = np.random.default_rng(0).integers(0, 256, IMAGE_SHAPE, dtype=np.uint8)
        _READY_MADE["image"] = np.repeat(image[np.newaxis], rows, axis=0)
    return {"image": _READY_MADE["image"][:rows]}


def featurize(block: Batch) -> Batch:
    dense = np.stack([np.log1p(block[name]) for name in DENSE_COLUMNS if name in block], axis=1)
    sparse = np.stack([(block[name] % HASH_BUCKETS).astype(np.int32) for name in ID_COLUMNS if name in block], axis=1)
    return {"label": block["label"], "dense": dense, "sparse": sparse}


def join_and_cut(block: pa.RecordBatch | pa.Table) -> Batch:
    """Join a block's documents and cut them into whole sequences, dropping what is left over."""
    tokens = np.asarray(pc.list_flatten(block["tokens"]))
    whole = len(tokens) - len(tokens) % SEQUENCE_LENGTH
    return {"tokens": tokens[:whole].reshape(-1, SEQUENCE_LENGTH)}


def crop_box(height: int, width: int, rng: np.random.Generator) -> tuple[int, int, int, int]:
    """Draw the top, left, height and width of an Inception-style random crop."""
    for _ in range(10):
        area = height * width * rng.uniform(*CROP_AREA)
        aspect = math.exp(rng.uniform(math.log(CROP_ASPECT[0]), math.log(CROP_ASPECT[1])))
        rows, columns = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if rows <= height and columns <= width:
            return int(rng.integers(height - rows + 1)), int(rng.integers(width - columns + 1)), rows, columns
    return 0, 0, height, width


def decode_and_crop(row: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
    cv2.setNumThreads(1)
    image = cv2.imdecode(np.frombuffer(row["image"], np.uint8), cv2.IMREAD_COLOR_RGB)
    top, left, rows, columns = crop_box(image.shape[0], image.shape[1], rng)
    crop = cv2.resize(image[top : top + rows, left : left + columns], (IMAGE_SIDE, IMAGE_SIDE))
    return {"image": crop, "label": np.int32(row["label"])}
