"""What travels between a client and a worker: length-prefixed messages, and the pieces they ask for."""

import contextlib
import socket
import struct
from typing import TypeVar

import numpy as np
from google.protobuf.message import DecodeError, Message

from dataset_core.arrays.picks import Rows
from dataset_core.protos import service_pb2 as pb

M = TypeVar("M", bound=Message)

PROTOCOLS = ("shm", "tcp", "grpc")  # fastest first
SILENCE_SECONDS = 5.0  # that either end waits for a connection or an answer
FETCH_SECONDS = 60.0  # for a whole reply
RECEIPT = struct.Struct("<qq")
COMPRESSIONS = ("lz4", "zstd")
WORKER_SERVICE = pb.DESCRIPTOR.services_by_name["Worker"].full_name
DISPATCHER_SERVICE = pb.DESCRIPTOR.services_by_name["Dispatcher"].full_name


def send(connection: socket.socket, message: Message) -> None:
    body = message.SerializeToString()
    connection.sendall(len(body).to_bytes(4, "little") + body)


def receive(connection: socket.socket, kind: type[M], limit: int) -> M:
    prefix = bytearray(4)
    fill(connection, memoryview(prefix))
    size = int.from_bytes(prefix, "little")
    if size > limit:
        raise ConnectionError(f"a frame of {size:,} bytes is over the limit of {limit:,}")
    body = bytearray(size)
    fill(connection, memoryview(body))
    try:
        return kind.FromString(bytes(body))
    except DecodeError as error:
        raise ConnectionError(f"malformed frame: {error}") from error


def fill(connection: socket.socket, target: memoryview) -> None:
    while len(target):
        count = connection.recv_into(target)
        if not count:
            raise ConnectionError("the connection was closed")
        target = target[count:]


def data_frame(data: memoryview) -> bytes:
    """`FetchFrame(data=data)`, serialised. Going through protobuf would copy it twice more on each side."""
    size = len(data)
    return b"".join((bytes([2 << 3 | 2, *(size >> bit & 127 | 128 for bit in (0, 7, 14)), size >> 21]), data))


def frame_data(frame: bytes) -> memoryview:
    """The data of a serialised FetchFrame that holds nothing else. It follows the tag and the length."""
    return memoryview(frame)[next(at for at in range(1, 6) if frame[at] < 128) + 1 :]


def to_piece(ticket: int, rows: Rows) -> pb.Piece:
    if isinstance(rows, range):
        return pb.Piece(ticket=ticket, start=rows.start, stop=rows.stop)
    return pb.Piece(ticket=ticket, rows=rows.astype("<i4", copy=False).tobytes())


def rows_of(piece: pb.Piece) -> Rows:
    return np.frombuffer(piece.rows, "<i4") if piece.rows else range(piece.start, piece.stop)


def hang_up(connection: socket.socket) -> None:
    """Wakes any thread that is blocked on the socket, which closing it would not."""
    with contextlib.suppress(OSError):
        socket.socket.shutdown(connection, socket.SHUT_RDWR)  # not SSLSocket's, which unwraps it
