"""Chooses rows where no sampler of TorchRL's does: once each, in whole groups, oldest first, by a budget of tokens."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..protocol import Query
from ..rows import spans
from ..storage.files import WRITTEN
from .table import Table


class Queue(NamedTuple):
    """Groups in the order in which they would be handed out. Without a group key, each row is one."""

    slots: np.ndarray
    rows: np.ndarray
    tokens: np.ndarray
    written: np.ndarray
    waiting: int
    """How many groups qualify, of which these are the first."""


def line_up(table: Table, query: Query, fresh: np.ndarray | None) -> Queue:
    """On a consuming node this also drops what is stale, and with a stale row its whole group."""
    stock = table.stock
    slots = np.arange(table.length) if stock is None else stock.ready()
    if table.grouped:
        slots, starts, rows, keep = _groups(table, slots)
    else:
        starts, rows, keep = np.arange(len(slots)), np.ones(len(slots), np.int64), np.ones(len(slots), bool)
    if fresh is not None and len(slots):
        stale = ~np.logical_and.reduceat(fresh[slots], starts)
        keep &= ~stale
        if stock is not None and stale.any():
            stock.drop(slots[stale.repeat(rows)])
    if query.shard is not None and stock is None:  # Consuming gives every client different rows by itself.
        keep &= (table.group_ids[slots] if table.grouped else slots)[starts] % query.shard[1] == query.shard[
            0
        ]
    kept = np.flatnonzero(keep)
    most = min(len(kept), query.groups or query.rows or (query.max_tokens or 0) + 1)
    if query.oldest:
        chosen = kept[table.oldest(slots[starts[kept]], most)]
    else:
        seed = table.selector.seed() if query.seed is None else query.seed
        # One seed gives one order, however many are wanted: a node draws a part of what it has offered.
        turns = np.random.default_rng(seed).random(len(kept))
        first = turns.argpartition(most)[:most] if most < len(kept) else np.arange(len(kept))
        chosen = kept[first[turns[first].argsort()]]
    rows = rows[chosen]
    slots, starts = slots[spans.positions(starts[chosen], rows)], spans.starts_of(rows)
    tokens = np.zeros_like(rows) if query.max_tokens is None else np.add.reduceat(table.tokens(slots), starts)
    return Queue(slots, rows, tokens, table.files.cells.words[table.cells(slots[starts]), WRITTEN], len(kept))


def _groups(table: Table, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The slots by group; and each group's start, its rows, and whether it is whole.

    Rows with one key make groups in the order of their arrival, so a prompt may come round again.
    """
    slots = slots[np.lexsort((table.serials(table.cells(slots)), table.group_ids[slots]))]
    ids, sizes = table.group_ids[slots], table.group_sizes[slots]
    first = np.flatnonzero(np.diff(ids, prepend=-1))
    rank = np.arange(len(slots)) - first.repeat(np.diff(first, append=len(slots)))
    starts = np.flatnonzero(rank % sizes == 0)
    rows = np.diff(starts, append=len(slots))
    return slots, starts, rows, rows == sizes[starts]
