"""The versions that wait for the store. None is skipped: one that fails is tried again, and the others wait for it."""

from __future__ import annotations

import collections
import threading
import time
from collections.abc import Callable

from ..errors import StoreError
from ..net.threads import spawn
from .writer import StoreWriter, Unstored

_PAUSE_SECONDS = 1.0
_FAILING_SECONDS = 5.0  # For a refusal, such as a full disk's. A store that is away has the whole timeout.


class StoreBacklog:
    """``notify`` gets a sentence for the user, whenever something new goes wrong."""

    def __init__(self, writer: StoreWriter, notify: Callable[[str], object]) -> None:
        self._writer, self._notify = writer, notify
        self._waiting: collections.deque[Unstored] = collections.deque()
        self._failure: Exception | None = None
        self._changed = threading.Condition()
        self._is_tidying = self.is_failing = False
        spawn(self._work, name="store")

    def add(self, version: Unstored) -> None:
        with self._changed:
            self._waiting.append(version)
            self._changed.notify_all()

    def in_use(self) -> list[int]:
        """The snapshots that must be kept."""
        with self._changed:
            snapshots = [*(version.snapshot for version in self._waiting), self._writer.base]
        return [snapshot.id for snapshot in snapshots if snapshot]

    def wait(self, most: int = 0) -> None:
        """Until at most so many are left. Each of the store's requests has a deadline of its own."""
        with self._changed:
            seen = self._failure

            def is_done() -> bool:
                return len(self._waiting) <= most and (most > 0 or not self._is_tidying)

            self._changed.wait_for(lambda: is_done() or self._failure is not seen)
            if not is_done():
                numbers = ", ".join(str(version.number) for version in self._waiting)
                subject = f"Versions {numbers}" if len(self._waiting) > 1 else f"Version {numbers}"
                raise StoreError(f"{subject} could not be stored. {self._failure}")

    def _work(self) -> None:
        reported = ""
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)
            self._write(self._waiting[0])
            with self._changed:
                self._waiting.popleft()
                self._is_tidying = True
                self._changed.notify_all()
            try:
                self._writer.remove_old()
            except Exception as error:
                if reported != (reported := f"Old versions stay in the store for now. {error}"):
                    self._notify(reported)
            with self._changed:
                self._is_tidying = False
                self._changed.notify_all()

    def _write(self, version: Unstored) -> None:
        began = time.monotonic()
        while True:
            try:
                self._writer.write(version)
                self.is_failing = False
                return
            except Exception as error:
                if not self.is_failing:
                    self._notify(
                        f"Version {version.number} is not stored yet, and is being tried again. {error}"
                    )
                self.is_failing = True
                if time.monotonic() - began > _FAILING_SECONDS:
                    with self._changed:
                        self._failure = error
                        self._changed.notify_all()
            time.sleep(_PAUSE_SECONDS)
