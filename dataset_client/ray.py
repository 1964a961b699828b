"""A dispatcher and workers as actors on a Ray cluster. It needs the `ray` extra."""

import contextlib
import dataclasses
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from typing import Any

try:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ModuleNotFoundError as error:
    raise ImportError("dataset_client.ray needs Ray: install dataset-service with its `ray` extra") from error

from dataset_client.control.connection import Connection
from dataset_core import checks, processes, settings
from dataset_core.errors import UnavailableError
from dataset_core.net import addresses, rpc
from dataset_core.net.security import TLS, check_exposure
from dataset_core.waiting import Wait

_actors: dict[str, list[Any]] = {}  # by address; Ray ends an actor when its last handle is dropped


class _Server:
    """Runs one command, and ends with it, so that Ray starts both again whichever of them dies."""

    def __init__(self, module: str, flags: Sequence[str], token: str) -> None:
        own = {name: value for name, value in os.environ.items() if not name.startswith(settings.PREFIX)}
        own[f"{settings.PREFIX}TOKEN"] = token
        own[f"{settings.PREFIX}SEARCH_PATH"] = os.pathsep.join(map(os.path.abspath, sys.path))  # the runtime_env's
        flags = [*flags, f"--host={ray.util.get_node_ip_address()}", "--log-level=warning", "--exit-with-stdin"]
        self._process = processes.spawn(module, flags, own, stdout=subprocess.DEVNULL)
        threading.Thread(target=self._end_with_it, name="dataset-service-ray", daemon=True).start()

    def _end_with_it(self) -> None:
        self._process.wait()
        os._exit(1)


def _find_place() -> tuple[str, str, int]:
    """A node and a free port on it. They are chosen once, so that a restarted dispatcher keeps its address."""
    host = ray.util.get_node_ip_address()
    with socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        return ray.get_runtime_context().get_node_id(), host, probe.getsockname()[1]


def start(
    workers: int,
    *,
    processes: int = 1,
    dispatcher_flags: Sequence[str] = (),
    worker_flags: Sequence[str] = (),
    token: str | None = None,
    tls: TLS | None = None,
    plaintext: bool = False,
    timeout: float = 120.0,
) -> str:
    """Starts the service on the cluster that `ray.init` joined, and returns its address once all workers are in.

    Each worker reserves `processes` CPUs. The flags are those of `dataset-dispatcher` and `dataset-worker`.
    The files of `tls` must be on every node. The service lasts until `stop`, or the end of this process.
    """
    checks.integer("workers", workers, 1)
    checks.integer("processes", processes, 1)
    dispatcher_flags = checks.names("dispatcher_flags", dispatcher_flags)
    worker_flags = checks.names("worker_flags", worker_flags)
    token, wait = rpc.Credentials.of(token, tls).token, Wait(checks.seconds("timeout", timeout))
    if not ray.is_initialized():
        raise UnavailableError("this process has joined no Ray cluster; call ray.init() first")
    try:
        node, host, port = ray.get(ray.remote(num_cpus=0)(_find_place).remote(), timeout=timeout)
    except ray.exceptions.RayError as error:
        raise UnavailableError(f"cannot run on the Ray cluster; its nodes need dataset-service too: {error}") from error
    check_exposure(host, tls, plaintext)
    address, access = f"grpc://{addresses.join(host, port)}", [f"--plaintext={plaintext}", *_tls_flags(tls)]
    server: Any = ray.remote(max_restarts=-1)(_Server)
    actors = _actors[address] = []
    with contextlib.ExitStack() as undo:
        undo.callback(stop, address)
        pinned = server.options(num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False))
        actors.append(pinned.remote("dispatcher.cli", [f"--port={port}", *access, *dispatcher_flags], token))
        flags = [f"--dispatcher={address}", f"--processes={processes}", f"--connect-timeout={timeout}", *access]
        spread = server.options(num_cpus=processes, scheduling_strategy="SPREAD")
        actors += [spread.remote("worker.cli", [*flags, *worker_flags], token) for _ in range(workers)]
        with Connection(addresses.of_service(address), token, tls, timeout, timeout) as connection:
            while (joined := len(connection.status().workers)) < workers:
                free = ray.available_resources().get("CPU", 0)
                wait.check(f"{workers - joined} more worker(s) of {processes} CPU(s) each; Ray has {free:g} free")
                time.sleep(0.1)
        undo.pop_all()
    return address


def stop(address: str) -> None:
    """Ends the service that `start` returned this address for, and frees its CPUs."""
    if address not in _actors:
        raise ValueError(f"this process runs no service at {address!r} on Ray; it runs {sorted(_actors)}")
    for actor in reversed(_actors.pop(address)):
        ray.kill(actor)


def _tls_flags(tls: TLS | None) -> list[str]:
    fields = dataclasses.asdict(tls) if tls else {}
    return [f"--tls-{name.replace('_', '-')}={value}" for name, value in fields.items() if value]
