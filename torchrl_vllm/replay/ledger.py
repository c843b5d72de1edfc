"""The durable record of a replay directory: which cell each slot points at, changed a batch at a time."""

from __future__ import annotations

import fcntl
import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import ReplayError
from .files import FORMAT, Mapped

# The words of the ``state`` file. A commit replaces the first COUNTERS of them together.
LENGTH, CURSOR, WRITES, NEXT_SERIAL = range(4)
COUNTERS = 4
SAMPLES, JOURNALED = 4, 5
WRITERS = 8192
_WRITER_WORDS = 4  # id, sequence number, first serial, rows
_JOURNAL_HEAD = 1 + COUNTERS + 1 + _WRITER_WORDS


class Ledger:
    """Owns the directory. A change goes to the journal first, so a kill leaves it whole or absent."""

    def __init__(self, folder: Path, capacity: int) -> None:
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        if not (folder / "lock").exists() and any(folder.iterdir()) and not (folder / "replay.json").exists():
            raise ReplayError(f"{folder} holds other files and is no replay directory. Name an empty one.")
        self._lock = open(folder / "lock", "a")  # noqa: SIM115 - held until close
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            self._lock.close()
            raise ReplayError(
                f"Another node is using {folder}. Stop it, or name another scratch_dir."
            ) from None
        try:
            self._open(capacity)
        except BaseException:
            self.close()
            raise

    def _open(self, capacity: int) -> None:
        self.meta = read_meta(self.folder) or {"format": FORMAT, "capacity": capacity}
        if self.meta["capacity"] != capacity:
            raise ReplayError(
                f"{self.folder} has a capacity of {self.meta['capacity']}, not {capacity}. Use that."
            )
        sizes = {"state": 8, "slots": capacity, "writers": WRITERS * _WRITER_WORDS, "journal": 1024}
        self._files = {name: Mapped(self.folder / name, 8, create=True) for name in sizes}
        for name, words in sizes.items():
            self._files[name].allocate(words)
        self.state = self._files["state"].words[:, 0]
        self.slots = self._files["slots"].words[:capacity, 0]
        self._writers = self._files["writers"].words[: WRITERS * _WRITER_WORDS].reshape(WRITERS, -1)
        if self.state[JOURNALED]:
            self._apply()
        # In order of last use, so that the writer forgotten first is the one silent for longest.
        order = np.argsort(self._writers[:, 2]).tolist()
        self._places = {int(self._writers[place, 0]): place for place in order if self._writers[place, 0]}
        self.save()

    def save(self, **changes: Any) -> None:
        draft = self.folder / "replay.json.new"
        try:
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
                json.dump(self.meta | changes, file)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise ReplayError(f"Cannot write {draft}: {error.strerror}.") from None
        draft.replace(self.folder / "replay.json")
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
        self._files["journal"].allocate(_JOURNAL_HEAD + 2 * rows)

    def commit(
        self, slots: np.ndarray, cells: np.ndarray, counters: list[int], receipt: list[int] | None = None
    ) -> None:
        """Point ``slots`` at ``cells`` and set the counters. ``receipt`` is a row of the writers' table."""
        place = -1
        if receipt is not None:
            place = self._places.pop(receipt[0], len(self._places))
            if place == WRITERS:
                place = self._places.pop(next(iter(self._places)))
            self._places[receipt[0]] = place
        journal, rows = self._files["journal"].words[:, 0], len(slots)
        journal[:_JOURNAL_HEAD] = [rows, *counters, place, *(receipt or [0] * _WRITER_WORDS)]
        journal[_JOURNAL_HEAD : _JOURNAL_HEAD + rows] = slots
        journal[_JOURNAL_HEAD + rows : _JOURNAL_HEAD + 2 * rows] = cells
        self.state[JOURNALED] = 1  # From here on, the change has happened.
        self._apply()

    def _apply(self) -> None:
        journal = self._files["journal"].words[:, 0]
        rows, place = int(journal[0]), int(journal[1 + COUNTERS])
        changes = journal[_JOURNAL_HEAD : _JOURNAL_HEAD + 2 * rows]
        self.slots[changes[:rows]] = changes[rows:]
        self.state[:COUNTERS] = journal[1 : 1 + COUNTERS]
        if place >= 0:
            self._writers[place] = journal[2 + COUNTERS : _JOURNAL_HEAD]
        self.state[JOURNALED] = 0

    def flush(self) -> None:
        for path in self.folder.iterdir():
            with open(path, "rb") as file:
                os.fsync(file.fileno())

    def close(self) -> None:
        self._lock.close()


def read_meta(folder: Path) -> dict[str, Any] | None:
    try:
        meta = json.loads((folder / "replay.json").read_text())
    except FileNotFoundError:
        return None
    if meta["format"] != FORMAT:
        raise ReplayError(
            f"{folder} has replay format {meta['format']}; this release reads {FORMAT}. Upgrade."
        )
    return meta


def stored_capacity(folder: str) -> int | None:
    return (read_meta(Path(folder)) or {}).get("capacity")
