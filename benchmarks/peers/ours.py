"""dataset-service on its local cluster: a real dispatcher and worker.

The setting is the protocol, and then perhaps how many times over to read the files.
"""

import tempfile
from collections.abc import Iterable
from pathlib import Path

import dataset_client as dc
from benchmarks.harness.measure import Measurement, measure
from benchmarks.harness.pipelines import PIPELINES, images_by_function
from benchmarks.harness.workloads import Batch, Workload, multiplied


def run(workload: Workload, cache: Path, setting: str, seconds: float) -> Measurement:
    protocol, _, copies = setting.partition(" ")
    # The links go with the trial's temporary folder.
    inputs = multiplied(workload.name, cache, int(copies), Path(tempfile.mkdtemp())) if copies else cache

    def start() -> Iterable[Batch]:
        if setting == "function":
            return dc.distribute(images_by_function(inputs))
        return dc.distribute(PIPELINES[workload.name](inputs), data_transfer_protocol=protocol)

    return measure(start, workload, seconds)
