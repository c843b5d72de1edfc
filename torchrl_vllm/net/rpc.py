"""Calls over channels. A timeout is time without a sign of life, so a slow call may take longer."""

from __future__ import annotations

import concurrent.futures
import os
import select
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, TypeVar

from .. import errors
from .channel import LOOPBACK, MAX_MESSAGE_BYTES, Address, Channel, Listener, OversizeError
from .threads import background

T = TypeVar("T")
_caller = threading.local()


def pulse() -> None:
    """Tell the client of the current call that it is progressing. Raises OSError if the client left."""
    channel = getattr(_caller, "channel", None)
    if channel is not None:
        channel.send({})


def patiently(future: Future[T]) -> T:
    """The result of work that has deadlines of its own, with pulses while it lasts."""
    while not concurrent.futures.wait([future], 0.25).done:
        pulse()
    return future.result()


def pulsing(function: Callable[..., T], *arguments: object) -> T:
    """Run slow work with pulses. It has ended when this returns or raises."""
    if getattr(_caller, "channel", None) is None:
        return function(*arguments)
    future = background(function, *arguments)
    try:
        return patiently(future)
    finally:
        concurrent.futures.wait([future])


def caller_left() -> bool:
    """Whether the client of the current call has given up on it."""
    if (channel := getattr(_caller, "channel", None)) is None:
        return False
    poller = select.poll()
    poller.register(channel.socket, select.POLLRDHUP)
    return bool(poller.poll(0))


def reply_limit() -> int | None:
    """The size of the largest reply that the current call can get, if it came over a channel."""
    channel = getattr(_caller, "channel", None)
    return channel and channel.limit


def if_undelivered(undo: Callable[[], None]) -> None:
    """Have ``undo`` run if the reply to the current call cannot be sent."""
    _caller.undo = undo


class SilenceError(ConnectionError):
    """The other end is there, but says nothing: it is frozen, or cut off."""


def serve(
    methods: Mapping[str, Callable[..., Any]],
    host: str = LOOPBACK,
    port: int = 0,
    token: str | None = None,
    limit: int = MAX_MESSAGE_BYTES,
) -> Listener:
    """Answer calls to ``methods``, on one thread for each connection."""

    def answer(channel: Channel) -> None:
        _caller.channel = channel
        channel.socket.settimeout(None)  # An idle client may stay; TCP keep-alive finds dead ones.
        while True:
            request, _caller.undo = channel.receive(), None
            try:
                reply = {"result": methods[request["method"]](**request["args"])}
            except Exception as error:
                reply = {"error": errors.to_message(error)}
            try:
                channel.send(reply)
            except (OversizeError, TypeError, OSError) as error:
                if _caller.undo is not None:
                    _caller.undo()
                channel.send({"error": errors.to_message(error)})
            del request, reply  # They may be large, and the next request may be long in coming.

    return Listener(answer, host, port, token, limit)


class Client:
    """Calls a server from any thread, and from forked or unpickled copies.

    A call that gets no answer raises ConnectionError; any other exception is the server's own.
    """

    def __init__(self, address: Address | str) -> None:
        self.address = Address.parse(address) if isinstance(address, str) else address
        self._pid = os.getpid()
        self._idle: list[Channel] = []
        self._busy: set[Channel] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return Client, (self.address,)

    def call(self, method: str, timeout: float, /, **args: Any) -> Any:
        channel = None
        try:
            channel = self._channel(timeout)
            self._busy.add(channel)
            channel.send({"method": method, "args": args})
            while not (reply := channel.receive()):
                pass
        except BaseException as error:
            if channel is not None:
                self._busy.discard(channel)
                channel.close()
            if isinstance(error, TimeoutError):
                raise SilenceError(f"{self.address.where} was silent for {timeout:g} s") from None
            if isinstance(error, OSError) and not isinstance(error, PermissionError):
                self._drop_idle()
                raise ConnectionError(f"{self.address.where} is unreachable: {error}") from None
            raise
        self._busy.discard(channel)
        self._idle.append(channel)
        if "error" in reply:
            raise errors.from_message(reply["error"])
        return reply["result"]

    def _channel(self, timeout: float) -> Channel:
        if self._pid != os.getpid():
            self._drop_idle()  # The parent's.
            self._pid, self._busy = os.getpid(), set()
        try:
            channel = self._idle.pop()
        except IndexError:
            return Channel.connect(self.address, timeout)
        if channel.socket.gettimeout() != timeout:
            channel.socket.settimeout(timeout)
        return channel

    def _drop_idle(self) -> None:
        idle, self._idle = self._idle, []
        for channel in idle:
            channel.socket.close()

    def close(self) -> None:
        """Fail the calls in flight and drop all connections. A later call connects again."""
        if self._pid == os.getpid():
            for channel in list(self._busy):
                channel.interrupt()
        self._drop_idle()

    def __del__(self) -> None:
        if hasattr(self, "_idle"):
            self._drop_idle()
