"""An event loop on a thread of its own."""

from __future__ import annotations

import asyncio
import contextlib
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future

from .messages import T
from .threads import spawn

_STOP_SECONDS = 10.0


class LoopThread:
    def __init__(self, name: str) -> None:
        self.pid = os.getpid()
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self.loop = self._runner.get_loop()
        self._stopping = asyncio.Event()
        self._thread = spawn(self._run, name=name)

    def _run(self) -> None:
        with self._runner:
            self._runner.run(self._stopping.wait())

    def submit(self, work: Coroutine[object, object, T]) -> Future[T]:
        """Cancelling the future cancels the work."""
        return asyncio.run_coroutine_threadsafe(work, self.loop)

    def close(self) -> None:
        """Cancels all that runs on it."""
        if os.getpid() != self.pid:
            return
        with contextlib.suppress(RuntimeError):  # It is closed already.
            self.loop.call_soon_threadsafe(self._stopping.set)
        if threading.current_thread() is not self._thread:
            self._thread.join(_STOP_SECONDS)
