"""Links that an event loop reads, so that any number of them need one thread between them."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator
from concurrent.futures import Future
from typing import cast

import torch

from . import frames
from .channel import Address, Channel, check_size
from .link import DIED, Link
from .messages import Json, T
from .rpc import SilenceError
from .threads import background

_CONNECT_SECONDS = 5.0


class _LoopChannel(asyncio.Protocol):
    """What is sent during one turn of the loop leaves in one write."""

    link: Link
    _transport: asyncio.Transport

    def __init__(self, channel: Channel) -> None:
        self.socket, self.limit = channel.socket, channel.limit
        self._loop = asyncio.get_running_loop()
        self._unsent: list[bytes | memoryview] = []
        self._unread = bytearray()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)  # uvloop's is not a subclass.

    def send(self, message: Json | list[Json]) -> None:
        parts = frames.encode(message)
        check_size(sum(map(len, parts)), self.limit)
        if not self._unsent:
            self._loop.call_soon(self._flush)
        self._unsent += parts

    def _flush(self) -> None:
        parts, self._unsent = self._unsent, []
        if parts and not self._transport.is_closing():
            self._transport.write(b"".join(parts))

    def data_received(self, data: bytes) -> None:
        unread, start = self._unread, 0
        unread += data
        while len(unread) - start >= frames.PREFIX.size:
            text_size, body_size = frames.PREFIX.unpack_from(unread, start)
            text = start + frames.PREFIX.size
            if (end := text + text_size + body_size) > len(unread):
                break
            body = frames.NO_BYTES
            if body_size:
                body = torch.frombuffer(unread[text + text_size : end], dtype=torch.uint8)
            self.link.deliver(frames.decode(unread[text : text + text_size], body), None)
            start = end
        del unread[:start]

    def connection_lost(self, error: Exception | None) -> None:
        self.link.close(ConnectionError(f"it {DIED}"))

    def interrupt(self) -> None:
        self._transport.abort()


@contextlib.asynccontextmanager
async def linked(address: Address, timeout: float) -> AsyncIterator[Link]:
    """A link to a server, with its heartbeats kept. Only the loop's thread may use it."""
    connecting = background(Channel.connect, address, min(timeout, _CONNECT_SECONDS))
    try:
        channel = await asyncio.wrap_future(connecting)
    except TimeoutError:
        raise SilenceError(f"{address.where} is silent") from None
    except OSError as error:
        raise ConnectionError(f"{address.where} is unreachable: {error}") from None
    except asyncio.CancelledError:
        connecting.add_done_callback(lambda done: None if done.exception() else done.result().close())
        raise
    connection = _LoopChannel(channel)
    link = connection.link = Link(connection, timeout)
    await asyncio.get_running_loop().create_connection(lambda: connection, sock=channel.socket)

    async def beat() -> None:
        while (reason := link.beat()) is None:
            await asyncio.sleep(link.interval / 2)
        link.close(SilenceError(f"it {reason}"))

    beating = asyncio.create_task(beat())
    try:
        yield link
    finally:
        beating.cancel()
        link.close(SilenceError("it stopped answering"))


async def answer_of(asked: Future[T]) -> T:
    """For a future that only this loop's thread completes: quicker than ``asyncio.wrap_future``."""
    done = asyncio.get_running_loop().create_future()
    asked.add_done_callback(lambda _: None if done.done() else done.set_result(None))
    try:
        await done
    finally:
        asked.cancel()
    return asked.result()
