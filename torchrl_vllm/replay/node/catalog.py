"""What a node knows of its rows without reading them: which can be drawn, in what groups, and of what version."""

from __future__ import annotations

import numpy as np

from ..rows import grouping
from ..rows.batch import Column, Path
from ..storage.contents import CELL, CLAIM, DRAWS, GROUP, LENGTH, RANK, TRAINER
from ..storage.files import SERIAL, WRITTEN, RowFiles
from ..storage.ledger import Ledger
from .groups import Groups, Labels
from .index import Index, Selection, Shard
from .selector import Selector
from .settings import Settings

_MOST_UNREAD = 1 << 15
_MIX = np.array([0x2545F4914F6CDD1D, 0x1B873593CC9E2D51, 0x27D4EB2F165667C5, 0x0BF58476D1CE4E5B])


class _Backlog:
    """Slots that are yet to be looked at. It never has many more than the node has rows."""

    def __init__(self) -> None:
        self.parts: list[np.ndarray] = []
        self.rows = 0

    def add(self, slots: np.ndarray, length: int) -> None:
        self.parts.append(slots)
        self.rows += len(slots)
        if self.rows > 2 * length:
            self.parts, self.rows = [np.arange(length)], length


class Catalog:
    """Kept in memory, and told of every change to the ledger's slots.

    Attributes:
        ready: The rows that can be drawn. Only a consuming node has others, which are ``busy`` or ``spent``.
        drawable: What is handed out as one: the first rows of the whole groups that are ready, or else ``ready``.
    """

    files: RowFiles

    def __init__(self, ledger: Ledger, settings: Settings, selector: Selector) -> None:
        self._ledger, self._slots, self._settings, self._selector = ledger, ledger.slots, settings, selector
        self.clear()

    def clear(self) -> None:
        capacity, grouped = self._settings.capacity, self._settings.group_key is not None
        self.ready, self.busy, self.spent = Index(capacity), Index(capacity), Index(capacity)
        self.groups = Groups(capacity) if grouped else None
        self.drawable = Index(capacity, keyed=True) if grouped else self.ready
        self._unlisted, self._unread = _Backlog(), _Backlog()

    def load(self, grouped_before: bool) -> None:
        """Take in the ledger's rows. Unless they were ``grouped_before`` as they are to be now, that is done anew."""
        self.clear()
        slots = np.arange(self._ledger.state[LENGTH])
        entries = self._slots[: len(slots)].copy()
        if self.groups is None or (labels := self.labels(entries[:, CELL])) is None:
            return
        labels = _apart_by_use(labels, entries)
        if grouped_before and entries[:, GROUP].all():
            return self.groups.restore(labels, entries[:, GROUP], entries[:, RANK])
        words = self.files.cells.words[entries[:, CELL]]
        slots = words[:, SERIAL].argsort()
        entries[slots, GROUP : RANK + 1] = self.groups.join(slots, labels.take(slots), words[slots, WRITTEN])
        self._ledger.commit(slots, entries[slots], self._ledger.counters())

    def labels(self, cells: np.ndarray) -> Labels | None:
        """Raises unless each of these rows says which group it is for."""
        key, size = self._settings.group_key, self._settings.group_size
        if key is None or not len(cells):
            return None

        def column(path: Path) -> Column:
            return grouping.required(self._selector.view.column(path, cells), path)

        sizes = column(size).reduce(np.maximum) if isinstance(size, tuple) else np.full(len(cells), size)
        if not ((sizes >= 1) & (sizes <= self._settings.capacity)).all():
            raise ValueError(f"A group's size is from 1 to the capacity, {self._settings.capacity}.")
        sizes = sizes.astype(np.int64)
        return Labels(grouping.group_ids(column(key)) ^ sizes, sizes)

    def regroup(self, slots: np.ndarray, entries: np.ndarray, labels: Labels, before: Labels | None) -> None:
        """Rows whose key or size was patched leave their groups, and count as a new write. Updates ``entries``."""
        assert self.groups is not None and before is not None
        if len(moved := np.flatnonzero(labels.keys != before.keys)):
            moved = moved[self.files.cells.words[entries[moved, CELL], SERIAL].argsort()]
            labels = _apart_by_use(labels.take(moved), entries[moved])
            entries[moved, GROUP : RANK + 1] = self.groups.join(slots[moved], labels)

    def note(self, slots: np.ndarray) -> np.ndarray:
        """These slots have changed. Returns the ready rows, among them and their mates, whose group is broken."""
        groups = self.groups
        if groups is not None and len(changed := groups.take_changes()):
            slots = _distinct([slots, changed])
        if not len(slots):
            return slots
        serials = self.files.cells.words[self._slots[slots, CELL], SERIAL]
        ready: np.ndarray | bool = True
        if self._selector.consuming:
            entries = self._slots[slots]
            busy = (entries[:, CLAIM] | entries[:, TRAINER]) != 0
            ready = ~busy & (entries[:, DRAWS] < self._selector.most_draws)
            self.busy.update(slots, serials, busy)
            self.spent.update(slots, serials, ~(busy | ready))
        self.ready.update(slots, serials, ready)
        if groups is None:
            return slots[:0]
        assert self.drawable.keys is not None
        self.drawable.keys.reshape(-1)[slots] = groups.keys[slots]
        self.drawable.update(slots, serials, groups.heads[slots] & ready)
        return slots[(groups.numbers[slots] == 0) & ready]

    # What only some queries need is done for the first of them, or once there is so much that it would notice.

    def note_values(self, slots: np.ndarray, length: int) -> np.ndarray:
        """These rows are new, or were patched. Returns what :meth:`note` does."""
        self._unread.add(slots, length)
        if self._unread.rows > _MOST_UNREAD:
            field = self.files.schema.by_path.get(self._settings.version_key)
            if field is not None and field.dtype is not None:
                self._read_versions()
        if self.groups is not None or self._selector.consuming:
            return self.note(slots)
        self._unlisted.add(slots, length)
        if self._unlisted.rows > _MOST_UNREAD:
            self._list()
        return slots[:0]

    def _list(self) -> None:
        if self._unlisted.parts:
            self.note(_distinct(self._unlisted.parts))
            self._unlisted = _Backlog()

    def select(self, min_version: int | None, shard: Shard) -> Selection:
        """Of what is drawable, on a node that does not consume its rows."""
        self._list()
        if min_version is not None:
            self._read_versions()
        return self.drawable.select(min_version, shard)

    def stale(self, min_version: int) -> np.ndarray:
        """The ready rows of a consuming node that are older."""
        self._read_versions()
        return self.ready.select().below(min_version)

    def _read_versions(self) -> None:
        """Bring them up to date in ``ready`` and ``drawable``. A row without one never ages."""
        if not self._unread.parts:
            return
        key, slots = self._settings.version_key, np.concatenate(self._unread.parts)
        column = self._selector.view.column(key, self._slots[slots, CELL])
        versions = np.full(len(slots), np.inf)
        if column is not None:
            least = column.reduce(np.minimum)
            versions[slice(None) if column.has is None else column.has] = np.where(
                np.isnan(least), np.inf, least
            )
        elif key not in self.files.schema.by_path:
            raise KeyError(f"min_version needs {key} in the rows. Set the node's version_key.")
        self.ready.set_versions(slots, versions)
        if self.groups is not None and not self._selector.consuming:
            self._note_group_versions(self.groups, slots)
        self._unread = _Backlog()

    def _note_group_versions(self, groups: Groups, slots: np.ndarray) -> None:
        """A group is as old as its oldest row."""
        assert self.ready.versions is not None
        if len(rows := groups.with_mates(slots[groups.numbers[slots] > 0])):
            starts = np.flatnonzero(np.diff(groups.numbers[rows], prepend=0))
            least = np.minimum.reduceat(self.ready.versions.reshape(-1)[rows], starts)
            self.drawable.set_versions(rows[starts], least)


def _distinct(parts: list[np.ndarray]) -> np.ndarray:
    """Many times quicker than ``np.unique``."""
    slots = np.sort(np.concatenate(parts))
    return slots[np.diff(slots, prepend=-1) > 0]


def _apart_by_use(labels: Labels, entries: np.ndarray) -> Labels:
    """Rows that have been drawn or claimed differently must not share a group, so that is mixed into their keys."""
    return Labels(labels.keys ^ ((entries[:, DRAWS:] * _MIX).sum(1) & np.iinfo(np.int64).max), labels.sizes)
