"""Hands out free cells and heap bytes, and takes them back once no reader holds them."""

from __future__ import annotations

import bisect
from typing import NamedTuple

import numpy as np

from ..errors import ReplayError
from .affinity import Affinity
from .files import SIZE, START, RowFiles


class Reservation(NamedTuple):
    cells: np.ndarray
    start: int
    size: int
    warm: bool  # Whether this same writer filled these cells a moment ago.


class Space:
    """Kept in memory only: after a restart, whatever no slot points at is free."""

    def __init__(self, files: RowFiles, capacity: int, live: np.ndarray, reuse: bool) -> None:
        self._files, self._capacity = files, capacity
        self._cells = int(live.max(initial=-1)) + 1 if reuse else files.cells.rows
        self._free = [np.setdiff1d(np.arange(self._cells), live)] if reuse else []
        self._pins = np.zeros(self._cells, np.int32)
        self._affinity = Affinity()
        self._limbo = np.empty(0, np.int64)
        self._gaps: list[tuple[int, int]] = []
        self._heap_end = 0 if reuse else files.heap.rows + -files.heap.rows % 16
        spans = files.cells.words[live][:, [START, SIZE]]
        for start, size in sorted(spans[spans[:, 1] > 0].tolist()) if reuse else ():
            self._gaps += [(self._heap_end, start)] * (start > self._heap_end)
            self._heap_end = start + size

    def reserve(self, rows: int, size: int, writer: int = 0) -> Reservation:
        """Raises ReplayError, with nothing taken, if the disk is full. A ``writer`` gets its own cells first."""
        own = self._affinity.take(writer, rows)
        if own is not None:
            self._free.append(own)
        try:
            cells, start = self._take(rows, size)
        except ReplayError:
            self._free += self._affinity.forget()
            cells, start = self._take(rows, size)
        if writer:
            self._affinity.note(cells, writer)
        return Reservation(cells, start, size, own is not None and len(own) == rows)

    def forget(self, writer: int) -> None:
        self._free += self._affinity.forget(writer)

    def _take(self, rows: int, size: int) -> tuple[np.ndarray, int]:
        gap = next((i for i, (start, stop) in enumerate(self._gaps) if stop - start >= size), None)
        if size and gap is None:
            self._files.heap.allocate(self._heap_end + size)
        taken, missing = [], rows
        while missing and self._free:
            run = self._free.pop()
            taken.append(run[:missing])
            self._free += [run[missing:]] * (len(run) > missing)
            missing -= len(taken[-1])
        if missing:
            try:
                for file in (*self._files.columns, self._files.cells):
                    file.allocate(self._cells + missing, self._capacity + 2 * rows)
            except BaseException:
                self._free += taken
                raise
            taken.append(np.arange(self._cells, self._cells + missing))
            self._cells += missing
            if self._cells > len(self._pins):
                self._pins = np.concatenate([self._pins, np.zeros(self._cells, np.int32)])
        return np.sort(np.concatenate(taken)), self._take_heap(gap, size) if size else 0

    def _take_heap(self, gap: int | None, size: int) -> int:
        if gap is None:
            self._heap_end += size
            return self._heap_end - size
        start, stop = self._gaps[gap]
        self._gaps[gap : gap + 1] = [(start + size, stop)] * (start + size < stop)
        return start

    def cancel(self, reservation: Reservation) -> None:
        self._free.append(reservation.cells)
        if reservation.size:
            self._free_heap(reservation.start, reservation.start + reservation.size)

    def release(self, cells: np.ndarray) -> None:
        """No slot points at these cells any more."""
        cells = np.concatenate([self._limbo, cells]) if len(self._limbo) else cells
        held = self._pins[cells] > 0
        self._limbo, cells = cells[held], cells[~held]
        if not len(cells):
            return
        if len(anyones := self._affinity.keep(cells)):
            self._free.append(anyones)
        if self._heap_end:
            for start, size in self._files.cells.words[cells][:, [START, SIZE]].tolist():
                self._free_heap(start, start + size)

    def _free_heap(self, start: int, stop: int) -> None:
        first = last = bisect.bisect(self._gaps, (start, stop))
        if first and self._gaps[first - 1][1] == start:
            first -= 1
            start = self._gaps[first][0]
        if last < len(self._gaps) and self._gaps[last][0] == stop:
            stop = self._gaps[last][1]
            last += 1
        self._gaps[first:last] = [(start, stop)] * (stop < self._heap_end)
        if stop == self._heap_end:
            self._heap_end = start

    def pin(self, cells: np.ndarray) -> None:
        self._pins[cells] += 1  # A repeated cell counts once, here and in unpin.

    def unpin(self, cells: np.ndarray) -> None:
        self._pins[cells] -= 1
