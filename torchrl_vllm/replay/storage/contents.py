"""The ledger's words, and a directory's contents at rest: reading them, and writing them as a new directory."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ... import disk
from ...net.frames import memory_of
from ..rows import spans
from ..rows.packing import Packed
from ..rows.schema import Schema
from . import directory
from .directory import Meta
from .files import CELL_WORDS, RowFiles, width_of
from .lease_file import MAX_LEASES
from .mapped import failing_as
from .seals import seals_of

# The words of the ``state`` file. A commit replaces all before JOURNALED together.
LENGTH, CURSOR, WRITES, NEXT_SERIAL, SAMPLES, DROPPED, OVERWRITTEN, JOURNALED = range(8)
# UNFLUSHED names the boot under which there were changes after the last flush. From STEPS on there are pairs of a
# trainer and the last of its steps whose rows were consumed.
UNFLUSHED, LOST, STEPS = 8, 9, 16
STATE_WORDS = 1024
# The words of the ``slots`` file for each slot. RANK is a row's place in its GROUP. From DRAWS on, they are a
# consuming node's.
CELL, SEAL, GROUP, RANK, DRAWS, CLAIM, TRAINER, STEP = range(8)
SLOT_WORDS = 8
WRITERS = 8192
WRITER_WORDS = 4  # id, sequence number, first serial, rows
# The number of slots that change, the counters, and a row of ``writers`` after its place.
JOURNAL_HEAD = 1 + JOURNALED + 1 + WRITER_WORDS
_FIRST_JOURNAL_WORDS = 1024
_STEP_BYTES = 16 << 20


def ledger_words(capacity: int) -> dict[str, int]:
    sizes = STATE_WORDS, capacity * SLOT_WORDS, WRITERS * WRITER_WORDS, _FIRST_JOURNAL_WORDS
    return dict(zip(directory.LEDGER_FILES, sizes, strict=True))


def journal_words(rows: int, slot_words: int = SLOT_WORDS) -> int:
    return JOURNAL_HEAD + rows * (1 + slot_words)


def replay_journal(journal: np.ndarray, state: np.ndarray, slots: np.ndarray, writers: np.ndarray) -> None:
    rows, width, place = int(journal[0]), slots.shape[1], int(journal[1 + JOURNALED])
    changes = journal[JOURNAL_HEAD : journal_words(rows, width)]
    slots[changes[:rows]] = changes[rows:].reshape(rows, width)
    state[:JOURNALED] = journal[1 : 1 + JOURNALED]
    if place >= 0:
        writers[place] = journal[2 + JOURNALED : JOURNAL_HEAD]


class Contents(NamedTuple):
    """A buffer at one moment, with a commit that was cut short taken as done. Rows are in slot order."""

    meta: Meta
    state: np.ndarray
    slots: np.ndarray
    words: np.ndarray
    """What the ``cells`` file says of each row."""
    row_bytes: np.ndarray
    read: Callable[[np.ndarray], Packed]
    """The rows in these slots."""
    writers: np.ndarray | None = None
    salvaged: bool = False
    """Whether this is what a power loss has left, which the ledger's files do not say yet."""

    def seals(self, slots: np.ndarray) -> np.ndarray:
        """As these rows' bytes give them."""
        seals = np.zeros(len(slots), np.int64)
        for step, rows in self.in_steps(slots):
            seals[step] = seals_of(rows, Schema.from_json(self.meta["schema"]), self.words[slots[step]])
        return seals

    def sizes(self, slots: np.ndarray) -> np.ndarray:
        """As ``Packed.sizes``. Reads the rows, unless none has anything in the heap."""
        if not Schema.from_json(self.meta["schema"]).in_heap:
            return np.zeros((0, len(slots)), np.int64)
        return np.concatenate([packed.sizes for _, packed in self.in_steps(slots)], 1)

    def in_steps(self, slots: np.ndarray) -> Iterator[tuple[slice, Packed]]:
        """These rows, in runs that are small enough to hold in memory."""
        edges = (np.flatnonzero(np.diff(self.row_bytes[slots].cumsum() // _STEP_BYTES)) + 1).tolist()
        for step in map(slice, [0, *edges], [*edges, len(slots)]) if len(slots) else ():
            yield step, self.read(slots[step])


def of_files(meta: Meta, state: np.ndarray, slots: np.ndarray, files: RowFiles | None) -> Contents:
    cells = slots[:, CELL].copy()
    if files is None:
        return Contents(meta, state, slots, np.zeros((0, CELL_WORDS), np.int64), cells, no_rows)
    numbers, sizes = range(len(files.schema.fields)), files.row_bytes(cells)
    return Contents(
        meta, state, slots, files.cells.words[cells], sizes, lambda at: files.read(cells[at], numbers)
    )


def no_rows(slots: np.ndarray) -> Packed:
    raise IndexError("The buffer is empty.")


def read_ledger(
    folder: Path, meta: Meta, state_words: int = STATE_WORDS, slot_words: int = SLOT_WORDS
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The state, the slots and the writers."""
    directory.require(folder, "journal", 8 * _FIRST_JOURNAL_WORDS)
    return (
        directory.read_words(folder, "state", state_words),
        directory.read_words(folder, "slots", meta["capacity"] * slot_words).reshape(-1, slot_words),
        directory.read_words(folder, "writers", WRITERS * WRITER_WORDS).reshape(WRITERS, -1),
    )


def finish_commit(folder: Path, state: np.ndarray, slots: np.ndarray, writers: np.ndarray) -> None:
    """One that was cut short, if any; and only in these copies."""
    if state[JOURNALED]:
        size = journal_words(int(directory.read_words(folder, "journal", 1)[0]), slots.shape[1])
        replay_journal(directory.read_words(folder, "journal", size), state, slots, writers)


def with_rows(
    folder: Path, meta: Meta, state: np.ndarray, slots: np.ndarray, writers: np.ndarray
) -> Contents:
    """Raises ReplayError, naming the file, unless every row is there. Writes nothing."""
    with failing_as(f"Cannot read {folder}"):
        cells, files = directory.check_cells(folder, meta, int(state[LENGTH]), slots[:, CELL]), None
        if len(cells):
            schema, used = Schema.from_json(meta["schema"]), int(cells.max()) + 1
            directory.require(folder, "cells", used * 8 * CELL_WORDS)
            directory.require(folder, "heap", 0)
            for number, field in enumerate(schema.fields):
                directory.require(folder, f"column-{number}", used * width_of(field))
            files = RowFiles(lambda name: directory.locate(folder, name), schema, len(cells), "r")
            directory.require(folder, "heap", int(files.spans(cells).sum(2).max(initial=0)))
    return of_files(meta, state, slots[: len(cells)], files)._replace(writers=writers)


def write(contents: Contents, folder: Path) -> None:
    """Fill an empty folder: the rows end to end, and no free space."""
    if "schema" in contents.meta:
        _write_rows(contents, Schema.from_json(contents.meta["schema"]), folder)
    (folder / "leases").write_bytes(bytes(8 * MAX_LEASES))
    slots = contents.slots.copy()
    slots[:, CELL] = np.arange(len(slots))
    write_ledger(contents._replace(slots=slots), folder)


def write_ledger(contents: Contents, folder: Path) -> None:
    """As of a directory that has just been flushed."""
    words = {name: np.zeros(n, np.int64) for name, n in ledger_words(contents.meta["capacity"]).items()}
    words["state"][:] = contents.state
    words["state"][[JOURNALED, UNFLUSHED]] = 0
    slots = words["slots"].reshape(-1, SLOT_WORDS)[: len(contents.slots)]
    slots[:], unsealed = contents.slots, np.flatnonzero(contents.slots[:, SEAL] == 0)
    slots[unsealed, SEAL] = contents.seals(unsealed)
    if contents.writers is not None:
        words["writers"] = contents.writers
    for name, content in words.items():
        (folder / name).write_bytes(content.data)
    disk.replace_bytes(folder / directory.META, json.dumps(contents.meta).encode(), 0o600)


def _write_rows(contents: Contents, schema: Schema, folder: Path) -> None:
    with contextlib.ExitStack() as stack:
        paths = [folder / name for name in directory.row_files(contents.meta)]
        for path in paths:
            path.touch(0o600)
        cells, heap, *columns = (stack.enter_context(open(path, "wb")) for path in paths)
        cells.write(contents.words.tobytes())
        for _, packed in contents.in_steps(np.arange(len(contents.slots))):
            sizes = iter(packed.sizes)
            for field, column, part in zip(schema.fields, columns, packed.parts, strict=True):
                if not field.fixed:
                    each = next(sizes)
                    column.write(np.stack([heap.tell() + spans.starts_of(each), each], 1).tobytes())
                (column if field.fixed else heap).write(memory_of(part))
