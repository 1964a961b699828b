"""A wide sweep over inputs that nothing was tuned to: `python -m benchmarks.sweep [NAME...]`. It needs PyTorch and JAX.

Each case runs on one local cluster, in each peer that can do the same job, and in a bare process on each core that
delivers nothing. `scale` compares an epoch with one over ten times the data.
"""

import argparse
import fnmatch
import multiprocessing
import os
import sys
import traceback
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import dataset_client as dc
from benchmarks.harness.report import figure, table
from benchmarks.harness.workloads import DEFAULT_CACHE
from benchmarks.sweep.cases import CASES, Case
from benchmarks.sweep.contenders import PEERS, Entry, ceiling_for, service_for
from benchmarks.sweep.data import folder_of
from benchmarks.sweep.hosts import Hosts
from benchmarks.sweep.scale import scale
from benchmarks.sweep.trial import Timing, Trial

# By heading. A contender that failed has `None`, and one that cannot do the job is left out.
Timings = dict[str, Timing | None]

_SERVICE, _CEILING = "Service, rows/s", "Ceiling"


def _attempt(hosts: Hosts, entry: Entry, trial: Trial, ours: Timing | None = None) -> Timing | None:
    try:
        timing = hosts.call(entry.environment, entry.function, trial)
        if ours and timing.form != ours.form:
            raise ValueError(f"not one job: the pipeline gives {ours.form}, and this {timing.form}")
    except Exception:
        print(f"{entry.function} failed on {trial.name}:\n{traceback.format_exc()}", file=sys.stderr)
        return None
    return timing


def _ratio(ours: Timing | None, others: Sequence[Timing | None]) -> float | None:
    best = max((each.rate for each in others if each), default=None)
    return ours.rate / best if ours and best else None


def sweep(names: list[str], peers: list[str], cache: Path, seconds: float) -> tuple[str, bool]:
    """The report, and whether every contender finished."""
    multiprocessing.set_forkserver_preload(["benchmarks.sweep.cases", "benchmarks.sweep.dataloader"])
    titles = [PEERS[peer].title for peer in peers]
    columns = [_SERVICE, *titles, _CEILING]
    headings = ["Case", "What", "Batch", *columns, "vs best peer", "Of ceiling"]
    print(*headings, sep=" | ", file=sys.stderr)
    lines, slower, complete = [], [], True
    others: dict[Case, Timings] = {}
    with Hosts(cache) as hosts:
        for name in names:
            case = CASES[name]
            trial = case.trial(name, folder_of(case.input, cache), seconds)
            ours = _attempt(hosts, service_for(case), trial)
            if (job := replace(case, protocol="")) not in others:
                entries = {PEERS[peer].title: PEERS[peer].entry for peer in peers if PEERS[peer].can_do(case)}
                entries[_CEILING] = ceiling_for(case)
                others[job] = {title: _attempt(hosts, entry, trial, ours) for title, entry in entries.items()}
            timings = {_SERVICE: ours, **others[job]}
            cells = {title: figure(timing.rate) if timing else "failed" for title, timing in timings.items()}
            lead, share = (_ratio(ours, [timings.get(title) for title in some]) for some in (titles, [_CEILING]))
            ratios = [f"{lead:.2f}x" if lead else "", f"{share:.0%}" if share else ""]
            lines.append([name, case.what, f"{case.batch_size:,}", *(cells.get(each, "") for each in columns), *ratios])
            print(*lines[-1], sep=" | ", file=sys.stderr)
            slower += [name] if lead and lead < 1 else []
            complete &= all(timings.values())
    dc.shutdown()
    return f"{table(headings, lines)}\n\nSlower than the best peer: {', '.join(slower) or 'none'}.", complete


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    known = [*CASES, "scale"]
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"or a pattern; default: all of {', '.join(known)}")
    parser.add_argument("--peers", nargs="*", choices=list(PEERS), default=list(PEERS), help="default: all")
    parser.add_argument("--seconds", type=float, default=3, help="of each timing, after a third as long to warm up")
    parser.add_argument("--cache", type=Path, default=DEFAULT_CACHE, help="for about 5 GB of inputs")
    flags = parser.parse_args()
    if unknown := [pattern for pattern in flags.names if not fnmatch.filter(known, pattern)]:
        parser.error(f"no case is named {unknown[0]}; the names are {', '.join(known)}")
    chosen = [name for name in known if any(fnmatch.fnmatch(name, pattern) for pattern in flags.names or "*")]
    os.environ.pop("DATASET_SERVICE_ADDRESS", None)
    os.environ["JAX_PLATFORMS"] = "cpu"
    complete = True
    if cases := [name for name in chosen if name in CASES]:
        report, complete = sweep(cases, flags.peers, flags.cache, flags.seconds)
        print(report, end="\n\n", flush=True)
    if "scale" in chosen:
        print(scale(flags.cache))
    if not complete:
        sys.exit("A contender failed; its error is above.")


if __name__ == "__main__":
    main()
