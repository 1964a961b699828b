"""Calling storage: again when it fails, and for many files at once."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import pyarrow as pa
import tenacity

from dataset_core.errors import SourceError
from dataset_core.waiting import FIRST_PAUSE_SECONDS

T = TypeVar("T")
Item = TypeVar("Item")

THREADS = 16  # that wait for a remote store at once
ATTEMPTS = 6  # after the first
DEADLINE_SECONDS = 15  # from the first failure; no attempt starts later


class Refused(OSError):
    """A store's answer that asking again will not change."""


class Busy(OSError):
    """A store's answer that may pass, perhaps with how long it asks to be left alone."""

    seconds = 0.0


_PERMANENT = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError, Refused)


def _is_transient(error: BaseException) -> bool:
    # Arrow gives S3's 403 no errno.
    return isinstance(error, OSError) and not isinstance(error, _PERMANENT) and "ACCESS_DENIED" not in str(error)


def _pause(state: tenacity.RetryCallState) -> float:
    asked = getattr(state.outcome and state.outcome.exception(), "seconds", 0.0)
    return float(max(FIRST_PAUSE_SECONDS * 3 ** (state.attempt_number - 1), min(asked, DEADLINE_SECONDS / 2)))


def _attempt(call: Callable[[], T]) -> T:
    try:
        return call()
    except ValueError as error:
        if str(error) != "I/O operation on closed file":  # all that pyarrow says if a GCS file's first request fails
            raise
        raise OSError("the file is closed, or the request to open it failed") from error


def retry_transient(call: Callable[[], T]) -> T:
    """Calls again, for some seconds, while storage fails in a way that may pass."""
    try:
        return _attempt(call)  # setting up the retries costs as much as reading a small file
    except OSError as error:
        if not _is_transient(error):
            raise
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(_is_transient),
        wait=_pause,
        stop=tenacity.stop_after_attempt(ATTEMPTS) | tenacity.stop_before_delay(DEADLINE_SECONDS),
        reraise=True,
    )(lambda: _attempt(call))


def insist(verb: str, name: object, call: Callable[[], T]) -> T:
    """Retries, and then fails with an error that names the place and that no caller retries."""
    try:
        return retry_transient(call)
    except (OSError, pa.ArrowException) as error:
        raise SourceError(f"cannot {verb} {name}: {error}") from error


def each(function: Callable[[Item], T], items: Sequence[Item], local: bool) -> list[T]:
    """Threads hide the latency of remote storage. On a local disk they only contend."""
    if local or len(items) < 2:
        return list(map(function, items))
    with ThreadPoolExecutor(THREADS, "dataset-service-storage") as pool:
        return list(pool.map(function, items))


def inspect_each(files: Sequence[Item], inspect: Callable[[Item], T], local: bool = False) -> list[T]:
    """Runs `inspect` on every file, naming the file if it fails."""
    return each(lambda file: insist("read", file, lambda: inspect(file)), files, local)
