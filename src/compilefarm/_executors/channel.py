"""Pickled messages over a socket. Large buffers travel beside the pickle, and are not copied on the way."""

import os
import pickle
import socket
import struct
from typing import Any

_LENGTH = struct.Struct("<Q")


def adopt(descriptor: int) -> socket.socket:
    """Take over a socket from another process, keeping it from any program that this one runs."""
    os.set_inheritable(descriptor, False)
    end = socket.socket(fileno=descriptor)
    end.setblocking(True)
    return end


def send(end: socket.socket, message: Any) -> None:
    buffers: list[pickle.PickleBuffer] = []
    data = pickle.dumps(message, protocol=5, buffer_callback=buffers.append)
    head = pickle.dumps(([len(buffer.raw()) for buffer in buffers], data))
    end.sendall(_LENGTH.pack(len(head)) + head)
    for buffer in buffers:
        end.sendall(buffer.raw())


def receive(end: socket.socket) -> Any:
    sizes, data = pickle.loads(_exactly(end, *_LENGTH.unpack(_exactly(end, _LENGTH.size))))
    return pickle.loads(data, buffers=[_exactly(end, size) for size in sizes])


def _exactly(end: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        if not (count := end.recv_into(rest)):
            raise EOFError
        rest = rest[count:]
    return data
