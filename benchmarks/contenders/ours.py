"""dataset-service on its local cluster: a real dispatcher and worker.

The setting is the protocol, and then perhaps how many times over to read the files.
"""

import tempfile
from collections.abc import Iterable
from pathlib import Path

import dataset_client as dc
from benchmarks.measure import Measurement, measure
from benchmarks.pipelines import PIPELINES
from benchmarks.workloads import Batch, Workload, input_files, input_folder


def _multiplied(workload: Workload, cache: Path, copies: int) -> Path:
    """A cache in which each file has several names. It goes with the trial's temporary folder."""
    folder = input_folder(workload.name, larger := Path(tempfile.mkdtemp()))
    folder.mkdir(parents=True)
    for number, file in enumerate(input_files(workload.name, cache) * copies):
        (folder / f"{number:04}.parquet").symlink_to(file)
    return larger


def run(workload: Workload, cache: Path, setting: str, seconds: float) -> Measurement:
    protocol, _, copies = setting.partition(" ")
    inputs = _multiplied(workload, cache, int(copies)) if copies else cache

    def start() -> Iterable[Batch]:
        return dc.distribute(PIPELINES[workload.name](inputs), data_transfer_protocol=protocol)

    return measure(start, workload, seconds)
