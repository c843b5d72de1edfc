"""A trainer's hold on the rows that it has taken: renewed while it lives, and ended by its word."""

from __future__ import annotations

import contextlib
import logging
import secrets
import threading
import time

import xxhash

from ...errors import ReplayError
from ...net.threads import background, spawn
from .. import protocol
from ..protocol import ClaimTerms
from .caller import GRACE_SECONDS, Caller, NoAnswerError

logger = logging.getLogger("torchrl_vllm")
_OWED_SECONDS = 3600.0


def trainer_id(name: str) -> int:
    return (xxhash.xxh3_64_intdigest(name.encode()) >> 2) + 1


class Claim:
    """Has a part on each node that gave rows.

    Args:
        trainer: 0 unless the rows are to be kept until ``step`` is acknowledged.
        may_owe: Whether a node that is down may be told later that its rows were used.
    """

    def __init__(self, trainer: int, step: int, expiry: float | None, may_owe: bool) -> None:
        self._trainer, self._step, self._expiry, self._may_owe = trainer, step, expiry, may_owe
        self._parts: dict[int, Caller] = {}
        self._began: float | None = None
        self._owed: dict[int, Caller] = {}
        self._ended, self._abandoned = threading.Event(), threading.Event()
        self.thread = spawn(self._keep, name="claim")

    def terms_for(self, node: Caller) -> ClaimTerms:
        id = secrets.randbits(62) + 1
        self._parts[id] = node
        return ClaimTerms(id, self._trainer, self._step, self._expiry)

    def _keep(self) -> None:
        while not self._ended.wait(protocol.CLAIM_SECONDS / 5):
            for id, node in list(self._parts.items()):
                background(_tell, node, "renew", {"claim": id, "expiry": self._left()})
        deadline = time.monotonic() + _OWED_SECONDS
        while self._owed and not self._abandoned.wait(0.2) and time.monotonic() < deadline:
            for id, node in list(self._owed.items()):
                if _tell(node, "settle", {"claim": id, "used": True}):
                    del self._owed[id]
        for node in self._owed.values():
            logger.warning(
                "The replay node at %s never heard that a batch was used. It will come again.", node.where
            )

    def begin(self) -> None:
        """The rows have arrived."""
        self._began = time.monotonic()

    def _left(self) -> float | None:
        """For a node that has restarted, and so forgotten the expiry."""
        if self._expiry is None or self._began is None:
            return None
        return self._began + self._expiry - time.monotonic()

    def give_back(self) -> None:
        """What does not get through expires by itself."""
        while self._parts:
            id, node = self._parts.popitem()
            _tell(node, "settle", {"claim": id, "used": False})

    def acknowledge(self) -> None:
        expired = []
        for id, node in list(self._parts.items()):
            try:
                with node.within(0 if self._may_owe else None):
                    if not node.call("settle", claim=id, used=True):
                        expired.append(node.where)
            except NoAnswerError:
                self._owed[id] = node
            del self._parts[id]
        if expired:
            raise ReplayError(
                f"The claim on this batch had expired at {', '.join(expired)}, so those rows will come again. The "
                f"block outlasted its expiry=, or this process was stopped or cut off for {protocol.CLAIM_SECONDS:g} s."
            )

    def end(self) -> None:
        self.give_back()
        self._ended.set()
        if not self._owed:
            self.thread.join(GRACE_SECONDS)

    def abandon(self) -> None:
        self._abandoned.set()
        self.thread.join(2 * GRACE_SECONDS * len(self._owed))


def _tell(node: Caller, method: str, arguments: dict[str, object]) -> bool:
    """One try."""
    with contextlib.suppress(ConnectionError, PermissionError, ReplayError, ValueError):
        node.transport.call(method, GRACE_SECONDS, **arguments)
        return True
    return False
