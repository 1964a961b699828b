"""Feeding a loop that is written with Hugging Face's Accelerate. See docs/hugging-face.md."""

import functools
import itertools
from collections.abc import Generator, Mapping
from typing import Any, Self

import torch
from accelerate import Accelerator
from accelerate.data_loader import DataLoaderStateMixin
from accelerate.utils import recursively_apply, send_to_device

from dataset_client.feeds.feed import FeedIterator, Source
from dataset_client.torch.dataset import IterableDataset
from dataset_client.torch.ranks import local_cluster
from dataset_core import checks
from dataset_core.checkpoints.changes import Policy
from dataset_core.compute.batches import VALID
from dataset_core.errors import ConflictError
from dataset_core.pipeline.building import Pipeline
from dataset_core.pipeline.hints import HUGGING_FACE


class Loader(DataLoaderStateMixin):  # type: ignore[misc]
    """Stands in for a prepared DataLoader: this rank's batches, on its device. Every rank makes one.

    `accumulate` sees the epoch's end, `gather_for_metrics` leaves out filler rows, and `save_state` and
    `load_state` keep its position. `prepare` leaves it as it is.

    Args:
        accelerator: The program's.
        source: A pipeline, which the ranks divide; or a dataset that is this rank's share already.
        resumable: Whether to register it for `save_state`. Turn it off for evaluation.
        changed: For `load_state_dict`, since `load_state` passes it nothing but the state.
        **options: With a pipeline, those of `IterableDataset`.
    """

    def __init__(
        self,
        accelerator: Accelerator,
        source: Source | IterableDataset,
        *,
        resumable: bool = True,
        changed: Policy = None,
        **options: Any,
    ) -> None:
        if not isinstance(accelerator, Accelerator):
            raise TypeError(f"expected an Accelerator first, then the pipeline, got {type(accelerator).__name__}")
        self._accelerator, self.gradient_state = accelerator, accelerator.gradient_state
        self.dataset = share_of(source, accelerator, **options)
        self._owned = self.dataset is not source
        self.dataset.require_confirmation()
        self._changed, self._skipped = changed, False
        self._valid: torch.Tensor | None = None  # of the latest batch
        accelerator.gather_for_metrics = functools.partial(_gather_real_rows, accelerator)
        if resumable:
            accelerator.register_for_checkpointing(self)

    @property
    def epoch(self) -> int:
        """The epoch of its position. An epoch's last batch moves it on."""
        return int(self.state_dict()["epoch"])

    def __iter__(self) -> Generator[dict[str, Any], None, None]:
        return self._epoch(iter(self.dataset))

    def __len__(self) -> int:
        """The number of batches that this rank gets in a whole epoch. TypeError if it is not known."""
        return len(self.dataset)

    def __bool__(self) -> bool:
        return True

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that the loop took. It is the same on all ranks."""
        return self.dataset.state_dict()

    def load_state_dict(self, state: Mapping[str, Any], changed: Policy = None) -> None:
        self.dataset.load_state_dict(state, changed or self._changed)

    def skip(self, batches: int) -> None:
        """Passes over the batches that follow the loop's last. Every rank calls it at the same step."""
        self.dataset.skip(batches)
        self._skipped = True

    def set_epoch(self, epoch: int) -> None:
        """Makes the next iterator read this epoch from its start, unless a loaded state lies within it."""
        self.dataset.set_epoch(epoch)

    def close(self) -> None:
        """Closes the dataset, unless that was passed in."""
        if self._owned:
            self.dataset.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def drop_last(self) -> bool:
        """`skip_first_batches` asks for it, to copy a DataLoader."""
        raise ConflictError(f"a Loader is no DataLoader, and load_state restores its position. {HUGGING_FACE}")

    def _epoch(self, batches: FeedIterator[dict[str, Any]]) -> Generator[dict[str, Any], None, None]:
        """Holds one batch back, since Accelerate must know of the last one before it is used."""
        self.begin()
        self.remainder = 0
        try:
            following = self._next(batches)
            while (batch := following) is not None:
                following = self._next(batches, taking=True)
                self._valid, self._skipped = batch.get(VALID), False
                yield self._deliver(batch)
                if self._skipped and following is not None:
                    following = self._next(batches)
        finally:
            batches.close()
            self.end()

    def _next(self, batches: FeedIterator[dict[str, Any]], *, taking: bool = False) -> dict[str, Any] | None:
        """Reads a batch ahead. If the loop is `taking` the one before it, the position moves past that."""
        following = next(batches, None)
        if taking:
            self.dataset.confirm()
        if following is None:
            self.dataset.set_epoch(self.dataset.dataset.iteration_counter.value)
            self.end_of_dataloader = True
        return following

    def _deliver(self, batch: dict[str, Any]) -> Any:
        return send_to_device(batch, self._accelerator.device)


def _gather_real_rows(accelerator: Accelerator, input_data: Any, use_gather_object: bool = False) -> Any:
    """Accelerate's own can cut fillers only from the end of the last step, and any batch may have some."""
    gathered = type(accelerator).gather_for_metrics(accelerator, input_data, use_gather_object)
    loader = accelerator.gradient_state.active_dataloader
    if not isinstance(loader, Loader) or loader._valid is None:
        return gathered
    valid = accelerator.gather(loader._valid.to(accelerator.device)).bool()
    if isinstance(gathered, list) and len(gathered) == len(valid) and (use_gather_object or not _is_tensors(gathered)):
        return list(itertools.compress(gathered, valid.tolist()))
    return recursively_apply(lambda rows: rows[valid] if rows.shape[:1] == valid.shape else rows, gathered)


def _is_tensors(values: Any) -> bool:
    """Whether it is a nest of nothing else, which Accelerate gathers tensor by tensor and not as objects."""
    try:
        recursively_apply(id, values, error_on_other_type=True)
    except TypeError:
        return False
    return True


def share_of(
    source: Source | IterableDataset, accelerator: Accelerator, model_ranks: int | None = None, **options: Any
) -> IterableDataset:
    """This rank's dataset. `model_ranks` neighbours hold one copy of the model, and so get the same batches."""
    if model_ranks is None:
        parallel = accelerator.parallelism_config
        model_ranks = parallel.tp_size * parallel.cp_size if parallel else 1
    if accelerator.num_processes % checks.integer("model_ranks", model_ranks, 1):
        raise ValueError(f"model_ranks must divide the {accelerator.num_processes} processes, got {model_ranks}")
    index, count = accelerator.process_index // model_ranks, accelerator.num_processes // model_ranks
    if isinstance(source, Pipeline):
        if accelerator.num_processes > 1 and options.get("service") is None:
            local_cluster()
        share = {"consumer_index": index, "num_consumers": count}
        return IterableDataset(source, **{"device": accelerator.device, **share, **options})
    if not isinstance(source, IterableDataset):
        source = IterableDataset(source, **options)
    elif options:
        raise TypeError(f"the options {list(options)} are for a pipeline. Pass them where the dataset is made.")
    read = source.dataset
    if (read.consumer_index or 0, read.num_consumers or 1) != (index, count):
        raise ConflictError(
            f"this rank is to read share {index} of {count}, but the dataset has consumer_index="
            f"{read.consumer_index} and num_consumers={read.num_consumers}. Pass its pipeline instead."
        )
    return source
