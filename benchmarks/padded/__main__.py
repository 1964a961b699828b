"""Shuffled, padded batches of tokens, spectrograms and audio: `python -m benchmarks.padded [NAME...]`.

It needs PyTorch, and installs TensorFlow in the cache. The table gives rows a second.
"""

import argparse
import functools
import os
import statistics
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import dataset_client as dc
from benchmarks.harness.servers import print_table, spread
from benchmarks.harness.workloads import DEFAULT_CACHE, Batch
from benchmarks.padded import bare
from benchmarks.padded.data import folder_of
from benchmarks.sweep.hosts import Hosts
from benchmarks.sweep.trial import Timing, Trial, train


class Case(NamedTuple):
    what: str
    batch_size: int
    job: Callable[[int, bare.Piece], Iterable[Batch]]
    in_tensorflow: bool = True


CASES = {
    "tokens": Case("lists of 1 to 512 tokens", 64, bare.arrays),
    "frames": Case("100 to 1,000 frames of 80 floats", 32, bare.arrays),
    "wav": Case("1 to 10 s of WAV at 16 kHz", 32, bare.sounds),
    "flac": Case("1 to 10 s of FLAC, from 44.1 to 16 kHz", 32, bare.sounds, in_tensorflow=False),
}
OURS = "dataset-service"
PEERS = {"dataloader": "DataLoader", "tf": "tf.data service"}


def pipeline(name: str, folder: Path) -> dc.Pipeline:
    rows = dc.read_arrow(folder).shuffle().repeat()
    rows = rows.decode_audio("x", bare.SAMPLE_RATE) if CASES[name].job is bare.sounds else rows
    return rows.padded_batch(CASES[name].batch_size)


def _time(contender: str, trial: Trial, cache: Path) -> Timing:
    if contender == OURS:
        with dc.distribute(pipeline(trial.name, trial.folder)) as dataset:
            return train(iter(dataset), trial.seconds)
    with Hosts(cache) as hosts:
        if contender == "tf":
            return hosts.call("tensorflow", "benchmarks.padded.on_tensorflow:run", replace(trial, job=None))
        return hosts.call(None, "benchmarks.sweep.dataloader:run", trial)


def compare(name: str, peers: list[str], cache: Path, seconds: float, repeats: int) -> list[str]:
    """A line of the table. The contenders take turns, so that drift hits them all alike."""
    case, folder = CASES[name], folder_of(name, cache)
    job = functools.partial(case.job, case.batch_size)
    trial = Trial(name, folder, seconds, case.batch_size, job, bare.pieces(folder), None, None, False)
    timings = {each: list[Timing]() for each in (OURS, *peers) if each != "tf" or case.in_tensorflow}
    for _ in range(repeats):
        for contender, its in timings.items():
            its.append(_time(contender, trial, cache))
            if its[-1].form != timings[OURS][0].form:
                raise ValueError(f"not one job: {contender} gives {its[-1].form}, and ours {timings[OURS][0].form}")
    rates = {contender: [each.rate for each in its] for contender, its in timings.items()}
    ours, *others = map(statistics.median, rates.values())
    cells = [spread(rates[each], 0) if each in rates else "" for each in (OURS, *peers)]
    return [name, case.what, str(case.batch_size), *cells, f"{ours / max(others):.2f}x" if others else ""]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(CASES)}")
    parser.add_argument("--peers", nargs="*", choices=list(PEERS), default=list(PEERS), help="default: all")
    parser.add_argument("--seconds", type=float, default=9, help="of each timing, after a third as long to warm up")
    parser.add_argument("--repeats", type=int, default=3, help="timings of each contender")
    parser.add_argument("--cache", type=Path, default=DEFAULT_CACHE, help="for about 300 MB of inputs")
    flags = parser.parse_args()
    if unknown := set(flags.names) - CASES.keys():
        parser.error(f"no case is named {min(unknown)}; the names are {', '.join(CASES)}")
    if flags.repeats < 1 or not flags.seconds > 0:
        parser.error("--repeats and --seconds must be positive")
    os.environ.pop("DATASET_SERVICE_ADDRESS", None)
    lines = [compare(name, flags.peers, flags.cache, flags.seconds, flags.repeats) for name in flags.names or CASES]
    dc.shutdown()
    print_table(["Case", "What", "Batch", OURS, *map(PEERS.get, flags.peers), "vs better peer"], lines)


if __name__ == "__main__":
    main()
