"""Plain sockets. Whole chunks go by ``sendfile`` and ``recv_into``, so neither end copies them or holds the GIL."""

from __future__ import annotations

import contextlib
import os
import socket
import struct
import time
from collections.abc import Callable, Iterator

import torch

from ...errors import SyncError, TransportError
from ...net.channel import Address, Channel
from ...net.frames import memory_of
from ...net.messages import encode
from ..messages import HEADER, NO_MORE, STILL_THERE, ChunkHeader, ChunkRequest
from .base import BEAT_SECONDS, Fetcher, Outgoing, Place

_UNKNOWN_SECONDS = 3.0  # A reader may ask a relay before the relay has been told to fetch.


def _block_for(sock: socket.socket, seconds: float) -> None:
    """The kernel's own deadline: with Python's, each call returns after the first few bytes."""
    sock.settimeout(None)
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
        sock.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", int(seconds), int(seconds % 1 * 1e6)))


def serve(
    channel: Channel,
    request: ChunkRequest,
    find: Callable[[ChunkRequest], Iterator[Outgoing | None] | None],
    timeout: float,
) -> None:
    sock = channel.socket
    _block_for(sock, timeout)
    with contextlib.suppress(SyncError, IndexError):  # The snapshot was given up, and the reader is told so.
        spoke = time.monotonic()
        for ready in _once_known(request, find):
            if ready is not None:
                _send(sock, ready)
            elif time.monotonic() - spoke < BEAT_SECONDS / 2:
                continue
            else:
                sock.sendall(STILL_THERE.pack())
            spoke = time.monotonic()
    sock.sendall(NO_MORE.pack())
    sock.recv(1)  # The reader closes first, once it has everything.


def _once_known(
    request: ChunkRequest, find: Callable[[ChunkRequest], Iterator[Outgoing | None] | None]
) -> Iterator[Outgoing | None]:
    deadline = time.monotonic() + _UNKNOWN_SECONDS
    while (chunks := find(request)) is None and request.wait and time.monotonic() < deadline:
        yield None
        time.sleep(0.005)
    yield from chunks or ()


def _send(sock: socket.socket, ready: Outgoing) -> None:
    sock.sendall(ready.header.pack(), socket.MSG_MORE if ready.header.size else 0)
    if ready.payload is not None:
        sock.sendall(memory_of(ready.payload))
        return
    for start, size in ready.spans:
        offset = ready.segment.file_offset(start)
        while size:
            sent = os.sendfile(sock.fileno(), ready.segment.fd, offset, size)
            offset, size = offset + sent, size - sent


class TcpTransport:
    def __init__(self, address: str, fetcher: Fetcher) -> None:
        self._address, self._fetcher = Address.parse(address), fetcher
        self._channel: Channel | None = None
        self._aborted = False

    def fetch(
        self, request: ChunkRequest, place: Place | None
    ) -> Iterator[tuple[ChunkHeader, torch.Tensor | None]]:
        channel = self._channel = Channel.connect(self._address, self._fetcher.silence)
        try:
            channel.send(encode(request))
            _block_for(channel.socket, BEAT_SECONDS)
            raw, wanted = bytearray(HEADER.size), set(request.chunks)
            while wanted:
                self._receive(channel.socket, memoryview(raw))
                if (header := ChunkHeader.unpack(raw)) == NO_MORE:
                    return
                if header == STILL_THERE:
                    continue
                size = self._fetcher.partition.size(header.chunk) if header.chunk in wanted else -1
                shorter = header.width or (request.boxes is not None and header.size != size)
                if not (0 <= header.size < size if shorter else header.size == size):
                    raise TransportError("it sent something other than what was asked for")
                wanted.remove(header.chunk)
                if place is None or header.width:
                    payload = torch.empty(header.size, dtype=torch.uint8)
                    self._receive(channel.socket, memory_of(payload))
                    yield header, payload
                    continue
                for view in place(header.chunk):
                    self._receive(channel.socket, view)
                yield header, None
        finally:
            channel.close()

    def _receive(self, sock: socket.socket, view: memoryview) -> None:
        heard = time.monotonic()
        while len(view):
            if self._aborted:
                raise TransportError("the transfer was aborted")
            try:
                count = sock.recv_into(view, 0, socket.MSG_WAITALL)
            except BlockingIOError:
                if time.monotonic() - heard > self._fetcher.silence:
                    raise TimeoutError(f"it was silent for {self._fetcher.silence:g} s") from None
                continue
            if not count:
                raise ConnectionResetError("it closed the connection")
            view, heard = view[count:], time.monotonic()
            self._fetcher.tick()

    def abort(self) -> None:
        self._aborted = True
        if self._channel is not None:
            self._channel.interrupt()
