"""Which batches of prompts have been trained on, and who is generating which of the others."""

from __future__ import annotations

import threading
from collections.abc import Iterable


class Schedule:
    """Each of the run's batches is trained on once, although some may be generated twice.

    Args:
        done: Those that the checkpoint has been trained on.
        ahead: How many may be on their way to the trainer.
    """

    def __init__(self, steps: int, done: Iterable[int], ahead: int) -> None:
        self._steps, self._ahead = steps, ahead
        self._below, self._done = 0, set(done)
        self._under_way: set[int] = set()
        self._generating: dict[int, int] = {}
        self._changed = threading.Condition()
        self._tidy()

    def _tidy(self) -> None:
        while self._below in self._done:
            self._done.remove(self._below)
            self._below += 1

    @property
    def first(self) -> int:
        """The lowest number that is still to be trained on."""
        return self._below

    def state(self) -> dict[str, int | list[int]]:
        return {"below": self._below, "others": sorted(self._done)}

    def assign(self, collector: int) -> int | None:
        """A collector has written its last batch, and wants another. None if there is none for now."""
        with self._changed:
            self._generating.pop(collector, None)
            self._changed.wait_for(lambda: self._next() is not None, 1.0)
            if (number := self._next()) is not None:
                self._under_way.add(number)
                self._generating[collector] = number
            return number

    def _next(self) -> int | None:
        taken = self._done | self._under_way
        free = (number for number in range(self._below, self._steps) if number not in taken)
        return next(free, None) if len(self._under_way) < self._ahead else None

    def abandon(self, collector: int) -> None:
        """It has ended, perhaps before it wrote its batch."""
        with self._changed:
            self._under_way.discard(self._generating.pop(collector, -1))
            self._changed.notify_all()

    def arrive(self, number: int, usable: bool) -> bool:
        """Whether to train on this batch now. One that is not ``usable`` is generated again."""
        with self._changed:
            self._under_way.discard(number)
            if wanted := usable and self._below <= number < self._steps and number not in self._done:
                self._done.add(number)
                self._tidy()
            self._changed.notify_all()
            return wanted
