"""A read-only snapshot of the dispatcher. Every view of the service is drawn from it."""

from dataset_core.protos import service_pb2 as pb
from dispatcher.observe.monitor import Monitor
from dispatcher.state.jobs import Job
from dispatcher.state.machine import State


def snapshot(state: State, monitor: Monitor) -> pb.Status:
    status = pb.Status(datasets=sorted(state.datasets.by_id), summary=monitor.summary, problems=monitor.problems())
    for job in state.jobs.values():
        entry = _add_job(status, job, monitor)
        readers = (reading.stats for each in job.clients.values() for reading in each.readings.values())
        entry.readers.extend(stats for stats in readers if stats.seconds)  # not those of epochs that are yet to start
    for worker in state.cluster.workers.values():
        status.workers.add(
            info=worker.info,
            stored_bytes=worker.held_bytes + worker.cached_bytes,
            running=sum(bool(slot.queue) for slot in worker.slots),
            draining=worker.draining,
            busy=monitor.busy(worker),
            longest_silence=worker.longest_silence,
        )
    return status


def of_job(state: State, monitor: Monitor, uid: str) -> pb.Status:
    """Its size does not grow with the cluster, so every trainer can ask often."""
    status = pb.Status(summary=monitor.summary)
    if job := next((job for job in state.jobs.values() if job.uid == uid), None):
        _add_job(status, job, monitor)
    return status


def _add_job(status: pb.Status, job: Job, monitor: Monitor) -> pb.JobStatus:
    entry, record = status.jobs.add(), monitor.record(job)
    entry.CopyFrom(job.totals)
    entry.clients = len(job.clients)
    entry.source = ", ".join(scan.summary for scan in job.dataset.record.description.scans)
    entry.delivered.CopyFrom(record.delivered)
    entry.diagnosis.CopyFrom(record.diagnosis)
    return entry
