"""Gives each of many busy writers its own cells back, since their pages are still mapped in its process."""

from __future__ import annotations

import time

import numpy as np

WARM_SECONDS = 2.0  # Well within the kernel's write-back interval, after which a page faults again.
_KEPT_BATCHES = 2


class WarmCells:
    """Keeps free cells aside, a few batches for each writer. A writer is a positive number."""

    def __init__(self) -> None:
        self._writer = np.zeros(0, np.int64)
        self._until = np.zeros(0)
        self._kept: dict[int, np.ndarray] = {}
        self._limit: dict[int, int] = {}

    def note(self, cells: np.ndarray, writer: int) -> None:
        """These cells, in rising order, are about to be filled."""
        if cells[-1] >= len(self._writer):
            more = (0, int(cells[-1]) + 1)  # At least doubles them.
            self._writer, self._until = np.pad(self._writer, more), np.pad(self._until, more)
        self._writer[cells], self._until[cells] = writer, time.monotonic() + WARM_SECONDS
        self._limit[writer] = _KEPT_BATCHES * len(cells)

    def keep(self, cells: np.ndarray) -> np.ndarray:
        """Take those of these free cells that a writer filled a moment ago, and return the rest."""
        if not self._limit or cells.max() >= len(self._writer):
            return cells
        writers = self._writer[cells] * (self._until[cells] > time.monotonic())
        for writer in self._limit.keys() & set(writers.tolist()):
            own, kept = writers == writer, self._kept.get(writer, cells[:0])
            if len(kept) + np.count_nonzero(own) <= self._limit[writer]:
                self._kept[writer] = np.concatenate([kept, cells[own]])
                cells, writers = cells[~own], writers[~own]
        return cells

    def take(self, writer: int, rows: int) -> np.ndarray | None:
        """As many as ``rows`` of the cells kept for a writer, if there are any."""
        kept = self._kept.pop(writer, None)
        if kept is not None and len(kept) > rows:
            kept, self._kept[writer] = kept[:rows], kept[rows:]
        return kept

    def forget(self, writer: int | None = None) -> list[np.ndarray]:
        """Give up what is kept for one writer, or for all."""
        writers = list(self._limit) if writer is None else [writer]
        for gone in writers:
            self._limit.pop(gone, None)
        return [self._kept.pop(gone) for gone in writers if gone in self._kept]
