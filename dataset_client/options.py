"""The options of a DataServiceDataset, checked when they are passed."""

import enum
import threading
from collections.abc import Iterable
from dataclasses import dataclass

from dataset_core import checks
from dataset_core.compute.batches import BATCH_FORMATS
from dataset_core.transfer import frames

TIMEOUT_SECONDS = 600.0


class ShardingPolicy(enum.IntEnum):
    """How blocks are divided among workers. The values are those of tf.data service."""

    OFF = 0
    DYNAMIC = 1
    FILE = 2
    DATA = 3
    FILE_OR_DATA = 4
    HINT = 5


_MODES = {"parallel_epochs": ShardingPolicy.OFF, "distributed_epoch": ShardingPolicy.DYNAMIC}


@dataclass(frozen=True)
class CrossTrainerCache:
    """Under one job name, each trainer id sees the whole stream; readers with equal ids divide it."""

    trainer_id: str

    def __post_init__(self) -> None:
        checks.text("trainer_id", self.trainer_id)


class IterationCounter:
    """Numbers the epochs of the datasets that share it, from 0. `value` is the next one."""

    def __init__(self, value: int = 0) -> None:
        self._lock = threading.Lock()
        self.set(value)

    @property
    def value(self) -> int:
        return self._value

    def set(self, value: int) -> None:
        with self._lock:
            self._value = checks.integer("the epoch", value)

    def next(self) -> int:
        with self._lock:
            self._value += 1
            return self._value - 1

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return IterationCounter, (self._value,)

    def __repr__(self) -> str:
        return f"IterationCounter({self._value})"


@dataclass(frozen=True)
class Options:
    mode: ShardingPolicy
    job_name: str | None
    max_outstanding: int | None
    refresh_seconds: float | None
    transfer: str | None
    compression: str | None
    target_workers: str
    worker_tags: tuple[str, ...]
    trainer_id: str | None
    consumer_index: int | None
    num_consumers: int | None
    batch_format: str
    timeout: float

    def __post_init__(self) -> None:
        index, count = self.consumer_index, self.num_consumers
        if (index is None) != (count is None):
            raise ValueError(f"consumer_index and num_consumers go together, got {index} and {count}")
        if index is not None and count is not None:
            if checks.integer("consumer_index", index) >= checks.integer("num_consumers", count, 1):
                raise ValueError(f"consumer_index must be below num_consumers={count}, got {index}")
            if self.target_workers == "LOCAL":
                raise ValueError('coordinated consumers read the same blocks, so target_workers cannot be "LOCAL"')
            if self.trainer_id:
                raise ValueError("cross_trainer_cache_options cannot be combined with num_consumers")
        if self.job_name is None and (count or self.trainer_id):
            needs = "num_consumers" if count else "cross_trainer_cache_options"
            raise ValueError(f"{needs} needs a job_name, by which the consumers find each other")

    @property
    def lease_group(self) -> str | None:
        """Those with whom this consumer divides the stream first come first served, if any."""
        return None if self.job_name is None or self.num_consumers else self.trainer_id or ""


def parse(
    processing_mode: str | ShardingPolicy,
    job_name: str | None,
    max_outstanding_requests: int | None,
    task_refresh_interval_hint_ms: int | None,
    data_transfer_protocol: str | None,
    compression: str | None,
    target_workers: str | None,
    worker_tags: str | Iterable[str],
    cross_trainer_cache_options: CrossTrainerCache | str | None,
    consumer_index: int | None,
    num_consumers: int | None,
    batch_format: str,
    timeout: float,
) -> Options:
    if not isinstance(processing_mode, ShardingPolicy):
        processing_mode = _MODES[checks.choice("processing_mode, if not a ShardingPolicy,", processing_mode, _MODES)]
    cache = cross_trainer_cache_options
    if cache is not None and not isinstance(cache, CrossTrainerCache):
        cache = CrossTrainerCache(cache)
    target = "AUTO" if target_workers in (None, "") else checks.text("target_workers", target_workers).upper()
    refresh = _unless_automatic("task_refresh_interval_hint_ms", task_refresh_interval_hint_ms)
    return Options(
        processing_mode,
        None if job_name is None else checks.text("job_name", job_name),
        _unless_automatic("max_outstanding_requests", max_outstanding_requests),
        refresh and refresh / 1000,
        _optional("data_transfer_protocol", data_transfer_protocol, frames.PROTOCOLS),
        _optional("compression", compression, frames.COMPRESSIONS),
        checks.choice("target_workers", target, ("AUTO", "ANY", "LOCAL")),
        tuple(sorted(tag.upper() for tag in checks.names("worker_tags", worker_tags))),
        cache.trainer_id if cache else None,
        consumer_index,
        num_consumers,
        checks.choice("batch_format", batch_format, BATCH_FORMATS),
        checks.seconds("timeout", timeout),
    )


def _unless_automatic(name: str, value: int | None) -> int | None:
    return None if value is None or value == -1 else checks.integer(f"{name}, if not None or -1,", value, 1)


def _optional(name: str, value: str | None, options: tuple[str, ...]) -> str | None:
    return None if value is None else checks.choice(f"{name}, if not None,", value, options)
