"""A wide sweep over inputs that nothing was tuned to: `python -m benchmarks.sweep [NAME...]`. It needs PyTorch and JAX.

Each case runs on one local cluster, in PyTorch's DataLoader with a worker on each core, and in a bare process on each
core that delivers nothing. `scale` compares an epoch with one over ten times the data.
"""

import argparse
import fnmatch
import multiprocessing
import os
import sys
from dataclasses import replace
from pathlib import Path

import dataset_client as dc
from benchmarks.report import figure, table
from benchmarks.sweep_cases import CASES
from benchmarks.sweep_data import folder_of
from benchmarks.sweep_scale import scale
from benchmarks.workloads import DEFAULT_CACHE

_HEADINGS = ["Case", "What", "Batch", "Service, rows/s", "DataLoader", "Ceiling", "vs DataLoader", "Of ceiling"]


def sweep(names: list[str], cache: Path, seconds: float) -> str:
    from benchmarks import sweep_contenders as contenders  # PyTorch must not count in the memory of `scale`

    multiprocessing.set_forkserver_preload([contenders.__name__])
    lines, others, slower = [], {}, []
    for name in names:
        case = CASES[name]
        folder = folder_of(case.input, cache)
        ours = contenders.service(name, folder, seconds)
        if (job := replace(case, protocol="")) not in others:
            others[job] = contenders.dataloader(name, folder, seconds), contenders.ceiling(name, folder, seconds / 2)
        peer, most = others[job]
        ratios = [f"{ours / peer:.2f}x", f"{ours / most:.0%}"]
        lines.append([name, case.what, f"{case.batch_size:,}", *map(figure, (ours, peer, most)), *ratios])
        slower += [name] * (ours < peer)
        print(*lines[-1], sep=" | ", file=sys.stderr)
    dc.shutdown()
    return f"{table(_HEADINGS, lines)}\n\nSlower than the DataLoader: {', '.join(slower) or 'none'}."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    known = [*CASES, "scale"]
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"or a pattern; default: all of {', '.join(known)}")
    parser.add_argument("--seconds", type=float, default=1.2, help="of each timing, after a third as long to warm up")
    parser.add_argument("--cache", type=Path, default=DEFAULT_CACHE, help="for about 600 MB of inputs")
    flags = parser.parse_args()
    if unknown := [pattern for pattern in flags.names if not fnmatch.filter(known, pattern)]:
        parser.error(f"no case is named {unknown[0]}; the names are {', '.join(known)}")
    chosen = [name for name in known if any(fnmatch.fnmatch(name, pattern) for pattern in flags.names or "*")]
    os.environ.pop("DATASET_SERVICE_ADDRESS", None)
    os.environ["JAX_PLATFORMS"] = "cpu"
    if cases := [name for name in chosen if name in CASES]:
        print(sweep(cases, flags.cache, flags.seconds), end="\n\n", flush=True)
    if "scale" in chosen:
        print(scale(flags.cache))


if __name__ == "__main__":
    main()
