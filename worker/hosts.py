"""Where a dataset's executors run: in processes of their own, or on a thread of this one."""

import os
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import NamedTuple, Protocol

from dataset_core.plan.parcel import Parcel
from dataset_core.protos import service_pb2 as pb
from dataset_core.waiting import BRIEF_SECONDS
from worker import memory
from worker.executor import Executor, Job
from worker.forks import Child, Forked, Templates, scratch_folder
from worker.loading import GuestLoader
from worker.store import Store, Stored

Reserve = Callable[[int], Stored]


class Crash(Exception):
    """The executor is gone; the message says how."""

    def __init__(self, how: str, *, innocent: bool = False, lingering: bool = False) -> None:
        super().__init__(how)
        self.innocent = innocent  # it was stopped along with another, or had died while it was idle
        self.lingering = lingering  # it may yet write to the store


class Host(Protocol):
    spent: bool  # it should be replaced

    def run(self, job: Job) -> pb.Report: ...

    def interrupt(self) -> None:
        """Makes a running job crash, if it can."""

    def close(self) -> None: ...


class Hosts(Protocol):
    """Those of one dataset."""

    def start(self, reserve: Reserve) -> Host: ...

    def close(self) -> None: ...


class _Filed(NamedTuple):
    """A plan in a file that the job's processes map, so that the worker holds it once."""

    env: Mapping[str, str]
    libraries: Sequence[str]
    fd: int


class ProcessHosts:
    def __init__(self, dataset: pb.Dataset, store: Store, templates: Templates) -> None:
        self._store, self._templates, self._python = store, templates, dataset.python_version
        self._plan: bytes | _Filed = dataset.plan
        self._template: Forked | None = None

    def start(self, reserve: Reserve) -> Host:
        if isinstance(self._plan, bytes):
            parcel = Parcel.of(self._plan)
            self._plan = _Filed(parcel.env, parcel.libraries, memory.plan_file(self._plan))
        if self._template is None or not self._template.alive:
            self._end_template()
            self._template = self._templates.fork_job(*self._plan, self._python)
        return ProcessHost(self._template, self._store, reserve)

    def close(self) -> None:
        self._end_template()
        if isinstance(self._plan, _Filed):
            os.close(self._plan.fd)

    def _end_template(self) -> None:
        template, self._template = self._template, None
        if template:
            template.close()


class ProcessHost:
    def __init__(self, template: Forked, store: Store, reserve: Reserve) -> None:
        self._template, self._store, self._reserve = template, store, reserve
        self._child = Child(template, {})
        self._link = Connection(self._child.link.fileno())
        self.spent = self._answered = False

    def run(self, job: Job) -> pb.Report:
        idle = self._answered
        try:
            self._link.send(tuple(job))
            idle = False
            while isinstance(reply := self._link.recv(), int):
                self._link.send(self._reserve(reply).offset)
            report, block, spent = reply
            self._answered = True
            if spent:
                self.spent = True
            if block:
                self._store.view(self._reserve(len(block)))[:] = block
            return pb.Report.FromString(report)
        except (EOFError, OSError):
            self._child.kill()
            own = self._child.fate(BRIEF_SECONDS)
            how = own or self._template.child.fate(BRIEF_SECONDS * (own is not None)) or "was lost"
            raise Crash(f"it {how}", innocent=idle or self._template.abandoned, lingering=own is None) from None

    def interrupt(self) -> None:
        self.spent = True  # also if its reply has just arrived
        self._child.kill()
        self._template.abandon_if_loading()

    def close(self) -> None:
        self._child.kill()
        self._child.link.detach()  # the connection closes it
        self._link.close()
        self._child.close()


class ThreadHosts:
    def __init__(self, dataset: pb.Dataset, store: Store) -> None:
        self._dataset, self._store = pb.Dataset.FromString(dataset.SerializeToString()), store

    def start(self, reserve: Reserve) -> Host:
        return ThreadHost(GuestLoader(self._dataset, scratch_folder()), self._store, reserve)

    def close(self) -> None:
        pass


class ThreadHost:
    def __init__(self, loader: GuestLoader, store: Store, reserve: Reserve) -> None:
        self._loader = loader
        self._executor = Executor(lambda size: store.view(reserve(size)), memoryview(store.map))
        self.spent = False

    def run(self, job: Job) -> pb.Report:
        try:
            with self._loader.environment():
                return self._executor.run(job, self._loader)
        except BaseException as error:
            raise Crash(f"it raised {type(error).__name__}") from None
        finally:
            self.spent = not self._executor.ready

    def interrupt(self) -> None:
        """Threads cannot be stopped: the job runs on, and its result is dropped."""

    def close(self) -> None:
        self._executor.close()
        self._loader.close()
