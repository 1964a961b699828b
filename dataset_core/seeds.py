"""Seeds, and the random state that user functions see."""

import contextlib
import hashlib
import logging
import random
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

_log = logging.getLogger("dataset_service")
_global_state = threading.RLock()
_LOCK_SECONDS = 5
_users = 1  # of the global random states: the program itself, and each borrower


def derive(*parts: object) -> int:
    """A 64-bit hash of integers, strings and bytes, the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


def scramble(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The SplitMix64 mixing function."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values ^= values >> np.uint64(shift)
        values *= np.uint64(factor)
    values ^= values >> np.uint64(31)
    return values


def _torch_generator() -> Any:
    return getattr(sys.modules.get("torch"), "default_generator", None)


def disown_globals() -> None:
    """For a process that draws nothing itself. Putting the states back is a quarter of a tiny block's cost."""
    global _users
    _users -= 1


@contextlib.contextmanager
def borrowed_globals() -> Iterator[Callable[[int], None]]:
    """Gives a function that seeds `random`, `numpy.random` and a loaded PyTorch. Their states come back afterwards."""
    global _users
    # Threads take turns, but one stuck function must not stop every pipeline in the process.
    locked = _global_state.acquire(timeout=_LOCK_SECONDS)
    if not locked:
        _log.warning("A function on another thread holds the global random state; draws may not repeat")
    torch = _torch_generator()
    saved = (random.getstate(), np.random.get_state(), torch and torch.get_state()) if _users else None
    _users += 1
    try:
        yield _seed_globals
    finally:
        _users -= 1
        if saved:
            random.setstate(saved[0])
            np.random.set_state(saved[1])
            if torch:
                torch.set_state(saved[2])
        if locked:
            _global_state.release()


def _seed_globals(seed: int) -> None:
    random.seed(seed)
    # Not the words that `random` used: both are Mersenne Twisters and would draw the same numbers.
    np.random.seed([seed >> 32, seed & 0xFFFFFFFF, 1])
    if torch := _torch_generator():
        torch.manual_seed(seed)


@contextlib.contextmanager
def seeded_globals(seed: int) -> Iterator[None]:
    with borrowed_globals() as reseed:
        reseed(seed)
        yield
