"""The status as plain values, under the names that `stats()`, `status --json` and the dashboard share."""

from typing import Any

from dataset_core.protos import service_pb2 as pb

Report = dict[str, Any]


def of_status(status: pb.Status) -> Report:
    return {
        "cluster": of_cluster(status.summary),
        "datasets": list(status.datasets),
        "jobs": [of_job(job) | _position(job) for job in (*status.jobs, *status.starting_jobs)],
        "ended_jobs": [of_job(job) | {"end": _of_event(job.end)} for job in status.ended_jobs],
        "workers": [_of_worker(worker) for worker in status.workers],
        "left_workers": [_of_worker(worker) | {"end": _of_event(worker.end)} for worker in status.left_workers],
        "problems": [_of_problem(each) for each in status.problems],
        "skips": [_of_problem(each) for each in status.skips],
    }


def of_cluster(summary: pb.Summary) -> Report:
    return {
        "alert": summary.alert or None,
        "verdict": summary.verdict,
        "workers": summary.workers,
        "recommended_workers": summary.recommended_workers,
        "busy": summary.busy,
        "store_fill": summary.store_fill,
        "failed_jobs": summary.failed_jobs,
        "lost_workers": summary.lost_workers,
        **_delivery(summary.delivered, summary.rates),
    }


def of_job(job: pb.JobStatus) -> Report:
    diagnosis = job.diagnosis
    return {
        "id": job.uid[:8],
        "name": job.name,
        "title": title(job),
        "state": _state(job),
        "failure": _of_event(job.failure) if job.HasField("failure") else None,
        "source": job.source,
        "endless": job.settings.endless,
        "clients": job.clients,
        "bound": diagnosis.bound,
        "verdict": diagnosis.verdict,
        "waiting_for": diagnosis.waiting_for or None,
        "barred_workers": {each.worker: each.message for each in job.barred},
        "slowest_stage": diagnosis.slowest_stage or None,
        "stage_shares": dict(sorted(diagnosis.stage_shares.items(), key=lambda item: -item[1])),
        "stage_seconds": dict(sorted(job.stage_seconds.items())),
        "needed_executors": diagnosis.needed_executors,
        **_delivery(job.delivered, diagnosis.rates),
        "blocks": job.blocks,
        "recomputed_blocks": job.recomputed,
        "skipped_rows": job.skipped,
    }


def title(job: pb.JobStatus) -> str:
    return job.name or f"private job {job.uid[:8]}"


def duration(seconds: float) -> str:
    size, unit = next(each for each in ((86400, "d"), (3600, "h"), (60, "min"), (0, "s")) if seconds >= 2 * each[0])
    return f"{seconds / (size or 1):.0f} {unit}"


def _state(job: pb.JobStatus) -> str:
    if job.HasField("failure"):
        return "failed"
    if job.HasField("end"):
        return "lost" if job.end.fault else "finished"
    return "open" if job.clients else "starting"


def _of_event(event: pb.Event) -> Report:
    return {"reason": event.reason, "seconds_ago": event.seconds_ago}


def _of_problem(each: pb.Problem) -> Report:
    return {"worker": each.worker, "message": each.message, "count": each.count, "seconds_ago": each.seconds_ago}


def _delivery(delivered: pb.ReaderStats, rates: pb.Rates) -> Report:
    return {
        "rows": delivered.rows,
        "bytes": delivered.bytes,
        "wait_seconds": delivered.wait_seconds,
        "rows_per_second": rates.rows_per_second,
        "bytes_per_second": rates.bytes_per_second,
        "wait_share": rates.wait_share,
    }


def _position(job: pb.JobStatus) -> Report:
    """That of the reader that is furthest on."""
    leader = max(job.readers, key=lambda reader: (reader.epoch, reader.progress, reader.rows), default=None)
    inputs = sorted(leader.inputs.items()) if leader else []
    return {
        "epoch": leader.epoch if leader else None,
        "progress": leader.progress if leader and leader.HasField("progress") else None,
        "inputs": {name: {"rows": each.rows, "passes": int(each.passes)} for name, each in inputs},
    }


def _of_worker(worker: pb.WorkerStatus) -> Report:
    info, state = worker.info, "draining" if worker.draining else "serving"
    if worker.HasField("end"):
        state = "lost" if worker.end.fault else "left"
    return {
        "address": info.address,
        "tags": list(info.tags),
        "executors": info.executors,
        "busy": worker.busy,
        "stored_bytes": worker.stored_bytes,
        "store_bytes": info.store_bytes,
        "draining": worker.draining,
        "state": state,
    }
