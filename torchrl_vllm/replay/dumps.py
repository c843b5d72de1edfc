"""Copies of a buffer. A dump is a replay directory that holds the rows end to end, and no free space."""

from __future__ import annotations

import contextlib
import json
import logging
import secrets
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from .. import disk
from ..errors import ReplayError
from ..net.frames import memory_of
from . import directory
from .core import Core
from .directory import Contents
from .files import DRAWS, MAX_LEASES, SERIAL, SIZE, START, RowFiles
from .schema import Schema

logger = logging.getLogger("torchrl_vllm")

_STEP_BYTES = 16 << 20


def _steps(schema: Schema, words: np.ndarray) -> Iterator[slice]:
    """Runs of rows that are small enough to hold in memory."""
    ends = (words[:, SIZE] + schema.column_bytes).cumsum()
    edges = np.flatnonzero(np.diff(ends // _STEP_BYTES)) + 1
    return map(slice, [0, *edges.tolist()], [*edges.tolist(), len(words)])


def dump(core: Core, target: Path) -> None:
    """Clients go on meanwhile: the rows are pinned, not locked."""
    with directory.replacing(target) as draft, core.pinning_all() as (meta, contents):
        state, cells, _ = contents
        for name, count in {**directory.ledger_words(meta["capacity"]), "leases": MAX_LEASES}.items():
            content = np.zeros(count, np.int64)
            if name == "state":
                content[:] = state
            elif name == "slots":
                content[: len(cells)] = np.arange(len(cells))
            (draft / name).write_bytes(content.data)
        if "schema" in meta:
            _write_rows(core.files, Schema.from_json(meta["schema"]), contents, draft, meta)
        meta = {**meta, "id": secrets.token_hex(8), "port": 0, "token": None}
        disk.replace_bytes(draft / directory.META, json.dumps(meta).encode(), 0o600)


def _write_rows(
    files: RowFiles, schema: Schema, contents: Contents, draft: Path, meta: directory.Meta
) -> None:
    with contextlib.ExitStack() as stack:
        for name in directory.row_files(meta):
            (draft / name).touch(0o600)
        cells, heap, *columns = (
            stack.enter_context(open(draft / name, "wb")) for name in directory.row_files(meta)
        )
        words = contents.words.copy()
        words[:, START] = words[:, SIZE].cumsum() - words[:, SIZE]
        cells.write(words.tobytes())
        for step in _steps(schema, words):
            rows = files.read(contents.cells[step])
            for file, data in zip((heap, *columns), (rows.records, *rows.columns), strict=True):
                file.write(memory_of(data))


def load(core: Core, source: Path) -> None:
    """The rows are copied into free cells, and one commit then puts them in place of the node's own."""
    with directory.reading(source):
        if (meta := directory.read_meta(source)) is None:
            raise ReplayError(f"{source} is not a replay directory: it has no {directory.META}.")
        _, cells, words = directory.inspect(source, meta)
        if not len(cells):
            return core.empty(keep_write_count=False)
        schema = Schema.from_json(meta["schema"])
        files = RowFiles(lambda name: directory.locate(source, name), schema, len(cells), "r")
        core.declare(meta["schema"])
        if core.schema != schema:
            raise ReplayError(f"{source} has another schema than this buffer. Load it into a new node.")
        order = _rows_to_keep(core, words)
        cells, words = cells[order], words[order]
        with core.replacing_rows(words[:, SIZE], words[:, DRAWS]) as place:
            start = place.start
            for step in _steps(schema, words):
                rows = files.read(cells[step])
                core.files.write(place.cells[step], start, rows)
                start += len(rows.records)


def _rows_to_keep(core: Core, words: np.ndarray) -> np.ndarray:
    """Oldest first. Where the node is too small, consumed rows are left out first, and then the oldest."""
    order = words[:, SERIAL].argsort()
    surplus = len(order) - core.capacity
    if surplus <= 0 or not core.selector.overwrites_oldest:
        return order
    unused = words[order, DRAWS] < core.selector.most_draws
    if unused.sum() > core.capacity:
        logger.warning("Only the newest %d of the dump's %d rows fit this node.", core.capacity, unused.sum())
    return order[np.sort(unused.argsort(kind="stable")[surplus:])]
