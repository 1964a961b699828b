"""A job's plan in the process that runs it, and the values of its `env`, which no message may show."""

import contextlib
import logging
import os
import re
import shutil
import threading
import urllib.parse
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from dataset_core.plan import shipping
from dataset_core.plan.parcel import Parcel
from dataset_core.plan.plan import Plan
from dataset_core.protos import service_pb2 as pb

SHORTEST_SECRET = 4  # masking "1" would garble every message, and tell what the value is


class Loader:
    """For a process that the job has to itself, and that began with its `env`."""

    _alone = True

    def __init__(self, data: memoryview, python: str, folder: str) -> None:
        self._parcel, self._python, self._folder = Parcel.of(data), python, folder
        self._original: Plan | None = None
        self._plan: Plan | None = None
        self._undo = contextlib.ExitStack()
        self._masks = {
            form: f"<${name}>"
            for name, value in self._parcel.env.items()
            if len(value) >= SHORTEST_SECRET
            for form in (value, repr(value)[1:-1], repr(value.encode())[2:-1], urllib.parse.quote(value, safe=""))
        }
        if self._masks and self._alone:
            self._mask_logs()

    def plan(self) -> Plan:
        if self._plan is None:
            opened = shipping.unpacked(self._parcel, self._python, self._folder, self._alone, self._original)
            self._plan = self._undo.enter_context(opened)
        return self._plan

    def masked(self, report: pb.Report) -> pb.Report:
        if self._masks:
            for failure in (report.failure, report.outcome.failure):
                if failure.message:
                    failure.message, failure.file = self._mask(failure.message), self._mask(failure.file)
            if report.outcome.first_skipped:
                report.outcome.first_skipped = self._mask(report.outcome.first_skipped)
        return report

    def _mask(self, text: str) -> str:
        forms = "|".join(map(re.escape, sorted(self._masks, key=len, reverse=True)))
        return re.sub(forms, lambda found: self._masks[found[0]], text)

    def _mask_logs(self) -> None:
        make = logging.getLogRecordFactory()

        def masked(*arguments: Any, **options: Any) -> logging.LogRecord:
            record = make(*arguments, **options)
            with contextlib.suppress(TypeError, ValueError):  # the handler reports a faulty call
                record.msg, record.args = self._mask(record.getMessage()), ()
            if record.exc_info:
                record.exc_text = self._mask(logging.Formatter().formatException(record.exc_info))
            return record

        logging.setLogRecordFactory(masked)


class GuestLoader(Loader):
    """For a worker without processes. A plan that was built in this process is run as it is."""

    _alone = False
    _lock = threading.Lock()
    _users: Counter[str] = Counter()  # noqa: RUF012
    _before: dict[str, str | None] = {}  # noqa: RUF012

    def __init__(self, dataset: pb.Dataset, folder: str) -> None:
        super().__init__(memoryview(bytearray(dataset.plan)), dataset.python_version, os.path.join(folder, "modules"))
        self._original = shipping.originals.get(dataset.uid)
        self._undo.callback(shutil.rmtree, folder, ignore_errors=True)

    def close(self) -> None:
        self._undo.close()

    @contextlib.contextmanager
    def environment(self) -> Iterator[None]:
        """Other workers of this process may be running the same job."""
        env: Mapping[str, str] = self._parcel.env
        with self._lock:
            self._before.update((name, os.environ.get(name)) for name in env if not self._users[name])
            self._users.update(list(env))
            os.environ.update(env)
        try:
            yield
        finally:
            with self._lock:
                self._users.subtract(list(env))
                for name in (name for name in env if not self._users[name]):
                    if (value := self._before.pop(name)) is None:
                        os.environ.pop(name, None)
                    else:
                        os.environ[name] = value
