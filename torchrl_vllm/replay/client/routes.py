"""Which node gets which rows of a write. Every client sends the parts of a group to the same one."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from ..protocol import Greeting, Key
from ..rows import grouping
from ..rows.batch import Batch, as_path

_PIECE_BYTES = 1 << 20  # A smaller write is not split, and so stays whole or absent.


def route(
    batch: Batch, settings: Greeting, key: Any, nodes: int, stats: dict[int, dict[str, int]], turn: int
) -> dict[int, np.ndarray]:
    """The rows for each node. ``stats`` are those of the nodes that are up, and ``key`` is what groups the rows."""
    room = {number: _room(settings, counts) for number, counts in stats.items()}
    if key:
        ids = grouping.group_ids(grouping.required(batch.columns.get(as_path(key)), as_path(key)))
        homes = ids % nodes
        if not _fit(homes, room):
            _move(homes, _whole_groups(batch, ids, settings.group_size), room)
    else:
        up, sizes = list(room), _row_bytes(batch).cumsum()
        count = max(1, min(len(up), int(sizes[-1]) // _PIECE_BYTES)) if settings.splits else 1
        up = [number for number in up if room[number] * count >= batch.rows] or up
        edges = sizes.searchsorted(sizes[-1] * np.arange(1, count) / count, "right")
        homes = np.array(up)[(turn + edges.searchsorted(np.arange(batch.rows), "right")) % len(up)]
        if not _fit(homes, room):
            _move(homes, list(np.arange(batch.rows)[:, None]), room)
    return {number: np.flatnonzero(homes == number) for number in np.unique(homes).tolist()}


def _room(settings: Greeting, stats: dict[str, int]) -> float:
    if settings.most_draws is None or settings.drop_oldest:
        return np.inf
    return stats["capacity"] - stats["length"] - stats["claimed"] - stats["held"]


def _fit(homes: np.ndarray, room: dict[int, float]) -> bool:
    return all(rows <= room.get(number, 0) for number, rows in enumerate(np.bincount(homes).tolist()))


def _whole_groups(batch: Batch, ids: np.ndarray, size: int | Key | None) -> list[np.ndarray]:
    """The rows of each group that this write has all of, and that can therefore go to any node."""
    if size is None:
        return []
    if isinstance(size, int):
        sizes = np.full(batch.rows, size)
    else:
        sizes = grouping.required(batch.columns.get(as_path(size)), as_path(size)).reduce(np.maximum)
    order = ids.argsort(kind="stable")
    return [
        group
        for rows in np.split(order, np.flatnonzero(np.diff(ids[order])) + 1)
        if (sizes[rows] == (each := sizes[rows[0]])).all() and each >= 1 and not len(rows) % each
        for group in rows.reshape(-1, int(each))
    ]


def _move(homes: np.ndarray, movable: list[np.ndarray], room: dict[int, float]) -> None:
    """From nodes that are down or full, to those with the most room."""
    left = {number: free - np.count_nonzero(homes == number) for number, free in room.items()}
    for turn, rows in enumerate(reversed(movable)):
        home, most = int(homes[rows[0]]), max(left.values())
        if home not in left or (left[home] < 0 and most >= len(rows)):
            best = [number for number, free in left.items() if free == most]
            homes[rows] = target = best[(turn + home) % len(best)]
            left[target] -= len(rows)
            if home in left:
                left[home] += len(rows)


def _row_bytes(batch: Batch) -> np.ndarray:
    """Near enough: of the tensors that every row has."""
    sizes = np.ones(batch.rows, np.int64)
    for column in batch.columns.values():
        values = column.values
        if column.has is not None:
            continue
        if isinstance(values, list):
            sizes += [getattr(item, "nbytes", 0) for item in values] if torch.is_tensor(values[0]) else 0
        elif len(values):
            sizes += values[0].nbytes * (1 if column.lengths is None else column.lengths)
    return sizes
