"""The rows of a node: where each lies, and every change to them. The core holds its lock around each call."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from . import packing
from .directory import COUNTERS, CURSOR, LENGTH, NEXT_SERIAL, SAMPLES, WRITES, Contents
from .files import CELL_WORDS, DRAWS, PRIORITY, SERIAL, SIZE, START, RowFiles
from .ledger import Ledger
from .schema import Path as KeyPath
from .schema import Schema
from .selector import Selector
from .space import Reservation, Space
from .view import View


class Table:
    """Keeps the ledger, the files, the free space and the sampler in step.

    Attributes:
        schema: None until the first write. ``files`` and ``space`` exist from then on.
    """

    def __init__(self, ledger: Ledger, options: dict[str, Any], clean_start: bool) -> None:
        self._ledger, self._state, self._slots = ledger, ledger.state, ledger.slots
        self._clean_start = clean_start
        self.capacity = len(ledger.slots)
        self.schema: Schema | None = None
        self.selector = Selector(View(self._slots), options)
        if "schema" in ledger.meta:
            self.declare(Schema.from_json(ledger.meta["schema"]))

    def declare(self, schema: Schema) -> None:
        files = RowFiles(self._ledger.folder.joinpath, schema, self.capacity, "a")
        if self._ledger.meta.get("schema") is None:
            self._ledger.save(schema=schema.to_json())
        self.files = files
        self.space = Space(files, self.capacity, self._live, reuse=self._clean_start)
        self.selector.view.attach_files(files, schema)
        self._restore_selector()
        self.schema = schema

    def _restore_selector(self) -> None:
        cells = self.files.cells.words[self._live]
        priorities = cells[:, PRIORITY].copy().view(np.float64)
        self.selector.restore(
            int(self._state[CURSOR]), int(self._state[WRITES]), priorities, cells[:, DRAWS].copy()
        )

    def contents(self) -> Contents:
        cells = self._live.copy()
        words = self.files.cells.words[cells] if self.schema else np.zeros((0, CELL_WORDS), np.int64)
        return Contents(self._state.copy(), cells, words)

    @property
    def length(self) -> int:
        return int(self._state[LENGTH])

    @property
    def _live(self) -> np.ndarray:
        return self._slots[: self.length]

    # Finding rows

    def cells(self, slots: np.ndarray) -> np.ndarray:
        return self._slots[slots]

    def serials(self, cells: np.ndarray) -> np.ndarray:
        return self.files.cells.words[cells, SERIAL]

    def resolve(self, index: Any) -> np.ndarray:
        """Slots from a list of indices, or from ``{"slice": [start, stop, step]}``."""
        length = self.length
        if isinstance(index, dict):
            return np.arange(*slice(*index["slice"]).indices(length))
        slots = packing.indices(index)
        if len(outside := slots[(slots < -length) | (slots >= length)]):
            raise IndexError(f"Index {outside[0]} is outside a buffer of {length} rows.")
        return slots % max(length, 1)

    def present(self, slots: np.ndarray, serials: list[int] | None) -> np.ndarray:
        """Which of these slots still hold the rows that the caller means."""
        present = (slots >= 0) & (slots < self.length)
        if serials is not None and present.any():
            present[present] = self.serials(self._slots[slots[present]]) == packing.indices(serials)[present]
        return present

    def slots_of(self, first_serial: int, rows: int) -> np.ndarray:
        """Where the rows of an earlier write are now; -1 for one that was replaced."""
        offsets = self.serials(self._live) - first_serial
        present = np.flatnonzero((offsets >= 0) & (offsets < rows))
        slots = np.full(rows, -1)
        slots[offsets[present]] = present
        return slots

    def fresh(self, key: KeyPath, min_version: int) -> np.ndarray:
        """For each slot, whether its row is of ``min_version`` or later."""
        versions = self.selector.view.field(key, self._live)
        if versions is None:
            raise KeyError(f"min_version needs {key} in the rows. Set the node's version_key.")
        return (versions.reshape(len(versions), -1).amin(1) >= min_version).numpy()

    # Changing rows

    def reserve(self, rows: int, size: int, writer: int = 0) -> Reservation:
        if rows < 1 or size < 0:
            raise ValueError("A write needs at least one row.")
        self._ledger.make_room(rows)
        return self.space.reserve(rows, size, writer)

    def insert(
        self, reservation: Reservation, sizes: list[int], ticket: list[int], priority: Any
    ) -> tuple[np.ndarray, int]:
        """Publish the rows in a reservation. Returns their slots, and the serial of the first."""
        length, cursor, writes, serial = self._state[:COUNTERS].tolist()
        cells, rows = reservation.cells, len(reservation.cells)
        self._describe_cells(reservation, sizes, np.arange(serial, serial + rows))
        slots, targets, sources, cursor = self._place(cells, cursor, priority)
        replaced = self._slots[targets[targets < length]]
        counters = [len(self.selector.view), cursor, writes + rows, serial + rows]
        self._ledger.commit(targets, sources, counters, [*ticket, serial, rows])
        self._release(
            replaced if sources is cells else np.concatenate([replaced, np.setdiff1d(cells, sources)])
        )
        return slots, serial

    def replace(self, reservation: Reservation, sizes: list[int], draws: np.ndarray) -> None:
        """Publish the rows in a reservation in place of all others, as drawn so many times each."""
        cells, serial, old = reservation.cells, int(self._state[NEXT_SERIAL]), self._live.copy()
        draws = draws * self.selector.consuming
        self._describe_cells(reservation, sizes, np.arange(serial, serial + len(cells)))
        self.files.cells.words[cells, DRAWS] = draws
        self.selector.empty()
        _, targets, sources, cursor = self._place(cells, 0, None)
        if self.selector.consuming:
            self.selector.set_draws(targets, self.files.cells.words[sources, DRAWS])
        counters = [len(self.selector.view), cursor, len(cells), serial + len(cells)]
        self._ledger.commit(targets, sources, counters)
        self._state[SAMPLES] = draws.sum()
        self._release(np.concatenate([old, np.setdiff1d(cells, sources)]))

    def _place(
        self, cells: np.ndarray, cursor: int, priority: torch.Tensor | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
        """Each new row's slot; the slots that change, with their cells; and the new cursor."""
        try:
            slots, cursor = self.selector.place(cells, cursor)
            targets, sources = slots, cells
            if len(cells) > self.capacity or slots.min() < 0:
                targets, last = np.unique(slots[::-1], return_index=True)  # The last row for a slot wins.
                targets, sources = targets[targets >= 0], cells[::-1][last][targets >= 0]
            if self.selector.prioritized:
                chosen = None if priority is None else priority[np.searchsorted(cells, sources)]
                self.prioritize(targets, sources, chosen)
        except BaseException:
            self._release(cells)
            self.selector.empty()  # It may have counted rows that the ledger will never have.
            self._restore_selector()
            raise
        return slots, targets, sources, cursor

    def prioritize(self, slots: np.ndarray, cells: np.ndarray, priority: torch.Tensor | None) -> None:
        if priority is not None and len(slots):
            self.selector.sampler.update_priority(
                torch.from_numpy(slots), priority, storage=self.selector.view
            )
        self.files.cells.words[cells, PRIORITY] = self.selector.priorities(slots).view(np.int64)

    def note_draws(self, slots: np.ndarray) -> None:
        """So that a restarted node does not deliver consumed rows again."""
        self.files.cells.words[self._slots[slots], DRAWS] = self.selector.draws(slots)

    def patch(self, slots: np.ndarray, fields: list[Any], chosen: list[int]) -> None:
        """Write rows anew, with the ``chosen`` rows of an encoded patch in place of their own values."""
        assert self.schema is not None
        old = self._slots[slots]
        batch = packing.patched(self.files.read(old), self.schema, fields, chosen)
        reservation = self.reserve(batch.rows, len(batch.records))
        try:
            self.files.write(reservation.cells, reservation.start, batch)
        except BaseException:
            self.space.cancel(reservation)
            raise
        self._describe_cells(reservation, batch.sizes, self.serials(old))
        words = self.files.cells.words
        for kept in (PRIORITY, DRAWS):
            words[reservation.cells, kept] = words[old, kept]
        self._ledger.commit(slots, reservation.cells, self._state[:COUNTERS].tolist())
        self._release(old)
        self.selector.rows_changed(slots)

    def empty(self, keep_write_count: bool) -> None:
        old = self._live.copy()
        writes = int(self._state[WRITES]) * keep_write_count
        self._ledger.commit(old[:0], old[:0], [0, 0, writes, int(self._state[NEXT_SERIAL])])
        self._state[SAMPLES] *= keep_write_count
        self.selector.empty()
        if self.schema is not None:
            self._release(old)

    def _describe_cells(self, reservation: Reservation, sizes: list[int], serials: np.ndarray) -> None:
        words = np.zeros((len(serials), self.files.cells.words.shape[1]), np.int64)
        words[:, SERIAL] = serials
        if sizes:
            words[:, SIZE] = sizes
            words[:, START] = reservation.start + words[:, SIZE].cumsum() - words[:, SIZE]
        self.files.cells.words[reservation.cells] = words

    def _release(self, cells: np.ndarray) -> None:
        self.selector.view.forget(cells)
        self.space.release(cells)
