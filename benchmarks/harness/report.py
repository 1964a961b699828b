"""Results as a markdown table or as JSON."""

import json
import math
import platform
import statistics
from collections.abc import Sequence
from dataclasses import asdict

from benchmarks.harness.environments import REQUIREMENTS
from benchmarks.harness.runner import Result
from benchmarks.harness.workloads import CORES, Workload

# The heading, the field of `Measurement`, and the factor from the field's unit to the heading's.
_COSTS = (
    ("First batch (s)", "first_batch_seconds", 1),
    ("Between epochs (ms)", "between_epochs_seconds", 1e3),
    ("Trainer CPU (s/GB)", "trainer_cpu_seconds_per_gb", 1),
    ("p99 wait (ms)", "p99_wait_seconds", 1e3),
    ("Longest wait (ms)", "longest_wait_seconds", 1e3),
    ("Peak PSS (MB)", "peak_memory_bytes", 1e-6),
)


def figure(value: float) -> str:
    """Format a number with at least three significant digits and no exponent."""
    decimals = max(0, 2 - math.floor(math.log10(value))) if value > 0 else 0
    return f"{value:,.{decimals}f}"


def table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [headings, ["---"] * len(headings), *rows])


def median(result: Result, name: str = "rate") -> float | None:
    values = [getattr(measurement, name) for measurement in result.measurements]
    return None if result.error or None in values else statistics.median(values)


def best_rate(results: Sequence[Result], workload: Workload, role: str) -> float:
    rivals = (each for each in results if each.workload == workload and each.contender.role == role)
    return max((median(each) or 0 for each in rivals), default=0)


def _row(result: Result, results: Sequence[Result]) -> list[str]:
    workload, contender = result.workload, result.contender
    tuned = len(contender.settings_for(workload.name)) > 1 and result.setting
    cells = [f"{workload.name} ({workload.unit})", contender.title + (f", {result.setting}" if tuned else "")]
    rate = median(result)
    if rate is None:
        return [*cells, "failed", *[""] * (3 + len(_COSTS))]
    rates = [measurement.rate for measurement in result.measurements]
    cells += [figure(rate), f"{figure(min(rates))} to {figure(max(rates))}"]
    for role, form in (("peer", "{:.2f}x"), ("ceiling", "{:.0%}")):
        theirs = best_rate(results, workload, role)
        cells.append(form.format(rate / theirs) if theirs and contender.role == "ours" else "")
    for _, name, factor in _COSTS:
        cost = median(result, name)
        cells.append("" if cost is None else figure(cost * factor))
    return cells


def as_markdown(results: Sequence[Result]) -> str:
    headings = ["Workload", "Contender", "Median", "Spread", "vs best peer", "Of ceiling"]
    headings += [heading for heading, _, _ in _COSTS]
    return table(headings, [_row(result, results) for result in results]) + "\n"


def as_json(results: Sequence[Result]) -> str:
    records = [
        {
            "workload": result.workload.name,
            "unit": result.workload.unit,
            "contender": result.contender.name,
            "requirements": REQUIREMENTS.get(result.contender.environment or ""),
            "setting": result.setting,
            "measurements": [asdict(measurement) for measurement in result.measurements],
            "error": result.error,
        }
        for result in results
    ]
    machine = {"cores": CORES, "architecture": platform.machine(), "python": platform.python_version()}
    return json.dumps({"machine": machine, "results": records}, indent=2) + "\n"
