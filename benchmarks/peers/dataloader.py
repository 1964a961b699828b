"""PyTorch's DataLoader over an `IterableDataset` of whole batches, with a worker on each core."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from benchmarks.harness.measure import Epochs, Measurement, measure
from benchmarks.harness.pieces import list_pieces, share_of
from benchmarks.harness.workloads import CORES, Batch, Workload
from benchmarks.peers.queues import queue_length


class _Batches(IterableDataset):
    def __init__(self, workload: str, cache: Path) -> None:
        self._workload = workload
        self._pieces = list_pieces(workload, cache)

    def __iter__(self) -> Iterator[Batch]:
        worker = get_worker_info()
        return share_of(self._workload, self._pieces, worker.id, worker.num_workers)


def _as_is(batch: Batch) -> Batch:
    return batch


def run(workload: Workload, cache: Path, setting: str, seconds: float) -> Measurement:
    """Tensors travel in shared memory, and arrays through a pipe, which is faster for small batches."""

    def start() -> Iterable[Batch]:
        loader = DataLoader(
            _Batches(workload.name, cache),
            batch_size=None,
            num_workers=CORES,
            persistent_workers=True,
            prefetch_factor=queue_length(workload.batch_bytes),
            collate_fn=_as_is if setting == "arrays" else None,
        )
        if setting == "arrays":
            return loader
        return Epochs(lambda: ({name: tensor.numpy() for name, tensor in batch.items()} for batch in loader))

    return measure(start, workload, seconds)
