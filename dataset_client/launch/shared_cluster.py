"""One local cluster for all the ranks of a one-machine run.

A local cluster's servers run until the write ends of their standard inputs are closed. Rank 0 hands copies of
those descriptors to every rank, so the cluster ends with the last rank, however each of them ends. They travel,
with the token, over a Unix socket in a folder that only this user can enter; the framework carries only its path.
"""

import contextlib
import json
import os
import socket
import tempfile
from collections.abc import Callable
from typing import Any

from dataset_client.launch.embedded import START_SECONDS, LocalCluster
from dataset_client.registration import named_service
from dataset_core import settings
from dataset_core.errors import ConflictError, DataServiceError, UnavailableError
from dataset_core.forking import register_at_fork

#: Sends this rank's value to all ranks, and returns everyone's in rank order.
AllGather = Callable[[Any], list[Any]]

_MESSAGE_BYTES = 4096
_SERVERS = 2
_lifelines: list[int] = []


class _SharedCluster(LocalCluster):
    def hand_over(self) -> list[int]:
        """Copies of the descriptors that keep the servers alive. One that is started again ends with rank 0."""
        return [os.dup(process.stdin.fileno()) for process in self._processes if process.stdin]


def share_local_cluster(rank: int, all_gather: AllGather) -> str:
    """Makes one new cluster every rank's default service, unless they have one, and returns its address."""
    ranks = all_gather({"machine": settings.host_id(), "name": socket.gethostname(), "service": named_service(None)})
    if all(each["service"] for each in ranks):
        return str(ranks[rank]["service"])
    _require_one_machine(ranks)
    with contextlib.ExitStack() as stack:
        offer: dict[str, str] = {}
        if rank == 0:
            try:
                listener = _listen(stack)
                cluster = _SharedCluster()
                _lifelines.extend(cluster.hand_over())
                access = [f"grpc://{cluster.address}", cluster.token]
                offer = {"path": listener.getsockname()}
            except (DataServiceError, OSError) as error:
                offer = {"error": str(error)}
        offer = all_gather(offer)[0]
        if "error" in offer:
            raise UnavailableError(f"rank 0 could not start the shared cluster: {offer['error']}")
        try:
            if rank == 0:
                _give(listener, access, len(ranks) - 1)
            else:
                access = _take(offer["path"])
        except (OSError, ValueError) as error:
            raise UnavailableError(
                f"rank {rank} could not share the cluster over {offer['path']}: {error!r}. All ranks must run as "
                "one user and see one temporary folder; otherwise run dataset-dispatcher and dataset-worker, and "
                "set DATASET_SERVICE_ADDRESS."
            ) from error
    os.environ[f"{settings.PREFIX}ADDRESS"], os.environ[f"{settings.PREFIX}TOKEN"] = access
    return access[0]


def _require_one_machine(ranks: list[dict[str, Any]]) -> None:
    for rank, each in enumerate(ranks):
        if each["service"]:
            raise ConflictError(
                f"rank {rank} has DATASET_SERVICE_ADDRESS={each['service']}, but some ranks have none. "
                "Set it for all ranks or for none."
            )
        if each["machine"] != ranks[0]["machine"]:
            raise ConflictError(
                f"a local cluster serves one machine, but rank 0 is on {ranks[0]['name']} and rank {rank} on "
                f"another, {each['name']}. Run dataset-dispatcher and dataset-worker, and set DATASET_SERVICE_ADDRESS."
            )


def _listen(stack: contextlib.ExitStack) -> socket.socket:
    folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="dataset-service-"))
    listener = stack.enter_context(socket.socket(socket.AF_UNIX))
    listener.bind(os.path.join(folder, "ranks"))
    listener.listen(socket.SOMAXCONN)
    listener.settimeout(START_SECONDS)
    return listener


def _give(listener: socket.socket, access: list[str], ranks: int) -> None:
    for _ in range(ranks):
        with listener.accept()[0] as peer:
            socket.send_fds(peer, [json.dumps(access).encode()], _lifelines[-_SERVERS:])


def _take(path: str) -> list[str]:
    with socket.socket(socket.AF_UNIX) as peer:
        peer.settimeout(START_SECONDS)
        peer.connect(path)
        message, lifelines, _, _ = socket.recv_fds(peer, _MESSAGE_BYTES, _SERVERS)
    for lifeline in lifelines:
        os.set_inheritable(lifeline, False)
    _lifelines.extend(lifelines)
    return list(json.loads(message))


def _let_go() -> None:
    """A forked child is no rank, and must not keep the cluster alive."""
    while _lifelines:
        os.close(_lifelines.pop())


register_at_fork(after_in_child=_let_go)
