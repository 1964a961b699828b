"""Seeds, and the random state that user functions see."""

import contextlib
import hashlib
import logging
import random
import sys
import threading
from collections.abc import Iterator

import numpy as np

_log = logging.getLogger("dataset_service")
_global_state = threading.RLock()
_LOCK_SECONDS = 5


def derive(*parts: object) -> int:
    """A 64-bit hash of integers, strings and bytes, the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


@contextlib.contextmanager
def seeded_globals(seed: int) -> Iterator[None]:
    """Seeds `random`, `numpy.random` and a loaded PyTorch, and puts their states back afterwards."""
    # Threads take turns, but one stuck function must not stop every pipeline in the process.
    locked = _global_state.acquire(timeout=_LOCK_SECONDS)
    if not locked:
        _log.warning("A function on another thread holds the global random state; draws may not repeat")
    torch = getattr(sys.modules.get("torch"), "default_generator", None)
    saved = random.getstate(), np.random.get_state(), torch and torch.get_state()
    try:
        random.seed(seed)
        # Not the words that `random` used: both are Mersenne Twisters and would draw the same numbers.
        np.random.seed([seed >> 32, seed & 0xFFFFFFFF, 1])
        if torch:
            torch.manual_seed(seed)
        yield
    finally:
        random.setstate(saved[0])
        np.random.set_state(saved[1])
        if torch:
            torch.set_state(saved[2])
        if locked:
            _global_state.release()
