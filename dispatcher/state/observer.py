"""What the state machine tells an observer of: things that leave no trace in it."""

from dispatcher.datasets import Registered
from dispatcher.scheduling.cluster import Worker
from dispatcher.state.jobs import Job


class Observer:
    """Each is called before the state forgets the subject. This one does nothing."""

    def worker_left(self, worker: Worker, why: str) -> None:
        pass

    def job_ended(self, job: Job, *, lost: bool) -> None:
        """`lost`: its last client went without saying goodbye."""

    def dataset_failed(self, dataset: Registered) -> None:
        pass
