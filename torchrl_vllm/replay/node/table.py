"""The rows of a node: where each lies, and every change to them. The core holds its lock around each call."""

from __future__ import annotations

import time

import numpy as np
import torch

from ..protocol import Indices, Query, WriteTicket, indices
from ..rows.batch import name_of
from ..rows.packing import Packed
from ..rows.schema import Schema
from ..storage import contents
from ..storage.contents import (
    CELL,
    CURSOR,
    DRAWS,
    DROPPED,
    GROUP,
    LENGTH,
    LOST,
    NEXT_SERIAL,
    OVERWRITTEN,
    RANK,
    SAMPLES,
    SEAL,
    SLOT_WORDS,
    WRITES,
    Contents,
)
from ..storage.files import CELL_WORDS, MARKS, PRIORITY, SERIAL, WRITTEN, RowFiles, as_marks
from ..storage.ledger import Ledger
from ..storage.space import FreeSpace, Reservation
from .catalog import Catalog
from .claim_table import ClaimTable
from .groups import Labels
from .index import Selection
from .sealer import Sealer
from .selector import Selector
from .settings import Settings
from .view import View


class Table:
    """Keeps the ledger, the files, the free space, the catalog and the sampler in step.

    Attributes:
        schema: None until the first write. ``files`` and ``space`` exist from then on.
        claims: None unless the node consumes its rows.
    """

    files: RowFiles
    space: FreeSpace

    def __init__(self, ledger: Ledger, settings: Settings, sealer: Sealer, clean_start: bool) -> None:
        self._ledger, self._state, self._cells = ledger, ledger.state, ledger.slots[:, CELL]
        self.settings, self._sealer, self._clean_start = settings, sealer, clean_start
        self.capacity = settings.capacity
        self.schema: Schema | None = None
        self.selector = Selector(View(self._cells), settings.selector)
        self.catalog = Catalog(ledger, settings, self.selector)
        self.claims = (
            ClaimTable(ledger, self.catalog, self.selector.most_draws) if self.selector.consuming else None
        )
        if settings.group_key is not None and not self.selector.uniform:
            raise TypeError(
                "group_key= chooses rows by itself, so it does not combine with a sampler or alpha=."
            )
        if "schema" in ledger.meta:
            self.declare(Schema.from_json(ledger.meta["schema"]))

    def declare(self, schema: Schema) -> None:
        """Found the schema, or lengthen it."""
        if self.schema is not None:
            columns = self.files.open_columns(schema)
            self.space.make_room_in(columns)
            self._ledger.save_schema(schema)
            self.files.widen(schema, columns)
        else:
            files = RowFiles(self._ledger.folder.joinpath, schema, self.capacity, "a")
            if self._ledger.meta.get("schema") is None:
                self._ledger.save_schema(schema)
            self.files = self.catalog.files = self._sealer.files = files
            self.space = FreeSpace(files, self.capacity, self._live, reuse=self._clean_start)
            self.selector.view.attach_files(files)
            self._restore_selector()
            self._load_catalog(self.settings.groups_as(self._ledger.meta.get("options", {})))
        self.schema = schema

    def _restore_selector(self) -> None:
        priorities = self.files.cells.words[self._live, PRIORITY].view(np.float64)
        self.selector.restore(int(self._state[CURSOR]), int(self._state[WRITES]), priorities)

    def _load_catalog(self, grouped_before: bool) -> None:
        self.catalog.load(grouped_before)
        self._note(slots := np.arange(self.length))
        if self.selector.prioritized and len(slots):
            self.catalog.ready.set_weights(slots, self.selector.priorities(slots))

    def _note(self, slots: np.ndarray) -> None:
        """These rows are new, or were patched."""
        broken = self.catalog.note_values(slots, self.length)
        if self.claims is not None:
            self.claims.give_up(broken)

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

    def resolve(self, index: Indices | tuple[int | None, ...]) -> np.ndarray:
        """Slots from indices, or from the parts of a slice."""
        length = self.length
        if isinstance(index, tuple):
            return np.arange(*slice(*index).indices(length))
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

    def allowed(self, query: Query) -> Selection | None:
        """The rows that a sampler may draw, unless that is all of them."""
        shard = query.shard if self.selector.shards_by_slot else None
        if query.min_version is None and shard is None:
            return None
        return self.catalog.select(query.min_version, shard)

    def tokens(self, slots: np.ndarray) -> np.ndarray:
        """As ``Batch.tokens`` counts them."""
        fields, key = self.files.schema.fields, self.settings.length_key
        numbers = [n for n, field in enumerate(fields) if field.ragged and key in (None, field.path)]
        if not numbers:
            raise ValueError(
                f"max_tokens needs {name_of(key) if key else 'a key'} to be ragged. See ragged=."
            )
        steps = np.array([fields[number].nbytes for number in numbers])
        return (self.files.spans(self._cells[slots], numbers)[..., 1] // steps[:, None]).max(0)

    # Changing rows

    def reserve(self, sizes: np.ndarray, writer: int = 0) -> Reservation:
        if sizes.shape[1] < 1:
            raise ValueError("A write needs at least one row.")
        self._ledger.prepare(sizes.shape[1])
        return self.space.reserve(sizes, writer)

    def insert(
        self, place: Reservation, marks: np.ndarray, ticket: WriteTicket, priority: torch.Tensor | None
    ) -> np.ndarray:
        """Publish the rows in a reservation, and return their slots."""
        counters, rows = self._ledger.counters(), len(place.cells)
        length, serial = counters[LENGTH], counters[NEXT_SERIAL]
        self._describe_cells(place, marks, serial)
        slots, labels, targets, entries = self._place(place.cells, counters, priority)
        replaced = self._cells[targets[targets < length]]
        if (groups := self.catalog.groups) is not None and labels is not None:
            kept = place.cells.searchsorted(entries[:, CELL])
            homes = np.full(rows, -1)
            homes[kept] = targets
            entries[:, GROUP : RANK + 1] = groups.join(homes, labels)[kept]
        self._ledger.commit(targets, entries, counters, [*ticket, serial, rows])
        if len(targets) < rows:
            replaced = np.concatenate([replaced, np.setdiff1d(place.cells, entries[:, CELL])])
        self._release(replaced)
        self._note(targets)
        return slots

    def replace(self, place: Reservation, words: np.ndarray, uses: np.ndarray, grouped: bool) -> None:
        """Publish the rows in a reservation in place of all others.

        Args:
            words: What the ``cells`` file of their last home says of each row; ``uses``, what its ``slots`` say.
            grouped: Whether the groups that they had there are those that this node would make.
        """
        old, counters = self._live.copy(), [0] * len(self._ledger.counters())
        counters[NEXT_SERIAL] = self._ledger.next_serial
        self._describe_cells(place, words[:, MARKS:], counters[NEXT_SERIAL])
        self.files.cells.words[place.cells, WRITTEN] = words[:, WRITTEN]
        self.selector.empty()
        _, _, targets, entries = self._place(place.cells, counters, None)
        kept = slice(GROUP if grouped else DRAWS, DRAWS if self.claims is None else None)
        entries[:, kept] = uses[place.cells.searchsorted(entries[:, CELL]), kept]
        counters[SAMPLES] = int(entries[:, DRAWS].sum())
        self._ledger.commit(targets, entries, counters)
        if self.claims is not None:
            self.claims.find_claims()
        self._load_catalog(grouped)
        self._release(np.concatenate([old, np.setdiff1d(place.cells, entries[:, CELL])]))

    def _place(
        self, cells: np.ndarray, counters: list[int], priority: torch.Tensor | None
    ) -> tuple[np.ndarray, Labels | None, np.ndarray, np.ndarray]:
        """Each new row's slot and label, and the slots that change with their entries. Updates ``counters``."""
        try:
            self._ledger.prepare(len(cells))
            labels = self.catalog.labels(cells)
            if self.claims is not None and counters[LENGTH]:
                slots = self._place_in_stock(len(cells), counters)
            else:
                slots, counters[CURSOR] = self.selector.place(cells, counters[CURSOR])
                counters[OVERWRITTEN] += max(0, len(cells) - self.capacity) * self.selector.consuming
            targets, chosen = slots, np.arange(len(cells))
            if len(cells) > self.capacity or slots.min() < 0 or not self.selector.overwrites_oldest:
                targets, last = np.unique(slots[::-1], return_index=True)  # The last row for a slot wins.
                targets, chosen = targets[targets >= 0], chosen[::-1][last][targets >= 0]
            entries = np.zeros((len(targets), SLOT_WORDS), np.int64)
            kept = entries[:, CELL] = cells[chosen]
            entries[:, SEAL] = self._sealer.seals_for(targets, kept)
            if self.selector.prioritized:
                self.prioritize(targets, kept, None if priority is None else priority[chosen])
        except BaseException:
            self._release(cells)
            self.selector.empty()  # It may have counted rows that the ledger will never have.
            self._restore_selector()
            raise
        counters[LENGTH] = len(self.selector.view)
        counters[WRITES] += len(cells)
        counters[NEXT_SERIAL] += len(cells)
        return slots, labels, targets, entries

    def _place_in_stock(self, rows: int, counters: list[int]) -> np.ndarray:
        """Spent slots, oldest first; then unused ones; and with ``drop_oldest`` those of the oldest ready rows."""
        spent, length = self.catalog.spent.select().oldest(rows), counters[LENGTH]
        slots = np.concatenate([spent, np.arange(length, min(self.capacity, length + rows - len(spent)))])
        if missing := rows - len(slots):
            slots = np.resize(np.concatenate([slots, self.catalog.ready.select().oldest(missing)]), rows)
            counters[OVERWRITTEN] += missing
        self.selector.view.note(slots)
        counters[CURSOR] = len(self.selector.view) % self.capacity
        return slots

    def prioritize(self, slots: np.ndarray, cells: np.ndarray, priority: torch.Tensor | None) -> None:
        if priority is not None and len(slots):
            self.selector.sampler.update_priority(
                torch.from_numpy(slots), priority, storage=self.selector.view
            )
        priorities = self.selector.priorities(slots)
        self.files.cells.words[cells, PRIORITY] = priorities.view(np.int64)
        self.catalog.ready.set_weights(slots, priorities)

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
            labels, seals = self.catalog.labels(place.cells), self._sealer.seals_for(slots, place.cells)
            entries[:, CELL], entries[:, SEAL] = place.cells, seals
            if labels is not None:
                self.catalog.regroup(slots, entries, labels, self.catalog.labels(old))
        except BaseException:
            self.selector.view.forget(place.cells)
            self.space.cancel(place)
            raise
        self._ledger.commit(slots, entries, self._ledger.counters())
        self._release(old, in_heap)
        self.selector.rows_changed(slots)
        self._note(slots)

    def empty(self, keep_write_count: bool) -> None:
        old, counters = self._live.copy(), self._ledger.counters()
        for counter in (
            LENGTH,
            CURSOR,
            *(() if keep_write_count else (WRITES, SAMPLES, DROPPED, OVERWRITTEN)),
        ):
            counters[counter] = 0
        self._ledger.commit(old[:0], old[:0], counters)
        self._state[LOST] *= keep_write_count
        self.selector.empty()
        self.catalog.clear()
        if self.claims is not None:
            self.claims.find_claims()
            self.claims.forget_steps()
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
