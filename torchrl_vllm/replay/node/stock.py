"""A consuming node's account of its rows: which are ready, which are claimed, and which are spent.

A row is *ready* until it has been drawn often enough, and then *spent*. A claim makes it *busy*, and so does a
trainer that has used it but has not acknowledged that step. A busy row is neither handed out nor overwritten.
"""

from __future__ import annotations

import math
import time
from dataclasses import dataclass

import numpy as np

from .. import protocol
from ..protocol import ClaimTerms
from ..storage.contents import CLAIM, DRAWS, DROPPED, LENGTH, SAMPLES, STEP, TRAINER
from ..storage.ledger import Ledger

_SPENT, _READY, _BUSY = range(3)


@dataclass
class _Claim:
    slots: np.ndarray
    renewed: float
    limit: float = math.inf


class Stock:
    """Every change goes through the ledger's journal. Only the times of claims are not stored."""

    def __init__(self, ledger: Ledger, most_draws: float) -> None:
        self._ledger, self._most_draws = ledger, most_draws
        self._status = np.zeros(len(ledger.slots), np.int8)
        self.reload()

    @property
    def _length(self) -> int:
        return int(self._ledger.state[LENGTH])

    def reload(self) -> None:
        """Claims start their time anew, so that their holders can find a node that has restarted."""
        self.note(np.arange(self._length))
        ids, now = self._ledger.slots[: self._length, CLAIM], time.monotonic()
        self._claims = {id: _Claim(np.flatnonzero(ids == id), now) for id in np.unique(ids[ids > 0]).tolist()}

    def note(self, slots: np.ndarray) -> None:
        entries = self._ledger.slots[slots]
        busy = (entries[:, CLAIM] | entries[:, TRAINER]) != 0
        self._status[slots] = np.where(busy, _BUSY, entries[:, DRAWS] < self._most_draws)

    def _with(self, status: int) -> np.ndarray:
        return np.flatnonzero(self._status[: self._length] == status)

    def ready(self) -> np.ndarray:
        return self._with(_READY)

    def counts(self) -> dict[str, int]:
        claimed = sum(len(claim.slots) for claim in self._claims.values())
        return {"length": len(self.ready()), "claimed": claimed, "held": len(self._with(_BUSY)) - claimed}

    def has_room(self, rows: int) -> bool:
        busy = len(self._with(_BUSY))
        return not busy or rows <= len(self._status) - busy

    def vacancies(self, rows: int) -> tuple[np.ndarray, np.ndarray]:
        """The spent slots, and as many unused ones as so many rows need besides."""
        spent = self._with(_SPENT)
        return spent, np.arange(self._length, min(len(self._status), self._length + rows - len(spent)))

    def _commit(
        self,
        slots: np.ndarray,
        entries: np.ndarray,
        counter: int,
        change: int,
        receipt: list[int] | None = None,
    ) -> None:
        counters = self._ledger.counters()
        counters[counter] = max(0, counters[counter] + change)
        self._ledger.commit(slots, entries, counters, receipt)
        self.note(slots)

    def draw(self, slots: np.ndarray, times: int = 1) -> None:
        """With -1, undo it."""
        entries = self._ledger.slots[slots]
        entries[:, DRAWS] = (entries[:, DRAWS] + times).clip(min=0)
        self._commit(slots, entries, SAMPLES, times * len(slots))

    def drop(self, slots: np.ndarray) -> None:
        entries = self._ledger.slots[slots]
        entries[:, DRAWS] = self._most_draws
        self._commit(slots, entries, DROPPED, len(slots))

    # Claims

    def claim(self, slots: np.ndarray, terms: ClaimTerms) -> None:
        entries, now = self._ledger.slots[slots], time.monotonic()
        entries[:, CLAIM:] = terms.id, terms.trainer, terms.step
        self._commit(slots, entries, SAMPLES, len(slots))
        self._claims[terms.id] = _Claim(slots, now, math.inf if terms.expiry is None else now + terms.expiry)

    def claimed(self, id: int) -> np.ndarray | None:
        return self._claims[id].slots if id in self._claims else None

    def renew(self, id: int, expiry: float | None) -> None:
        if claim := self._claims.get(id):
            claim.renewed = time.monotonic()
            claim.limit = min(claim.limit, math.inf if expiry is None else claim.renewed + expiry)

    def expire(self) -> bool:
        """Whether any rows came back."""
        now = time.monotonic()
        over = [
            id for id, c in self._claims.items() if now > min(c.renewed + protocol.CLAIM_SECONDS, c.limit)
        ]
        for id in over:
            self._revoke(id)
        return bool(over)

    def _revoke(self, id: int) -> None:
        """The receipt lets us tell its holder so, also after a restart."""
        self._give_back(self._claims[id].slots, [id, 1, self._ledger.next_serial, 0])
        del self._claims[id]

    def _give_back(self, slots: np.ndarray, receipt: list[int] | None = None) -> None:
        entries = self._ledger.slots[slots]
        entries[:, CLAIM:] = 0
        self._commit(slots, entries, SAMPLES, -len(slots), receipt)

    def settle(self, id: int, used: bool) -> bool:
        """End a claim. False if it had expired. May be repeated."""
        if (claim := self._claims.get(id)) is None:
            return self._ledger.already_written(id, 1) is None
        if used:
            entries = self._ledger.slots[claim.slots]
            entries[:, CLAIM] = 0
            entries[:, DRAWS] += entries[:, TRAINER] == 0
            self._commit(claim.slots, entries, SAMPLES, 0)
        else:
            self._give_back(claim.slots)
        del self._claims[id]
        return True

    def acknowledge(self, trainer: int, step: int) -> None:
        """The rows that a trainer has used up to a step count as drawn."""
        slots = self._with(_BUSY)
        entries = self._ledger.slots[slots]
        done = (entries[:, TRAINER] == trainer) & (entries[:, STEP] <= step) & (entries[:, CLAIM] == 0)
        entries[:, DRAWS] += 1
        entries[:, CLAIM:] = 0
        self._commit(slots[done], entries[done], SAMPLES, 0)

    def rewind(self, trainer: int) -> None:
        """Whatever else the trainer has is ready again."""
        for id, claim in list(self._claims.items()):
            if self._ledger.slots[claim.slots[0], TRAINER] == trainer:
                self._revoke(id)
        slots = self._with(_BUSY)
        self._give_back(slots[self._ledger.slots[slots, TRAINER] == trainer])
