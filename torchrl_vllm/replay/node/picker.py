"""Chooses rows where no sampler of TorchRL's does: once each, in whole groups, oldest first, by a budget of tokens."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..protocol import Query
from ..rows import spans
from ..storage.files import WRITTEN
from .index import Selection
from .table import Table

_FIRST_LOOK = 256


class Queue(NamedTuple):
    """Groups in the order in which they would be handed out. Without a group key, each row is one."""

    slots: np.ndarray
    rows: np.ndarray
    tokens: np.ndarray
    written: np.ndarray
    waiting: int
    """How many groups qualify, of which these are the first."""


def line_up(table: Table, query: Query) -> Queue:
    """Enough to fill the batch, if there are so many. On a consuming node this also drops what is stale."""
    catalog = table.catalog
    if table.claims is None:
        selection = catalog.select(query.min_version, query.shard)
    else:  # Consuming gives every client different rows by itself.
        if query.min_version is not None and len(stale := catalog.stale(query.min_version)):
            table.claims.drop(stale)
        selection = catalog.drawable.select()
    if query.seed is None and not query.oldest:
        query = query._replace(seed=table.selector.seed())
    most = query.groups or query.rows or (query.max_tokens or 0) + 1
    count = min(most, _FIRST_LOOK if query.max_tokens else most)
    if query.rows and isinstance(size := table.settings.group_size, int):
        most = min(most, query.rows // size)
    while True:
        queue = _first(table, selection, query, min(count, most))
        if count >= min(most, selection.count) or queue.tokens.sum() > (query.max_tokens or 0):
            return queue
        count *= 4


def _first(table: Table, selection: Selection, query: Query, count: int) -> Queue:
    groups = table.catalog.groups
    heads = selection.oldest(count) if query.oldest else selection.shuffled(count, query.seed or 0)
    slots, rows = (
        (heads, np.ones_like(heads)) if groups is None else (groups.rows_of(heads), groups.sizes[heads])
    )
    tokens = np.zeros_like(rows)
    if query.max_tokens is not None:
        tokens = np.add.reduceat(table.tokens(slots), spans.starts_of(rows))
    return Queue(slots, rows, tokens, table.files.cells.words[table.cells(heads), WRITTEN], selection.count)
