"""Calls functions in the peers' environments. Each has one lasting process, isolated as in `isolation`."""

import contextlib
import multiprocessing
import os
import pkgutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

from benchmarks.harness.environments import python_for
from benchmarks.harness.isolation import CHECKOUT, ENVIRONMENT, UNSHARE, CommandFailed

_CALL_SECONDS = 60


@contextlib.contextmanager
def _host(python: Path) -> Iterator[Callable[[str, Any], Any]]:
    command = [python.absolute(), "-m", "benchmarks.sweep.host"]
    near, far = multiprocessing.Pipe()
    inherited = {name: os.environ[name] for name in ("PATH", "HOME", "LD_LIBRARY_PATH") if name in os.environ}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, tempfile.TemporaryFile() as log, near:
        with far:
            process = subprocess.Popen(
                [*UNSHARE, sys.executable, "-m", "benchmarks.harness.isolation", *command],
                cwd=CHECKOUT,
                env={**inherited, **ENVIRONMENT, "PYTHONPATH": str(CHECKOUT), "TMPDIR": scratch},
                stdin=far.fileno(),
                stdout=log,
                stderr=log,
            )

        def call(function: str, argument: Any) -> Any:
            reason = f"took over {_CALL_SECONDS} s"
            try:
                near.send((function, argument))
                if near.poll(_CALL_SECONDS):
                    return near.recv()
            except (EOFError, ConnectionError):
                reason = "ended its process"
            log.seek(0)
            raise CommandFailed(f"{function} {reason}:\n{log.read().decode(errors='replace')[-4000:]}")

        try:
            yield call
        finally:
            process.kill()
            process.wait()


class Hosts:
    """A process starts at its first call, and again at the call after one that failed."""

    def __init__(self, cache: Path) -> None:
        self._cache = cache
        self._running: dict[str, tuple[Callable[[str, Any], Any], contextlib.ExitStack]] = {}

    def call(self, environment: str | None, function: str, argument: Any) -> Any:
        """`function` is a `module:name`. With no environment, it runs in this process."""
        if environment is None:
            return pkgutil.resolve_name(function)(argument)
        if environment not in self._running:
            stack = contextlib.ExitStack()
            self._running[environment] = stack.enter_context(_host(python_for(environment, self._cache))), stack
        try:
            return self._running[environment][0](function, argument)
        except CommandFailed:
            self._running.pop(environment)[1].close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for _call, stack in self._running.values():
            stack.close()
