"""Shows the jobs and the workers, and says what holds training up."""

import argparse
import json
import sys
import time
from collections.abc import Sequence

from dataset_client.registration import connect, named_service
from dataset_core import report, settings
from dataset_core.report import Report

_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def configure(parser: settings.Parser) -> None:
    parser.setting("--json", "print JSON, one line for each snapshot", False)
    parser.setting("--watch", "print it again until interrupted", False)
    parser.setting("--interval", "seconds between snapshots with --watch", 2.0, type=settings.seconds)


def service_of(flags: argparse.Namespace) -> str | tuple[str, str]:
    """Never the local cluster: a new one would have nothing to show."""
    return named_service(flags.dispatcher) or f"127.0.0.1:{settings.PORT}"


def run(flags: argparse.Namespace) -> None:
    with connect(service_of(flags), tls=settings.tls_of(flags)) as connection:
        while True:
            found = report.of_status(connection.status())
            clear = _CLEAR_SCREEN if flags.watch and sys.stdout.isatty() else ""
            print(json.dumps(found) if flags.json else clear + render(found), flush=True)
            if not flags.watch:
                return
            time.sleep(flags.interval)


def render(found: Report) -> str:
    cluster = found["cluster"]
    lines = [
        cluster["verdict"],
        f"Workers: {len(found['workers'])}, recommended: {cluster['recommended_workers']}; "
        f"{cluster['rows_per_second']:,.0f} rows/s, {cluster['bytes_per_second'] / 1e6:,.1f} MB/s; "
        f"trainers wait {cluster['wait_share']:.0%}",
    ]
    heads = ("JOB", "CLIENTS", "EPOCH", "DONE", "ROWS", "ROWS/S", "WAIT", "RECOMPUTED", "SKIPPED")
    lines += _table(heads, [_job_cells(job) for job in found["jobs"]])
    for job in found["jobs"]:
        lines += ["", f"{_name(job)}: {job['verdict']}"]
        lines += [f"  {share:4.0%}  {stage}" for stage, share in job["stage_shares"].items()]
    heads_of_workers = ("WORKER", "EXECUTORS", "BUSY", "STORE", "STATE", "TAGS")
    lines += _table(heads_of_workers, [_worker_cells(worker) for worker in found["workers"]])
    if found["datasets"]:
        lines += ["", f"Datasets: {', '.join(found['datasets'])}"]
    lines += ["", "Latest errors:"] if found["problems"] else []
    for problem in found["problems"]:
        first_line = problem["message"].partition("\n")[0]
        lines.append(f"  {problem['seconds_ago']:.0f} s ago on {problem['worker']}: {first_line}")
    return "\n".join(map(_printable, lines))


def _name(job: Report) -> str:
    return job["name"] or f"(private {job['id']})"


def _job_cells(job: Report) -> list[str]:
    return [
        _name(job),
        str(job["clients"]),
        "-" if job["epoch"] is None else str(job["epoch"]),
        "-" if job["progress"] is None else f"{job['progress']:.0%}",
        f"{job['rows']:,}",
        f"{job['rows_per_second']:,.0f}",
        f"{job['wait_share']:.0%}",
        f"{job['recomputed_blocks']:,}",
        f"{job['skipped_rows']:,}",
    ]


def _worker_cells(worker: Report) -> list[str]:
    return [
        worker["address"],
        str(worker["executors"]),
        f"{worker['busy']:.0%}",
        f"{worker['stored_bytes'] / 1e6:,.0f} of {worker['store_bytes'] / 1e6:,.0f} MB",
        "draining" if worker["draining"] else "serving",
        ",".join(worker["tags"]),
    ]


def _table(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    cells = [[_printable(cell) for cell in row] for row in (heads, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)] if rows else []


def _printable(text: str) -> str:
    """Names and errors come from other users, and must not steer this terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
