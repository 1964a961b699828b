"""Letting the hosts of one program exchange small payloads through the dispatcher."""

import socket
import uuid

from dataset_client.registration import Service, connect, named_service
from dataset_core import checks
from dataset_core.net.security import TLS
from dataset_core.protos import service_pb2 as pb


def gather(
    name: str,
    payload: bytes,
    *,
    index: int,
    size: int,
    service: Service = None,
    timeout: float = 60.0,
    host: str | None = None,
    token: str | None = None,
    tls: TLS | None = None,
) -> list[bytes]:
    """Every host's payload, in index order. A missing, repeated or mismatched host fails all, by name."""
    if checks.integer("index", index) >= checks.integer("size", size, 1):
        raise ValueError(f"index must be below size={size}, got {index}")
    if named_service(service) is None:
        raise ValueError("hosts meet at a dispatcher that all can reach: pass service= or set DATASET_SERVICE_ADDRESS")
    request = pb.GatherRequest(
        name=checks.text("name", name),
        index=index,
        size=size,
        host=host or socket.gethostname(),
        caller=uuid.uuid4().hex,
        payload=payload,
        timeout_seconds=checks.seconds("timeout", timeout),
    )
    with connect(service, token=token, tls=tls) as connection:
        return list(connection.call(connection.stub.Gather, request, seconds=timeout).payloads)
