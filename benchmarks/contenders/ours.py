"""dataset-service on its local cluster: a real dispatcher and worker.

The setting is the protocol, and then perhaps how many times over to list the files.
"""

from collections.abc import Iterable
from pathlib import Path

import dataset_client as dc
from benchmarks.measure import Measurement, measure
from benchmarks.pipelines import PIPELINES
from benchmarks.workloads import Batch, Workload


def run(workload: Workload, cache: Path, setting: str, seconds: float) -> Measurement:
    def start() -> Iterable[Batch]:
        protocol, *copies = setting.split()
        return dc.distribute(PIPELINES[workload.name](cache, *map(int, copies)), data_transfer_protocol=protocol)

    return measure(start, workload, seconds)
