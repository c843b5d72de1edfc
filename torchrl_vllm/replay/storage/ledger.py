"""The durable record of a replay directory: what each slot holds and who has used it, changed a batch at a time."""

from __future__ import annotations

import contextlib
import json
import logging
import secrets
from pathlib import Path
from typing import Any

import numpy as np

from ... import disk
from ...errors import ReplayError
from . import contents, directory, format1
from .contents import JOURNAL_HEAD, JOURNALED, SLOT_WORDS, WRITER_WORDS, WRITERS
from .directory import FORMAT, META
from .mapped import Mapped, failing_as

logger = logging.getLogger("torchrl_vllm")


class Ledger:
    """Owns the directory. A change goes to the journal first, so a kill leaves it whole or absent."""

    def __init__(self, folder: Path, capacity: int) -> None:
        self.folder = folder
        with contextlib.ExitStack() as stack:
            stack.enter_context(directory.owning(folder))
            self._open(capacity)
            self.close = stack.pop_all().close

    def _open(self, capacity: int) -> None:
        self.meta = directory.read_meta(self.folder) or {}
        if self.meta:
            if self.meta["capacity"] != capacity:
                raise ReplayError(
                    f"{self.folder} has a capacity of {self.meta['capacity']}, not {capacity}. Use that."
                )
            if self.meta["format"] == 1:
                self._migrate()
            contents.inspect(self.folder, self.meta)
        sizes = contents.ledger_words(capacity)
        self._files = {name: Mapped(self.folder / name, 8, "a") for name in sizes}
        for name, words in sizes.items():
            self._files[name].allocate(words)
        self.state = self._files["state"].words[:, 0]
        self.slots = self._files["slots"].words[: capacity * SLOT_WORDS].reshape(capacity, -1)
        self._writers = self._files["writers"].words[: WRITERS * WRITER_WORDS].reshape(WRITERS, -1)
        if self.state[JOURNALED]:
            self._apply()
        # In order of last use, so that the writer forgotten first is the one silent for longest.
        order = np.argsort(self._writers[:, 2]).tolist()
        self._places = {int(self._writers[place, 0]): place for place in order if self._writers[place, 0]}
        self.save(format=FORMAT, capacity=capacity, id=self.meta.get("id") or secrets.token_hex(8))

    def _migrate(self) -> None:
        """The old files stay until the new ones are whole and on disk."""
        logger.info("Converting %s to replay format %d. This needs room for a copy.", self.folder, FORMAT)
        old = format1.inspect(self.folder, self.meta)
        with directory.replacing(self.folder) as draft:
            contents.write(old, draft)
        with failing_as(f"Cannot convert {self.folder}", "Its rows are whole; open it again"):
            directory.finish_replacement(self.folder)
        self.meta = directory.read_meta(self.folder) or {}

    def save(self, **changes: Any) -> None:
        """Writes nothing if nothing changes, so that a directory opens on a full disk."""
        if self.meta | changes != self.meta:
            with failing_as(f"Cannot write {self.folder / META}"):
                disk.replace_bytes(self.folder / META, json.dumps(self.meta | changes).encode(), 0o600)
            self.meta |= changes

    def already_written(self, writer: int, sequence: int) -> tuple[int, int] | None:
        """The first serial and the number of rows of this write, if it has been committed before."""
        if writer not in self._places:
            return None
        _, last, serial, rows = self._writers[self._places[writer]].tolist()
        if sequence < last:
            raise ReplayError("This write was overtaken by a later one from the same client.")
        return (serial, rows) if sequence == last else None

    def make_room(self, rows: int) -> None:
        self._files["journal"].allocate(contents.journal_words(rows))

    @property
    def next_serial(self) -> int:
        return int(self.state[contents.NEXT_SERIAL])

    def counters(self) -> list[int]:
        return self.state[:JOURNALED].tolist()

    def commit(
        self, slots: np.ndarray, entries: np.ndarray, counters: list[int], receipt: list[int] | None = None
    ) -> None:
        """Give ``slots`` these entries, and set the counters. ``receipt`` is a row of the writers' table."""
        self.make_room(len(slots))
        place = -1
        if receipt is not None:
            place = self._places.pop(receipt[0], len(self._places))
            if place == WRITERS:
                place = self._places.pop(next(iter(self._places)))
            self._places[receipt[0]] = place
        journal, rows = self._files["journal"].words[:, 0], len(slots)
        journal[:JOURNAL_HEAD] = [rows, *counters, place, *(receipt or [0] * WRITER_WORDS)]
        journal[JOURNAL_HEAD : JOURNAL_HEAD + rows] = slots
        journal[JOURNAL_HEAD + rows : contents.journal_words(rows)] = entries.reshape(-1)
        self.state[JOURNALED] = 1  # From here on, the change has happened.
        self._apply()

    def _apply(self) -> None:
        journal = self._files["journal"].words[:, 0]
        contents.replay_journal(journal, self.state, self.slots)
        place = int(journal[1 + JOURNALED])
        if place >= 0:
            self._writers[place] = journal[2 + JOURNALED : JOURNAL_HEAD]
        self.state[JOURNALED] = 0

    def flush(self) -> None:
        with failing_as(f"Cannot force {self.folder} to disk", "Its rows may not survive a power loss"):
            for name in (*directory.row_files(self.meta), *self._files, "."):
                disk.sync(self.folder / name)
