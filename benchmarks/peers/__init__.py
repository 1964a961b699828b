"""Who competes. Each contender's module has `run(workload, cache, setting, seconds)`, which gives a `Measurement`.

Every contender makes its batches in other processes than the trainer's, and may use all the cores.
"""

from dataclasses import dataclass
from typing import Literal

from benchmarks.harness.workloads import WORKLOADS


@dataclass(frozen=True)
class Contender:
    name: str
    title: str
    role: Literal["ours", "peer", "ceiling"]
    module: str
    environment: str | None = None
    workloads: tuple[str, ...] = tuple(WORKLOADS)
    settings: tuple[str, ...] = ("default",)
    """Where there are several, each gets a trial and the fastest is measured."""
    file_format: str = "parquet"

    def settings_for(self, workload: str) -> tuple[str, ...]:
        """With "blocks", a worker sends many batches as one and the trainer cuts them, as in ours."""
        return tuple(each for each in self.settings if each != "blocks" or workload in ("small", "clicks", "tokens"))


def _ours(protocol: str, workloads: tuple[str, ...]) -> Contender:
    title = f"dataset-service `{protocol}`"
    return Contender(protocol, title, "ours", "ours", workloads=workloads, settings=(protocol,))


CONTENDERS = {
    contender.name: contender
    for contender in (
        _ours("shm", tuple(WORKLOADS)),
        Contender("function", "dataset-service, the peers' function", "ours", "ours", None, ("images",), ("function",)),
        Contender("large", "dataset-service, 10x the files", "ours", "ours", None, ("images",), ("shm 10",)),
        _ours("tcp", ("tensors",)),
        _ours("grpc", ("tensors",)),
        Contender(
            "tf",
            "tf.data service",
            "peer",
            "tf_service",
            "tensorflow",
            settings=("uncompressed", "snappy"),
            file_format="tfrecord",
        ),
        Contender("ray", "Ray Data", "peer", "ray_data", "ray", settings=("prefetch=1", "prefetch=4")),
        Contender("grain", "Grain", "peer", "grain_dataset", "grain", settings=("batches", "blocks")),
        Contender("dataloader", "DataLoader", "peer", "dataloader", "torch", settings=("tensors", "arrays", "blocks")),
        Contender("ceiling", "Ceiling", "ceiling", "ceiling", workloads=("clicks", "tokens", "images")),
    )
}
