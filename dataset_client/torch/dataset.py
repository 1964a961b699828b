"""A pipeline or a dataset as a `torch.utils.data.IterableDataset`."""

import logging
import sys
import warnings
from collections.abc import Mapping
from typing import Any, Self

import cloudpickle
import torch
import torch.utils.data

from dataset_client.dataset import DataServiceDataset
from dataset_client.feeds.feed import PREFETCH, Feed, FeedIterator, Source, check_source, open_dataset
from dataset_client.torch.moving import mover, path_to
from dataset_client.torch.ranks import program_name, rank_and_size
from dataset_client.torch.tensors import prepared, with_tensors
from dataset_client.wrappers import refuse_other_loaders
from dataset_core import checks
from dataset_core.checkpoints.changes import Policy
from dataset_core.errors import ConflictError, DataServiceError

_NO_WORKERS = (
    "The service's workers already do the work in parallel, and the position would be lost with the DataLoader's. "
    "Iterate the dataset directly, or use DataLoader(dataset, batch_size=None, num_workers=0)."
)

_log = logging.getLogger("dataset_service")


class IterableDataset(torch.utils.data.IterableDataset[dict[str, Any]]):
    """Yields this rank's batches as dicts of tensors. Iterate it once for each epoch.

    It connects on first use, so it can be made before the process group is, and pickled until then.

    Args:
        source: A pipeline, which the ranks of `torch.distributed` divide; or a dataset, which is read as it is.
        device: Where to move the tensors. The batches of one fetch move together, and share their memory there.
        pin_memory: Whether to copy the tensors to page-locked memory. A move to a CUDA device always does.
        prefetch: How many batches a thread keeps ready, or fetches if they are to be pinned or moved. By default 2 in
            that case, and else 0.
        consumer_index: With `num_consumers`, replaces the rank and the world size. Ranks with equal indexes get
            equal batches, as in tensor parallelism.
        num_consumers: The number of different shares of the rows.
        **options: With a pipeline, those of `distribute`, such as `service`.
    """

    def __init__(
        self,
        source: Source,
        *,
        device: torch.device | str | int | None = None,
        pin_memory: bool = False,
        prefetch: int | None = None,
        consumer_index: int | None = None,
        num_consumers: int | None = None,
        **options: Any,
    ) -> None:
        self._consumer = _consumer(consumer_index, num_consumers)
        check_source(source, {**options, "consumer_index": consumer_index} if self._consumer else options)
        try:
            self._device = None if device is None else torch.device(device)
        except RuntimeError as error:
            raise ValueError(f"device={device!r} is not a PyTorch device: {error}") from None
        self._source, self._pin_memory, self._options = source, pin_memory, options
        if prefetch is None:  # with nothing to copy, a thread would cost several times what it saves
            prefetch = PREFETCH if pin_memory or (self._device and self._device.type != "cpu") else 0
        self._prefetch = checks.integer("prefetch", prefetch)
        self._feed: Feed[dict[str, Any]] | None = None
        self._opened_as = (0, 1)
        self._confirming = self._closed = False

    @property
    def dataset(self) -> DataServiceDataset:
        """What it reads, for `stats()` and `element_spec`. That dataset's position runs ahead of this one's."""
        return self._open().dataset

    def __iter__(self) -> FeedIterator[dict[str, Any]]:
        refuse_other_loaders()
        return iter(self._open())

    def __len__(self) -> int:
        """The number of batches that this rank gets in a whole epoch. TypeError if it is not known."""
        return len(self._open())

    def __bool__(self) -> bool:
        return True

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that the trainer took. It is the same on all ranks."""
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if caller.startswith(("lightning.pytorch", "pytorch_lightning")) and not self._confirming:
            warnings.warn(
                "Lightning reads ahead of its training step, so a run resumed from this checkpoint may skip a batch. "
                "Add dataset_client.torch.lightning.DataPosition(dataset) to the Trainer's callbacks.",
                stacklevel=1,
            )
        return self._open().state_dict()

    def load_state_dict(self, state: Mapping[str, Any], changed: Policy = None) -> None:
        """Makes the next iterator continue from that position, which any number of ranks may have saved."""
        self._open().load_state_dict(state, changed)

    def skip(self, batches: int) -> None:
        """Passes over the batches that follow the trainer's last. Every rank calls it at the same step."""
        self._open().skip(batches)

    def set_epoch(self, epoch: int) -> None:
        """Makes the next iterator read this epoch from its start, unless a loaded state lies within it."""
        self._open().set_epoch(epoch)

    def require_confirmation(self) -> None:
        """For a training loop that itself reads ahead: from now on only `confirm` moves the position."""
        self._confirming = True
        if self._feed:
            self._feed.require_confirmation()

    def confirm(self) -> None:
        """Moves the position past the oldest batch that was taken and is not yet confirmed."""
        self._open().confirm()

    def close(self) -> None:
        """Ends its iterator, and closes the dataset unless that was passed in. `state_dict` still works."""
        self._closed = True
        if self._feed:
            self._feed.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> bytes:
        if self._feed or isinstance(self._source, DataServiceDataset):
            raise TypeError(f"an IterableDataset that has connected cannot be pickled. {_NO_WORKERS}")
        return bytes(cloudpickle.dumps(vars(self)))  # pipelines hold lambdas

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(cloudpickle.loads(state))

    def _open(self) -> Feed[dict[str, Any]]:
        if torch.utils.data.get_worker_info() is not None:
            raise DataServiceError(f"an IterableDataset cannot be read in a DataLoader's worker. {_NO_WORKERS}")
        if self._feed is None:
            self._feed = self._connect()
        # Once the process group is gone, the size is 1 again.
        index, count = self._consumer or rank_and_size()
        if count > 1 and (index, count) != self._opened_as and self._feed.dataset is not self._source:
            raise ConflictError(
                f"this is rank {index} of {count}, but the dataset was first used as rank {self._opened_as[0]} of "
                f"{self._opened_as[1]}. Call torch.distributed.init_process_group() before using it, len() included."
            )
        return self._feed

    def _connect(self) -> Feed[dict[str, Any]]:
        if self._closed:
            raise DataServiceError("the dataset was closed")
        path = path_to(self._device, self._pin_memory)
        index, count = self._opened_as = self._consumer or rank_and_size()
        dataset = open_dataset(self._source, index, count, program_name(), **self._options)
        if count > 1 and dataset.num_consumers is None:
            _log.warning(
                "%r has no num_consumers, so the %d ranks may repeat each other's rows or take different numbers of "
                "steps. Pass its pipeline to IterableDataset to divide the rows.",
                dataset,
                count,
            )
        convert = prepared if path else lambda batch: with_tensors(prepared(batch))
        move = mover(path) if path else None
        feed = Feed(dataset, convert, self._prefetch, owned=dataset is not self._source, move=move)
        if self._confirming:
            feed.require_confirmation()
        return feed


def _consumer(index: int | None, count: int | None) -> tuple[int, int] | None:
    if index is None and count is None:
        return None
    index, count = checks.integer("consumer_index", index), checks.integer("num_consumers", count, 1)
    if index >= count:
        raise ValueError(f"consumer_index must be below num_consumers={count}, got {index}")
    return index, count
