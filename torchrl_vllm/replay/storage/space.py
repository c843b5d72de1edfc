"""Hands out free cells and heap bytes, and takes them back once no reader holds them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...errors import ReplayError
from .files import SERIAL, RowFiles
from .gaps import Gaps
from .mapped import MappedFile
from .warm_cells import WarmCells


class Reservation(NamedTuple):
    cells: np.ndarray
    starts: np.ndarray
    """Like ``sizes``, for each field in the heap and each row."""
    sizes: np.ndarray
    warm: bool
    """Whether this same writer filled these cells a moment ago."""


class FreeSpace:
    """Kept in memory only: after a restart, whatever no slot points at is free."""

    def __init__(self, files: RowFiles, capacity: int, live: np.ndarray, reuse: bool) -> None:
        self._files, self._capacity = files, capacity
        self._cells = int(live.max(initial=-1)) + 1 if reuse else files.cells.rows
        self._free = [np.setdiff1d(np.arange(self._cells), live)] if reuse else []
        self._pins = np.zeros(self._cells, np.int32)
        self._warm_cells = WarmCells()
        self._limbo = np.empty(0, np.int64)
        self._limbo_spans = np.empty((0, 3), np.int64)  # Start, size, and the row's serial.
        used = files.spans(live).reshape(-1, 2)
        self._gaps = Gaps(used, 0 if reuse else files.heap.rows, files.heap.allocate)

    def make_room_in(self, columns: list[MappedFile]) -> None:
        """New columns get a place for every cell there is."""
        for column in columns:
            column.allocate(self._cells)

    def reserve(self, sizes: np.ndarray, writer: int = 0) -> Reservation:
        """Raises ReplayError, with nothing taken, if the disk is full. A ``writer`` gets its own cells first."""
        rows = sizes.shape[1]
        own = self._warm_cells.take(writer, rows)
        if own is not None:
            self._free.append(own)
        try:
            cells = self._take(rows)
        except ReplayError:
            self._free += self._warm_cells.forget()
            cells = self._take(rows)
        try:
            starts = self._gaps.take(sizes.reshape(-1)).reshape(sizes.shape) if len(sizes) else sizes
        except BaseException:
            self._free.append(cells)
            raise
        if writer:
            self._warm_cells.note(cells, writer)
        return Reservation(cells, starts, sizes, own is not None and len(own) == rows)

    def forget(self, writer: int) -> None:
        self._free += self._warm_cells.forget(writer)

    def _take(self, rows: int) -> np.ndarray:
        taken, missing = [], rows
        while missing and self._free:
            run = self._free.pop()
            taken.append(run[:missing])
            if len(run) > missing:
                self._free.append(run[missing:])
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
        return np.sort(np.concatenate(taken))

    def cancel(self, reservation: Reservation) -> None:
        self._free.append(reservation.cells)
        if len(reservation.sizes):
            self._gaps.free(reservation.starts.reshape(-1), reservation.sizes.reshape(-1))

    def release(self, cells: np.ndarray, numbers: Sequence[int] | None = None) -> None:
        """No slot points at these cells any more, nor at their spans, or at those of the fields with ``numbers``."""
        waiting = np.concatenate([self._limbo, cells]) if len(self._limbo) else cells
        held = self._pins[waiting] > 0
        self._limbo, free = waiting[held], waiting[~held]
        if len(free) and len(anyones := self._warm_cells.keep(free)):
            self._free.append(anyones)
        if self._files.schema.in_heap:
            self._release_spans(cells, numbers)

    def _release_spans(self, cells: np.ndarray, numbers: Sequence[int] | None) -> None:
        """A patched row shares spans with its earlier cell, so a span waits for every cell of its row."""
        found, serials = self._files.spans(cells, numbers), self._files.cells.words[:, SERIAL]
        spans = np.empty((*found.shape[:2], 3), np.int64)
        spans[..., :2], spans[..., 2] = found, serials[cells]
        spans = np.concatenate([self._limbo_spans, spans.reshape(-1, 3)])
        self._limbo_spans = spans[:0]
        if len(self._limbo):
            held = np.isin(spans[:, 2], serials[self._limbo])
            self._limbo_spans, spans = spans[held], spans[~held]
        if len(spans):
            self._gaps.free(spans[:, 0], spans[:, 1])

    def pin(self, cells: np.ndarray) -> None:
        self._pins[cells] += 1  # A repeated cell counts once, here and in unpin.

    def unpin(self, cells: np.ndarray) -> None:
        self._pins[cells] -= 1
