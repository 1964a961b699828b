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
        *filter(None, [cluster["alert"]]),
        cluster["verdict"],
        f"Workers: {len(found['workers'])}, recommended: {cluster['recommended_workers']}; "
        f"{cluster['rows_per_second']:,.0f} rows/s, {cluster['bytes_per_second'] / 1e6:,.1f} MB/s; "
        f"trainers wait {cluster['wait_share']:.0%}",
    ]
    heads = ("JOB", "CLIENTS", "EPOCH", "DONE", "ROWS", "ROWS/S", "WAIT", "RECOMPUTED", "SKIPPED")
    lines += _table(heads, [_job_cells(job) for job in found["jobs"]])
    for job in found["jobs"]:
        lines += ["", *_details(job)]
    heads_of_workers = ("WORKER", "EXECUTORS", "BUSY", "STORE", "STATE", "TAGS")
    lines += _table(heads_of_workers, [_worker_cells(worker) for worker in found["workers"]])
    ended = [[job["title"], job["state"], f"{job['rows']:,}", *_ending(job)] for job in found["ended_jobs"][::-1]]
    lines += _table(("ENDED JOB", "STATE", "ROWS", "WHEN", "WHY"), ended)
    left = [[worker["address"], worker["state"], *_ending(worker)] for worker in found["left_workers"][::-1]]
    lines += _table(("FORMER WORKER", "STATE", "WHEN", "WHY"), left)
    if found["datasets"]:
        lines += ["", f"Datasets: {', '.join(found['datasets'])}"]
    for heading, problems in (("Latest errors:", found["problems"]), ("Latest skipped rows:", found["skips"])):
        lines += ["", heading] if problems else []
        lines += [f"  {_ago(each)} on {each['worker']}: {_first_line(each['message'])}" for each in problems[::-1]]
    return "\n".join(map(_printable, lines))


def _details(job: Report) -> list[str]:
    failure = job["failure"]
    state = f"failed {_ago(failure)}: {_first_line(failure['reason'])}" if failure else job["verdict"]
    return [
        f"{job['title']}: {state}",
        *([f"  waiting for {job['waiting_for']}"] if job["waiting_for"] and job["bound"] != "waiting" else []),
        *(f"  kept from worker {worker}: {_first_line(why)}" for worker, why in job["barred_workers"].items()),
        *(f"  input {name}: {each['rows']:,} rows, {each['passes']:,} passes" for name, each in job["inputs"].items()),
        *(f"  {share:4.0%}  {stage}" for stage, share in job["stage_shares"].items()),
    ]


def _ending(ended: Report) -> list[str]:
    event = ended.get("failure") or ended["end"]
    return [_ago(event), _first_line(event["reason"])]


def _ago(event: Report) -> str:
    return f"{report.duration(event['seconds_ago'])} ago"


def _first_line(text: str) -> str:
    return text.partition("\n")[0]


def _job_cells(job: Report) -> list[str]:
    unknown = "endless" if job["endless"] else "-" if job["epoch"] is None else "unknown"
    return [
        job["title"],
        str(job["clients"]),
        "-" if job["epoch"] is None else str(job["epoch"]),
        unknown if job["progress"] is None else f"{job['progress']:.0%}",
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
        worker["state"],
        ",".join(worker["tags"]),
    ]


def _table(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    cells = [[_printable(cell) for cell in row] for row in (heads, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)] if rows else []


def _printable(text: str) -> str:
    """Names and errors come from other users, and must not steer this terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
