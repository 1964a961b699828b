"""The ceiling: the same user code in a bare process on each core, delivering nothing. Images use our decoder."""

import ctypes
import functools
import multiprocessing
import time
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from benchmarks.harness.functions import crop_box
from benchmarks.harness.measure import Lap, Measurement, steady_lap
from benchmarks.harness.pieces import list_pieces, share_of
from benchmarks.harness.workloads import CORES, IMAGE_SHAPE, Workload
from dataset_core.stages import image_codecs


def _decode(row: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
    frame, out = functools.partial(crop_box, rng=rng), np.empty(IMAGE_SHAPE, np.uint8)
    return {"image": image_codecs.decode(row["image"], "RGB", "bilinear", frame, False, out), "label": row["label"]}


def _produce(workload: str, cache: Path, index: int, counts: "ctypes.Array[ctypes.c_int64]") -> None:
    cv2.setNumThreads(1)
    for _ in share_of(workload, list_pieces(workload, cache), index, CORES, decode=_decode):
        counts[index] += 1


def run(workload: Workload, cache: Path, setting: str, seconds: float) -> Measurement:
    counts = multiprocessing.RawArray(ctypes.c_int64, CORES)
    processes = [
        multiprocessing.Process(target=_produce, args=(workload.name, cache, index, counts), daemon=True)
        for index in range(CORES)
    ]
    for process in processes:
        process.start()

    def run_lap(length: float) -> Lap:
        before, start = sum(counts), time.perf_counter()
        time.sleep(length)
        if not all(process.is_alive() for process in processes):
            raise RuntimeError("A producer died")
        return Lap(sum(counts) - before, time.perf_counter() - start)

    return Measurement(rate=steady_lap(run_lap, seconds).batches_per_second * workload.units_per_batch)
