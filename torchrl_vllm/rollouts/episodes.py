"""A pool's open episodes: how many there may be, and when they expire."""

from __future__ import annotations

import contextlib
import threading
import time

from ..errors import EpisodeError
from .dialogue import Dialogue

_SWEEP_SECONDS = 1.0


class Episodes:
    """A pool's open episodes, by their keys."""

    def __init__(self, limit: int, expiry: float) -> None:
        self._limit, self._expiry = limit, expiry
        self._open: dict[str, Dialogue] = {}
        self._swept = 0.0
        self._lock = threading.Lock()

    def __len__(self) -> int:
        self._sweep()
        return len(self._open)

    def add(self, dialogue: Dialogue) -> Dialogue:
        self._sweep()
        with self._lock:
            if len(self._open) >= self._limit:
                raise EpisodeError(
                    f"{self._limit} episodes are open. Finish or close some, or raise max_episodes."
                )
            self._open[dialogue.key] = dialogue
        return dialogue

    def find(self, key: str) -> Dialogue | None:
        self._sweep()
        return self._open.get(key)

    def remove(self, dialogue: Dialogue) -> None:
        self._open.pop(dialogue.key, None)

    def _sweep(self) -> None:
        if (now := time.monotonic()) - self._swept < min(_SWEEP_SECONDS, self._expiry / 10):
            return
        self._swept = now
        for dialogue in list(self._open.values()):
            if dialogue.idle_seconds > self._expiry:
                with contextlib.suppress(EpisodeError):
                    dialogue.end(f"expired after {self._expiry:g} s without a turn (episode_expiry)")

    def close(self) -> None:
        for dialogue in list(self._open.values()):
            dialogue.close()
