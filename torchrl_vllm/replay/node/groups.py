"""Which rows make a group. That is settled as they are written, so a row that is lost shifts no other.

A group is *begun* until it has all of its rows, and then *whole*. It is *broken* for good once it has lost a row, or
once another group of its key is written that it cannot take in.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..rows.grouping import continues


class Labels(NamedTuple):
    """For each of some rows, the hash of its group key and the size that its group is to have."""

    keys: np.ndarray
    sizes: np.ndarray

    def take(self, rows: np.ndarray) -> Labels:
        return Labels(self.keys[rows], self.sizes[rows])


class Groups:
    """Groups go by numbers that rise. The ledger stores each row's, and its rank there.

    Attributes:
        members: The slots of each group that is begun or whole, by rank.
        begun: For each key that has one, its begun group. The one that has waited longest comes first.
        numbers: For each slot, its group; 0 if that is broken.
        whole: Whether a slot's group is whole. ``heads`` has only the first slot of each.
    """

    def __init__(self, capacity: int) -> None:
        self.members: dict[int, np.ndarray] = {}
        self.begun: dict[int, int] = {}
        self.numbers, self.keys, self.sizes = np.zeros((3, capacity), np.int64)
        self.whole, self.heads = np.zeros((2, capacity), bool)
        self._last = 0
        self._changed: list[np.ndarray] = []

    def take_changes(self) -> np.ndarray:
        """The slots whose groups have become whole or broken since the last call."""
        changed, self._changed = self._changed, []
        return np.concatenate(changed) if changed else np.zeros(0, np.int64)

    def rows_of(self, heads: np.ndarray) -> np.ndarray:
        found = [self.members[number] for number in self.numbers[heads].tolist()]
        return np.concatenate(found) if found else heads

    def with_mates(self, slots: np.ndarray) -> np.ndarray:
        """These rows, none of a broken group, and the others of their groups."""
        return self.rows_of(slots[np.unique(self.numbers[slots], return_index=True)[1]])

    def leave(self, slots: np.ndarray) -> dict[int, int]:
        """These rows go, and so break their groups. Returns the key of each that was begun, and its rows."""
        begun = {}
        for number in set(self.numbers[slots].tolist()) - {0}:
            members = self.members[number]
            if not self.heads[members[0]]:
                begun[int(self.keys[members[0]])] = len(members)
            self._break(number)
        return begun

    def _break(self, number: int) -> None:
        slots = self.members.pop(number)
        if self.begun.get(key := int(self.keys[slots[0]])) == number:
            del self.begun[key]
        self.numbers[slots], self.whole[slots], self.heads[slots[0]] = 0, False, False
        self._changed.append(slots)

    def _keep(self, number: int, slots: np.ndarray, key: int, size: int) -> None:
        self.members[number], self.numbers[slots] = slots, number
        if len(slots) == size:
            self.whole[slots], self.heads[slots[0]] = True, True
            self._changed.append(slots[:1])
        else:
            self.begun[key] = number

    def join(self, slots: np.ndarray, labels: Labels, writes: np.ndarray | None = None) -> np.ndarray:
        """The number and the rank of each new row. The rows that were in these slots go; -1 is no slot.

        Args:
            writes: Rises from one write to the next, if the rows are of several.
        """
        placed = slots >= 0
        overwritten = self.leave(slots[placed])
        self.keys[slots[placed]], self.sizes[slots[placed]] = labels.take(placed)
        order = labels.keys.argsort(kind="stable")
        slots, (keys, sizes), complete = slots[order], labels.take(order), placed.all()
        begins = np.diff(keys, prepend=-1) != 0
        if writes is not None:
            begins |= np.diff(writes[order], prepend=-1) != 0
        starts = np.flatnonzero(begins)
        pieces: list[tuple[int, int, int]] = []  # A group's number, the rows that it had, and those it gets.
        parts = starts, np.append(starts[1:], len(slots)), keys[starts], sizes[starts]
        for start, stop, key, size in zip(*(part.tolist() for part in parts), strict=True):
            number = self.begun.pop(key, 0)
            if number and not continues(len(self.members[number]), stop - start, size):
                self._break(number)
                number = 0
            if (gone := overwritten.pop(key, 0)) and continues(gone, stop - start, size):
                self._last += 1  # The rest of a group that this very write has broken.
                pieces.append((self._last, gone, min(stop - start, size - gone)))
                start += pieces[-1][2]
            while start < stop:
                if not number:
                    number = self._last = self._last + 1
                had = self.members.get(number, slots[:0])
                new = slots[start : min(stop, start + size - len(had))]
                pieces.append((number, len(had), len(new)))
                if complete or new.min() >= 0:
                    self._keep(number, np.concatenate([had, new]) if len(had) else new, key, size)
                elif len(had):
                    self._break(number)
                start, number = start + len(new), 0
        numbers, had_rows, counts = np.array(pieces, np.int64).reshape(-1, 3).T
        words = np.empty((len(slots), 2), np.int64)
        words[order, 0] = numbers.repeat(counts)
        words[order, 1] = np.arange(len(slots)) + (had_rows + counts - counts.cumsum()).repeat(counts)
        return words

    def restore(self, labels: Labels, numbers: np.ndarray, ranks: np.ndarray) -> None:
        """From what the ledger has for the first slots."""
        self.keys[: len(numbers)], self.sizes[: len(numbers)] = labels
        slots = np.lexsort((ranks, numbers))
        starts = np.flatnonzero(np.diff(numbers[slots], prepend=-1))
        stops = np.append(starts[1:], len(slots))
        unbroken = ranks[slots[stops - 1]] == stops - starts - 1
        parts = starts, stops, unbroken, numbers[slots[starts]], *labels.take(slots[starts])
        for start, stop, good, number, key, size in zip(*(part.tolist() for part in parts), strict=True):
            if key in self.begun:
                self._break(self.begun[key])
            if good:
                self._keep(number, slots[start:stop], key, size)
            self._last = number
