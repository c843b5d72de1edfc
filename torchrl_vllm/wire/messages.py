"""What is said to whoever holds chunks, a rank or a worker, and what precedes each chunk that it sends."""

from __future__ import annotations

import struct
from typing import NamedTuple

from ..net.messages import Message, Request
from .layout import Box


class Machine(Message):
    """Nodes with the same ``host`` can map each other's memory."""

    host: str
    gpu: str | None
    torch: str


class ChunkRequest(Message):
    """Chunks of snapshot ``id``, as deltas against ``base`` where possible. With ``wait``, also those to come.

    With ``boxes``, a chunk may be trimmed to the bytes that lie inside them. It is then shorter.
    """

    id: int
    base: int | None
    chunks: list[int]
    wait: bool = True
    boxes: dict[str, Box] | None = None


class ChunkHeader(NamedTuple):
    """What precedes each chunk's bytes. A delta has ``changes`` values of ``width`` bytes; others have no width."""

    chunk: int
    size: int = 0
    width: int = 0
    changes: int = 0
    checksum: str = ""

    def pack(self) -> bytes:
        return HEADER.pack(*self[:4], self.checksum.encode())

    @classmethod
    def unpack(cls, data: bytes | bytearray) -> ChunkHeader:
        chunk, size, width, changes, checksum = HEADER.unpack(data)
        return cls(chunk, size, width, changes, checksum.rstrip(b"\0").decode("latin-1"))


HEADER = struct.Struct("<qqqq40s")
STILL_THERE, NO_MORE = ChunkHeader(-1), ChunkHeader(-2)


class Listen(Request[str]):
    """Serve chunks, and say where. A node that reaches the first rank by loopback uses that rank's addresses."""

    token: str
    bind: str
    advertise: str
    ports: tuple[int, int] | None


class GroupAddress(Message):
    """How to join a collective's group."""

    host: str
    port: int
    key: str
    backend: str
    size: int


class Join(Request[None]):
    attempt: int
    address: GroupAddress
    rank: int


class Abort(Request[None]):
    """Stop fetching or broadcasting for this attempt."""

    attempt: int
