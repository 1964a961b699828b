"""A template: a process that does nothing but fork others, which begin with all that it has loaded.

    worker ── root: this package ── [libraries that jobs import] ── one job's plan ── an executor for each core

The worker asks for a child by sending the ends of two sockets. The *link* is the child's. The template keeps the
*leash*: it kills the child's process group when the worker lets go, and writes the child's exit status there.
Nothing waits for an answer, so a template that hangs while it loads holds up only its own children.
"""

import contextlib
import ctypes
import functools
import gc
import importlib
import json
import os
import select
import shutil
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import pyarrow as pa

from dataset_core import processes
from dataset_core.seeds import disown_globals
from dataset_core.transfer.frames import hang_up
from worker import executor, memory
from worker.forks import LENGTH, NUMBER
from worker.loading import Loader

_UNFIT = 75  # the exit status of a template that could not load, or must not fork what it loaded
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


@dataclass
class _Child:
    request: dict[str, Any]
    link: socket.socket
    leash: socket.socket
    files: list[int]
    killed: bool = False

    def close(self) -> None:
        self.link.close()
        self.leash.close()
        for fd in self.files:
            os.close(fd)


class _Template:
    """With a `loader` it is a job's, and forks executors."""

    def __init__(self, link: socket.socket, store: memoryview, loader: Loader | None = None) -> None:
        self._link, self._store, self._loader = link, store, loader
        self._children: dict[int, _Child] = {}
        self._own = contextlib.ExitStack()  # what a child must not inherit
        self._own.enter_context(link)

    def serve(self, lifeline: int | None = None, chore: Callable[[], None] | None = None) -> None:
        """Until the worker is gone. `chore` is done once, when nothing else is asked for."""
        _prctl(_PR_SET_PDEATHSIG, 0)  # from here on it sees the worker go, and must live to tidy up
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
        deaths, alarm = map(self._own.enter_context, socket.socketpair())
        alarm.setblocking(False)
        signal.set_wakeup_fd(alarm.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        ends = [] if lifeline is None else [self._own.enter_context(open(lifeline, "rb")).fileno()]  # noqa: SIM115
        try:
            self._link.sendall(NUMBER.pack(time.process_time()))
            while True:
                leashes = {child.leash.fileno(): pid for pid, child in self._children.items() if not child.killed}
                ready = _readable([self._link.fileno(), deaths.fileno(), *ends, *leashes], wait=chore is None)
                if not ready and chore:
                    chore()
                    chore = None
                for fd in ready & leashes.keys():
                    self._children[leashes[fd]].killed = True
                    _kill(leashes[fd])
                if deaths.fileno() in ready:
                    deaths.recv(4096)
                    self._reap()
                if ready.intersection(ends) or (self._link.fileno() in ready and not self._accept()):
                    return
        except ConnectionError:
            pass
        finally:
            self._end_descendants()

    def _accept(self) -> bool:
        length, fds, flags, _ = socket.recv_fds(self._link, LENGTH.size, 3)
        if not length:
            return False
        request = json.loads(self._link.recv(LENGTH.unpack(length)[0], socket.MSG_WAITALL))
        for fd in fds:
            os.set_inheritable(fd, False)
        if flags & socket.MSG_CTRUNC:  # out of descriptors, which the worker has more of
            for fd in fds:
                os.close(fd)
        else:
            self._fork(_Child(request, socket.socket(fileno=fds[0]), socket.socket(fileno=fds[1]), fds[2:]))
        return True

    def _fork(self, child: _Child) -> None:
        sys.stdout.flush()
        gc.freeze()  # or a child's collector would write to, and so copy, every page of objects
        parent = os.getpid()
        try:
            pid = os.fork()
        except OSError as error:
            _dismiss(child, f"could not be started ({error.strerror}; see ulimit -u and the free memory)")
            return
        if not pid:
            _exit_after(functools.partial(self._become, child, parent))
        self._children[pid] = child

    def _become(self, child: _Child, parent: int) -> None:
        os.setsid()
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            return
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._own.close()
        child.leash.close()
        for other in self._children.values():
            other.close()
        child.link.setblocking(True)  # whatever default the user's modules have set
        if self._loader:
            executor.serve(child.link.detach(), self._store, self._loader)
            return
        request, loader = child.request, None
        if child.files:
            loader = Loader(memory.private_view(child.files[0]), request["python"], request["folder"])
        if not request.get("bare"):
            _load_or_exit(loader.plan if loader else functools.partial(_import, request["libraries"]))
        _Template(child.link, self._store, loader).serve()

    def _reap(self) -> None:
        for pid, status in _exited():
            if child := self._children.pop(pid, None):
                _kill(pid)
                if status == _UNFIT and not (self._loader or child.killed or child.request.get("bare")):
                    child.request["bare"] = True  # each of its children loads for itself
                    self._fork(child)
                else:
                    _dismiss(child, f"exited with status {status}" if status >= 0 else f"was ended by {_name(-status)}")
        # A job's template has the orphans of its live executors. Any other has only those of a job that has ended.
        for pid in () if self._loader else _children() - self._children.keys():
            _kill(pid)

    def _end_descendants(self) -> None:
        """Each that dies leaves its own children to this process."""
        pids = {*self._children, *_children()}
        while pids:
            for pid in pids:
                _kill(pid)
            for pid in pids:
                with contextlib.suppress(ChildProcessError):
                    os.waitpid(pid, 0)
            pids = _children()


def _dismiss(child: _Child, how: str) -> None:
    with contextlib.suppress(OSError):
        child.leash.sendall(how.encode())
    hang_up(child.link)  # for every process that has inherited it
    child.close()


def _load_or_exit(load: Callable[[], object]) -> None:
    """Threads do not survive a fork, and open files and child processes would be shared by all that are forked."""

    def held() -> list[int]:
        return [len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd")]

    try:
        before = held()
        load()
        if held() == before and not _has_children():
            return
    except Exception:  # an executor meets it again, and reports it
        pass
    sys.exit(_UNFIT)


def _import(libraries: list[str]) -> None:
    for name in libraries:
        with contextlib.suppress(ModuleNotFoundError):
            importlib.import_module(name)


def _exit_after(work: Callable[[], None]) -> NoReturn:
    status = 1
    try:
        work()
        status = 0
    except SystemExit as exit:
        status = exit.code if isinstance(exit.code, int) else int(exit.code is not None)
    except BaseException:
        traceback.print_exc()
    finally:
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
        os._exit(status & 0xFF)


def _readable(fds: list[int], *, wait: bool) -> set[int]:
    poller = select.poll()
    for fd in fds:
        poller.register(fd, select.POLLIN)
    return {fd for fd, _ in poller.poll(None if wait else 0)}


def _exited() -> Iterator[tuple[int, int]]:
    with contextlib.suppress(ChildProcessError):
        while (found := os.waitpid(-1, os.WNOHANG))[0]:
            yield found[0], os.waitstatus_to_exitcode(found[1])


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _children() -> set[int]:
    found, parent = set(), b"%d" % os.getpid()
    for stat in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            if (stat / "stat").read_bytes().rpartition(b")")[2].split()[1] == parent:
                found.add(int(stat.name))
    return found


def _kill(pid: int) -> None:
    """A child and its process group, which it may not have made yet."""
    for kill in (os.killpg, os.kill):
        with contextlib.suppress(OSError):
            kill(pid, signal.SIGKILL)


def _name(number: int) -> str:
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _warm_up() -> None:
    """Imports what executors would import on first use."""
    _import(["dataset_client", "pyarrow.compute", "pyarrow.csv", "pyarrow.json", "pyarrow.parquet"])
    pa.array([0])  # Arrow looks for pandas


def main() -> None:
    lifeline = processes.take_stdin()
    link, store, folder, *search_path = sys.argv[1:]
    sys.path += search_path
    pa.set_cpu_count(1)
    pa.enable_signal_handlers(False)  # Arrow would set one up for each CSV or JSON chunk
    disown_globals()
    for fd in (link, store):
        os.set_inheritable(int(fd), False)
    try:
        _Template(socket.socket(fileno=int(link)), memory.shared_view(int(store))).serve(lifeline, _warm_up)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)
