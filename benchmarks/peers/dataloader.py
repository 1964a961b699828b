"""PyTorch's DataLoader over an `IterableDataset` of whole batches, with a worker on each core."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from benchmarks.harness.measure import Epochs, Measurement, measure
from benchmarks.harness.pieces import cut_up, list_pieces, share_of
from benchmarks.harness.workloads import CORES, Batch, Workload
from benchmarks.peers.queues import BLOCKS_AHEAD, queue_length


class _Batches(IterableDataset):
    def __init__(self, workload: str, cache: Path, whole: bool) -> None:
        self._workload, self._whole = workload, whole
        self._pieces = list_pieces(workload, cache)

    def __iter__(self) -> Iterator[Batch]:
        worker = get_worker_info()
        return share_of(self._workload, self._pieces, worker.id, worker.num_workers, whole=self._whole)


def _as_is(batch: Batch) -> Batch:
    return batch


def run(workload: Workload, cache: Path, setting: str, seconds: float) -> Measurement:
    """Tensors travel in shared memory, and arrays through a pipe, which is faster for small batches."""
    whole = setting == "blocks"

    def start() -> Iterable[Batch]:
        loader = DataLoader(
            _Batches(workload.name, cache, whole),
            batch_size=None,
            num_workers=CORES,
            persistent_workers=True,
            prefetch_factor=BLOCKS_AHEAD if whole else queue_length(workload.batch_bytes),
            collate_fn=_as_is if setting == "arrays" else None,
        )
        if setting == "arrays":
            return loader
        arrays = Epochs(lambda: ({name: tensor.numpy() for name, tensor in batch.items()} for batch in loader))
        return Epochs(lambda: cut_up(workload.name, arrays)) if whole else arrays

    return measure(start, workload, seconds)
