"""The connection between the first rank and one worker or rank: requests both ways, and heartbeats.

It tells each side at once when the other dies, and within the timeout when the other freezes or is cut off.
"""

from __future__ import annotations

import contextlib
import itertools
import select
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from .. import errors
from ..net.channel import Channel
from .protocol import Answer, Ask, Beat, Message, Request, T, decode, encode

DIED = "closed its connection: it has died"
Handler = Callable[[Request[Any], Future[Any]], None]
"""Gets a request and the future for its answer, on the link's own thread. It must not block."""


class Link:
    """Either end. Any number of requests may be open, and they are answered in any order.

    Args:
        channel: The connection.
        timeout: Seconds without a sign of life, or of progress, after which the other end is given up.
        lost_as: Makes the error for that, from what happened to the other end.
        stalled: For how long this end's own work has not progressed.

    Attributes:
        lost: Resolves to the error that ended the link, before any open request fails with it.
    """

    def __init__(
        self,
        channel: Channel,
        timeout: float,
        lost_as: Callable[[str], Exception],
        stalled: Callable[[], float] = lambda: 0.0,
    ) -> None:
        channel.socket.settimeout(timeout)
        self.timeout = timeout
        self.interface: str = channel.socket.getsockname()[0]
        self.lost: Future[Exception] = Future()
        self._channel, self._lost_as, self._stalled = channel, lost_as, stalled
        self._open: dict[int, Future[Any]] = {}
        self._numbers = itertools.count()
        self._closing = threading.Lock()

    def ask(self, request: Request[T]) -> Future[T]:
        """The answer, or the other end's error. It fails when the link does, so waiting for it is bounded."""
        answer: Future[T] = Future()
        self._open[number := next(self._numbers)] = answer
        self._send(Ask(number, request))
        if self.lost.done():
            self._fail_open()
        return answer

    def _send(self, message: Message) -> None:
        try:
            self._channel.send(encode(message))
        except OSError:
            self._channel.interrupt()  # That ends run(), the one place where a loss is handled.

    def run(self, handle: Handler) -> None:
        """Receive until the link is lost."""
        reason = DIED
        try:
            with contextlib.suppress(OSError, ValueError):
                reason = self._receive(handle)
        finally:
            self.close(self._lost_as(reason))

    def _receive(self, handle: Handler) -> str:
        interval = min(1.0, self.timeout / 8)
        poller = select.poll()
        poller.register(self._channel.socket, select.POLLIN)
        heard = spoke = time.monotonic()
        while True:
            if poller.poll(1000 * interval / 2):
                message, heard = decode(self._channel.receive()), time.monotonic()
                if isinstance(message, Beat) and message.stalled > self.timeout:
                    return f"made no progress for {self.timeout:g} s"
                self._deliver(message, handle)
                del message
            elif time.monotonic() - heard > self.timeout - interval / 2:
                return f"was silent for {self.timeout:g} s: it is frozen or cut off"
            if time.monotonic() - spoke > interval:
                self._send(Beat(self._stalled()))
                spoke = time.monotonic()

    def _deliver(self, message: Message, handle: Handler) -> None:
        if isinstance(message, Ask):
            number = message.number
            answer: Future[object] = Future()
            answer.add_done_callback(lambda done: self._answer(number, done))
            handle(message.request, answer)
        elif isinstance(message, Answer) and (asked := self._open.pop(message.number, None)):
            if message.error is None:
                asked.set_result(message.result)
            else:
                asked.set_exception(errors.from_message(message.error))

    def _answer(self, number: int, done: Future[object]) -> None:
        if (error := done.exception()) is None:
            self._send(Answer(number, done.result()))
        else:
            self._send(Answer(number, error=errors.with_traceback(error)))

    def close(self, error: Exception) -> None:
        self._channel.interrupt()
        if self._closing.acquire(blocking=False):
            self.lost.set_result(error)
            self._fail_open()

    def _fail_open(self) -> None:
        for number in list(self._open):
            if (answer := self._open.pop(number, None)) is not None:
                answer.set_exception(self.lost.result())
