"""The status as Prometheus metrics."""

from collections.abc import Iterator, Sequence

from prometheus_client import generate_latest
from prometheus_client.core import CollectorRegistry, CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from dataset_core.report import Report

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_PREFIX = "dataset_service_"

# By key in the report: the metric's name, where `_total` makes it a counter, and its help.
_DELIVERY = {
    "rows": ("rows_total", "Rows that trainers received."),
    "bytes": ("bytes_total", "Bytes that trainers received."),
    "wait_seconds": ("wait_seconds_total", "Time that trainers waited for a batch."),
    "wait_share": ("wait_ratio", "Share of the trainers' time spent waiting, lately."),
}
_CLUSTER = {
    "workers": ("workers", "Workers that take work."),
    "recommended_workers": ("recommended_workers", "Workers that would keep all trainers fed."),
    "busy": ("busy_ratio", "Share of the executors that were busy, lately."),
    "store_fill": ("store_fill_ratio", "Share of the workers' stores in use."),
    "failed_jobs": ("failed_jobs_total", "Jobs whose trainer got an error."),
    "lost_workers": ("lost_workers_total", "Workers that left without being stopped."),
    **_DELIVERY,
}
_JOB = {
    "clients": ("clients", "Datasets that have the job open."),
    "failed": ("failed", "1 if its trainer got an error and has had no rows since."),
    "waiting": ("waiting", "1 if no rows are arriving; the status says what it waits for."),
    "barred": ("barred_workers", "Workers that are kept from it because it failed there."),
    "progress": ("progress_ratio", "Position in the epoch, where its length is known."),
    "needed_executors": ("needed_executors", "Executors that would keep its trainers fed."),
    "blocks": ("blocks_total", "Blocks computed for the first time."),
    "recomputed_blocks": ("recomputed_blocks_total", "Blocks computed again after a loss or an eviction."),
    "skipped_rows": ("skipped_rows_total", "Bad records that were skipped."),
    **_DELIVERY,
}
_INPUT = {
    "rows": ("input_rows", "Rows that a named input of a mix has given in this epoch."),
    "passes": ("input_passes", "Passes over that input."),
}
_WORKER = {
    "executors": ("executors", "Executor processes."),
    "busy": ("busy_ratio", "Share of its executors that were busy, lately."),
    "stored_bytes": ("stored_bytes", "Size of the blocks in its store."),
    "store_bytes": ("store_bytes", "Budget of its store."),
}


class _Snapshot(Collector):
    def __init__(self, report: Report) -> None:
        self._report = report

    def collect(self) -> Iterator[Metric]:
        jobs = [
            job
            | {
                "failed": bool(job["failure"]),
                "waiting": bool(job["waiting_for"]),
                "barred": len(job["barred_workers"]),
            }
            for job in self._report["jobs"]
        ]
        # A worker that restarts on its port is listed twice until its old self times out.
        workers = {worker["address"]: worker for worker in self._report["workers"]}
        yield from _families("", _CLUSTER, [self._report["cluster"]], [])
        yield from _families("job_", _JOB, jobs, ["id", "name"])
        yield from _families("worker_", _WORKER, list(workers.values()), ["address"])
        stages = [
            {**job, "stage": stage, "seconds": seconds}
            for job in jobs
            for stage, seconds in job["stage_seconds"].items()
        ]
        table = {"seconds": ("stage_seconds_total", "Executor time spent in each stage.")}
        yield from _families("job_", table, stages, ["id", "name", "stage"])
        inputs = [{**job, "input": name, **figures} for job in jobs for name, figures in job["inputs"].items()]
        yield from _families("job_", _INPUT, inputs, ["id", "name", "input"])


def _families(
    subject: str, table: dict[str, tuple[str, str]], entries: Sequence[Report], labels: Sequence[str]
) -> Iterator[Metric]:
    for key, (name, meaning) in table.items():
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = kind(_PREFIX + subject + name, meaning, labels=labels)
        for entry in (entry for entry in entries if entry[key] is not None):
            family.add_metric([entry[label] for label in labels], entry[key])
        yield family


def render(report: Report) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Snapshot(report))
    return generate_latest(registry)
