"""A replay directory as a whole: whether it is ours and intact, who holds it, and how it is replaced."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ... import disk
from ...errors import ReplayError
from ..rows.schema import Schema
from .mapped import failing_as

FORMAT = 3
META, WAITING = "replay.json", "waiting"
LEDGER_FILES = ("state", "slots", "writers", "journal")
# A replacement is built under the first name. It takes effect when it is renamed to the second.
_DRAFT, _SUCCESSOR = ".torchrl-vllm-draft", ".torchrl-vllm-successor"

Meta = dict[str, Any]


class InUseError(ReplayError):
    """Another process holds the directory."""


def row_files(meta: Meta) -> list[str]:
    if "schema" not in meta:
        return []
    columns = sum(meta["format"] > 1 or field.fixed for field in Schema.from_json(meta["schema"]).fields)
    return ["cells", "heap", *(f"column-{number}" for number in range(columns))]


def locate(folder: Path, name: str) -> Path:
    """Where a file is, also half-way through a replacement."""
    successor = folder / _SUCCESSOR / name
    return successor if successor.exists() else folder / name


def damaged(path: Path, how: str) -> ReplayError:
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
        if meta["format"] not in range(1, FORMAT + 1):
            raise ReplayError(
                f"{folder} has replay format {meta['format']}; this release reads up to {FORMAT}. Upgrade."
            )
        int(meta["capacity"]), row_files(meta)
    except (ValueError, KeyError, TypeError):
        raise damaged(path, "is cut short or garbled") from None
    return meta


def stored_capacity(folder: str) -> int | None:
    return (read_meta(Path(folder)) or {}).get("capacity")


def _check_ours(folder: Path) -> None:
    """Without ``replay.json``, a folder may hold only what a node or a dump makes before that file."""
    if locate(folder, META).exists():
        return
    names = {path.name for path in folder.iterdir() if not path.name.lstrip(".").startswith(META)}
    if {"slots", "cells"} <= names:
        raise damaged(folder / META, "is missing")
    blank = names - {_DRAFT} <= {"lock", *LEDGER_FILES} and not any(
        (folder / name).read_bytes().strip(b"\0") for name in names - {_DRAFT}
    )
    if names and not (blank and "lock" in names):
        raise ReplayError(f"{folder} holds other files and is no replay directory. Name an empty one.")


def _lock(folder: Path, fd: int, shared: bool) -> None:
    advice = "Use a file system with locks, such as a local disk"
    with failing_as(f"Cannot lock {folder}", advice):
        if not disk.try_lock(fd, shared):
            raise InUseError(f"Another node is using {folder}. Stop it, or name another folder.")


@contextlib.contextmanager
def owning(folder: Path) -> Iterator[None]:
    """Make or take the directory, for this process alone."""
    with contextlib.ExitStack() as stack:
        with failing_as(f"Cannot use {folder}"):
            folder.mkdir(parents=True, exist_ok=True)
            _check_ours(folder)
            lock = stack.enter_context(open(folder / "lock", "a"))
            _lock(folder, lock.fileno(), shared=False)
            finish_replacement(folder)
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
    """Yields a folder to fill. Its files then take the place of those of a directory that we own, all or none."""
    draft = folder / _DRAFT
    with failing_as(f"Cannot write to {folder}", "What it held is unchanged"):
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
            finish_replacement(folder)


def finish_replacement(folder: Path) -> None:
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


def require(folder: Path, name: str, size: int) -> Path:
    """Raises ReplayError, naming the file, unless it has so many bytes."""
    path = locate(folder, name)
    if not path.exists():
        raise damaged(path, "is missing")
    if path.stat().st_size < size:
        raise damaged(path, f"is cut short at {path.stat().st_size} of {size} bytes")
    return path


def read_words(folder: Path, name: str, count: int) -> np.ndarray:
    with open(require(folder, name, 8 * count), "rb") as file:
        return np.frombuffer(bytearray(file.read(8 * count)), np.int64)


def check_cells(folder: Path, meta: Meta, length: int, slots: np.ndarray) -> np.ndarray:
    """The cells of the rows."""
    cells = slots[:length].copy()
    if not 0 <= length <= len(slots) or (length and "schema" not in meta):
        raise damaged(folder / "state", f"does not fit {META}")
    if cells.min(initial=0) < 0 or len(np.unique(cells)) < len(cells):
        raise damaged(folder / "slots", "is garbled")
    return cells
