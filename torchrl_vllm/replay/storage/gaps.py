"""The free bytes of the heap."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ..rows import spans

_SLACK = 1.2  # Until the heap is so many times its contents, it grows rather than split a write.
_LARGE_GAP = 4  # In spans of the largest size. Such a gap is filled with a run of them.
_ROUNDS = 12


class Gaps:
    """Sorted spans of free bytes below ``end``."""

    def __init__(self, used: np.ndarray, floor: int, grow: Callable[[int], None]) -> None:
        """``used`` has a start and a size for each span. Nothing below ``floor`` is free."""
        starts, sizes = spans.runs(*used[used[:, 0].argsort()].T)
        self._grow = grow
        self.end = max(floor, int((starts + sizes).max(initial=0)))
        self._starts = np.concatenate([[0], starts + sizes])[: 0 if floor else len(starts)]
        self._sizes = starts[: len(self._starts)] - self._starts

    def free(self, starts: np.ndarray, sizes: np.ndarray) -> None:
        starts, sizes = spans.runs(starts, sizes)
        starts, sizes = np.concatenate([self._starts, starts]), np.concatenate([self._sizes, sizes])
        order = starts.argsort(kind="stable")
        starts, sizes = spans.runs(starts[order], sizes[order])
        if len(starts) and starts[-1] + sizes[-1] == self.end:
            self.end, starts, sizes = int(starts[-1]), starts[:-1], sizes[:-1]
        self._starts, self._sizes = starts, sizes

    def take(self, sizes: np.ndarray) -> np.ndarray:
        """A start for each size, as few runs as can be. If the heap cannot grow, nothing is taken."""
        total = int(sizes.sum())
        starts, room = self._starts.copy(), self._sizes.copy()
        placed, left = np.zeros(len(sizes), np.int64), sizes > 0
        if total and len(whole := (room >= total).nonzero()[0]):
            _fill(int(whole[0]), starts, room, sizes, placed, left)
        elif total and self.end + total > _SLACK * (self.end - room.sum() + total):
            large = (room >= _LARGE_GAP * sizes.max()).nonzero()[0]
            for gap in large[: room[large].cumsum().searchsorted(2 * total) + 1].tolist():
                _fill(gap, starts, room, sizes, placed, left)
            for _ in range(_ROUNDS):
                if not left.any() or not _fit_best(starts, room, sizes, placed, left):
                    break
        if more := int(sizes[left].sum()):
            self._grow(self.end + more)
            placed[left] = self.end + spans.starts_of(sizes[left])
        self._starts, self._sizes, self.end = starts, room, self.end + more
        return placed


def _fill(
    gap: int, starts: np.ndarray, room: np.ndarray, sizes: np.ndarray, placed: np.ndarray, left: np.ndarray
) -> None:
    """Put the next spans that are left into one gap, end to end."""
    chosen = left.nonzero()[0]
    ends = sizes[chosen].cumsum()
    if count := ends.searchsorted(room[gap], "right"):
        chosen = chosen[:count]
        placed[chosen], left[chosen] = starts[gap] + ends[:count] - sizes[chosen], False
        starts[gap] += ends[count - 1]
        room[gap] -= ends[count - 1]


def _fit_best(
    starts: np.ndarray, room: np.ndarray, sizes: np.ndarray, placed: np.ndarray, left: np.ndarray
) -> bool:
    """Give each span that is left the smallest gap that holds it, one span to a gap. False if none fits."""
    chosen = left.nonzero()[0]
    chosen, by_room = chosen[sizes[chosen].argsort()], room.argsort()
    steps = np.arange(len(chosen))
    rank = np.maximum.accumulate(room[by_room].searchsorted(sizes[chosen]) - steps) + steps
    chosen, gaps = chosen[rank < len(room)], by_room[rank[rank < len(room)]]
    placed[chosen], left[chosen] = starts[gaps], False
    starts[gaps] += sizes[chosen]
    room[gaps] -= sizes[chosen]
    return bool(len(chosen))
