"""What feeding PyTorch costs the trainer: `python -m benchmarks.torch_feed [--device cuda]`.

The CPU time is that of all the trainer's threads. It does nothing with a batch, and waits for the device at the end.
"""

import argparse
import os
import time
from pathlib import Path

import torch

import dataset_client as dc
from benchmarks.harness import functions
from benchmarks.harness.inputs import make_parquet
from benchmarks.harness.pipelines import tensors
from benchmarks.harness.report import figure, table
from benchmarks.harness.workloads import DEFAULT_CACHE, input_files
from dataset_client.torch import IterableDataset


def costs(pipeline: dc.Pipeline, device: str, seconds: float) -> list[str]:
    with IterableDataset(pipeline, device=device) as dataset:
        batches = iter(dataset)
        size = sum(tensor.nbytes for tensor in next(batches).values())
        for length in (seconds / 2, seconds):  # the first warms up
            count, cpu, began = 0, time.process_time(), time.perf_counter()
            while time.perf_counter() - began < length:
                next(batches)
                count += 1
            if torch.accelerator.is_available():
                torch.accelerator.synchronize()
        cpu, rate = time.process_time() - cpu, count / (time.perf_counter() - began)
    return list(map(figure, (rate, rate * size / 1e9, 1e6 * cpu / count)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=6)
    parser.add_argument("--cache", type=Path, default=DEFAULT_CACHE)
    flags = parser.parse_args()
    os.environ.pop("DATASET_SERVICE_ADDRESS", None)
    make_parquet("clicks", flags.cache)
    clicks = dc.read_parquet(input_files("clicks", flags.cache)).map_batches(functions.featurize).shuffle().repeat()
    pipelines = {"8,192 clicks": clicks.batch(8192), "64 ready-made images": tensors(flags.cache)}
    lines = [[name, *costs(pipeline, flags.device, flags.seconds)] for name, pipeline in pipelines.items()]
    dc.shutdown()
    print(table(["Batch", "Batches/s", "GB/s", "Trainer CPU for each (µs)"], lines))


if __name__ == "__main__":
    main()
