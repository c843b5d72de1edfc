"""What a directory holds, whichever release wrote it and however its node ended."""

from __future__ import annotations

import logging
from pathlib import Path

import numpy as np
import xxhash

from ..rows.schema import Schema
from . import contents, directory, format1, format2
from .contents import CELL, CURSOR, DRAWS, LENGTH, LOST, NEXT_SERIAL, SEAL, UNFLUSHED, Contents
from .directory import Meta
from .files import CELL_WORDS, SERIAL, RowFiles, width_of
from .lease_file import boot_id
from .mapped import failing_as

logger = logging.getLogger("torchrl_vllm")
_SPOT_CHECK_BYTES, _SPOT_CHECK_ROWS = 256 << 20, 1 << 16
_SERIALS_SKIPPED = 1 << 32  # Clients may know the serials of writes that left no trace.


def this_boot() -> int:
    """While the kernel runs, files read as they were written, whether or not that has reached the disk."""
    return (xxhash.xxh3_64_intdigest(boot_id().encode()) >> 2) + 1


def inspect(folder: Path, meta: Meta) -> Contents:
    """Raises ReplayError, naming the file, if one is damaged other than by a power loss. Writes nothing."""
    if meta["format"] < directory.FORMAT:
        return _with_guessed_options((format1 if meta["format"] == 1 else format2).inspect(folder, meta))
    with failing_as(f"Cannot read {folder}"):
        state, slots, writers = contents.read_ledger(folder, meta)
        if state[UNFLUSHED] in (0, this_boot()):
            contents.finish_commit(folder, state, slots, writers)
            found = contents.with_rows(folder, meta, state, slots, writers)
            if not state[UNFLUSHED] or _newest_are_whole(found):
                return found
        return _salvage(folder, meta, state, slots, writers)


def _with_guessed_options(found: Contents) -> Contents:
    """These formats did not store their node's options, but only a consuming node marked its rows."""
    if not found.slots[:, DRAWS:].any():
        return found
    options = {"consume_after_n_samples": max(1, int(found.slots[:, DRAWS].max()))}
    return found._replace(meta={**found.meta, "options": options})


def _newest_are_whole(found: Contents) -> bool:
    """They are not if the disk went away while the kernel ran on."""
    sealed = np.flatnonzero(found.slots[:, SEAL])
    newest = sealed[found.words[sealed, SERIAL].argsort()[::-1][:_SPOT_CHECK_ROWS]]
    sizes = found.row_bytes[newest]
    newest = newest[sizes.cumsum() - sizes < _SPOT_CHECK_BYTES]
    return bool((found.seals(newest) == found.slots[newest, SEAL]).all())


def _salvage(folder: Path, meta: Meta, state: np.ndarray, slots: np.ndarray, writers: np.ndarray) -> Contents:
    """Each page may be of any moment since the last flush, so only its seal speaks for a row."""
    slots = slots[: max(0, state[LENGTH])]
    files, readable = _readable(folder, meta, slots[slots[:, SEAL] != 0])
    found = contents.of_files(meta, state, readable, files)
    kept = np.flatnonzero(found.seals(np.arange(len(readable))) == readable[:, SEAL])
    if lost := len(slots) - len(kept):
        kept = kept[found.words[kept, SERIAL].argsort()]
        state[LENGTH] = state[CURSOR] = len(kept)
    serials = np.sort(found.words[kept, SERIAL])
    state[NEXT_SERIAL] += _SERIALS_SKIPPED
    state[LOST] += lost
    first, rows = writers[:, 2], writers[:, 3]  # A write that is gone may be sent again.
    writers[(rows > 0) & (serials.searchsorted(first) == serials.searchsorted(first + rows)), 1] = 0
    logger.warning(
        "%s was not flushed before its machine or disk went down. %d rows are proved whole and kept; %d could not "
        "be proved and are lost. Whatever was written, patched or consumed after the last flush() may have been "
        "undone without a trace.",
        folder,
        len(kept),
        lost,
    )
    return contents.of_files(meta, state, readable[kept], files)._replace(writers=writers, salvaged=True)


def _readable(folder: Path, meta: Meta, slots: np.ndarray) -> tuple[RowFiles | None, np.ndarray]:
    """The files, and the slots whose cells and spans lie within them."""
    if "schema" not in meta or not len(slots):
        return None, slots[:0]
    schema = Schema.from_json(meta["schema"])
    widths = [8 * CELL_WORDS, 0, *map(width_of, schema.fields)]
    for name, width in zip(directory.row_files(meta), widths, strict=True):
        size = directory.require(folder, name, 0).stat().st_size
        slots = slots[(slots[:, CELL] >= 0) & ((slots[:, CELL] + 1) * width <= size)]
    files = RowFiles(lambda name: directory.locate(folder, name), schema, len(slots), "r")
    spans = files.spans(slots[:, CELL])
    return files, slots[((spans >= 0).all(2) & (spans.sum(2) <= files.heap.rows)).all(0)]
