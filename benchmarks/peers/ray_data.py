"""Ray Data on a local cluster: `read_parquet`, `map_batches` and `iter_batches`.

Ray Data has no repeat, and restarts its executor for each epoch. Listing the files many times over makes
one long epoch, so that the restart is not held against it.
"""

import itertools
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa
import ray

from benchmarks.harness.functions import ready_made_images
from benchmarks.harness.measure import Epochs, Measurement, measure
from benchmarks.harness.pieces import shuffle_and_transform
from benchmarks.harness.workloads import CORES, EPOCH_ROWS, Batch, Workload, input_files

_PASSES = 24
_BLOCKS = 2048


def start_cluster() -> None:
    # Even with usage statistics off, Ray asks cloud metadata servers where it runs, unless this file says.
    home = Path(tempfile.mkdtemp())
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    os.environ.update(HOME=str(home), TPU_VISIBLE_CHIPS="")
    ray.init(address="local", num_cpus=CORES, num_gpus=0, include_dashboard=False)
    ray.data.DataContext.get_current().enable_progress_bars = False


def _dataset(workload: Workload, cache: Path) -> ray.data.Dataset:
    if workload.name == "epochs":
        return ray.data.range(EPOCH_ROWS)
    if workload.name == "small":
        return ray.data.range(_BLOCKS * 2**16, override_num_blocks=_BLOCKS)
    if workload.name == "tensors":
        ids = ray.data.range(_BLOCKS * 512, override_num_blocks=_BLOCKS)
        return ids.map_batches(ready_made_images, batch_size=None, zero_copy_batch=True)

    def transform(table: pa.Table) -> Batch:
        return shuffle_and_transform(workload.name, table, np.random.default_rng())

    rows = ray.data.read_parquet(input_files(workload.name, cache) * _PASSES)
    return rows.map_batches(transform, batch_size=None, batch_format="pyarrow", zero_copy_batch=True)


def run(workload: Workload, cache: Path, setting: str, seconds: float) -> Measurement:
    def start() -> Iterable[Batch]:
        start_cluster()
        dataset, prefetch = _dataset(workload, cache), int(setting.split("=")[1])
        epochs = Epochs(
            lambda: dataset.iter_batches(batch_size=workload.batch_size, drop_last=True, prefetch_batches=prefetch)
        )
        return epochs if workload.name == "epochs" else itertools.chain.from_iterable(itertools.repeat(epochs))

    return measure(start, workload, seconds)
