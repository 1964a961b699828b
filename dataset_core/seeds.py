"""Seeds, and the random state that user functions see."""

import contextlib
import functools
import hashlib
import logging
import random
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.random.bit_generator import ISpawnableSeedSequence
from numpy.typing import NDArray

#: The generators that a function owns, each under a number that is the same in every process.
Owned = dict[int, Any]

_log = logging.getLogger("dataset_service")
_global_state = threading.RLock()
_LOCK_SECONDS = 5
_PYTHON: Any = vars(random)["_inst"]
_NUMPY: Any = vars(np.random.mtrand)["_rand"]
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


def is_generator(value: object) -> bool:
    kind, torch = type(value), getattr(sys.modules.get("torch"), "Generator", ())
    kinds = (np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random, torch)
    return issubclass(kind, kinds) and not issubclass(kind, random.SystemRandom)


def is_global(generator: object) -> bool:
    return any(generator is each for each in (_PYTHON, _NUMPY, _torch_generator()))


@contextlib.contextmanager
def borrowed_globals(owned: Owned | None = None, *, quick: bool = False) -> Iterator[Callable[[int], None]]:
    """Gives a function that seeds `random`, `numpy.random`, a loaded PyTorch and the `owned` generators.

    Their states come back afterwards. `quick` seeding draws other numbers than released checkpoints expect.
    """
    global _users
    # Threads take turns, but one stuck function must not stop every pipeline in the process.
    locked = _global_state.acquire(timeout=_LOCK_SECONDS)
    if not locked:
        _log.warning("A function on another thread holds the global random state; draws may not repeat")
    generators = filter(None, (_PYTHON, _NUMPY, _torch_generator(), *(owned or {}).values()))
    restorers = list(map(_restorer, generators)) if _users else []
    _users += 1
    try:
        yield functools.partial(_seed, owned, quick)
    finally:
        _users -= 1
        for restore in restorers:
            restore()
        if locked:
            _global_state.release()


def _restorer(generator: Any) -> Callable[[], None]:
    if isinstance(generator, np.random.Generator | np.random.BitGenerator):
        bits: Any = getattr(generator, "bit_generator", generator)
        return functools.partial(setattr, bits, "state", bits.state)
    if isinstance(generator, random.Random):
        return functools.partial(generator.setstate, generator.getstate())
    legacy = {"legacy": False} if isinstance(generator, np.random.RandomState) else {}
    return functools.partial(generator.set_state, generator.get_state(**legacy))


def _seed(owned: Owned | None, quick: bool, seed: int) -> None:
    random.seed(seed)
    # Not the words that the others use: all are Mersenne Twisters and would draw the same numbers.
    # NumPy takes one word, as PyTorch does, six times as fast as several.
    np.random.seed(seed >> 32 if quick else [seed >> 32, seed & 0xFFFFFFFF, 1])
    if torch := _torch_generator():
        torch.manual_seed(seed)
    if owned:
        for number, generator in owned.items():
            _seed_owned(generator, derive(seed, number))


def _seed_owned(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.RandomState):
        bits: Any = generator._bit_generator
        if isinstance(bits, np.random.MT19937):
            generator.seed([seed >> 32, seed & 0xFFFFFFFF])
        else:
            generator.set_state({**type(bits)(_Words(seed)).state, "has_gauss": 0, "gauss": 0.0})
    elif isinstance(generator, np.random.Generator | np.random.BitGenerator):
        bits = getattr(generator, "bit_generator", generator)
        bits.state = type(bits)(_Words(seed)).state
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    else:
        generator.manual_seed(seed)


class _Words(ISpawnableSeedSequence):
    """A seed sequence that costs a fifth of NumPy's."""

    def __init__(self, seed: int) -> None:
        self._seed, self._spawned = seed, 0

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> NDArray[Any]:
        size = n_words * np.dtype(dtype).itemsize
        return np.frombuffer(bytearray(hashlib.shake_128(self._seed.to_bytes(8, "little")).digest(size)), dtype)

    def spawn(self, n_children: int) -> list[Any]:
        self._spawned += n_children
        return [_Words(derive(self._seed, number)) for number in range(self._spawned - n_children, self._spawned)]


def new_generator(seed: int, *, quick: bool) -> np.random.Generator:
    words: Any = _Words(seed) if quick else seed
    return np.random.Generator(np.random.PCG64(words))


@contextlib.contextmanager
def seeded_globals(seed: int) -> Iterator[None]:
    with borrowed_globals() as reseed:
        reseed(seed)
        yield
