"""gRPC channels and servers as the service sets them up: the token on every call, and retries."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeVar, cast

import grpc
import tenacity
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from dataset_core import limits, release
from dataset_core.errors import (
    AuthenticationError,
    ConflictError,
    DataServiceError,
    DeadlineError,
    LimitError,
    UnavailableError,
    from_failure,
)
from dataset_core.net import addresses
from dataset_core.net.security import REFUSAL, TLS, check_exposure, resolve_token, token_matches
from dataset_core.protos import service_pb2 as pb
from dataset_core.waiting import Wait

T = TypeVar("T")

CONNECT_SECONDS = 10.0
_TRANSIENT = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.INTERNAL,  # a connection cut in mid-message
)
_OPTIONS = [
    ("grpc.max_receive_message_length", limits.MESSAGE_BYTES),
    ("grpc.max_send_message_length", limits.MESSAGE_BYTES),
    # Pings are answered outside Python, so a process that holds the GIL for minutes still counts as alive.
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 120_000),
    ("grpc.http2.ping_timeout_ms", 120_000),
    ("grpc.http2.max_pings_without_data", 0),
]


def channel_options() -> list[tuple[str, Any]]:
    return [
        *_OPTIONS,
        ("grpc.enable_http_proxy", int(os.environ.get("DATASET_SERVICE_USE_PROXY") == "1")),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 500),
        # Otherwise a new channel inherits the back-off of an old one to the same address.
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.enable_retries", 0),
    ]


@dataclass(frozen=True)
class Credentials:
    token: str = field(repr=False)
    tls: TLS | None

    @classmethod
    def of(cls, token: str | None, tls: TLS | None) -> "Credentials":
        if tls is not None and not isinstance(tls, TLS):
            raise TypeError(f"tls must be a TLS or None, got {tls!r}")
        return cls(resolve_token(token), tls)

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        return (("authorization", f"Bearer {self.token}"), (release.HEADER, release.RELEASE))

    def channel(self, address: str) -> grpc.Channel:
        options = channel_options()
        if self.tls is None:
            return grpc.insecure_channel(address, options)
        if self.tls.server_name:
            options.append(("grpc.ssl_target_name_override", self.tls.server_name))
        return grpc.secure_channel(address, self.tls.channel_credentials(), options)


def translate(error: grpc.RpcError, peer: str) -> DataServiceError:
    """The service's own error for a failed call. UnavailableError means that a retry may succeed."""
    code, details = error.code(), error.details() or ""
    if code in _TRANSIENT:
        return UnavailableError(f"{peer} ({details})")
    if code == grpc.StatusCode.UNAUTHENTICATED:
        return AuthenticationError(f"{peer} refused the call: {REFUSAL}")
    if code == grpc.StatusCode.RESOURCE_EXHAUSTED:
        return LimitError(f"{peer} refused the call: {details}")
    if code == grpc.StatusCode.FAILED_PRECONDITION:
        kind, _, message = details.partition(": ")
        return from_failure(pb.Failure(kind=kind, message=message))
    return DataServiceError(f"{peer} answered {code.name}: {details}. Check that the address is right.")


def refuse_old_dispatcher(channel: grpc.Channel, credentials: Credentials, peer: str, seconds: float) -> None:
    """One from before 0.3 lets any release in, so its callers must turn away. Other failures are those of any call."""
    request = health_pb2.HealthCheckRequest(service=release.HEADER)
    try:
        health_pb2_grpc.HealthStub(channel).Check(request, metadata=credentials.metadata, timeout=seconds)
    except grpc.RpcError as error:
        if error.code() != grpc.StatusCode.NOT_FOUND:
            raise
        raise ConflictError(
            f"{peer} states no release, as those before 0.3 do, and this is release {release.RELEASE} of "
            "dataset-service. Install the same release on the dispatcher, the workers and the trainers."
        ) from None


def refuse(context: grpc.ServicerContext, error: DataServiceError) -> NoReturn:
    context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"{type(error).__name__}: {error}"[:2500])


def retrying(call: Callable[[], T], peer: str, wait: Wait) -> T:
    """Calls until the peer answers or the wait is over."""

    def attempt() -> T:
        try:
            return call()
        except grpc.RpcError as error:
            raise translate(error, peer) from None

    def check(state: tenacity.RetryCallState) -> None:
        assert state.outcome is not None
        try:
            wait.check(str(state.outcome.exception()))
        except DeadlineError as error:
            raise UnavailableError(f"{error}. Check the address, that it runs, and the TLS settings.") from None

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(UnavailableError),
        wait=tenacity.wait_random_exponential(0.02, max=0.5),
        before_sleep=check,
    )(attempt)


class _TokenCheck(grpc.ServerInterceptor):
    """Runs before a request's body is parsed."""

    def __init__(self, token: str) -> None:
        self._expected = f"Bearer {token}"

    def intercept_service(self, continuation: Any, handler_call_details: grpc.HandlerCallDetails) -> Any:
        given = dict(handler_call_details.invocation_metadata or ()).get("authorization", "")
        if token_matches(str(given), self._expected):
            return continuation(handler_call_details)
        return grpc.stream_stream_rpc_method_handler(
            lambda _, context: context.abort(grpc.StatusCode.UNAUTHENTICATED, "the token is missing or wrong")
        )


class _ThreadForEachCall(Executor):
    """A pool's threads are joined at exit, and an open stream would keep the process alive for ever."""

    def __init__(self) -> None:
        self._threads: set[threading.Thread] = set()

    def submit(self, function: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
        future: Future[T] = Future()

        def run() -> None:
            try:
                future.set_result(function(*arguments, **keywords))
            except Exception as error:
                future.set_exception(error)
            finally:
                self._threads.discard(thread)

        thread = threading.Thread(target=run, name="dataset-service-rpc", daemon=True)
        self._threads.add(thread)
        thread.start()
        return future

    def join(self) -> None:
        for thread in self._threads.copy():
            thread.join()


class Server:
    """A gRPC server with the health service. A waiting call has a thread of its own, so none starves another."""

    def __init__(self, host: str, port: int, credentials: Credentials, plaintext: bool) -> None:
        check_exposure(host, credentials.tls, plaintext)
        address = addresses.join(host, addresses.check_port(port))
        self._threads = _ThreadForEachCall()
        options = [
            *_OPTIONS,
            ("grpc.so_reuseport", 0),
            ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
        ]
        self.grpc = grpc.server(
            cast(ThreadPoolExecutor, self._threads),
            interceptors=[_TokenCheck(credentials.token)],
            options=options,
            maximum_concurrent_rpcs=limits.OPEN_CALLS,
        )
        self.health = health.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self.health, self.grpc)
        for name in ("", release.HEADER):  # the second says that it checks its callers' releases
            self.health.set(name, health_pb2.HealthCheckResponse.SERVING)
        try:
            if credentials.tls:
                self.port = self.grpc.add_secure_port(address, credentials.tls.server_credentials())
            else:
                self.port = self.grpc.add_insecure_port(address)
        except RuntimeError:
            raise UnavailableError(
                f"cannot listen on {address}: the port is in use, or the host is not this machine's. "
                "Choose another, or port 0 for any free one."
            ) from None

    def stop(self) -> None:
        self.grpc.stop(None).wait()
        self._threads.join()
