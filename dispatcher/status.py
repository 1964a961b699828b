"""A read-only snapshot of the dispatcher."""

from dataset_core.protos import service_pb2 as pb
from dispatcher.state import State


def snapshot(state: State) -> pb.Status:
    status = pb.Status(datasets=sorted(state.datasets.by_id))
    for job in state.jobs.values():
        entry = status.jobs.add()
        entry.CopyFrom(job.totals)
        entry.clients = len(job.clients)
        entry.readers.extend(reading.stats for each in job.clients.values() for reading in each.readings.values())
    for worker in state.cluster.workers.values():
        status.workers.add(
            info=worker.info,
            stored_bytes=worker.held_bytes + worker.cached_bytes,
            running=sum(bool(slot.queue) for slot in worker.slots),
            draining=worker.draining,
        )
    return status
