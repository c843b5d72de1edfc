"""The pools that use an engine. They are told of its status, so that they need not ask before each request."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import InvalidStateError

from ..errors import EngineDiedError
from ..net.link import Link, PendingAnswer
from ..net.messages import Json

_LOAD_SECONDS = 0.1
_FLUSH_SECONDS = 0.5  # For all of them together: a frozen client must not hold a sync up.


class Subscribers:
    def __init__(self, status: Callable[[], Json], loads: Callable[[], Counter[Link | None]]) -> None:
        self._status, self._loads = status, loads
        self._told: dict[PendingAnswer, Json] = {}
        self._due = 0.0
        self._lock = threading.Lock()  # So that an older status never follows a newer one.

    def add(self, reply: PendingAnswer) -> None:
        self._status()  # Raises if the engine has died.
        with self._lock:
            self._told[reply] = {}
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
            self._told = {reply: told for reply, told in self._told.items() if not reply.done()}
            status, loads = self._status(), self._loads()
            for reply, told in self._told.items():
                own = {**status, "load": loads.total() - loads[reply.link], "stuck": 0.0}
                if own != told:
                    self._told[reply] = own
                    reply.note(own)
        deadline = time.monotonic() + _FLUSH_SECONDS
        for flushed in [reply.link.flushed() for reply in list(self._told) if wait]:
            flushed.wait(max(0.0, deadline - time.monotonic()))

    def fail(self, error: Exception) -> None:
        with self._lock:
            for reply in self._told:
                with contextlib.suppress(InvalidStateError):
                    reply.set_exception(error)
