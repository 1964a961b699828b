"""Finding the files that a source once had among those that it has now, from a few hundred bytes.

A sketch cannot list 100,000 files, so it holds a digest of them, which any guess must match, and the sums of the
first powers of their hashes. Those sums give the added files outright when they are few, and the old ones when those
are. For more, the guesses are that the added files are the newest, or lie together, or that the old ones do.
"""

import base64
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dataset_core.plan.catalog import Files
from dataset_core.seeds import derive

POWERS = 64
_PRIME = (1 << 32) - 5
Ints = NDArray[np.int64]
Hashes = NDArray[np.uint64]


def sketch(files: Files, chosen: Ints) -> dict[str, Any]:
    folder = _shared_folder(files, chosen)
    hashes = _hashes(files, chosen, folder)
    sums = np.array(_power_sums(hashes, min(POWERS, len(chosen))), "<u4")
    return {
        "count": len(chosen),
        "folder": f"{derive(folder):016x}",
        "digest": _digest(hashes),
        "sums": base64.b64encode(sums.tobytes()).decode(),
    }


def find(saved: dict[str, Any], files: Files, among: Ints) -> Ints | None:
    """Those of `among` that the sketch was made of. Their folder may have moved, or else gained neighbours."""
    if len(among) < saved["count"]:
        return None
    sums = np.frombuffer(base64.b64decode(saved["sums"]), "<u4").tolist()
    folders = {files.names[i].rpartition(b"/")[0] for i in among.tolist()}
    above = {folder[: at + 1] for each in folders for folder in [each + b"/"] for at in _slashes(folder)}
    same = [folder for folder in above if f"{derive(folder):016x}" == saved["folder"]]
    for folder in dict.fromkeys([*same, _shared_folder(files, among)]):
        hashes = _hashes(files, among, folder)
        for kept in _guesses(hashes, files.dates[among], saved["count"], sums):
            if _digest(hashes[kept]) == saved["digest"]:
                return among[kept]
    return None


def _guesses(hashes: Hashes, dates: Ints, count: int, sums: list[int]) -> Iterator[Ints]:
    everything, added = np.arange(len(hashes)), len(hashes) - count
    yield np.sort(np.argsort(dates, kind="stable")[:count])
    if not (added and count):
        return
    if count <= len(sums):
        yield from map(np.array, _with_sums(hashes, sums))
    elif added <= len(sums):
        rest = [(now - then) % _PRIME for now, then in zip(_power_sums(hashes, added), sums, strict=False)]
        yield from (np.delete(everything, each) for each in _with_sums(hashes, rest))
    totals = np.append(0, (hashes % _PRIME).astype(np.int64).cumsum())
    for start in np.flatnonzero((totals[count:] - totals[:-count]) % _PRIME == sums[0]):
        yield everything[start : start + count]
    for start in np.flatnonzero((totals[-1] - totals[added:] + totals[:-added]) % _PRIME == sums[0]):
        yield np.delete(everything, slice(start, start + added))


def _with_sums(hashes: Hashes, sums: Sequence[int]) -> Iterator[Sequence[int]]:
    """The sets of `len(sums)` hashes with these power sums. Newton's identities give a polynomial with those roots."""
    coefficients = [1]
    for k in range(1, len(sums) + 1):
        total = sum(coefficients[k - i] * sums[i - 1] for i in range(1, k + 1))
        coefficients.append(-total * pow(k, -1, _PRIME) % _PRIME)
    points, values = hashes % _PRIME, np.zeros(len(hashes), np.uint64)
    for coefficient in coefficients:
        values = (values * points + np.uint64(coefficient)) % _PRIME
    return itertools.combinations(np.flatnonzero(values == 0).tolist(), len(sums))


def _power_sums(hashes: Hashes, count: int) -> list[int]:
    points, powers, sums = hashes % _PRIME, np.ones(len(hashes), np.uint64), []
    for _ in range(count):
        powers = powers * points % _PRIME
        sums.append(int(powers.sum()) % _PRIME)
    return sums


def _hashes(files: Files, chosen: Ints, folder: bytes) -> Hashes:
    texts = (files.names[i].removeprefix(folder) + b"\0" + files.marks[i].encode() for i in chosen.tolist())
    return np.frombuffer(b"".join(hashlib.blake2b(text, digest_size=8).digest() for text in texts), "<u8")


def _digest(hashes: Hashes) -> str:
    return hashlib.blake2b(hashes.tobytes(), digest_size=8).hexdigest()


def _shared_folder(files: Files, chosen: Ints) -> bytes:
    names = [files.names[i] for i in chosen.tolist()]
    first, last = min(names), max(names)
    return max((first[: at + 1] for at in _slashes(first) if last.startswith(first[: at + 1])), default=b"")


def _slashes(path: bytes) -> list[int]:
    return [at for at, byte in enumerate(path) if byte == ord("/")]
