"""Serving stored blocks over `shm`, `tcp` and `grpc`."""

import contextlib
import logging
import os
import secrets
import socket
import threading
from collections.abc import Callable, Iterator

import grpc
import pyarrow as pa

from dataset_core import limits
from dataset_core.arrays import picks
from dataset_core.errors import AuthenticationError, UnavailableError, to_failure
from dataset_core.net import addresses
from dataset_core.net.rpc import Credentials
from dataset_core.net.security import REFUSAL, token_matches
from dataset_core.protos import service_pb2 as pb
from dataset_core.transfer import frames
from worker.store import Store, Stored

GRPC_FRAME_BYTES = 2 * limits.MIB

_log = logging.getLogger("dataset_service.worker")


class _Collector:
    """A file that keeps what is written to it. Large buffers arrive as views, not copies."""

    closed = False

    def __init__(self) -> None:
        self.parts: list[memoryview] = []

    def write(self, data: bytes | pa.Buffer) -> None:
        self.parts.append(memoryview(data).cast("B"))

    def flush(self) -> None: ...

    def close(self) -> None: ...


@contextlib.contextmanager
def encode(store: Store, request: pb.FetchRequest) -> Iterator[tuple[pb.FetchHeader, list[memoryview]]]:
    """The reply: the pieces that are still here, as one Arrow IPC stream. Raises ValueError if malformed."""
    if request.compression not in ("", *frames.COMPRESSIONS):
        raise ValueError("unknown compression")
    with store.pinned(piece.ticket for piece in request.pieces) as blocks:
        found = [_cut(store, block, piece) for block, piece in zip(blocks, request.pieces, strict=True) if block]
        collector = _Collector()
        if found:
            options = pa.ipc.IpcWriteOptions(
                compression=request.compression or None, use_threads=False, allow_64bit=True
            )
            sink = pa.BufferedOutputStream(pa.PythonFile(collector, "w"), 256 * 1024)
            with sink, pa.ipc.new_stream(sink, found[0].schema, options=options) as writer:
                for batch in found:
                    writer.write_batch(batch)
        sizes = [block.size if block else 0 for block in blocks]
        lengths = list(map(len, collector.parts))
        largest_at = sum(lengths[: lengths.index(max(lengths))]) if lengths else 0
        yield pb.FetchHeader(sizes=sizes, stream_bytes=sum(lengths), largest_at=largest_at), collector.parts


def _cut(store: Store, block: Stored, piece: pb.Piece) -> pa.RecordBatch:
    batch = store.read(block)
    if not 0 <= piece.start <= piece.stop <= len(batch):
        raise ValueError("rows out of range")
    try:
        return picks.cut(batch, frames.rows_of(piece))
    except IndexError as error:
        raise ValueError("rows out of range") from error


def grpc_handler(store: Store) -> grpc.GenericRpcHandler:
    def fetch(request: pb.FetchRequest, context: grpc.ServicerContext) -> Iterator[bytes]:
        try:
            with encode(store, request) as (header, parts):
                yield pb.FetchFrame(header=header).SerializeToString()
                for part in parts:
                    for start in range(0, len(part), GRPC_FRAME_BYTES):
                        yield frames.data_frame(part[start : start + GRPC_FRAME_BYTES])
        except ValueError as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))

    method: grpc.RpcMethodHandler[pb.FetchRequest, bytes]
    method = grpc.unary_stream_rpc_method_handler(fetch, pb.FetchRequest.FromString)
    return grpc.method_handlers_generic_handler(frames.WORKER_SERVICE, {"Fetch": method})


class SocketServer:
    """Accepts connections that present the token, and gives each a thread."""

    def __init__(self, listener: socket.socket, store: Store, credentials: Credentials) -> None:
        self._listener, self._store, self._token = listener, store, credentials.token
        self._tls = credentials.tls.context(server=True) if credentials.tls else None
        self._open: dict[socket.socket, threading.Thread] = {}
        self._closed = threading.Event()
        self._acceptor = threading.Thread(target=self._accept, name="dataset-service-accept", daemon=True)
        self._acceptor.start()

    def close(self) -> None:
        self._closed.set()
        frames.hang_up(self._listener)
        self._listener.close()
        self._acceptor.join()
        for connection, thread in list(self._open.items()):
            frames.hang_up(connection)
            thread.join()

    def serve(self, connection: socket.socket) -> None:
        raise NotImplementedError

    def _accept(self) -> None:
        while not self._closed.is_set():
            try:
                connection, _ = self._listener.accept()
                if len(self._open) >= limits.DATA_CONNECTIONS:
                    connection.close()
                    continue
                connection.settimeout(frames.SILENCE_SECONDS)
                if self._tls:
                    connection = self._tls.wrap_socket(connection, server_side=True, do_handshake_on_connect=False)
            except OSError:
                self._closed.wait(0.01)  # out of descriptors, or the peer gave up
                continue
            thread = threading.Thread(target=self._run, args=(connection,), name="dataset-service-data", daemon=True)
            self._open[connection] = thread
            thread.start()

    def _run(self, connection: socket.socket) -> None:
        try:
            greeting = frames.receive(connection, pb.Greeting, 2 * limits.TOKEN_BYTES)
            if not token_matches(greeting.token, self._token):
                frames.send(connection, pb.Greeting(failure=to_failure(AuthenticationError(REFUSAL))))
                return
            frames.send(connection, pb.Greeting())
            connection.settimeout(None)
            self.serve(connection)
        except (OSError, ValueError) as error:
            _log.debug("A data connection ended: %s", error)
        finally:
            connection.close()
            del self._open[connection]


class TcpServer(SocketServer):
    def __init__(
        self, host: str, port: int, store: Store, credentials: Credentials, pass_on: Callable[[pb.Receipt], None]
    ) -> None:
        self._pass_on = pass_on
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listener = socket.create_server((host, addresses.check_port(port)), family=family, backlog=1024)
        except OSError as error:
            raise UnavailableError(
                f"cannot listen on {addresses.join(host, port)}: {os.strerror(error.errno or 0)}"
            ) from error
        self.port: int = listener.getsockname()[1]
        super().__init__(listener, store, credentials)

    def serve(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        while True:
            request = frames.receive(connection, pb.FetchRequest, limits.FETCH_REQUEST_BYTES)
            if request.receipts_of:
                return self._witness(connection, request.receipts_of)
            connection.settimeout(frames.FETCH_SECONDS)  # a frozen client must not pin blocks for ever
            with encode(self._store, request) as (header, parts):
                frames.send(connection, header)
                for part in parts:
                    while len(part):
                        part = part[connection.send(part) :]
            connection.settimeout(None)

    def _witness(self, connection: socket.socket, member: str) -> None:
        size = frames.RECEIPT.size
        data = bytes(size)  # the last whole receipt, and what has come of the next
        with contextlib.suppress(OSError):
            while more := connection.recv(limits.MIB // 16):
                data += more
                data = data[-size - len(data) % size :]
        serial, row = frames.RECEIPT.unpack_from(data)
        if serial:
            self._pass_on(pb.Receipt(member=member, done_serial=serial, done_row=row))


class ShmServer(SocketServer):
    """Passes the store's descriptor, then pins the blocks of each request until the next one."""

    def __init__(self, store: Store, credentials: Credentials) -> None:
        self.name = f"dataset-service-{secrets.token_hex(12)}"
        listener = socket.socket(socket.AF_UNIX)
        listener.bind("\0" + self.name)  # the abstract namespace leaves no file behind
        listener.listen(1024)
        super().__init__(listener, store, credentials)

    def close(self) -> None:
        self._store.freeze()
        super().close()

    def serve(self, connection: socket.socket) -> None:
        socket.send_fds(connection, [b"."], [self._store.fd])
        request = pb.FetchRequest()
        while True:
            with self._store.pinned(piece.ticket for piece in request.pieces) as blocks:
                if blocks:
                    sizes = [block.size if block else 0 for block in blocks]
                    offsets = [block.offset if block else 0 for block in blocks]
                    may_keep = self._store.can_spare_pinned
                    frames.send(connection, pb.FetchHeader(sizes=sizes, offsets=offsets, may_keep=may_keep))
                request = frames.receive(connection, pb.FetchRequest, limits.FETCH_REQUEST_BYTES)
