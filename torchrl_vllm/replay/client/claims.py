"""A trainer's hold on the rows that it has taken: renewed while it lives, and ended by its word."""

from __future__ import annotations

import contextlib
import logging
import secrets
import threading
import time

import xxhash

from ...errors import ReplayError
from ...net.messages import T
from ...net.threads import background, spawn
from .. import protocol
from ..protocol import ClaimTerms, EndClaim, NodeRequest, RenewClaim
from .calls import GRACE_SECONDS, NodeCalls

logger = logging.getLogger("torchrl_vllm")
_OWED_SECONDS = 3600.0


def trainer_id(name: str) -> int:
    return (xxhash.xxh3_64_intdigest(name.encode()) >> 2) + 1


class Claim:
    """Has a part on each node that gave rows. A node that has missed how a part ended is told later.

    Args:
        trainer: 0 unless the rows are to be kept until ``step`` is acknowledged.
        may_owe: Whether the rows count as used although a node stays down for the whole timeout.
    """

    def __init__(self, trainer: int, step: int, expiry: float | None, may_owe: bool) -> None:
        self._trainer, self._step, self._expiry, self._may_owe = trainer, step, expiry, may_owe
        self._parts: dict[int, NodeCalls] = {}
        self._began: float | None = None
        self._owed: dict[int, tuple[NodeCalls, bool]] = {}
        self._ended, self._abandoned = threading.Event(), threading.Event()
        self.thread = spawn(self._keep, name="claim")

    def terms_for(self, node: NodeCalls) -> ClaimTerms:
        id = secrets.randbits(62) + 1
        self._parts[id] = node
        return ClaimTerms(id, self._trainer, self._step, self._expiry)

    def _keep(self) -> None:
        while not self._ended.wait(protocol.CLAIM_SECONDS / 25):
            for id, node in list(self._parts.items()):
                background(_tell, node, RenewClaim(id, self._left()))
            if self._owed:
                background(self._pay)
        deadline = time.monotonic() + _OWED_SECONDS
        while self._owed and not self._abandoned.wait(0.2) and time.monotonic() < deadline:
            self._pay()
        for node, used in list(self._owed.values()):
            if used:
                logger.warning(
                    "The replay node at %s never heard that a batch was used. It will come again.", node.where
                )

    def _pay(self) -> None:
        for id, (node, used) in list(self._owed.items()):
            if _tell(node, EndClaim(id, used)):
                self._owed.pop(id, None)

    def begin(self) -> None:
        """The rows have arrived."""
        self._began = time.monotonic()

    def _left(self) -> float | None:
        """For a node that has restarted, and so forgotten the expiry."""
        if self._expiry is None or self._began is None:
            return None
        return self._began + self._expiry - time.monotonic()

    def give_back(self) -> None:
        while self._parts:
            id, node = self._parts.popitem()
            if not _tell(node, EndClaim(id, used=False)):
                self._owed[id] = node, False

    def acknowledge(self) -> None:
        expired = []
        for id, node in list(self._parts.items()):
            try:
                if not node.ask(EndClaim(id, used=True)):
                    expired.append(node.where)
            except ReplayError:
                if not self._may_owe:
                    raise
                self._owed[id] = node, True
            del self._parts[id]
        if expired:
            raise ReplayError(
                f"The claim on this batch had expired at {', '.join(expired)}, so those rows will come again. The "
                "block outlasted its expiry=, or rewind() was called, or this process was cut off for "
                f"{protocol.CLAIM_SECONDS:g} s and another took them."
            )

    def close(self) -> None:
        try:
            self.give_back()
        finally:
            self._ended.set()
        if not self._owed:
            self.thread.join(GRACE_SECONDS)

    def let_go(self) -> None:
        """Leave it to the thread to give the rows back. This never blocks."""
        self._owed |= {id: (node, False) for id, node in self._parts.items()}
        self._ended.set()

    def abandon(self) -> None:
        self._abandoned.set()
        self.thread.join(2 * GRACE_SECONDS * len(self._owed))


def _tell(node: NodeCalls, request: NodeRequest[T]) -> bool:
    """One try. Returns whether the node has answered."""
    with contextlib.suppress(ConnectionError, PermissionError, ReplayError):
        with contextlib.suppress(ValueError):  # It does not consume its rows.
            node.transport.ask(request, GRACE_SECONDS)
        return True
    return False
