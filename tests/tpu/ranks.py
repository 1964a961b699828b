"""Running the processes of a distributed program, over loopback only. It imports no framework."""

import contextlib
import os
import socket
import subprocess
import sys

from tests.support import ROOT

SECONDS = 100


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


@contextlib.contextmanager
def started(commands, **variables):
    """One Python process for each list of arguments, with pipes for its input and output. They are killed after."""
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    environment |= {"JAX_PLATFORMS": "cpu", "GLOO_SOCKET_IFNAME": "lo", "WORLD_SIZE": str(len(commands)), **variables}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with contextlib.ExitStack() as stack:
        processes = []
        for rank, arguments in enumerate(commands):
            command = [sys.executable, *map(str, arguments)]
            process = subprocess.Popen(command, env=environment | {"RANK": str(rank)}, cwd=ROOT, **pipes)
            stack.callback(stack.enter_context(process).kill)
            processes.append(process)
        yield processes


def run(commands, **variables):
    """What each printed. A local cluster's worker shares rank 0's output, so this also waits for that to end."""
    with started(commands, **variables) as processes:
        outputs = [process.communicate(timeout=SECONDS)[0] for process in processes]
        assert [process.returncode for process in processes] == [0] * len(commands), outputs
    return outputs
