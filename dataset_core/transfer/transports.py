"""The ways to fetch pieces of blocks from a worker. Each failure to reach it is an OSError."""

import abc
import contextlib
import mmap
import os
import socket
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import grpc
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dataset_core import limits
from dataset_core.arrays import picks
from dataset_core.arrays.picks import Rows
from dataset_core.errors import AuthenticationError, from_failure
from dataset_core.net import addresses, rpc
from dataset_core.protos import service_pb2 as pb
from dataset_core.transfer import frames

Wanted = Sequence[tuple[int, Rows]]  # tickets, and rows of their blocks


class Transport(abc.ABC):
    """One connection, used by one thread at a time. Sending apart from receiving lets workers overlap."""

    lends = False  # whether pieces are views of the worker's memory
    fallback: tuple[str, str] | None = None  # its protocol and why no faster one is used, until that is logged

    @abc.abstractmethod
    def send(self, wanted: Wanted) -> None: ...

    @abc.abstractmethod
    def receive(self, wanted: Wanted) -> list[pa.RecordBatch | None]:
        """The pieces, None where the block is gone. Lent ones are valid until `release`."""

    def release(self) -> None:  # noqa: B027
        pass

    def loan(self) -> object | None:
        """If the one lent piece may be kept, an object that lives as long as any view of it. Release after that."""
        return None

    @abc.abstractmethod
    def interrupt(self) -> None:
        """Makes a call in progress fail. Any thread may call it."""

    @abc.abstractmethod
    def close(self) -> None: ...


class _SocketTransport(Transport):
    def __init__(self, connection: socket.socket, token: str) -> None:
        self._socket = connection
        frames.send(connection, pb.Greeting(token=token))
        greeting = frames.receive(connection, pb.Greeting, limits.MIB)
        if greeting.HasField("failure"):
            raise from_failure(greeting.failure)

    def _header(self) -> pb.FetchHeader:
        return frames.receive(self._socket, pb.FetchHeader, limits.FETCH_REQUEST_BYTES)

    def interrupt(self) -> None:
        frames.hang_up(self._socket)

    def close(self) -> None:
        self._socket.close()


class _Mapped(NamedTuple):
    memory: NDArray[np.uint8]
    batch: pa.RecordBatch


class ShmTransport(_SocketTransport):
    """Maps the worker's store. `maps` shares one mapping among the connections to a worker."""

    lends = True

    def __init__(self, name: str, token: str, maps: list[mmap.mmap]) -> None:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(frames.SILENCE_SECONDS)
            connection.connect("\0" + name)
            super().__init__(connection, token)
            _, fds, _, _ = socket.recv_fds(connection, 1, 1)
            if not fds:
                raise ConnectionError("the worker did not pass its store")
            try:
                maps += [] if maps else [mmap.mmap(fds[0], 0)]
            finally:
                os.close(fds[0])
            self._socket = connection.dup()
        self._memory = maps[0]
        self._blocks: dict[int, _Mapped] = {}  # the last request's, as the next often wants the same
        self._may_keep = self._interrupted = False

    def send(self, wanted: Wanted) -> None:
        frames.send(self._socket, pb.FetchRequest(pieces=[pb.Piece(ticket=ticket) for ticket, _ in wanted]))

    def receive(self, wanted: Wanted) -> list[pa.RecordBatch | None]:
        header, known, blocks = self._header(), self._blocks, {}
        for (ticket, _), offset, size in zip(wanted, header.offsets, header.sizes, strict=True):
            if size:
                blocks[ticket] = known.get(ticket) or self._map(offset, size)
        self._blocks, self._may_keep = blocks, header.may_keep and min(header.sizes) >= limits.LENT_BYTES
        return [picks.cut(blocks[ticket].batch, rows) if ticket in blocks else None for ticket, rows in wanted]

    def release(self) -> None:
        if self._interrupted:
            raise ConnectionError("it was interrupted")
        frames.send(self._socket, pb.FetchRequest())

    def loan(self) -> object | None:
        return self._blocks.popitem()[1].memory if self._may_keep else None

    def interrupt(self) -> None:
        """Hanging up would unpin blocks that are still being read."""
        self._interrupted = True
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RD)

    def _map(self, offset: int, size: int) -> _Mapped:
        memory = np.frombuffer(self._memory, np.uint8, size, offset)
        return _Mapped(memory, pa.ipc.open_stream(pa.py_buffer(memory)).read_next_batch())


class TcpTransport(_SocketTransport):
    def __init__(self, address: str, credentials: rpc.Credentials, compression: str) -> None:
        self._compression = compression
        host, port = addresses.split(address)
        connection = socket.create_connection((host, port), frames.SILENCE_SECONDS)
        try:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if tls := credentials.tls:
                connection = tls.context(server=False).wrap_socket(connection, server_hostname=tls.server_name or host)
            super().__init__(connection, credentials.token)
        except BaseException:
            connection.close()
            raise

    def send(self, wanted: Wanted) -> None:
        frames.send(self._socket, _request(wanted, self._compression))

    def receive(self, wanted: Wanted) -> list[pa.RecordBatch | None]:
        header = self._header()
        stream = _room_for(header)
        frames.fill(self._socket, memoryview(stream).cast("B"))
        return _decode(header, stream)


class ReceiptLine(TcpTransport):
    """Only for writing, which never waits."""

    def __init__(self, address: str, credentials: rpc.Credentials, member: str) -> None:
        super().__init__(address, credentials, "")
        frames.send(self._socket, pb.FetchRequest(receipts_of=member))
        self._socket.setblocking(False)
        if hasattr(socket, "TCP_CORK"):  # the kernel collects them, and sends the last when the process ends
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 1)

    def write(self, serial: int, row: int) -> None:
        if self._socket.send(frames.RECEIPT.pack(serial, row)) < frames.RECEIPT.size:
            raise ConnectionError("the worker does not read")


class GrpcTransport(Transport):
    def __init__(self, address: str, credentials: rpc.Credentials, compression: str) -> None:
        self._peer, self._credentials, self._compression = f"the worker at {address}", credentials, compression
        self._channel = credentials.channel(address)
        self._fetch: Callable[..., Iterator[bytes]] = self._channel.unary_stream(
            f"/{frames.WORKER_SERVICE}/Fetch", pb.FetchRequest.SerializeToString
        )
        self._frames: Iterator[bytes] = iter(())

    def send(self, wanted: Wanted) -> None:
        request = _request(wanted, self._compression)
        try:
            self._frames = self._fetch(request, metadata=self._credentials.metadata, timeout=frames.FETCH_SECONDS)
        except ValueError as error:  # interrupted
            raise ConnectionError(str(error)) from None

    def receive(self, wanted: Wanted) -> list[pa.RecordBatch | None]:
        try:
            header = pb.FetchFrame.FromString(next(self._frames)).header
            stream = _room_for(header)
            writer = pa.FixedSizeBufferWriter(stream)
            for frame in self._frames:
                writer.write(frames.frame_data(frame))
        except grpc.RpcError as failure:
            error = rpc.translate(failure, self._peer)
            raise error if isinstance(error, AuthenticationError) else ConnectionError(str(error)) from None
        return _decode(header, stream)

    def interrupt(self) -> None:
        self._channel.close()

    def close(self) -> None:
        self._channel.close()


class RelayTransport(GrpcTransport):
    """Has the dispatcher make the call."""

    def __init__(self, dispatcher: str, worker: str, credentials: rpc.Credentials, compression: str) -> None:
        super().__init__(dispatcher, credentials, compression)
        self._peer = f"no direct route, and none through {dispatcher}"
        relay: Callable[..., Iterator[bytes]] = self._channel.unary_stream(
            f"/{frames.DISPATCHER_SERVICE}/Relay", pb.RelayRequest.SerializeToString
        )
        self._fetch = lambda request, **options: relay(pb.RelayRequest(worker=worker, fetch=request), **options)


def _request(wanted: Wanted, compression: str) -> pb.FetchRequest:
    return pb.FetchRequest(pieces=[frames.to_piece(*each) for each in wanted], compression=compression)


def _room_for(header: pb.FetchHeader) -> pa.Buffer:
    shift = -header.largest_at % 64 // 8 * 8  # Arrow needs every buffer on a multiple of 8
    return pa.py_buffer(memoryview(pa.allocate_buffer(shift + header.stream_bytes))[shift:])


def _decode(header: pb.FetchHeader, stream: pa.Buffer) -> list[pa.RecordBatch | None]:
    options = pa.ipc.IpcReadOptions(use_threads=False)
    batches = iter(pa.ipc.open_stream(stream, options=options) if len(stream) else ())
    return [next(batches) if size else None for size in header.sizes]
