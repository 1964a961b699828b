"""Measure dataset-service beside its peers, and print a markdown table. Needs Linux, with `unshare`."""

import argparse
import sys
from pathlib import Path

from benchmarks.harness.chart import as_svg
from benchmarks.harness.report import as_json, as_markdown
from benchmarks.harness.runner import Result, compare
from benchmarks.harness.workloads import DEFAULT_CACHE, WORKLOADS
from benchmarks.peers import CONTENDERS

_FORMATS = {".json": as_json, ".md": as_markdown, ".svg": as_svg}


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), help="what to run")
    add("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS), help="who runs it")
    add("--repeats", type=int, default=3, help="measurements of each contender")
    add(
        "--seconds",
        type=float,
        default=10.0,
        help="steady state timed in each; under 5 is too noisy to quote",
    )
    add(
        "--cache",
        type=Path,
        default=DEFAULT_CACHE,
        metavar="DIR",
        help="for inputs and the peers' environments",
    )
    add(
        "--output",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="a .md table, a .svg chart or a .json record; repeatable",
    )
    arguments = parser.parse_args()
    if arguments.repeats < 1 or not arguments.seconds > 0:
        parser.error("--repeats and --seconds must be positive")
    for path in arguments.output:
        if path.suffix not in _FORMATS or not path.parent.is_dir():
            parser.error(f"--output must be a .md, .svg or .json file in a folder that exists, not {path}")
    return arguments


def main() -> int:
    arguments = _parse_arguments()
    contenders = [CONTENDERS[name] for name in arguments.contenders]
    cache = arguments.cache.expanduser().resolve()
    results: list[Result] = []
    for name in arguments.workloads:
        results += compare(WORKLOADS[name], contenders, cache, arguments.repeats, arguments.seconds)
        for path in arguments.output:
            path.write_text(_FORMATS[path.suffix](results))
    print(as_markdown(results), end="")
    return 1 if any(result.error for result in results) else 0


if __name__ == "__main__":
    sys.exit(main())
