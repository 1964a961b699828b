"""Asking a server whether it is well. Probes run `python -m dataset_core.health`, which loads no data library."""

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from dataset_core import settings
from dataset_core.errors import UnavailableError
from dataset_core.net import addresses, rpc

READY = "ready"  # the name under which the gRPC health service tells readiness; "" is liveness
PROBE_SECONDS = 3.0


def declare_ready(server: rpc.Server, ready: bool) -> None:
    server.health.set(READY, HealthCheckResponse.SERVING if ready else HealthCheckResponse.NOT_SERVING)


def check(address: str, credentials: rpc.Credentials, *, ready: bool) -> None:
    """Raises a DataServiceError unless the server answers, and with `ready` also takes work."""
    peer, request = f"the server at {address}", HealthCheckRequest(service=READY if ready else "")
    with credentials.channel(address) as channel:
        try:
            reply = HealthStub(channel).Check(request, metadata=credentials.metadata, timeout=PROBE_SECONDS)
        except grpc.RpcError as failure:
            if failure.code() == grpc.StatusCode.NOT_FOUND:
                raise UnavailableError(f"{peer} is still starting") from None
            error = rpc.translate(failure, peer)
            raise (
                UnavailableError(f"no answer from {error}") if isinstance(error, UnavailableError) else error
            ) from None
    if reply.status != HealthCheckResponse.SERVING:
        raise UnavailableError(f"{peer} takes no work: it is draining, or has lost its dispatcher")


def main() -> None:
    parser = settings.Parser(prog="dataset_core.health", description="Exits with 0 if a dispatcher or worker is well.")
    parser.add_argument("address", metavar="HOST:PORT", help="the server's gRPC address")
    parser.add_argument("--ready", action="store_true", help="also fail while it drains or has no dispatcher")
    parser.tls_settings()
    flags = parser.parse_args()
    with settings.errors_as_one_line(parser):
        check(addresses.of_service(flags.address), rpc.Credentials.of(None, settings.tls_of(flags)), ready=flags.ready)


if __name__ == "__main__":
    main()
