"""A replay directory as a whole: whether it is ours and intact, who holds it, and how it is replaced."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .. import disk
from ..errors import ReplayError
from .files import CELL_WORDS, FORMAT, SIZE, START, failing_as
from .schema import Schema

META = "replay.json"
# The words of the ``state`` file. A commit replaces the first COUNTERS of them together.
LENGTH, CURSOR, WRITES, NEXT_SERIAL = range(4)
COUNTERS = 4
SAMPLES, JOURNALED = 4, 5
WRITERS = 8192
WRITER_WORDS = 4  # id, sequence number, first serial, rows
JOURNAL_HEAD = 1 + COUNTERS + 1 + WRITER_WORDS
# A replacement is built under the first name. It takes effect when it is renamed to the second.
_DRAFT, _SUCCESSOR = ".torchrl-vllm-draft", ".torchrl-vllm-successor"

Meta = dict[str, Any]


def ledger_words(capacity: int) -> dict[str, int]:
    return {"state": 8, "slots": capacity, "writers": WRITERS * WRITER_WORDS, "journal": 1024}


def row_files(meta: Meta) -> list[str]:
    if "schema" not in meta:
        return []
    return ["cells", "heap", *(f"column-{i}" for i in range(len(Schema.from_json(meta["schema"]).columns)))]


def locate(folder: Path, name: str) -> Path:
    """Where a file is, also half-way through a replacement."""
    successor = folder / _SUCCESSOR / name
    return successor if successor.exists() else folder / name


def _damaged(path: Path, how: str) -> ReplayError:
    return ReplayError(
        f"{path} {how}, so the replay directory is not whole. Nothing was changed. "
        "Copy it again, or name another."
    )


def read_meta(folder: Path) -> Meta | None:
    path = locate(folder, META)
    if not path.exists():
        return None
    try:
        with failing_as(f"Cannot read {path}"):
            meta = json.loads(path.read_bytes())
        if meta["format"] != FORMAT:
            raise ReplayError(
                f"{folder} has replay format {meta['format']}; this release reads {FORMAT}. Upgrade."
            )
        int(meta["capacity"]), row_files(meta)
    except (ValueError, KeyError, TypeError):
        raise _damaged(path, "is cut short or garbled") from None
    return meta


def stored_capacity(folder: str) -> int | None:
    return (read_meta(Path(folder)) or {}).get("capacity")


def _check_ours(folder: Path) -> None:
    """Without ``replay.json``, a folder may hold only what a node or a dump makes before that file."""
    if locate(folder, META).exists():
        return
    names = {path.name for path in folder.iterdir() if not path.name.lstrip(".").startswith(META)}
    if {"slots", "cells"} <= names:
        raise _damaged(folder / META, "is missing")
    blank = names - {_DRAFT} <= {"lock", *ledger_words(0)} and not any(
        (folder / name).read_bytes().strip(b"\0") for name in names - {_DRAFT}
    )
    if names and not (blank and "lock" in names):
        raise ReplayError(f"{folder} holds other files and is no replay directory. Name an empty one.")


def _lock(folder: Path, fd: int, shared: bool) -> None:
    advice = "Use a file system with locks, such as a local disk"
    with failing_as(f"Cannot lock {folder}", advice):
        if not disk.try_lock(fd, shared):
            raise ReplayError(f"Another node is using {folder}. Stop it, or name another folder.")


@contextlib.contextmanager
def owning(folder: Path) -> Iterator[None]:
    """Make or take the directory, for this process alone."""
    with contextlib.ExitStack() as stack:
        with failing_as(f"Cannot use {folder}"):
            folder.mkdir(parents=True, exist_ok=True)
            _check_ours(folder)
            lock = stack.enter_context(open(folder / "lock", "a"))
            _lock(folder, lock.fileno(), shared=False)
            _finish_replacement(folder)
        yield


@contextlib.contextmanager
def reading(folder: Path) -> Iterator[None]:
    """Keep nodes and dumps out of a directory, without writing to it."""
    with contextlib.ExitStack() as stack:
        if (folder / "lock").exists():
            with failing_as(f"Cannot read {folder}"):
                lock = stack.enter_context(open(folder / "lock", "rb"))
            _lock(folder, lock.fileno(), shared=True)
        yield


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Yields a folder to fill. Its files then take the place of the directory's, all or none."""
    draft = folder / _DRAFT
    with owning(folder), failing_as(f"Cannot write to {folder}", "What it held is unchanged"):
        read_meta(folder)  # What we cannot read may be a later release's, or not ours at all.
        try:
            draft.mkdir()
            yield draft
            disk.sync_tree(draft)
            os.rename(draft, folder / _SUCCESSOR)
        except BaseException:
            shutil.rmtree(draft, ignore_errors=True)
            raise
        with contextlib.suppress(OSError):  # It has taken effect, and the next owner can finish this.
            _finish_replacement(folder)


def _finish_replacement(folder: Path) -> None:
    if (folder / _DRAFT).exists():
        shutil.rmtree(folder / _DRAFT)
    successor = folder / _SUCCESSOR
    if not successor.exists():
        return
    disk.sync(folder)
    if (successor / META).exists() and (folder / META).exists():
        old, new = (set(row_files(json.loads((f / META).read_bytes()))) for f in (folder, successor))
        for name in old - new:
            (folder / name).unlink(missing_ok=True)
    for path in list(successor.iterdir()):
        os.replace(path, folder / path.name)
    disk.sync(folder)
    successor.rmdir()


class Contents(NamedTuple):
    """A directory's state, with a commit that was cut short taken as done."""

    state: np.ndarray
    cells: np.ndarray
    """For each row in slot order, its cell."""
    words: np.ndarray
    """For each row in slot order, what the ``cells`` file says of it."""


def inspect(folder: Path, meta: Meta) -> Contents:
    """Raises ReplayError, naming the file, unless every row is there. Writes nothing."""

    def require(name: str, size: int) -> Path:
        path = locate(folder, name)
        if not path.exists():
            raise _damaged(path, "is missing")
        if path.stat().st_size < size:
            raise _damaged(path, f"is cut short at {path.stat().st_size} of {size} bytes")
        return path

    def read(name: str, count: int) -> np.ndarray:
        with open(require(name, 8 * count), "rb") as file:
            return np.frombuffer(bytearray(file.read(8 * count)), np.int64)

    with failing_as(f"Cannot read {folder}"):
        for name, count in ledger_words(meta["capacity"]).items():
            require(name, 8 * count)
        state, slots = read("state", 8), read("slots", meta["capacity"])
        if state[JOURNALED]:
            replay_journal(read("journal", JOURNAL_HEAD + 2 * int(read("journal", 1)[0])), state, slots)
        cells = slots[: state[LENGTH]]
        if not 0 <= state[LENGTH] <= len(slots) or (len(cells) and "schema" not in meta):
            raise _damaged(folder / "state", f"does not fit {META}")
        if not len(cells):
            return Contents(state, cells, np.zeros((0, CELL_WORDS), np.int64))
        if cells.min() < 0 or len(np.unique(cells)) < len(cells):
            raise _damaged(folder / "slots", "is garbled")
        used = int(cells.max()) + 1
        words = read("cells", used * CELL_WORDS).reshape(used, CELL_WORDS)[cells]
        require("heap", int((words[:, START] + words[:, SIZE]).max()))
        for index, field in enumerate(Schema.from_json(meta["schema"]).columns):
            require(f"column-{index}", used * field.nbytes)
    return Contents(state, cells, words)


def replay_journal(journal: np.ndarray, state: np.ndarray, slots: np.ndarray) -> None:
    rows = int(journal[0])
    changes = journal[JOURNAL_HEAD : JOURNAL_HEAD + 2 * rows]
    slots[changes[:rows]] = changes[rows:]
    state[:COUNTERS] = journal[1 : 1 + COUNTERS]
