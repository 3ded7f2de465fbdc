"""Messages between a runner and its worker: a JSON header, then named tensors as raw bits."""

from __future__ import annotations

import json
import socket
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from parity.backend import Array

_LENGTH = struct.Struct("<Q")


def send(
    channel: socket.socket, header: Mapping[str, Any], tensors: Mapping[str, Array] | None = None
) -> None:
    arrays = tensors or {}
    layout = {name: (array.dtype.str, array.shape) for name, array in arrays.items()}
    text = json.dumps([header, layout]).encode()
    channel.sendall(_LENGTH.pack(len(text)) + text)
    for array in arrays.values():
        channel.sendall(array.tobytes())


def receive(channel: socket.socket) -> tuple[dict[str, Any], dict[str, Array]]:
    """The next message. Raises EOFError if the other side is gone."""
    (length,) = _LENGTH.unpack(_read(channel, _LENGTH.size))
    header, layout = json.loads(_read(channel, length))
    tensors = {}
    for name, (dtype, shape) in layout.items():
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        tensors[name] = np.frombuffer(_read(channel, size), dtype).reshape(shape)
    return header, tensors


def _read(channel: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        count = channel.recv_into(rest)
        if not count:
            raise EOFError
        rest = rest[count:]
    return data
