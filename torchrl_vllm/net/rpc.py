"""Servers and clients over links. A timeout is time without a sign of life, so a slow call may take longer."""

from __future__ import annotations

import concurrent.futures
import contextlib
import os
import select
import socket
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any

from .. import errors
from .channel import LOOPBACK, MAX_MESSAGE_BYTES, Address, Channel, Listener
from .link import Link, PendingAnswer
from .messages import Json, Request, T, arguments_of, decode, make
from .threads import background

Methods = Mapping[str, Callable[..., Any]]
LATER = object()
"""What a method returns once it has taken over :func:`current_reply`."""
_caller = threading.local()
_PROBES = {socket.TCP_KEEPIDLE: 2, socket.TCP_KEEPINTVL: 1, socket.TCP_USER_TIMEOUT: 25_000}
_clients: weakref.WeakSet[Client] = weakref.WeakSet()


def current_reply() -> PendingAnswer | None:
    """The reply to the call that this thread is answering, if that came over a link."""
    return getattr(_caller, "reply", None)


def pulse() -> None:
    """Tell the client of the current call that it is progressing. Raises OSError if the client left."""
    if (reply := current_reply()) is not None and not reply.link.send({}):
        raise ConnectionResetError("the client has left")


def patiently(future: Future[T]) -> T:
    """The result of work that has deadlines of its own, with pulses while it lasts."""
    while not concurrent.futures.wait([future], 0.25).done:
        pulse()
    return future.result()


def pulsing(function: Callable[..., T], *arguments: object) -> T:
    """Run slow work with pulses. It has ended when this returns or raises."""
    if current_reply() is None:
        return function(*arguments)
    future = background(function, *arguments)
    try:
        return patiently(future)
    finally:
        concurrent.futures.wait([future])


def caller_left() -> bool:
    """Whether the client of the current call has given up on it."""
    if (reply := current_reply()) is None:
        return False
    poller = select.poll()
    poller.register(reply.link.channel.socket, select.POLLRDHUP)
    return bool(poller.poll(0))


def presence() -> Callable[[], bool]:
    """Says, at any later time, whether the process that made the current call lives, even if it is stopped.

    Its kernel keeps the connection open and answers our probes. A host that is silent for 25 s counts as dead.
    """
    if (reply := current_reply()) is None:
        return getattr(_caller, "presence", None) or (lambda: True)
    link = reply.link
    for option, value in _PROBES.items():
        link.channel.socket.setsockopt(socket.IPPROTO_TCP, option, value)
    return lambda: not link.lost.done()


@contextlib.contextmanager
def called_by(caller_lives: Callable[[], bool]) -> Iterator[None]:
    """Gives :func:`presence` its answer, for a call that has come some other way."""
    _caller.presence = caller_lives
    try:
        yield
    finally:
        _caller.presence = None


def reply_limit() -> int | None:
    """The size of the largest reply that the current call can get, if it came over a channel."""
    reply = current_reply()
    return None if reply is None else reply.link.channel.limit


def if_undelivered(undo: Callable[[], None]) -> None:
    """Have ``undo`` run if the reply to the current call cannot be sent."""
    if (reply := current_reply()) is not None:
        reply.undo = undo


class SilenceError(ConnectionError):
    """The other end is there, but says nothing: it is frozen, or cut off."""


def by_type(handlers: Mapping[type[Request[Any]], Callable[[Any], object]]) -> Methods:
    """Methods that each take one typed request."""

    def method(kind: type[Request[Any]]) -> Callable[..., object]:
        return lambda **arguments: handlers[kind](make(kind.op, arguments))

    return {kind.op: method(kind) for kind in handlers}


def serve(
    methods: Methods,
    host: str = LOOPBACK,
    port: int = 0,
    token: str | None = None,
    limit: int = MAX_MESSAGE_BYTES,
) -> Listener:
    """Answer calls to ``methods``, on one thread for each connection."""

    def handle(method: str, arguments: Json, reply: PendingAnswer) -> None:
        _caller.reply = reply
        try:
            result = methods[method](**arguments)
        except Exception as error:
            reply.set_exception(error)
        else:
            if result is not LATER:
                reply.set_result(result)
        finally:
            _caller.reply = None  # The result may be large, and the next request may be long in coming.

    def answer(channel: Channel) -> None:
        link = Link(channel, None, describe=errors.to_message)
        link.run(handle)
        link.cancel_owed()

    return Listener(answer, host, port, token, limit)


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
        return decode(self.call(request.op, timeout, **arguments_of(request)))

    def call(self, method: str, timeout: float, /, **args: Any) -> Any:
        channel = None
        try:
            channel = self._channel(timeout)
            self._busy.add(channel)
            reply = Link.ask_alone(channel, method, args)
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

    def __del__(self) -> None:
        if hasattr(self, "_idle"):
            self._drop_idle()


def _let_go_of_inherited() -> None:
    """A forked child must not use its parent's connections, nor keep them open when the parent dies."""
    for client in list(_clients):
        client._idle, client._busy = [*client._idle, *client._busy], set()
        client._drop_idle()


os.register_at_fork(after_in_child=_let_go_of_inherited)
