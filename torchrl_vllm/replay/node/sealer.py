"""Gives rows their seals: those of a small write with its commit, and others behind the writers' backs."""

from __future__ import annotations

import numpy as np

from ..storage.contents import CELL, LENGTH, SEAL
from ..storage.files import RowFiles
from ..storage.ledger import Ledger
from ..storage.seals import seals_of

_AT_ONCE_BYTES = 1 << 20
_STEP_BYTES, _STEP_ROWS = 2 << 20, 2048


class Sealer:
    """Goes round the slots for those without a seal.

    Args:
        eager: False for a temporary folder, which nobody will open again.
    """

    files: RowFiles

    def __init__(self, ledger: Ledger, eager: bool) -> None:
        self._ledger, self.eager = ledger, eager
        self._next = 0
        self._left = 0 if ledger.slots[: ledger.state[LENGTH], SEAL].all() else len(ledger.slots)

    @property
    def behind(self) -> bool:
        return self._left > 0

    def _of(self, cells: np.ndarray) -> np.ndarray:
        return seals_of(self.files.read(cells), self.files.schema, self.files.cells.words[cells])

    def seals_for(self, slots: np.ndarray, cells: np.ndarray) -> np.ndarray | int:
        """For rows that are about to be committed; 0 if they have to wait."""
        if self.eager and len(cells) <= _STEP_ROWS and self.files.size_of(cells) <= _AT_ONCE_BYTES:
            return self._of(cells) if len(cells) else 0
        if len(slots):
            self._next, self._left = self._next if self.behind else int(slots[0]), len(self._ledger.slots)
        return 0

    def step(self) -> None:
        """A millisecond's work or so."""
        ledger = self._ledger
        length = int(ledger.state[LENGTH])
        start = self._next if self._next < length else 0
        stop = min(start + _STEP_ROWS, length)
        if len(slots := start + np.flatnonzero(ledger.slots[start:stop, SEAL] == 0)):
            cells = ledger.slots[slots, CELL]
            count = max(1, int(self.files.row_bytes(cells).cumsum().searchsorted(_STEP_BYTES)))
            ledger.slots[slots[:count], SEAL] = self._of(cells[:count])
            stop = int(slots[count]) if count < len(slots) else stop
        # A round is over the whole capacity, since the node may fill up before it ends.
        self._left -= (stop if stop < length else len(ledger.slots)) - start
        self._next = stop
