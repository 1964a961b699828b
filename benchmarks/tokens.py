"""Shuffled sequences from flat token files: `read_tokens` beside PyTorch's DataLoader over `np.memmap`.

    python -m benchmarks.tokens

It needs PyTorch. Both give uint16 tensors of a full permutation, from the page cache. The DataLoader is tried in
each usual form, and with workers it keeps them, has one on each core and reads ahead.
"""

import argparse
import functools
import multiprocessing
import os
import statistics
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import torch
from torch.utils.data import DataLoader, Dataset

import dataset_client as dc
from benchmarks.formats.data import cached
from benchmarks.harness.measure import touch_pages
from benchmarks.harness.rates import endless, steady_rate, warm
from benchmarks.harness.report import figure, table
from benchmarks.harness.workloads import CORES, DEFAULT_CACHE
from benchmarks.peers.queues import queue_length
from dataset_client.torch import IterableDataset

TOKENS = 1 << 29


def write(folder: Path, files: int) -> None:
    for number in range(files):
        tokens = np.random.default_rng(number).integers(0, 50257, TOKENS // files, np.uint16)
        tokens.tofile(folder / f"{number:04}.bin")


class Rows(Dataset):
    """An item is a sequence, and the DataLoader stacks them."""

    def __init__(self, folder: Path, length: int) -> None:
        maps = [np.asarray(np.memmap(path, np.uint16, "r")) for path in sorted(folder.glob("*.bin"))]
        self.files = [each[: len(each) // length * length].reshape(-1, length) for each in maps]
        self.per_file = len(self.files[0])

    def __len__(self) -> int:
        return len(self.files) * self.per_file

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.from_numpy(self.files[index // self.per_file][index % self.per_file].copy())


class Batches(Rows):
    """An item is a whole batch. It stays an array, as a pipe is quicker than shared memory at this size."""

    def __getitem__(self, indices: list[int]) -> np.ndarray:
        if len(self.files) == 1:
            return self.files[0].take(indices, axis=0)
        return np.array([self.files[index // self.per_file][index % self.per_file] for index in indices])


def dataloader(whole: bool, workers: int, folder: Path, length: int, batch: int) -> Iterable[torch.Tensor]:
    ahead = {"persistent_workers": True, "prefetch_factor": queue_length(2 * length * batch)} if workers else {}
    options = {"num_workers": workers, "multiprocessing_context": "fork" if workers else None, **ahead}
    if not whole:
        loader = DataLoader(Rows(folder, length), batch, shuffle=True, drop_last=True, **options)
        return endless(lambda: loader)
    dataset = Batches(folder, length)
    sampler = torch.utils.data.BatchSampler(torch.utils.data.RandomSampler(dataset), batch, drop_last=True)
    loader = DataLoader(dataset, batch_size=None, sampler=sampler, collate_fn=np.asarray, **options)
    return map(torch.from_numpy, endless(lambda: loader))


def service(folder: Path, length: int, batch: int) -> Iterable[torch.Tensor]:
    pipeline = dc.read_tokens(folder, length).shuffle().repeat().batch(batch)
    return (torch.from_numpy(each["tokens"]) for each in dc.distribute(pipeline))


def adaptor(folder: Path, length: int, batch: int) -> Iterable[torch.Tensor]:
    return (each["tokens"] for each in IterableDataset(dc.read_tokens(folder, length).shuffle().repeat().batch(batch)))


CONTENDERS = {
    "read_tokens": service,
    "read_tokens, through IterableDataset": adaptor,
    "DataLoader, rows, workers": functools.partial(dataloader, False, CORES),
    "DataLoader, rows, no workers": functools.partial(dataloader, False, 0),
    "DataLoader, whole batches, workers": functools.partial(dataloader, True, CORES),
    "DataLoader, whole batches, no workers": functools.partial(dataloader, True, 0),
}


def _cpu_seconds() -> float:
    return sum(sum(each.cpu_times()[:2]) for each in [psutil.Process(), *psutil.Process().children(recursive=True)])


def trial(name: str, folder: Path, length: int, batch: int, seconds: float) -> tuple[float, float, float]:
    """Millions of tokens a second; and CPU nanoseconds a token, of all processes and of the trainer's."""
    torch.set_num_threads(1)
    total = 0

    def counts() -> Iterator[int]:
        nonlocal total
        for tokens in CONTENDERS[name](folder, length, batch):
            assert tokens.shape == (batch, length) and tokens.dtype == torch.uint16
            touch_pages({"tokens": tokens.numpy()})
            total += batch * length
            yield batch * length

    steady_rate(stream := counts(), seconds / 3)
    total, cpu, own = 0, _cpu_seconds(), time.process_time()
    rate = steady_rate(stream, seconds)
    figures = rate / 1e6, (_cpu_seconds() - cpu) / total * 1e9, (time.process_time() - own) / total * 1e9
    stream.close()
    dc.shutdown()
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--files", type=int, default=1, help="among which 1 GiB of tokens is divided")
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cache", type=Path, default=DEFAULT_CACHE)
    flags = parser.parse_args()
    os.environ.pop("DATASET_SERVICE_ADDRESS", None)
    folder = warm(cached(flags.cache / f"tokens-{flags.files}", functools.partial(write, files=flags.files)))
    found: dict[str, list[tuple[float, ...]]] = {name: [] for name in CONTENDERS}
    for name in list(CONTENDERS) * flags.repeats:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            found[name].append(pool.submit(trial, name, folder, flags.length, flags.batch, flags.seconds).result())
    medians = {name: list(map(statistics.median, zip(*trials, strict=True))) for name, trials in found.items()}
    ours = medians["read_tokens"][0]
    rows = [[name, *map(figure, each), f"{ours / each[0]:.2f}"] for name, each in medians.items()]
    headings = ["M tokens/s", "All CPU, ns a token", "Trainer's CPU, ns a token", "read_tokens is, times as fast"]
    print(table([f"{flags.batch} x {flags.length}, from {flags.files} file(s)", *headings], rows))


if __name__ == "__main__":
    main()
