"""What the JAX and PyTorch adaptors share: batches converted ahead of the trainer, and the trainer's position."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, Generic, Self, TypeVar

from dataset_client.dataset import DataServiceDataset
from dataset_client.feeds.columns import as_columns
from dataset_client.feeds.read_ahead import ReadAhead
from dataset_client.iterator import EpochIterator, close_with, refuse_fork
from dataset_client.registration import distribute
from dataset_core import checks
from dataset_core.checkpoints.changes import Policy
from dataset_core.compute.batches import Batch
from dataset_core.errors import CheckpointError, DataServiceError
from dataset_core.pipeline.building import Pipeline
from dataset_core.seeds import derive

T = TypeVar("T")
Source = Pipeline | DataServiceDataset
# A dataset's `bookmark`, or why it has none.
_Position = Callable[[], dict[str, Any]] | CheckpointError

PREFETCH = 2
MOST_TOGETHER = 64  # batches that move at once

_jobs = itertools.count()


def check_source(source: Source, options: Mapping[str, Any]) -> None:
    if not isinstance(source, Source):
        raise TypeError(f"expected a pipeline or a DataServiceDataset, got {type(source).__name__}")
    if options and isinstance(source, DataServiceDataset):
        raise TypeError(f"the options {list(options)} are for a pipeline. Pass them where the dataset is made.")


def open_dataset(source: Source, index: int, count: int, program: str, **options: Any) -> DataServiceDataset:
    """The dataset of consumer `index` of `count`. All ranks pass the same `program`, and other programs another."""
    if isinstance(source, DataServiceDataset):
        return source
    if count > 1 and options.get("job_name") is None:
        # Ranks that make their feeds in different orders still read the right rows, but share no work.
        options["job_name"] = f"{program}/feed-{next(_jobs)}-{derive(repr(source), count):016x}"
    if options.get("job_name") is not None and (count > 1 or options.get("cross_trainer_cache_options") is None):
        options.update(consumer_index=index, num_consumers=count)
    return distribute(source, **options)


class Feed(Generic[T]):
    """Iterate it once for each epoch. One iterator reads at a time: a new one's first `next` ends the last.

    Attributes:
        dataset: What it reads. Its own position runs ahead of the feed's.
    """

    def __init__(
        self,
        dataset: DataServiceDataset,
        convert: Callable[[dict[str, Any]], T],
        prefetch: int,
        *,
        owned: bool,
        move: Callable[[Sequence[T]], Iterator[T]] | None = None,
    ) -> None:
        """`move` is given the converted batches of one fetch. The trainer's thread iterates what it returns."""
        self.dataset, self._convert, self._owned, self._move = dataset, convert, owned, move
        self._prefetch = checks.integer("prefetch", prefetch)
        self._reader: ReadAhead[tuple[T, _Position]] | None = None
        self._skipping: object = None  # a reader that `skip` has stopped, and whose iterator is to go on
        self._position: _Position | None = None  # None while the dataset's own is right
        self._unconfirmed: deque[_Position] | None = None
        self._pid = os.getpid()

    def __iter__(self) -> "FeedIterator[T]":
        refuse_fork(self._pid)
        return FeedIterator(self._epoch())

    def __len__(self) -> int:
        return len(self.dataset)

    def __bool__(self) -> bool:
        return True

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that the trainer took. Batches that were only prefetched come again."""
        if isinstance(self._position, CheckpointError):
            raise CheckpointError(*self._position.args)
        return self._position() if self._position else self.dataset.state_dict()

    def load_state_dict(self, state: Mapping[str, Any], changed: Policy = None) -> None:
        """Makes the next iterator continue from that position, which any number of consumers may have saved."""
        self.dataset.load_state_dict(state, changed)
        self._stop("load_state_dict() was called")
        self._position = None

    def skip(self, batches: int) -> None:
        """Passes over the batches that follow the trainer's last, in the iterator under way or else in the next."""
        checks.integer("batches", batches)
        reader = self._reader or self._skipping
        self.load_state_dict(self.state_dict())
        self.dataset.skip(batches)
        self._skipping = reader

    def set_epoch(self, epoch: int) -> None:
        """Makes the next iterator read this epoch from its start, unless a loaded state lies within it."""
        self.dataset.set_epoch(epoch)
        self._stop("set_epoch() was called")
        self._position = None

    def require_confirmation(self) -> None:
        """For a training loop that itself reads ahead: from now on only `confirm` moves the position."""
        self._unconfirmed = deque()

    def confirm(self) -> None:
        """Moves the position past the oldest batch that was taken and is not yet confirmed."""
        if self._unconfirmed:
            self._position = self._unconfirmed.popleft()

    def close(self) -> None:
        """Ends its iterator, and closes the dataset unless that was passed in. `state_dict` still works."""
        self._stop("the feed was closed")
        if self._owned:
            self.dataset.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _stop(self, reason: str) -> None:
        if self._reader:
            self._reader.close(DataServiceError(f"this iterator has ended, because {reason}. Start another."))
        self._reader = self._skipping = None
        if self._unconfirmed:
            self._unconfirmed.clear()

    def _epoch(self) -> Generator[T, None, None]:
        while (yield from self._until_skip()):
            pass

    def _until_skip(self) -> Generator[T, None, bool]:
        self._stop("a later one was started")
        self._position = self._position or _position_of(self.dataset)
        with iter(self.dataset) as batches:
            # This thread starts the epoch, as another could not be interrupted while it did.
            started = itertools.chain(list(itertools.islice(batches, 1)), batches)
            reader = self._reader = ReadAhead(self._groups(started, batches), self._prefetch, batches.close)
            try:
                for batch, position in iter(reader.take, None):
                    if self._unconfirmed is None:
                        self._position = position
                    else:
                        self._unconfirmed.append(position)
                    yield batch
                    if self._skipping is reader:
                        return True
            finally:
                reader.close(StopIteration())
        if self._unconfirmed is None:
            self._position = _position_of(self.dataset)
        return False

    def _groups(self, batches: Iterator[Batch], epoch: EpochIterator) -> Iterator[Iterator[tuple[T, _Position]]]:
        group: list[tuple[T, _Position]] = []

        def finished() -> Iterator[tuple[T, _Position]]:
            converted, positions = zip(*group, strict=True)
            group.clear()
            return zip(self._move(converted) if self._move else converted, positions, strict=False)

        try:
            for batch in batches:
                group.append((self._convert(as_columns(batch)), _position_of(self.dataset)))
                if not (self._move and epoch.in_hand and len(group) < MOST_TOGETHER):
                    yield finished()
        except Exception:
            if group:  # those before the one at fault
                yield finished()
            raise


class FeedIterator(Generic[T]):
    """Its first `next` starts the epoch. Closing it, or dropping it, stops its thread and its work on the workers."""

    def __init__(self, batches: Generator[T, None, None]) -> None:
        self._batches = batches
        self._error: BaseException | None = None
        self._pid = os.getpid()
        self.close = close_with(self, batches.close)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        refuse_fork(self._pid)
        if self._error:  # or the epoch would seem to have ended
            raise self._error
        try:
            return next(self._batches)
        except BaseException as error:
            self._error = None if isinstance(error, StopIteration) else error
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _position_of(dataset: DataServiceDataset) -> _Position:
    try:
        return dataset.bookmark()
    except CheckpointError as error:
        return error.with_traceback(None)
