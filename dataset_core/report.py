"""The status as plain values, under the names that `stats()`, `status --json` and the dashboard share."""

from typing import Any

from dataset_core.protos import service_pb2 as pb

Report = dict[str, Any]


def of_status(status: pb.Status) -> Report:
    return {
        "cluster": of_cluster(status.summary),
        "datasets": list(status.datasets),
        "jobs": [of_job(job) | _position(job) for job in status.jobs],
        "workers": [_of_worker(worker) for worker in status.workers],
        "problems": [
            {"worker": each.worker, "message": each.message, "count": each.count, "seconds_ago": each.seconds_ago}
            for each in status.problems
        ],
    }


def of_cluster(summary: pb.Summary) -> Report:
    return {
        "verdict": summary.verdict,
        "workers": summary.workers,
        "recommended_workers": summary.recommended_workers,
        "busy": summary.busy,
        "store_fill": summary.store_fill,
        **_delivery(summary.delivered, summary.rates),
    }


def of_job(job: pb.JobStatus) -> Report:
    diagnosis = job.diagnosis
    return {
        "id": job.uid[:8],
        "name": job.name,
        "source": job.source,
        "clients": job.clients,
        "bound": diagnosis.bound,
        "verdict": diagnosis.verdict,
        "slowest_stage": diagnosis.slowest_stage or None,
        "stage_shares": dict(sorted(diagnosis.stage_shares.items(), key=lambda item: -item[1])),
        "stage_seconds": dict(sorted(job.stage_seconds.items())),
        "needed_executors": diagnosis.needed_executors,
        **_delivery(job.delivered, diagnosis.rates),
        "blocks": job.blocks,
        "recomputed_blocks": job.recomputed,
        "skipped_rows": job.skipped,
    }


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
    leader = max(job.readers, key=lambda reader: (reader.epoch, reader.progress), default=None)
    return {
        "epoch": leader.epoch if leader else None,
        "progress": leader.progress if leader and leader.HasField("progress") else None,
    }


def _of_worker(worker: pb.WorkerStatus) -> Report:
    info = worker.info
    return {
        "address": info.address,
        "tags": list(info.tags),
        "executors": info.executors,
        "busy": worker.busy,
        "stored_bytes": worker.stored_bytes,
        "store_bytes": info.store_bytes,
        "draining": worker.draining,
    }
