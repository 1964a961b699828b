"""The workloads as pipelines of ours. Each takes the cache folder, and all but `epochs` repeat for ever."""

from pathlib import Path

import dataset_client as dc
from benchmarks.harness import functions
from benchmarks.harness.workloads import CROP_AREA, CROP_ASPECT, EPOCH_ROWS, IMAGE_SIDE, WORKLOADS, input_files


def tensors(cache: Path) -> "dc.Pipeline":
    rows = dc.range(2**18).map_batches(functions.ready_made_images)
    return rows.repeat().batch(WORKLOADS["tensors"].batch_size)


def small(cache: Path) -> "dc.Pipeline":
    return dc.range(2**27).repeat().batch(WORKLOADS["small"].batch_size)


def clicks(cache: Path) -> "dc.Pipeline":
    rows = dc.read_parquet(input_files("clicks", cache)).map_batches(functions.featurize).shuffle(seed=0)
    return rows.repeat().batch(WORKLOADS["clicks"].batch_size)


def tokens(cache: Path) -> "dc.Pipeline":
    documents = dc.read_parquet(input_files("tokens", cache)).shuffle(seed=0)
    rows = documents.map_batches(functions.join_and_cut, batch_format="arrow")
    return rows.repeat().batch(WORKLOADS["tokens"].batch_size)


def images(cache: Path) -> "dc.Pipeline":
    rows = dc.read_parquet(input_files("images", cache)).shuffle(seed=0)
    rows = rows.decode_image("image", IMAGE_SIDE, crop="random", scale=CROP_AREA, ratio=CROP_ASPECT)
    return rows.repeat().batch(WORKLOADS["images"].batch_size)


def images_by_function(cache: Path) -> "dc.Pipeline":
    rows = dc.read_parquet(input_files("images", cache)).shuffle(seed=0).map(functions.decode_and_crop)
    return rows.repeat().batch(WORKLOADS["images"].batch_size)


def epochs(cache: Path) -> "dc.Pipeline":
    return dc.range(EPOCH_ROWS).batch(WORKLOADS["epochs"].batch_size)


PIPELINES = {build.__name__: build for build in (tensors, small, clicks, tokens, images, epochs)}
