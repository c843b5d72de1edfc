"""A set of slots that is counted, searched and sampled through summaries of its blocks, and never by a full scan."""

from __future__ import annotations

import copy
from collections.abc import Sequence

import numpy as np

_BLOCK = 256
_BLOCKS_AT_ONCE = 1024
_KEPT_SHARDS = 256
_FIRST = np.iinfo(np.int64).max  # The seniority of serial 0.
Shard = Sequence[int] | None


class Index:
    """Its arrays have a row for each block. They start as zeros, which take no memory.

    Attributes:
        seniority: Higher for an older row, and 0 for a slot that is not in the set.
        keys: What ``shard`` divides. By default, the slot itself.
        versions: None until they are given, like ``weights``.
        changed: For each block, the value of ``clock`` at its last change.
    """

    def __init__(self, capacity: int, keyed: bool = False) -> None:
        self.seniority = np.zeros((-(-capacity // _BLOCK), _BLOCK), np.int64)
        self.keys = np.zeros(self.seniority.shape, np.int64) if keyed else None
        self.versions: np.ndarray | None = None
        self.weights: np.ndarray | None = None
        self.changed, self.clock = np.zeros(len(self.seniority), np.int64), 0
        self._size = 0
        # For each shard: all of its slots, and those of the last bound on versions.
        self._selections: dict[tuple[int, ...], tuple[Selection, Selection | None]] = {}

    def __len__(self) -> int:
        return self._size

    def _set(self, array: np.ndarray, slots: np.ndarray, values: np.ndarray) -> None:
        array.reshape(-1)[slots] = values
        self.clock += 1
        self.changed[slots // _BLOCK] = self.clock

    def has(self, slots: np.ndarray) -> np.ndarray:
        return self.seniority.reshape(-1)[slots] > 0

    def update(self, slots: np.ndarray, serials: np.ndarray, member: np.ndarray | bool) -> None:
        """Add or remove these slots, which must differ."""
        after = np.count_nonzero(member) if isinstance(member, np.ndarray) else member * len(slots)
        before = np.count_nonzero(self.has(slots)) if self._size else 0
        if before or after:
            self._size += int(after - before)
            self._set(self.seniority, slots, (_FIRST - serials) * member)

    def set_versions(self, slots: np.ndarray, versions: np.ndarray) -> None:
        if self.versions is None:
            self.versions = np.zeros(self.seniority.shape)
        self._set(self.versions, slots, versions)

    def set_weights(self, slots: np.ndarray, weights: np.ndarray) -> None:
        if self.weights is None:
            self.weights = np.zeros(self.seniority.shape)
        self._set(self.weights, slots, weights)

    def select(self, min_version: int | None = None, shard: Shard = None) -> Selection:
        """It holds until the next change."""
        key = tuple(shard or ())
        whole, narrow = (
            self._selections.pop(key) if key in self._selections else (Selection(self, shard), None)
        )
        whole.refresh()
        if min_version is not None:
            if narrow is None or narrow.min_version != min_version:
                narrow = whole.narrowed(min_version)
            narrow.refresh()
        self._selections[key] = whole, narrow
        if len(self._selections) > _KEPT_SHARDS:
            del self._selections[next(iter(self._selections))]
        return whole if min_version is None or narrow is None else narrow


class Selection:
    """The slots of an index that have at least a version, and lie in a shard."""

    def __init__(self, index: Index, shard: Shard) -> None:
        self._index, self._shard = index, shard
        self.min_version: int | None = None
        self._counts = np.zeros(len(index.changed), np.int16)
        self._seniority = np.zeros(len(index.changed), np.int64)
        self._masses, self._lowest, self._highest = np.zeros((3, len(index.changed)))
        self._clock = self.count = 0

    def narrowed(self, min_version: int) -> Selection:
        """Only blocks with versions on both sides of the bound have to be looked at."""
        narrow, fresh = copy.copy(self), self._lowest >= min_version
        narrow.min_version, narrow._counts = min_version, self._counts * fresh
        narrow._seniority = self._seniority.copy()  # It means nothing where a block has no count.
        if self._index.weights is not None:
            narrow._masses = self._masses * fresh
        narrow._summarise(np.flatnonzero((self._highest >= min_version) & (narrow._counts < self._counts)))
        return narrow

    def refresh(self) -> None:
        if self._clock < self._index.clock:
            self._summarise(np.flatnonzero(self._index.changed > self._clock))
            self._clock = self._index.clock

    def _summarise(self, changed: np.ndarray) -> None:
        index = self._index
        for first in range(0, len(changed), _BLOCKS_AT_ONCE):
            blocks = changed[first : first + _BLOCKS_AT_ONCE]
            seniority = self._within(blocks)
            member = seniority > 0
            self._counts[blocks], self._seniority[blocks] = member.sum(1), seniority.max(1)
            if index.weights is not None:
                self._masses[blocks] = (index.weights[blocks] * member).sum(1)
            if index.versions is not None and self.min_version is None:
                versions = index.versions[blocks]
                self._lowest[blocks] = np.where(member, versions, np.inf).min(1)
                self._highest[blocks] = versions.max(1)
        self.count = int(self._counts.sum())

    def _within(self, blocks: np.ndarray) -> np.ndarray:
        """The seniority of each slot of these blocks, or 0 where it is not selected."""
        index = self._index
        seniority = index.seniority[blocks]
        if self.min_version is not None and index.versions is not None:
            seniority *= index.versions[blocks] >= self.min_version
        if self._shard is not None:
            rank, ranks = self._shard
            if index.keys is not None:
                seniority *= index.keys[blocks] % ranks == rank
            else:
                seniority *= np.arange(_BLOCK) % ranks == ((rank - blocks * _BLOCK) % ranks)[:, None]
        return seniority

    @property
    def mass(self) -> float:
        return float(self._masses.sum())

    def has(self, slots: np.ndarray) -> np.ndarray:
        """For an index without keys."""
        index = self._index
        member = index.has(slots)
        if self.min_version is not None and index.versions is not None:
            member &= index.versions.reshape(-1)[slots] >= self.min_version
        return member if self._shard is None else member & (slots % self._shard[1] == self._shard[0])

    def slots(self) -> np.ndarray:
        blocks = np.flatnonzero(self._counts)
        return _slots(blocks, np.flatnonzero(self._within(blocks)))

    def below(self, version: int) -> np.ndarray:
        """The slots with a lower version."""
        assert self._index.versions is not None and self.min_version is None
        blocks = np.flatnonzero((self._lowest < version) & (self._counts > 0))
        stale = (self._within(blocks) > 0) & (self._index.versions[blocks] < version)
        return _slots(blocks, np.flatnonzero(stale))

    def at(self, positions: np.ndarray) -> np.ndarray:
        """As ``slots()[positions]``."""
        ends = self._counts.cumsum(dtype=np.int64)
        of_each = ends.searchsorted(positions, "right")
        blocks, which = np.unique(of_each, return_inverse=True)
        places = np.flatnonzero(self._within(blocks) > 0)
        return _slots(blocks, places[self._counts[blocks].cumsum()[which] - ends[of_each] + positions])

    def oldest(self, count: int) -> np.ndarray:
        """Up to so many slots, oldest first."""
        if not (count := min(count, self.count)):
            return np.zeros(0, np.int64)
        blocks, bar = np.flatnonzero(self._counts), 1
        if count < len(blocks):  # So many blocks have a row of this seniority, so no younger one is wanted.
            bar = np.partition(self._seniority[blocks], -count)[-count]
            blocks = blocks[self._seniority[blocks] >= bar]
            first = blocks[self._seniority[blocks].argmax()]
            if self._counts[first] >= count:  # Rows of one age mostly lie together.
                bar = max(bar, np.partition(self._within(first[None])[0], -count)[-count])
                blocks = blocks[self._seniority[blocks] >= bar]
        seniority = self._within(blocks).reshape(-1)
        places = np.flatnonzero(seniority >= bar)
        places = places[seniority[places].argpartition(-count)[-count:]]
        return _slots(blocks, places[seniority[places].argsort()[::-1]])

    def shuffled(self, count: int, seed: int) -> np.ndarray:
        """The first slots of a random order. One seed gives one order, however many are wanted."""
        count = min(count, self.count)
        if not count:
            return np.zeros(0, np.int64)
        early = min(count, self.count // 4)  # So far, repeats are rare enough to be thrown away.
        draws = (np.random.default_rng(seed).random(2 * early + 64) * self.count).astype(np.int64)
        positions = draws[np.sort(np.unique(draws, return_index=True)[1])[:early]]
        if count > len(positions):
            rest = np.random.default_rng([seed, 1]).permutation(np.delete(np.arange(self.count), positions))
            positions = np.concatenate([positions, rest[: count - len(positions)]])
        return self.at(positions)


def _slots(blocks: np.ndarray, places: np.ndarray) -> np.ndarray:
    """From places in these blocks, laid end to end."""
    return blocks[places // _BLOCK] * _BLOCK + places % _BLOCK
