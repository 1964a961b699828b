"""Registered datasets. Their plans are opaque bytes here."""

from collections.abc import Callable
from dataclasses import dataclass, field

from dataset_core.errors import ConflictError, NotFoundError, to_failure
from dataset_core.protos import service_pb2 as pb
from dispatcher.identity import differences, is_twin
from dispatcher.outbox import Outbox
from dispatcher.scheduling import placement
from dispatcher.scheduling.cluster import Attempt, Worker
from dispatcher.scheduling.tasks import DESCRIBING, Task, Tenant

#: How long a dataset with no id outlives its last use. Its client registers it again if need be.
UNUSED_SECONDS = 10.0


@dataclass(eq=False)
class Registered(Task):
    """As a task, it is described."""

    record: pb.Dataset  # without its plan, as any part of a message keeps all of it in memory
    plan: bytes
    used: float
    attempts: list[Attempt] = field(default_factory=list)
    durable: bool = False
    had_job: bool = False
    _tenant: Tenant = field(default_factory=Tenant)

    def whole(self) -> pb.Dataset:
        whole = pb.Dataset(plan=self.plan)
        whole.MergeFrom(self.record)
        return whole

    @property
    def tenant(self) -> Tenant:
        return self._tenant

    @property
    def level(self) -> int:
        return DESCRIBING

    @property
    def eligible(self) -> Callable[[Worker], bool]:
        return placement.describers(self.record.opening)

    @property
    def missing(self) -> bool:
        return not (self.attempts or self.settled)

    @property
    def label(self) -> str:
        return "the sample rows"

    @property
    def describing(self) -> bool:
        return bool(self.attempts)

    def give_up(self, attempt: Attempt) -> None:
        self.attempts.remove(attempt)

    def tenant_for_job(self) -> Tenant:
        """Its first job starts from what describing has shown of the workers."""
        tenant, self._tenant, self.had_job = self._tenant, Tenant(), True
        return tenant

    @property
    def settled(self) -> bool:
        return bool(self.record.description.outline) or self.record.HasField("failure")

    @property
    def migrating(self) -> bool:
        """Whether it still has the description that a release before 0.3 stored."""
        return self.record.HasField("description") and not self.record.description.outline


class Datasets:
    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self.by_uid: dict[str, Registered] = {}
        self.by_id: dict[str, Registered] = {}
        self.unsettled: dict[Registered, None] = {}

    def register(self, record: pb.Dataset, now: float) -> None:
        if record.uid in self.by_uid:
            return
        fields = {each.name: value for each, value in record.ListFields()}
        plan = fields.pop("plan", b"")
        dataset = Registered(pb.Dataset(**fields), plan, now)
        self._check_id(dataset)
        self.by_uid[record.uid] = dataset
        if not dataset.settled:
            self.unsettled[dataset] = None
        if record.id and self.by_id.setdefault(record.id, dataset) is dataset:
            self.store(dataset)

    def twin(self, record: pb.Dataset) -> Registered | None:
        """The same pipeline, as another consumer has registered it for a job that is yet to open."""
        name = record.opening.job_name
        waiting = (each for each in self.by_uid.values() if name and each.record.opening.job_name == name)
        return next(
            (e for e in waiting if not (e.had_job or e.record.HasField("failure")) and is_twin(e.record, record)), None
        )

    def restore(self, record: pb.Dataset) -> None:
        self.register(record, 0)
        self.by_uid[record.uid].durable = True

    def find(self, query: pb.DatasetQuery) -> Registered:
        dataset = self.by_uid.get(query.uid) if query.uid else self.by_id.get(query.id)
        if dataset is None:
            raise NotFoundError(
                f"the dispatcher has no dataset {query.id or query.uid!r}; it has {sorted(self.by_id)[:20]}. "
                "Register it first. Datasets outlive a restart only with --work-dir."
            )
        if dataset.migrating and dataset.settled:  # it failed, and the files or a module may be there by now
            dataset.record.ClearField("failure")
            dataset.forget_troubles()
            self.unsettled[dataset] = None
        return dataset

    def delete(self, query: pb.DatasetQuery) -> None:
        """Frees the id. Jobs that are reading the dataset carry on."""
        self._drop_id(self.find(query))

    def settle(self, dataset: Registered, result: pb.Description | pb.Failure, now: float) -> None:
        self.unsettled.pop(dataset, None)
        dataset.used, dataset.attempts = now, []
        if isinstance(result, pb.Description):
            dataset.record.description.CopyFrom(result)
            try:
                self._check_id(dataset)
            except ConflictError as error:
                result = to_failure(error)
        if isinstance(result, pb.Failure):
            dataset.record.failure.CopyFrom(result)
            if not dataset.migrating:
                self._drop_id(dataset)
        elif dataset.durable:
            self.store(dataset)
        else:
            self._succeed(dataset)

    def _succeed(self, dataset: Registered) -> None:
        """Registered again, it has the files' new dates. One from an earlier release stays, to keep its order."""
        holder = self.by_id.get(name := dataset.record.id)
        if holder and holder.record.sources:
            self._drop_id(holder)
            self.by_id[name] = dataset
            self.store(dataset)

    def store(self, dataset: Registered) -> None:
        dataset.durable = True
        self._outbox.records["dataset", dataset.record.uid] = dataset.whole().SerializeToString()

    def sweep(self, in_use: set[Registered], now: float) -> set[str]:
        """Removes unused datasets that have no id. Returns the uids that workers should keep loaded."""
        active = set()
        for uid, dataset in list(self.by_uid.items()):
            if dataset in in_use or (dataset.describing and self.by_id.get(dataset.record.id) is dataset):
                dataset.used = now
            if now - dataset.used < UNUSED_SECONDS:
                active.add(uid)
            elif self.by_id.get(dataset.record.id) is not dataset:
                del self.by_uid[uid]
                dataset.plan = b""  # its ended jobs lie in cycles that are seldom collected
                self.unsettled.pop(dataset, None)
                if dataset.durable:
                    self._outbox.records["dataset", uid] = None
        return active

    def _drop_id(self, dataset: Registered) -> None:
        if self.by_id.get(dataset.record.id) is dataset:
            del self.by_id[dataset.record.id]
        dataset.record.id = ""
        if dataset.durable:
            self.store(dataset)

    def _check_id(self, dataset: Registered) -> None:
        holder = self.by_id.get(dataset.record.id, dataset)
        if found := differences(holder.record, dataset.record, batching=True):
            raise ConflictError(
                f"the id {dataset.record.id!r} belongs to another dataset: its {'; its '.join(found)}. "
                "Choose another id, or delete_dataset first."
            )
