"""One measurement of one contender, in that contender's environment. `runner.run_trial` starts it."""

import importlib
import json
import os
import sys
import traceback
from dataclasses import asdict
from pathlib import Path

from benchmarks.harness.workloads import WORKLOADS


def main(module: str, workload: str, cache: str, setting: str, seconds: str, result: str) -> None:
    contender = importlib.import_module(f"benchmarks.peers.{module}")
    measurement = contender.run(WORKLOADS[workload], Path(cache), setting, float(seconds))
    Path(result).write_text(json.dumps(asdict(measurement)))


if __name__ == "__main__":
    # Some peers hang while shutting down an endless stream. The PID namespace ends their processes instead.
    try:
        main(*sys.argv[1:])
    except Exception:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
