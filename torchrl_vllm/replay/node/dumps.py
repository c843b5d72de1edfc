"""Copies of a buffer. A dump is a replay directory that holds the rows end to end, and no free space."""

from __future__ import annotations

import logging
import secrets
from pathlib import Path

import numpy as np

from ...errors import ReplayError
from ..rows.schema import Schema
from ..storage import contents, directory, recovery
from ..storage.contents import CELL, CLAIM, DRAWS, STEPS, Contents
from ..storage.files import SERIAL
from .core import Core
from .table import Table

logger = logging.getLogger("torchrl_vllm")


def dump(core: Core, target: Path) -> None:
    """Clients go on meanwhile: the rows are pinned, not locked."""
    with directory.owning(target), directory.replacing(target) as draft:
        with core.locked():
            now = core.table.contents()
            if len(cells := now.slots[:, CELL]):
                core.table.space.pin(cells)
        try:
            meta = {**now.meta, "id": secrets.token_hex(8), "port": 0, "token": None}
            contents.write(now._replace(meta=meta), draft)
        finally:
            with core.changed:
                if len(cells):
                    core.table.space.unpin(cells)


def load(core: Core, source: Path) -> None:
    """The rows are copied into free cells, and one commit then puts them in place of the node's own."""
    with directory.reading(source):
        if (meta := directory.read_meta(source)) is None:
            raise ReplayError(f"{source} is not a replay directory: it has no {directory.META}.")
        saved = recovery.inspect(source, meta)
        if not len(saved.slots):
            return core.empty(keep_write_count=False)
        table, schema = core.table, Schema.from_json(saved.meta["schema"])
        core.declare(saved.meta["schema"])
        if not table.files.schema.begins_with(schema):
            raise ReplayError(f"{source} has another schema than this buffer. Load it into a new node.")
        order = _rows_to_keep(table, saved)
        uses = saved.slots[order]
        uses[uses[:, CLAIM] != 0, CLAIM:] = 0  # Whoever had claimed them will not report to this node.
        with core.locked():
            place = table.reserve(saved.sizes(order))
        try:
            for step, rows in saved.in_steps(order):
                table.files.write(place.cells[step], place.starts[:, step], rows)
        except BaseException:
            with core.changed:
                table.space.cancel(place)
            raise
        with core.locked():
            table.replace(
                place, saved.words[order], uses, core.settings.groups_as(saved.meta.get("options", {}))
            )
            core.ledger.state[STEPS:] = saved.state[STEPS:]
            core.changed.notify_all()


def _rows_to_keep(table: Table, saved: Contents) -> np.ndarray:
    """Oldest first. Where the node is too small, consumed rows are left out first, and then the oldest."""
    order = saved.words[:, SERIAL].argsort()
    surplus = len(order) - table.capacity
    if surplus <= 0 or not table.selector.overwrites_oldest:
        return order
    unused = saved.slots[order, DRAWS] < table.selector.most_draws
    if unused.sum() > table.capacity:
        logger.warning(
            "Only the newest %d of the dump's %d rows fit this node.", table.capacity, unused.sum()
        )
    return order[np.sort(unused.argsort(kind="stable")[surplus:])]
