"""The one request layer: requests both ways on a connection, answered in any order, and heartbeats.

A frame holds one envelope, or a list of them:

- ``{"method", "args", "number"}`` asks. One that is alone on its link needs no number.
- ``{"number", "result"}`` or ``{"number", "error"}`` answers, and ``{"number", "note"}`` gives a part ahead.
- ``{"cancel": number}`` withdraws a request.
- ``{"stalled": seconds}`` is a heartbeat, and ``{}`` says that a lone request is progressing.
"""

from __future__ import annotations

import contextlib
import itertools
import queue
import select
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import Any, NamedTuple, Protocol

from .. import errors
from .channel import Channel, OversizeError
from .messages import Json, MisfitError, Request, T, decode, decode_request, encode
from .threads import run_into, spawn

DIED = "closed its connection: it has died"


class Sender(Protocol):
    """The sending half of a connection."""

    socket: socket.socket
    limit: int

    def send(self, message: Json | list[Json]) -> None: ...

    def interrupt(self) -> None: ...


class PendingAnswer(Future[Any]):
    """The answer to a request from the other end. It is cancelled if that end withdraws the request.

    Attributes:
        undo: Runs if the result cannot be sent.
    """

    def __init__(self, link: Link, number: int | None) -> None:
        super().__init__()
        self.link, self.number = link, number
        self.undo: Callable[[], None] | None = None

    def note(self, value: object) -> None:
        self.link.send({"number": self.number, "note": encode(value)})


Handler = Callable[[Request[Any], PendingAnswer], None]
"""Gets each request, on the thread that reads the link."""


class _Asked(NamedTuple):
    answer: Future[Any]
    answer_type: object
    on_note: Callable[[Any], None] | None


class Link:
    """Either end. It knows at once when the other dies, and within the timeout when that freezes or is cut off.

    Args:
        channel: The connection.
        timeout: Seconds without a sign of life, or of progress, after which the other end is given up. With
            None there are no heartbeats.
        lost_as: Makes the error for that, from what happened to the other end.
        stalled: For how long this end's own work has not progressed.
        describe: Puts an error into words for the other end.

    Attributes:
        lost: Resolves to the error that ended the link, before any open request fails with it.
        heard: When the other end last sent anything.
        other_stalled: What its last heartbeat said.
    """

    def __init__(
        self,
        channel: Sender,
        timeout: float | None,
        lost_as: Callable[[str], Exception] = ConnectionError,
        stalled: Callable[[], float] = lambda: 0.0,
        describe: Callable[[BaseException], list[str]] = errors.with_traceback,
    ) -> None:
        self.channel, self.timeout, self.stalled = channel, timeout, stalled
        self.interface: str = channel.socket.getsockname()[0]
        self.lost: Future[Exception] = Future()
        self.heard = self._spoke = time.monotonic()
        self.other_stalled = 0.0
        self._lost_as, self._describe = lost_as, describe
        self._asked: dict[int, _Asked] = {}
        self._owed: dict[int, PendingAnswer] = {}
        self._numbers = itertools.count()
        self._outbox: queue.SimpleQueue[Json | threading.Event | None] | None = None
        self._closing = threading.Lock()

    # Asking

    def ask(self, request: Request[T], on_note: Callable[[Any], None] | None = None) -> Future[T]:
        """The answer, or the other end's error. It fails when the link does, so waiting for it is bounded."""
        answer: Future[T] = Future()
        number = next(self._numbers)
        self._asked[number] = _Asked(answer, request.answer_type, on_note)
        answer.add_done_callback(lambda _: self._withdraw(number))
        try:
            self.send({"method": request.op, "args": encode(request), "number": number})
        except (OversizeError, TypeError):
            del self._asked[number]
            raise
        if self.lost.done():
            self._fail_open()
        return answer

    def _withdraw(self, number: int) -> None:
        if self._asked.pop(number, None):
            self.send({"cancel": number})

    # Sending

    def send(self, envelope: Json) -> bool:
        """False if the other end has left."""
        if self._outbox is not None:
            self._outbox.put(envelope)
            return not self.lost.done()
        try:
            self.channel.send(envelope)
        except OSError:
            self.channel.interrupt()  # That ends the reading, the one place where a loss is handled.
            return False
        return True

    def send_in_background(self, timeout: float) -> None:
        """From now on, sending never waits for the other end, and both ends owe each other heartbeats."""
        self.timeout, self.heard = timeout, time.monotonic()
        self.channel.socket.settimeout(timeout)
        outbox: queue.SimpleQueue[Json | threading.Event | None] = queue.SimpleQueue()
        self._outbox = outbox

        def write() -> None:
            items: list[Json | threading.Event | None] = []
            with contextlib.suppress(OSError, ValueError):
                while None not in items:
                    items = [outbox.get(), *(outbox.get() for _ in range(outbox.qsize()))]
                    self.channel.send([item for item in items if isinstance(item, dict)])
                    for item in items:
                        if isinstance(item, threading.Event):
                            item.set()
            self.channel.interrupt()

        spawn(write, name="sender")

    def flushed(self) -> threading.Event:
        """Is set once all that was sent in the background so far has left."""
        assert self._outbox is not None
        self._outbox.put(done := threading.Event())
        return done

    def _answer(self, answer: PendingAnswer) -> None:
        envelope: Json = {}
        if answer.number is not None:
            envelope["number"] = answer.number
            self._owed.pop(answer.number, None)
        if answer.cancelled():
            return
        delivered, error = False, answer.exception()
        if error is None:
            try:
                delivered = self.send({**envelope, "result": encode(answer.result())})
            except (OversizeError, TypeError) as caught:
                error = caught
            if not delivered and answer.undo is not None:
                answer.undo()
        if error is not None:
            self.send({**envelope, "error": self._describe(error)})

    # Receiving

    def run(self, handle: Handler) -> None:
        """Read on this thread until the link is lost."""
        channel, reason = self.channel, None
        assert isinstance(channel, Channel)
        channel.socket.settimeout(self.timeout)  # Without one, TCP's keep-alive finds a dead peer.
        poller = select.poll()
        poller.register(channel.socket, select.POLLIN)
        try:
            with contextlib.suppress(OSError, ValueError):
                while reason is None:
                    if self.timeout is None or poller.poll(1000 * self.interval / 2):
                        self.deliver(channel.receive(), handle)
                    reason = self.beat(listening=self.timeout is not None and not poller.poll(0))
        finally:
            self.close(self._lost_as(reason or DIED))

    @property
    def interval(self) -> float:
        """Between two heartbeats."""
        return min(0.25 if self._outbox is not None else 1.0, (self.timeout or 8) / 8)

    def beat(self, listening: bool = True) -> str | None:
        """Send a heartbeat if one is due. Says what is wrong with the other end, if it is to be given up."""
        if self.timeout is None:
            return None
        now = time.monotonic()
        if self.other_stalled > self.timeout:
            return f"made no progress for {self.timeout:g} s"
        if listening and now - self.heard > self.timeout - self.interval / 2:
            return f"was silent for {self.timeout:g} s: it is frozen or cut off"
        if now - self._spoke > self.interval:
            self.send({"stalled": self.stalled()})
            self._spoke = now
        return None

    def deliver(self, frame: Json | list[Json], handle: Handler | None) -> None:
        self.heard = time.monotonic()
        for envelope in frame if isinstance(frame, list) else [frame]:
            if not isinstance(envelope, dict):
                raise ValueError("A frame holds no envelope.")
            number = envelope.get("number")
            if "method" in envelope and handle is not None:
                answer = PendingAnswer(self, number)
                if number is not None:
                    self._owed[number] = answer
                answer.add_done_callback(self._answer)  # type: ignore[arg-type]
                try:
                    request = decode_request(envelope["method"], envelope.get("args"))
                except MisfitError as error:
                    answer.set_exception(error)
                else:
                    handle(request, answer)
            elif "stalled" in envelope:
                self.other_stalled = envelope["stalled"]
            elif "cancel" in envelope:
                if withdrawn := self._owed.get(envelope["cancel"]):
                    withdrawn.cancel()
            elif number is not None:
                self._take_answer(number, envelope)

    def _take_answer(self, number: int, envelope: Json) -> None:
        if "note" in envelope:
            if (asked := self._asked.get(number)) and asked.on_note:
                asked.on_note(envelope["note"])
        elif asked := self._asked.pop(number, None):
            with contextlib.suppress(InvalidStateError):  # It was cancelled just now.
                if "error" in envelope:
                    asked.answer.set_exception(errors.from_message(envelope["error"]))
                else:
                    run_into(asked.answer, decode, envelope["result"], asked.answer_type)

    def cancel_owed(self) -> None:
        """Nobody waits for these answers any more."""
        for answer in list(self._owed.values()):
            answer.cancel()

    def close(self, error: Exception) -> None:
        self.channel.interrupt()
        if self._closing.acquire(blocking=False):
            self.lost.set_result(error)
            self._fail_open()
            if self._outbox is not None:
                self._outbox.put(None)

    def _fail_open(self) -> None:
        for number in list(self._asked):
            if (asked := self._asked.pop(number, None)) is not None:
                with contextlib.suppress(InvalidStateError):
                    asked.answer.set_exception(self.lost.result())
