"""Run a command with only loopback for a network, and leave none of its processes or files behind.

The peers' servers listen on every interface. A network namespace keeps them private, a PID namespace ends
them with the command, and a private /dev/shm and temporary folder take their leftovers with them.
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

CHECKOUT = Path(__file__).resolve().parents[2]
UNSHARE = ("unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--fork", "--kill-child")
ENVIRONMENT = {
    "NO_GCE_CHECK": "true",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Makes Ray use 127.0.0.1 without looking for a route out.
    "TF_CPP_MIN_LOG_LEVEL": "2",
}
_SAMPLE_SECONDS = 1.0  # Reading PSS walks page tables, which takes CPU from what is being measured.
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 1


class CommandFailed(Exception):
    """An isolated command failed or ran out of time; the message ends with its output."""


def tree_pss(pid: int) -> int:
    """Return the proportional set size, in bytes, of a process and all its descendants."""
    total = 0
    root = psutil.Process(pid)
    for process in [root, *root.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            total += process.memory_full_info().pss
    return total


def run_isolated(command: Sequence[str | Path], timeout: float) -> int:
    """Run a command from the checkout, and return the peak PSS of its process tree in bytes."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.lower().endswith("_proxy") and name not in ("DATASET_SERVICE_ADDRESS", "RAY_ADDRESS")
    }
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            [*UNSHARE, sys.executable, "-m", "benchmarks.harness.isolation", *command],
            cwd=CHECKOUT,
            env={**inherited, **ENVIRONMENT, "PYTHONPATH": str(CHECKOUT), "TMPDIR": scratch},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
        peak = 0
        deadline = time.monotonic() + timeout
        try:
            while process.poll() is None and time.monotonic() < deadline:
                peak = max(peak, tree_pss(process.pid))
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_SAMPLE_SECONDS)
            status = process.poll()
        finally:
            process.kill()
            process.wait()
        if status != 0:
            log.seek(0)
            reason = f"took over {timeout:.0f} s" if status is None else f"exited with status {status}"
            output = log.read().decode(errors="replace")[-4000:]
            raise CommandFailed(f"{' '.join(map(str, command))} {reason}:\n{output}")
    return peak


def _run_as_init(command: Sequence[str]) -> int:
    if os.getpid() != 1:
        raise SystemExit("This module is the first process of a new namespace; call run_isolated instead.")
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/dev/shm"], check=True)
    return subprocess.call(command)


if __name__ == "__main__":
    sys.exit(_run_as_init(sys.argv[1:]))
