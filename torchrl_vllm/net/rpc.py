"""Servers and clients over links. A timeout is time without a sign of life, so a slow call may take longer."""

from __future__ import annotations

import concurrent.futures
import os
import select
import socket
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from .. import errors
from .channel import LOOPBACK, MAX_MESSAGE_BYTES, Address, Channel, Listener
from .link import Link, PendingAnswer
from .messages import Json, Request, T, decode, encode
from .threads import background

_PROBES = {socket.TCP_KEEPIDLE: 2, socket.TCP_KEEPINTVL: 1, socket.TCP_USER_TIMEOUT: 25_000}
_clients: weakref.WeakSet[Client] = weakref.WeakSet()


class SilenceError(ConnectionError):
    """The other end is there, but says nothing: it is frozen, or cut off."""


class Caller:
    """Whoever waits for a request's answer. This one is in the server's own process, and needs no signs of life.

    Attributes:
        limit: The size of the largest answer that it can get.
    """

    limit: int | None = None

    def pulse(self) -> None:
        """Tell it that its request is progressing. Raises OSError if it has left."""

    def run(self, function: Callable[..., T], *arguments: object) -> T:
        """Do slow work that has deadlines of its own, with pulses. It has ended when this returns or raises."""
        return function(*arguments)

    def has_left(self) -> bool:
        """Whether it has given up on this request."""
        return False

    def presence(self) -> Callable[[], bool]:
        """Says, at any later time, whether its process lives, even if that is stopped."""
        return lambda: True

    def if_undelivered(self, undo: Callable[[], None]) -> None:
        """Have ``undo`` run if the answer cannot be sent."""


class LinkedCaller(Caller):
    """A handler that returns this caller's ``answer`` undertakes to complete it later."""

    def __init__(self, answer: PendingAnswer) -> None:
        self.answer, self.limit = answer, answer.link.channel.limit

    def pulse(self) -> None:
        if not self.answer.link.send({}):
            raise ConnectionResetError("the client has left")

    def run(self, function: Callable[..., T], *arguments: object) -> T:
        work = background(function, *arguments)
        try:
            while not concurrent.futures.wait([work], 0.25).done:
                self.pulse()
        finally:
            concurrent.futures.wait([work])
        return work.result()

    def has_left(self) -> bool:
        poller = select.poll()
        poller.register(self.answer.link.channel.socket, select.POLLRDHUP)
        return bool(poller.poll(0))

    def presence(self) -> Callable[[], bool]:
        """Its kernel keeps the connection open and answers our probes. A host that is silent for 25 s is dead."""
        link = self.answer.link
        for option, value in _PROBES.items():
            link.channel.socket.setsockopt(socket.IPPROTO_TCP, option, value)
        return lambda: not link.lost.done()

    def if_undelivered(self, undo: Callable[[], None]) -> None:
        self.answer.undo = undo


Handlers = Mapping[type[Request[Any]], Callable[[Any, Any], object]]
"""For each kind of request, a function of the request and its :class:`Caller`."""


def handler_for(request: Request[Any], handlers: Handlers) -> Callable[[Any, Any], Any]:
    if type(request) not in handlers:
        raise ValueError(f"This server does not answer {type(request).__name__}. Check its address.")
    return handlers[type(request)]


def result_of(request: Request[T], envelope: Json) -> T:
    if "error" in envelope:
        raise errors.from_message(envelope["error"])
    return decode(envelope["result"], request.answer_type)


def serve(
    handlers: Handlers,
    host: str = LOOPBACK,
    port: int = 0,
    token: str | None = None,
    limit: int = MAX_MESSAGE_BYTES,
) -> Listener:
    """Answer requests, on one thread for each connection."""

    def handle(request: Request[Any], answer: PendingAnswer) -> None:
        try:
            result = handler_for(request, handlers)(request, LinkedCaller(answer))
        except Exception as error:
            answer.set_exception(error)
        else:
            if result is not answer:
                answer.set_result(result)

    def run_link(channel: Channel) -> None:
        link = Link(channel, None, describe=errors.to_message)
        link.run(handle)
        link.cancel_owed()

    return Listener(run_link, host, port, token, limit)


class Client:
    """Calls a server from any thread, and from forked or unpickled copies.

    A call that gets no answer raises ConnectionError; any other exception is the server's own.
    """

    def __init__(self, address: Address | str) -> None:
        self.address = Address.parse(address) if isinstance(address, str) else address
        self._idle: list[Channel] = []
        self._busy: set[Channel] = set()
        _clients.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Client, (self.address,)

    def ask(self, request: Request[T], timeout: float) -> T:
        """It has a connection to itself, and so needs no thread to read the answer."""
        channel = None
        try:
            channel = self._channel(timeout)
            self._busy.add(channel)
            channel.send({"method": request.op, "args": encode(request)})
            while not (envelope := channel.receive()):  # A pulse.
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
        return result_of(request, envelope)

    def _channel(self, timeout: float) -> Channel:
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
        for channel in list(self._busy):
            channel.interrupt()
        self._drop_idle()

    def let_go_after_fork(self) -> None:
        """A child must not use its parent's connections, nor keep them open when the parent dies."""
        self._idle, self._busy = [*self._idle, *self._busy], set()
        self._drop_idle()

    def __del__(self) -> None:
        if hasattr(self, "_idle"):
            self._drop_idle()


def _let_go_of_inherited() -> None:
    for client in list(_clients):
        client.let_go_after_fork()


os.register_at_fork(after_in_child=_let_go_of_inherited)
