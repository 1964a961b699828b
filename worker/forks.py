"""The worker's hold on templates and on what they fork. `worker.template` is the other end."""

import contextlib
import json
import os
import select
import shutil
import socket
import struct
import subprocess
import time
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from dataset_core import processes
from dataset_core.transfer.frames import hang_up
from dataset_core.waiting import BRIEF_SECONDS

LENGTH, NUMBER = struct.Struct("I"), struct.Struct("d")
#: A template with libraries outlasts its last job by this many times the CPU time that importing them took.
KEPT_FOR = 200

# There is an executor for each core, so libraries must not start a thread for each core as well.
_THREAD_SETTINGS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
    "RAYON_NUM_THREADS",
)
# Fresh pages cost more than the work done in them, so malloc is told to keep what it frees.
_MALLOC_SETTINGS = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
    "MIMALLOC_PURGE_DELAY": "10000",
}
# So that `hash` of a string, and the order of a set, are the same on every executor and in every run.
_HASH_SETTINGS = {"PYTHONHASHSEED": "0"}


def _events(connection: socket.socket, seconds: float = 0) -> int:
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    return sum(events for _, events in poller.poll(1000 * seconds))


class Child:
    """A process that a template has been asked to fork. Its link can be written to at once."""

    def __init__(self, parent: "Template", request: Mapping[str, Any], files: Sequence[int] = ()) -> None:
        with contextlib.ExitStack() as undo, contextlib.ExitStack() as sent:
            self.link, theirs = map(undo.enter_context, socket.socketpair())
            self._leash, held = map(undo.enter_context, socket.socketpair())
            self.link.setblocking(True)  # whatever default the program has set
            fds = [sent.enter_context(each).fileno() for each in (theirs, held)]
            text = json.dumps(request).encode()
            with contextlib.suppress(ConnectionError):  # the template has died, and so the child seems to
                socket.send_fds(parent.link, [LENGTH.pack(len(text)) + text], [*fds, *files])
            undo.pop_all()

    def kill(self) -> None:
        """With its own children. Any thread may call it."""
        hang_up(self.link)
        with contextlib.suppress(OSError):
            self._leash.shutdown(socket.SHUT_WR)

    def fate(self, seconds: float = 0) -> str | None:
        """How it ended; empty if its template went first. None while it may be running."""
        with contextlib.suppress(OSError, ValueError):
            return self._leash.recv(256, socket.MSG_PEEK).decode() if _events(self._leash, seconds) else None
        return ""

    def close(self) -> None:
        self.kill()
        self.link.close()
        self._leash.close()


class Template:
    """It writes to its link once, when it has loaded: the CPU seconds that this took."""

    link: socket.socket

    def __init__(self, folder: str) -> None:
        self.folder, self.users, self.used = folder, 0, time.monotonic()

    @property
    def alive(self) -> bool:
        return self.link.fileno() >= 0 and not _events(self.link) & select.POLLHUP

    @property
    def cost(self) -> float | None:
        """None until it has loaded."""
        with contextlib.suppress(OSError, struct.error):
            return float(*NUMBER.unpack(self.link.recv(NUMBER.size, socket.MSG_PEEK | socket.MSG_DONTWAIT)))
        return None


class Forked(Template):
    def __init__(self, parent: Template, request: Mapping[str, Any], files: Sequence[int] = ()) -> None:
        super().__init__(scratch_folder(parent.folder))
        self._parent, self._abandoned = parent, False
        self.child = Child(parent, {**request, "folder": self.folder}, files)
        self.link = self.child.link
        parent.users += 1

    @property
    def abandoned(self) -> bool:
        return self._abandoned or (isinstance(self._parent, Forked) and self._parent.abandoned)

    def abandon_if_loading(self) -> None:
        """Loading may be what hangs, and the next try must not wait for it."""
        if self.alive and self.cost is None:
            self._abandoned = True
            self.child.kill()
            if isinstance(self._parent, Forked):
                self._parent.abandon_if_loading()

    def close(self) -> None:
        self._parent.users, self._parent.used = self._parent.users - 1, time.monotonic()
        self.child.close()
        shutil.rmtree(self.folder, ignore_errors=True)


class Root(Template):
    """A new interpreter, since many variables count only if they are set when a process starts."""

    def __init__(self, store: int, search_path: Sequence[str], env: Mapping[str, str]) -> None:
        super().__init__(scratch_folder())
        threads = dict.fromkeys(_THREAD_SETTINGS, "1")
        environment = {**_MALLOC_SETTINGS, **os.environ, **threads, **_HASH_SETTINGS, **env}
        with contextlib.ExitStack() as undo:
            self.link, theirs = map(undo.enter_context, socket.socketpair())
            with theirs:
                fds = [theirs.fileno(), store]
                arguments = [*map(str, fds), self.folder, *search_path]
                self.process = processes.spawn("worker.template", arguments, environment, pass_fds=fds)
            undo.pop_all()

    def close(self) -> None:
        """It ends its descendants first. Call `hang_up` on the link earlier, and this need not wait."""
        hang_up(self.link)
        if self.cost is not None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(BRIEF_SECONDS)
        processes.end(self.process)
        self.link.close()
        shutil.rmtree(self.folder, ignore_errors=True)


def scratch_folder(within: str | None = None) -> str:
    """A new path for jobs' files. Whoever first needs the folder makes it, so most workers write to no disk."""
    return os.path.join(within or os.environ.get("TMPDIR") or "/tmp", f"dataset-service-{uuid.uuid4().hex}")


class Templates:
    """The templates that jobs share: a root for each `env`, and one above it for each set of libraries."""

    def __init__(self, store: int, search_path: Sequence[str]) -> None:
        self._store, self._search_path = store, search_path
        self._roots: dict[frozenset[tuple[str, str]], Root] = {}
        self._libraries: dict[tuple[Root, tuple[str, ...]], Forked] = {}
        self._ending: list[Root] = []
        self._root({})

    def fork_job(self, env: Mapping[str, str], libraries: Sequence[str], plan: int, python: str) -> Forked:
        root = self._root(env)
        key = (root, tuple(libraries))
        if key in self._libraries and not self._libraries[key].alive:
            self._libraries.pop(key).close()
        if libraries and not env and key not in self._libraries:
            self._libraries[key] = Forked(root, {"libraries": libraries})
        return Forked(self._libraries.get(key, root), {"python": python}, [plan])

    def keep_up(self) -> None:
        for key, template in list(self._libraries.items()):
            if not template.users and time.monotonic() - template.used > KEPT_FOR * (template.cost or 0):
                self._libraries.pop(key).close()
        for env, root in list(self._roots.items()):
            if env and not root.users:
                hang_up(root.link)
                self._ending.append(self._roots.pop(env))
            elif not env and root.cost is not None:
                with contextlib.suppress(OSError):
                    self._root({})  # so that the next job finds one warm
        for root in [root for root in self._ending if root.process.poll() is not None and not root.users]:
            self._ending.remove(root)
            root.close()

    def close(self) -> None:
        for template in self._libraries.values():
            template.close()
        for root in (*self._roots.values(), *self._ending):
            root.close()

    def _root(self, env: Mapping[str, str]) -> Root:
        key = frozenset(env.items())
        if key in self._roots and not self._roots[key].alive:
            self._ending.append(self._roots.pop(key))
        if key not in self._roots:
            self._roots[key] = Root(self._store, self._search_path, env)
        return self._roots[key]
