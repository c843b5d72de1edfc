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
from ..rows.schema import Schema
from . import contents, directory, recovery
from .contents import JOURNAL_HEAD, JOURNALED, SLOT_WORDS, UNFLUSHED, WRITER_WORDS, WRITERS, Contents
from .directory import FORMAT, META, WAITING
from .mapped import MappedFile, failing_as

logger = logging.getLogger("torchrl_vllm")


class Ledger:
    """Owns the directory. A change goes to the journal first, so a kill leaves it whole or absent."""

    def __init__(self, folder: Path, capacity: int) -> None:
        self.folder, self._marked = folder, False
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
            found = recovery.inspect(self.folder, self.meta)
            if found.salvaged or self.meta["format"] < FORMAT:
                self._rewrite(found)
        sizes = contents.ledger_words(capacity)
        self._files = {name: MappedFile(self.folder / name, 8, "a") for name in sizes}
        for name, words in sizes.items():
            self._files[name].allocate(words)
        if not self.meta:
            self._sync(*self._files)
        self.state = self._files["state"].words[:, 0]
        self.slots = self._files["slots"].words[: capacity * SLOT_WORDS].reshape(capacity, -1)
        self._writers = self._files["writers"].words[: WRITERS * WRITER_WORDS].reshape(WRITERS, -1)
        if self.state[JOURNALED]:
            self._apply()
        # In order of last use, so that the writer forgotten first is the one silent for longest.
        order = np.argsort(self._writers[:, 2]).tolist()
        self._places = {int(self._writers[place, 0]): place for place in order if self._writers[place, 0]}
        self.save(format=FORMAT, capacity=capacity, id=self.meta.get("id") or secrets.token_hex(8))

    def _rewrite(self, found: Contents) -> None:
        """The old files stay until the new ones are whole and on disk."""
        with_rows = self.meta["format"] == 1
        if with_rows:
            logger.info("Converting %s to replay format %d. This needs room for a copy.", self.folder, FORMAT)
        else:
            self._sync(*directory.row_files(self.meta), missing_ok=not len(found.slots))
        with directory.replacing(self.folder) as draft:
            (contents.write if with_rows else contents.write_ledger)(found, draft)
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

    def has_seen(self, writer: int, sequence: int) -> bool:
        return writer in self._places and bool(self._writers[self._places[writer], 1] >= sequence)

    def prepare(self, rows: int) -> None:
        """Do what could fail in a commit of so many slots."""
        self._files["journal"].allocate(contents.journal_words(rows))
        if not self._marked:  # The disk must know before it can get a part of any change.
            self.state[UNFLUSHED] = recovery.this_boot()
            self._sync("state")
            self._marked = True

    @property
    def next_serial(self) -> int:
        return int(self.state[contents.NEXT_SERIAL])

    def counters(self) -> list[int]:
        return self.state[:JOURNALED].tolist()

    def commit(
        self, slots: np.ndarray, entries: np.ndarray, counters: list[int], receipt: list[int] | None = None
    ) -> None:
        """Give ``slots`` these entries, and set the counters. ``receipt`` is a row of the writers' table."""
        self.prepare(len(slots))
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
        contents.replay_journal(journal, self.state, self.slots, self._writers)
        self.state[JOURNALED] = 0

    def save_schema(self, schema: Schema) -> None:
        """Its files reach the disk first."""
        changed = {**self.meta, "schema": schema.to_json()}
        self._sync(*sorted({*directory.row_files(changed)} - {*directory.row_files(self.meta)}))
        self.save(schema=changed["schema"])

    def flush(self) -> None:
        """Every row must have its seal."""
        for path in (*self.folder.glob(f"{WAITING}/*"), *self.folder.glob(WAITING)):
            self._sync(str(path), missing_ok=True)  # Its group may have become whole a moment ago.
        self._sync(*directory.row_files(self.meta), *self._files, ".")
        self.state[UNFLUSHED], self._marked = 0, False
        self._sync("state")

    def _sync(self, *names: str, missing_ok: bool = False) -> None:
        with failing_as(f"Cannot force {self.folder} to disk", "Its rows may not survive a power loss"):
            for name in names:
                with contextlib.suppress(FileNotFoundError) if missing_ok else contextlib.nullcontext():
                    disk.sync(self.folder / name)
