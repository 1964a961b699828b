"""Prepare the contenders of a workload, then measure them in turn."""

import json
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from benchmarks.harness.environments import python_for
from benchmarks.harness.inputs import make_parquet
from benchmarks.harness.isolation import CommandFailed, run_isolated
from benchmarks.harness.measure import Measurement
from benchmarks.harness.workloads import Workload, input_files, input_folder
from benchmarks.peers import Contender

_TUNING_SECONDS = 3.0
_START_UP_ALLOWANCE_SECONDS = 180.0
_CONVERSION_TIMEOUT_SECONDS = 1800.0


@dataclass
class Result:
    workload: Workload
    contender: Contender
    setting: str | None = None
    measurements: list[Measurement] = field(default_factory=list)
    error: str | None = None


def prepare(workload: Workload, contender: Contender, cache: Path) -> None:
    """Install a contender and write its input, unless the cache holds them."""
    python = python_for(contender.environment, cache)
    make_parquet(workload.name, cache)
    if contender.file_format == "tfrecord" and input_files(workload.name, cache):
        folder = input_folder(workload.name, cache, "tfrecord")
        if not folder.exists():
            print(f"Writing {folder}", file=sys.stderr)
            run_isolated(
                [python, "-m", "benchmarks.harness.tfrecords", workload.name, cache], _CONVERSION_TIMEOUT_SECONDS
            )


def run_trial(workload: Workload, contender: Contender, cache: Path, setting: str, seconds: float) -> Measurement:
    """Measure a prepared contender once, in new processes."""
    for path in input_files(workload.name, cache, contender.file_format):
        Path(path).read_bytes()  # Nobody should be the one who pays for a cold page cache.
    python = python_for(contender.environment, cache)
    with tempfile.NamedTemporaryFile("r") as result:
        arguments = [contender.module, workload.name, str(cache), setting, str(seconds), result.name]
        peak = run_isolated(
            [python, "-m", "benchmarks.harness.trial", *arguments], seconds + _START_UP_ALLOWANCE_SECONDS
        )
        measurement = replace(Measurement(**json.load(result)), peak_memory_bytes=peak)
    print(
        f"{workload.name}, {contender.name} ({setting}): {measurement.rate:,.2f} {workload.unit}",
        file=sys.stderr,
    )
    return measurement


def _best_setting(workload: Workload, contender: Contender, cache: Path) -> str:
    if len(settings := contender.settings_for(workload.name)) == 1:
        return settings[0]

    def rate(setting: str) -> float:
        return run_trial(workload, contender, cache, setting, _TUNING_SECONDS).rate

    return max(settings, key=rate)


def compare(
    workload: Workload, contenders: Sequence[Contender], cache: Path, repeats: int, seconds: float
) -> list[Result]:
    """Measure the contenders that run a workload, interleaved, so that drift hits them all alike."""
    results = [Result(workload, contender) for contender in contenders if workload.name in contender.workloads]
    for result in results:
        prepare(workload, result.contender, cache)
    for _ in range(repeats):
        for result in results:
            if result.error:
                continue
            try:
                result.setting = result.setting or _best_setting(workload, result.contender, cache)
                result.measurements.append(run_trial(workload, result.contender, cache, result.setting, seconds))
            except CommandFailed as error:
                result.error = str(error)
                print(error, file=sys.stderr)
    return results
