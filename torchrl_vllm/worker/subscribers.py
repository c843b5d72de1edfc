"""The pools that use an engine. They are told of its status, so that they need not ask before each request."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import InvalidStateError

import msgspec

from ..errors import EngineDiedError
from ..net.link import Link, PendingAnswer
from ..protocol.engine import EngineStatus

_LOAD_SECONDS = 0.1
_FLUSH_SECONDS = 0.5  # For all of them together: a frozen client must not hold a sync up.


class Subscribers:
    def __init__(self, status: Callable[[], EngineStatus], loads: Callable[[], Counter[Link | None]]) -> None:
        self._status, self._loads = status, loads
        self._told: dict[PendingAnswer, EngineStatus | None] = {}
        self._due = 0.0
        self._lock = threading.Lock()  # So that an older status never follows a newer one.

    def add(self, answer: PendingAnswer) -> None:
        self._status()  # Raises if the engine has died.
        with self._lock:
            self._told[answer] = None
        self.tell()

    def tell_if_due(self) -> None:
        if time.monotonic() >= self._due:
            self.tell()

    def tell(self, wait: bool = False) -> None:
        """Send the status to each for whom it has changed. With ``wait``, it has left when this returns."""
        self._due = time.monotonic() + _LOAD_SECONDS
        if not self._told:
            return
        with self._lock, contextlib.suppress(EngineDiedError):
            self._told = {answer: told for answer, told in self._told.items() if not answer.done()}
            status, loads = self._status(), self._loads()
            for answer, told in self._told.items():
                own = msgspec.structs.replace(status, load=loads.total() - loads[answer.link], stuck=0.0)
                if own != told:
                    self._told[answer] = own
                    answer.note(own)
        deadline = time.monotonic() + _FLUSH_SECONDS
        for flushed in [answer.link.flushed() for answer in list(self._told) if wait]:
            flushed.wait(max(0.0, deadline - time.monotonic()))

    def fail(self, error: Exception) -> None:
        with self._lock:
            for answer in self._told:
                with contextlib.suppress(InvalidStateError):
                    answer.set_exception(error)
