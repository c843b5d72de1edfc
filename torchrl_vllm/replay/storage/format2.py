"""Reads a directory of format 2. Only its ledger differs from today's."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from . import contents, directory
from .contents import CELL, CLAIM, DRAWS, JOURNALED, STEP, TRAINER, Contents
from .directory import Meta
from .mapped import failing_as

_STATE_WORDS = 8
_SLOT = [CELL, DRAWS, CLAIM, TRAINER, STEP]


def inspect(folder: Path, meta: Meta) -> Contents:
    """Raises ReplayError, naming the file, unless every row is there. Writes nothing."""
    with failing_as(f"Cannot read {folder}"):
        old_state, old_slots, writers = contents.read_ledger(folder, meta, _STATE_WORDS, len(_SLOT))
        contents.finish_commit(folder, old_state, old_slots, writers)
    state = np.zeros(contents.STATE_WORDS, np.int64)
    slots = np.zeros((len(old_slots), contents.SLOT_WORDS), np.int64)
    state[:JOURNALED], slots[:, _SLOT] = old_state[:JOURNALED], old_slots
    return contents.with_rows(folder, {**meta, "format": directory.FORMAT}, state, slots, writers)
