"""Starting the service's own processes so that they import the right code and die with their parent."""

import contextlib
import ctypes
import errno
import os
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

from dataset_core.errors import LimitError
from dataset_core.forking import register_at_fork

# The package is imported from where this one lies, so a user's `worker.py` on PYTHONPATH shadows nothing.
_BOOT = """
import importlib, sys
root, module = sys.argv.pop(1), sys.argv.pop(1)
sys.path.insert(0, root)
for package in ("dataset_core", module.partition(".")[0]):
    importlib.import_module(package)
del sys.path[0]
importlib.import_module(module).main()
"""

_SHORTAGES = {
    **dict.fromkeys((errno.EMFILE, errno.ETOOMANYREFS), "file descriptors. Raise its `ulimit -n`."),
    errno.ENFILE: "file descriptors, as the whole machine has. Raise fs.file-max.",
    errno.ENOMEM: "memory or addresses. Look at its `ulimit -v`.",
    errno.EAGAIN: "processes. Raise its `ulimit -u`.",
}

_lifelines: weakref.WeakSet[IO[bytes]] = weakref.WeakSet()


def spawn(
    module: str,
    arguments: Sequence[str],
    environment: Mapping[str, str],
    *,
    stdout: int | None = None,
    pass_fds: Sequence[int] = (),
) -> subprocess.Popen[bytes]:
    """Runs `module.main()`. The child should call `exit_with_stdin`."""
    process = subprocess.Popen(
        [sys.executable, "-P", "-c", _BOOT, str(Path(__file__).parent.parent), module, *arguments],
        stdin=subprocess.PIPE,
        stdout=stdout,
        env=environment,
        pass_fds=pass_fds,
        start_new_session=True,  # Ctrl-C is for the parent, which may be a notebook that carries on
    )
    assert process.stdin is not None
    _lifelines.add(process.stdin)
    return process


def end(process: subprocess.Popen[bytes]) -> int:
    """Kills the process if it still runs, and returns its exit status."""
    with process:
        process.kill()
    return process.returncode


@contextlib.contextmanager
def shortage(who: str, purpose: str) -> Iterator[None]:
    """Names the limit behind an OSError."""
    try:
        yield
    except OSError as error:
        if error.errno not in _SHORTAGES:
            raise
        raise LimitError(f"{who} cannot {purpose}: it has run out of {_SHORTAGES[error.errno]}") from None


def trim_heap() -> None:
    """Gives back what malloc keeps of freed memory, as it does of the pieces in which a large plan arrives."""
    with contextlib.suppress(AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)


def take_stdin() -> int:
    """A descriptor that ends when the parent does. A function that read standard input would wait for ever."""
    lifeline = os.dup(0)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    return lifeline


def exit_with_stdin() -> None:
    """Ends this process when the parent that holds its standard input is gone, however it died."""
    lifeline = take_stdin()

    def watch() -> None:
        while os.read(lifeline, 1):
            pass
        os._exit(0)

    threading.Thread(target=watch, name="dataset-service-lifeline", daemon=True).start()


def _cut_lifelines() -> None:
    """A forked child must not keep its parent's servers alive."""
    for lifeline in list(_lifelines):
        lifeline.close()


register_at_fork(after_in_child=_cut_lifelines)
