"""A consuming node's account of its rows: which are ready, which are claimed, and which are spent.

A row is *ready* until it has been drawn often enough, and then *spent*. A claim makes it *busy*, and so does a
trainer that has used it but has not acknowledged that step. Only a spent row makes way for a new one.
"""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ...errors import ReplayError
from .. import protocol
from ..protocol import ClaimTerms
from ..storage.contents import CELL, CLAIM, DRAWS, DROPPED, LENGTH, SAMPLES, STEP, STEPS, TRAINER
from ..storage.files import SERIAL, WRITTEN
from ..storage.ledger import Ledger
from .catalog import Catalog

logger = logging.getLogger("torchrl_vllm")
Presence = Callable[[], bool]
_LAPSED_CLAIMS = 256
STUCK_SECONDS = 30.0
"""An unfinished group that blocks the node is given up once it has had no new row for so long."""


@dataclass
class _HeldClaim:
    """``silent`` counts the seconds for which the node has been running and has not heard from the holder."""

    slots: np.ndarray
    holder_lives: Presence = lambda: False
    limit: float = math.inf
    silent: float = 0.0


@dataclass
class _Lapsed:
    """A claim whose holder seemed dead. It can be taken up again while nobody else has had its rows."""

    claim: _HeldClaim
    entries: np.ndarray
    serials: np.ndarray


class ClaimTable:
    """Every change goes through the ledger's journal. Only the times of claims are not stored."""

    def __init__(self, ledger: Ledger, catalog: Catalog, most_draws: float) -> None:
        self._ledger, self._catalog, self._most_draws = ledger, catalog, most_draws
        self._consumed_steps = ledger.state[STEPS:].reshape(-1, 2)
        self._warned = False
        self.find_claims()

    def find_claims(self) -> None:
        """They start their time anew, so that their holders can find a node that has restarted."""
        ids = self._ledger.slots[: self._ledger.state[LENGTH], CLAIM]
        slots = np.flatnonzero(ids)
        self._claims = {id: _HeldClaim(slots[ids[slots] == id]) for id in np.unique(ids[slots]).tolist()}
        self._lapsed: dict[int, _Lapsed] = {}

    def counts(self) -> dict[str, int]:
        claimed, catalog = sum(len(claim.slots) for claim in self._claims.values()), self._catalog
        return {"length": len(catalog.ready), "claimed": claimed, "held": len(catalog.busy) - claimed}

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
        self.give_up(self._catalog.note(slots))

    def draw(self, slots: np.ndarray, times: int = 1) -> None:
        """With -1, undo it."""
        entries = self._ledger.slots[slots]
        entries[:, DRAWS] = (entries[:, DRAWS] + times).clip(min=0)
        self._commit(slots, entries, SAMPLES, times * len(slots))

    def drop(self, slots: np.ndarray) -> None:
        """These rows, and the others of their groups."""
        if (groups := self._catalog.groups) is not None:
            broken = slots[groups.numbers[slots] == 0]
            slots = np.concatenate([broken, groups.with_mates(slots[groups.numbers[slots] > 0])])
            groups.leave(slots[~groups.whole[slots]])
        entries = self._ledger.slots[slots]
        entries[:, DRAWS] = self._most_draws
        self._commit(slots, entries, DROPPED, len(slots))

    def give_up(self, slots: np.ndarray) -> None:
        """Drop the rows of groups that will never be whole."""
        if len(slots):
            if not self._warned:
                logger.warning(
                    "Dropped %d rows whose group lacks others. stats() counts all such rows in dropped_count.",
                    len(slots),
                )
            self._warned = True
            self.drop(slots)

    # Room

    def room(self, drop_oldest: bool) -> int:
        catalog = self._catalog
        return len(self._ledger.slots) - len(catalog.busy) - (0 if drop_oldest else len(catalog.ready))

    def unblock(self, rows: int, reader_waits: bool) -> None:
        """Where unfinished groups are in the way of so many rows, and no waiting can help, give up the oldest."""
        catalog, groups = self._catalog, self._catalog.groups
        if (
            groups is None
            or self._claims
            or not (reader_waits or not len(catalog.drawable) + len(catalog.busy))
        ):
            return
        found, missing = [], rows - self.room(False)
        for slots in map(groups.members.__getitem__, groups.begun.values()):
            if time.time() - self._words(slots[-1:], WRITTEN)[0] / 1e9 < STUCK_SECONDS:
                return
            found.append(slots[catalog.ready.has(slots)])
            if (missing := missing - len(found[-1])) <= 0:
                return self.give_up(np.concatenate(found))

    def _words(self, slots: np.ndarray, word: int) -> np.ndarray:
        return self._catalog.files.cells.words[self._ledger.slots[slots, CELL], word]

    # Claims

    def claim(self, slots: np.ndarray, terms: ClaimTerms, holder_lives: Presence) -> None:
        entries = self._ledger.slots[slots]
        entries[:, CLAIM:] = terms.id, terms.trainer, terms.step
        self._commit(slots, entries, SAMPLES, len(slots))
        self._claims[terms.id] = _HeldClaim(slots)
        self.renew(terms.id, terms.expiry, holder_lives)

    def _find(self, id: int) -> _HeldClaim | None:
        if lapsed := self._lapsed.pop(id, None):
            slots = lapsed.claim.slots
            untouched = (
                self._catalog.ready.has(slots)
                & (self._words(slots, SERIAL) == lapsed.serials)
                & (self._ledger.slots[slots, DRAWS] == lapsed.entries[:, DRAWS])
            )
            if untouched.all() and time.monotonic() < lapsed.claim.limit:
                entries = self._ledger.slots[slots]
                entries[:, CLAIM:] = lapsed.entries[:, CLAIM:]
                self._commit(slots, entries, SAMPLES, len(slots), [id, 0, self._ledger.next_serial, 0])
                self._claims[id] = lapsed.claim
        return self._claims.get(id)

    def renew(self, id: int, expiry: float | None, holder_lives: Presence) -> np.ndarray | None:
        """The claim's slots, if it stands."""
        if (claim := self._find(id)) is None:
            return None
        claim.silent, claim.holder_lives = 0.0, holder_lives
        claim.limit = min(claim.limit, math.inf if expiry is None else time.monotonic() + expiry)
        return claim.slots

    def expire(self, seconds: float = 0.0) -> bool:
        """The node has run for so much longer. Returns whether any rows came back."""
        now, before = time.monotonic(), len(self._claims)
        for id, claim in list(self._claims.items()):
            claim.silent += seconds
            gone = seconds and claim.silent > protocol.CLAIM_SECONDS / 2 and not claim.holder_lives()
            if now > claim.limit:
                self._revoke(id)
            elif gone and claim.silent > protocol.CLAIM_SECONDS:
                lapsed = _Lapsed(claim, self._ledger.slots[claim.slots], self._words(claim.slots, SERIAL))
                self._revoke(id)
                self._lapsed = dict([*self._lapsed.items(), (id, lapsed)][-_LAPSED_CLAIMS:])
        return len(self._claims) < before

    def _revoke(self, id: int) -> None:
        """The receipt lets us tell its holder so, also after a restart."""
        self._give_back(self._claims[id].slots, [id, 1, self._ledger.next_serial, 0])
        del self._claims[id]

    def _give_back(self, slots: np.ndarray, receipt: list[int] | None = None) -> None:
        entries = self._ledger.slots[slots]
        entries[:, CLAIM:] = 0
        self._commit(slots, entries, SAMPLES, -len(slots), receipt)

    def end_claim(self, id: int, used: bool) -> bool:
        """End a claim. False if it had expired. May be repeated."""
        if (claim := self._find(id)) is None:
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

    # Steps

    def _held_by(self, trainer: int) -> np.ndarray:
        slots = self._catalog.busy.select().slots()
        return slots[
            (self._ledger.slots[slots, TRAINER] == trainer) & (self._ledger.slots[slots, CLAIM] == 0)
        ]

    def _record_of(self, trainer: int) -> np.ndarray:
        """Its pair among the consumed steps; or else a free one, or at worst another trainer's."""
        trainers = self._consumed_steps[:, 0]
        places = [
            *np.flatnonzero(trainers == trainer),
            *np.flatnonzero(trainers == 0),
            trainer % len(trainers),
        ]
        return self._consumed_steps[places[0]]

    def acknowledge(self, trainer: int, step: int) -> None:
        """The rows that a trainer has used up to a step count as drawn."""
        slots = self._held_by(trainer)
        if len(slots := slots[self._ledger.slots[slots, STEP] <= step]):
            entries, record = self._ledger.slots[slots], self._record_of(trainer)
            self._ledger.prepare(len(slots))
            record[:] = trainer, max(entries[:, STEP].max(), record[1] if record[0] == trainer else -math.inf)
            entries[:, DRAWS] += 1
            entries[:, CLAIM:] = 0
            self._commit(slots, entries, SAMPLES, 0)

    def check_rewind(self, trainer: int, step: int) -> None:
        known, consumed = self._record_of(trainer).tolist()
        if known == trainer and consumed > step:
            raise ReplayError(
                f"Cannot rewind to step {step}: the rows of step {consumed} were acknowledged, and are gone. Nothing "
                f"was changed. Resume from step {consumed} or later, or pass force=True to go on without them."
            )

    def rewind(self, trainer: int, step: int) -> None:
        """Whatever else the trainer has is ready again."""
        for id, claim in list(self._claims.items()):
            if self._ledger.slots[claim.slots[0], TRAINER] == trainer:
                self._revoke(id)
        self._lapsed = {id: old for id, old in self._lapsed.items() if old.entries[0, TRAINER] != trainer}
        self._give_back(self._held_by(trainer))
        if (record := self._record_of(trainer))[0] == trainer:
            record[1] = min(record[1], step)

    def forget_steps(self) -> None:
        self._consumed_steps[:] = 0
