"""A read-only snapshot of the dispatcher. Every view of the service is drawn from it."""

from dataset_core.protos import service_pb2 as pb
from dispatcher.observe.monitor import Monitor
from dispatcher.state.machine import State


def snapshot(state: State, monitor: Monitor) -> pb.Status:
    past, now = monitor.past, state.now
    status = pb.Status(
        datasets=sorted(state.datasets.by_id),
        summary=monitor.summary(),
        starting_jobs=map(monitor.of_dataset, state.datasets.unsettled),
        jobs=map(monitor.of_job, state.jobs.values()),
        ended_jobs=past.jobs(now),
        workers=map(monitor.of_worker, state.cluster.workers.values()),
        left_workers=past.workers(now),
        problems=past.errors.latest(now),
        skips=past.skips.latest(now),
    )
    for entry, job in zip(status.jobs, state.jobs.values(), strict=True):
        readers = (reading.stats for each in job.clients.values() for reading in each.readings.values())
        entry.readers.extend(stats for stats in readers if stats.seconds)  # not those of epochs that are yet to start
    return status


def of_job(state: State, monitor: Monitor, uid: str) -> pb.Status:
    """Its size does not grow with the cluster, so every trainer can ask often."""
    jobs = [monitor.of_job(job) for job in state.jobs.values() if job.uid == uid]
    return pb.Status(summary=monitor.summary(), jobs=jobs)
