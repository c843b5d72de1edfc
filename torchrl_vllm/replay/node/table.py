"""The rows of a node: where each lies, and every change to them. The core holds its lock around each call."""

from __future__ import annotations

import time

import numpy as np
import torch

from ..protocol import indices
from ..rows import grouping
from ..rows.batch import Column, Path, name_of
from ..rows.packing import Packed
from ..rows.schema import Schema
from ..storage import contents
from ..storage.contents import (
    CELL,
    CURSOR,
    DRAWS,
    DROPPED,
    LENGTH,
    NEXT_SERIAL,
    OVERWRITTEN,
    SAMPLES,
    SLOT_WORDS,
    WRITES,
    Contents,
)
from ..storage.files import CELL_WORDS, MARKS, PRIORITY, SERIAL, WRITTEN, RowFiles, as_marks
from ..storage.ledger import Ledger
from ..storage.space import Reservation, Space
from .selector import Selector
from .settings import Settings
from .stock import Stock
from .view import View


class Table:
    """Keeps the ledger, the files, the free space, the stock and the sampler in step.

    Attributes:
        schema: None until the first write. ``files`` and ``space`` exist from then on.
        stock: None unless the node consumes its rows.
    """

    files: RowFiles
    space: Space

    def __init__(self, ledger: Ledger, settings: Settings, clean_start: bool) -> None:
        self._ledger, self._state, self._cells = ledger, ledger.state, ledger.slots[:, CELL]
        self._settings, self._clean_start = settings, clean_start
        self.capacity = settings.capacity
        self.schema: Schema | None = None
        self.selector = Selector(View(self._cells), settings.selector)
        self.stock = Stock(ledger, self.selector.most_draws) if self.selector.consuming else None
        self.grouped = settings.group_key is not None
        if self.grouped and not self.selector.uniform:
            raise TypeError(
                "group_key= chooses rows by itself, so it does not combine with a sampler or alpha=."
            )
        self.group_ids, self.group_sizes = np.zeros((2, self.capacity * self.grouped), np.int64)
        if "schema" in ledger.meta:
            self.declare(Schema.from_json(ledger.meta["schema"]))

    def declare(self, schema: Schema) -> None:
        """Found the schema, or lengthen it."""
        if self.schema is not None:
            columns = self.files.open_columns(schema)
            self.space.make_room_in(columns)
            self._ledger.save(schema=schema.to_json())
            self.files.widen(schema, columns)
        else:
            files = RowFiles(self._ledger.folder.joinpath, schema, self.capacity, "a")
            if self._ledger.meta.get("schema") is None:
                self._ledger.save(schema=schema.to_json())
            self.files = files
            self.space = Space(files, self.capacity, self._live, reuse=self._clean_start)
            self.selector.view.attach_files(files)
            self._restore_selector()
            self._note_groups(np.arange(self.length), self._groups_of(self._live))
        self.schema = schema

    def _restore_selector(self) -> None:
        priorities = self.files.cells.words[self._live, PRIORITY].view(np.float64)
        self.selector.restore(int(self._state[CURSOR]), int(self._state[WRITES]), priorities)

    def contents(self) -> Contents:
        slots, files = self._ledger.slots[: self.length].copy(), self.files if self.schema else None
        return contents.of_files(dict(self._ledger.meta), self._state.copy(), slots, files)

    @property
    def length(self) -> int:
        return int(self._state[LENGTH])

    @property
    def _live(self) -> np.ndarray:
        return self._cells[: self.length]

    # Finding rows

    def cells(self, slots: np.ndarray) -> np.ndarray:
        return self._cells[slots]

    def serials(self, cells: np.ndarray) -> np.ndarray:
        return self.files.cells.words[cells, SERIAL]

    def oldest(self, slots: np.ndarray, count: int) -> np.ndarray:
        """The positions of so many of these slots, oldest first."""
        serials = self.serials(self._cells[slots])
        first = serials.argpartition(count)[:count] if count < len(slots) else np.arange(len(slots))
        return first[serials[first].argsort()]

    def resolve(self, index: object) -> np.ndarray:
        """Slots from a list of indices, or from ``{"slice": [start, stop, step]}``."""
        length = self.length
        if isinstance(index, dict):
            return np.arange(*slice(*index["slice"]).indices(length))
        slots = indices(index)
        if len(outside := slots[(slots < -length) | (slots >= length)]):
            raise IndexError(f"Index {outside[0]} is outside a buffer of {length} rows.")
        return slots % max(length, 1)

    def present(self, slots: np.ndarray, serials: object | None) -> np.ndarray:
        """Which of these slots still hold the rows that the caller means."""
        present = (slots >= 0) & (slots < self.length)
        if serials is not None and present.any():
            present[present] = self.serials(self._cells[slots[present]]) == indices(serials)[present]
        return present

    def slots_of(self, first_serial: int, rows: int) -> np.ndarray:
        """Where the rows of an earlier write are now; -1 for one that was replaced."""
        offsets = self.serials(self._live) - first_serial
        present = np.flatnonzero((offsets >= 0) & (offsets < rows))
        slots = np.full(rows, -1)
        slots[offsets[present]] = present
        return slots

    def fresh(self, min_version: int | None) -> np.ndarray | None:
        """For each slot, whether its row is of ``min_version`` or later. A row without a version never ages."""
        if min_version is None or not self.length:
            return None
        key = self._settings.version_key
        column, fresh = self.selector.view.column(key, self._live), np.ones(self.length, bool)
        if column is not None:
            fresh[slice(None) if column.has is None else column.has] = ~(
                column.reduce(np.minimum) < min_version
            )
        elif key not in self.files.schema.by_path:
            raise KeyError(f"min_version needs {key} in the rows. Set the node's version_key.")
        return fresh

    def tokens(self, slots: np.ndarray) -> np.ndarray:
        """As ``Batch.tokens`` counts them."""
        fields, key = self.files.schema.fields, self._settings.length_key
        numbers = [n for n, field in enumerate(fields) if field.ragged and key in (None, field.path)]
        if not numbers:
            raise ValueError(
                f"max_tokens needs {name_of(key) if key else 'a key'} to be ragged. See ragged=."
            )
        steps = np.array([fields[number].nbytes for number in numbers])
        return (self.files.spans(self._cells[slots], numbers)[..., 1] // steps[:, None]).max(0)

    def _groups_of(self, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        key, size = self._settings.group_key, self._settings.group_size
        if key is None or not len(cells):
            return None

        def column(path: Path) -> Column:
            return grouping.required(self.selector.view.column(path, cells), path)

        sizes = column(size).reduce(np.maximum) if isinstance(size, tuple) else np.full(len(cells), size)
        if not ((sizes >= 1) & (sizes <= self.capacity)).all():
            raise ValueError(f"A group's size is from 1 to the capacity, {self.capacity}.")
        sizes = sizes.astype(np.int64)
        return grouping.group_ids(column(key)) ^ sizes, sizes

    def _note_groups(self, slots: np.ndarray, groups: tuple[np.ndarray, np.ndarray] | None) -> None:
        if groups is not None:
            self.group_ids[slots], self.group_sizes[slots] = groups

    # Changing rows

    def reserve(self, sizes: np.ndarray, writer: int = 0) -> Reservation:
        if sizes.shape[1] < 1:
            raise ValueError("A write needs at least one row.")
        self._ledger.make_room(sizes.shape[1])
        return self.space.reserve(sizes, writer)

    def insert(
        self, place: Reservation, marks: np.ndarray, ticket: list[int], priority: torch.Tensor | None
    ) -> np.ndarray:
        """Publish the rows in a reservation, and return their slots."""
        counters, rows = self._ledger.counters(), len(place.cells)
        length, serial = counters[LENGTH], counters[NEXT_SERIAL]
        self._describe_cells(place, marks, serial)
        slots, targets, entries = self._place(place.cells, counters, priority)
        replaced = self._cells[targets[targets < length]]
        self._ledger.commit(targets, entries, counters, [*ticket, serial, rows])
        if self.stock is not None:
            self.stock.note(targets)
        if len(targets) < rows:
            replaced = np.concatenate([replaced, np.setdiff1d(place.cells, entries[:, CELL])])
        self._release(replaced)
        return slots

    def replace(self, place: Reservation, marks: np.ndarray, uses: np.ndarray) -> None:
        """Publish the rows in a reservation in place of all others. ``uses`` has an entry of ``slots`` for each."""
        old, counters = self._live.copy(), [0] * len(self._ledger.counters())
        counters[NEXT_SERIAL] = self._ledger.next_serial
        self._describe_cells(place, marks, counters[NEXT_SERIAL])
        self.selector.empty()
        _, targets, entries = self._place(place.cells, counters, None)
        if self.stock is not None:
            entries[:, DRAWS:] = uses[place.cells.searchsorted(entries[:, CELL]), DRAWS:]
            counters[SAMPLES] = int(entries[:, DRAWS].sum())
        self._ledger.commit(targets, entries, counters)
        if self.stock is not None:
            self.stock.reload()
        self._release(np.concatenate([old, np.setdiff1d(place.cells, entries[:, CELL])]))

    def _place(
        self, cells: np.ndarray, counters: list[int], priority: torch.Tensor | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each new row's slot, and the slots that change with their entries. Brings ``counters`` up to date."""
        try:
            groups = self._groups_of(cells)
            if self.stock is not None and counters[LENGTH]:
                slots = self._place_in_stock(self.stock, len(cells), counters)
            else:
                slots, counters[CURSOR] = self.selector.place(cells, counters[CURSOR])
                counters[OVERWRITTEN] += max(0, len(cells) - self.capacity) * self.selector.consuming
            targets, chosen = slots, np.arange(len(cells))
            if len(cells) > self.capacity or slots.min() < 0 or not self.selector.overwrites_oldest:
                targets, last = np.unique(slots[::-1], return_index=True)  # The last row for a slot wins.
                targets, chosen = targets[targets >= 0], chosen[::-1][last][targets >= 0]
            if self.selector.prioritized:
                self.prioritize(targets, cells[chosen], None if priority is None else priority[chosen])
        except BaseException:
            self._release(cells)
            self.selector.empty()  # It may have counted rows that the ledger will never have.
            self._restore_selector()
            raise
        self._note_groups(targets, groups and (groups[0][chosen], groups[1][chosen]))
        counters[LENGTH] = len(self.selector.view)
        counters[WRITES] += len(cells)
        counters[NEXT_SERIAL] += len(cells)
        entries = np.zeros((len(targets), SLOT_WORDS), np.int64)
        entries[:, CELL] = cells[chosen]
        return slots, targets, entries

    def _place_in_stock(self, stock: Stock, rows: int, counters: list[int]) -> np.ndarray:
        """Spent slots, oldest first; then unused ones; and only then those of the oldest rows that are ready."""
        spent, unused = stock.vacancies(rows)
        slots = np.concatenate([spent[self.oldest(spent, rows)], unused])
        if missing := rows - len(slots):
            ready = stock.ready()
            slots = np.resize(np.concatenate([slots, ready[self.oldest(ready, missing)]]), rows)
            counters[OVERWRITTEN] += missing
        self.selector.view.note(slots)
        counters[CURSOR] = len(self.selector.view) % self.capacity
        return slots

    def prioritize(self, slots: np.ndarray, cells: np.ndarray, priority: torch.Tensor | None) -> None:
        if priority is not None and len(slots):
            self.selector.sampler.update_priority(
                torch.from_numpy(slots), priority, storage=self.selector.view
            )
        self.files.cells.words[cells, PRIORITY] = self.selector.priorities(slots).view(np.int64)

    def patch(self, slots: np.ndarray, numbers: list[int], values: Packed) -> None:
        """Give rows new cells, with new values for the fields with these numbers. Other spans are shared."""
        files, entries = self.files, self._ledger.slots[slots]
        old, fields = entries[:, CELL].copy(), files.schema.fields
        in_heap = [number for number in numbers if not fields[number].fixed]
        place = self.reserve(values.sizes)
        try:
            for number, column in enumerate(files.columns):
                if number not in numbers:
                    column.write(place.cells, column.read(old, int(old.max()) + 1), False)
            files.write(place.cells, place.starts, values, numbers=numbers)
            self._point(place, in_heap)
            files.cells.words[place.cells] = files.cells.words[old]
            if not files.schema.regular:
                has = files.has(old)
                has[numbers] = True if values.has is None else values.has
                files.cells.words[place.cells, MARKS:] = as_marks(has, len(has))
            groups = self._groups_of(place.cells)
        except BaseException:
            self.selector.view.forget(place.cells)
            self.space.cancel(place)
            raise
        entries[:, CELL] = place.cells
        self._ledger.commit(slots, entries, self._ledger.counters())
        self._note_groups(slots, groups)
        self._release(old, in_heap)
        self.selector.rows_changed(slots)

    def empty(self, keep_write_count: bool) -> None:
        old, counters = self._live.copy(), self._ledger.counters()
        for counter in (
            LENGTH,
            CURSOR,
            *(() if keep_write_count else (WRITES, SAMPLES, DROPPED, OVERWRITTEN)),
        ):
            counters[counter] = 0
        self._ledger.commit(old[:0], old[:0], counters)
        self.selector.empty()
        if self.stock is not None:
            self.stock.reload()
        if self.schema is not None:
            self._release(old)

    def _describe_cells(self, place: Reservation, marks: np.ndarray, first_serial: int) -> None:
        words = np.zeros((len(place.cells), CELL_WORDS), np.int64)
        words[:, SERIAL] = np.arange(first_serial, first_serial + len(words))
        words[:, WRITTEN], words[:, MARKS:] = time.time_ns(), marks
        self.files.cells.words[place.cells] = words
        in_heap = self.files.schema.in_heap
        self._point(place, in_heap[: len(place.sizes)])
        for number in in_heap[len(place.sizes) :]:  # Fields that the writer has not heard of.
            self.files.columns[number].words[place.cells] = 0

    def _point(self, place: Reservation, numbers: list[int]) -> None:
        for number, starts, sizes in zip(numbers, place.starts, place.sizes, strict=True):
            words = self.files.columns[number].words
            words[place.cells, 0], words[place.cells, 1] = starts, sizes

    def _release(self, cells: np.ndarray, numbers: list[int] | None = None) -> None:
        self.selector.view.forget(cells)
        self.space.release(cells, numbers)
