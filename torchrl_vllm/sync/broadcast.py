"""The collective, as the first rank directs it: all engines pause, and each chunk's owner broadcasts it."""

from __future__ import annotations

import concurrent.futures
import contextlib
from concurrent.futures import Future, InvalidStateError
from typing import Any

import torch

from ..errors import TransportError
from ..net.messages import T
from ..protocol.ranks import Broadcast
from ..wire.messages import Abort, Join
from ..wire.transports.collective import Rendezvous
from .fleet import Fleet
from .peer import Peer
from .session import Session
from .versions import Snapshots


class Collective:
    """One attempt. The group is kept in the fleet for the next, unless this one fails.

    Attributes:
        joined: Done when the group stands, which is before any engine is paused.
    """

    def __init__(self, attempt: int, snapshots: Snapshots, sessions: list[Session], fleet: Fleet) -> None:
        self.joined: Future[None] = Future()
        self._attempt, self._snapshots, self._fleet = attempt, snapshots, fleet
        self._workers = [worker for session in sessions for worker in session.workers]
        self._owners = snapshots.ranks[: len(snapshots.partition.owned_bytes)]
        self._members: list[Peer] = [*self._owners, *self._workers]
        self._aborted: Future[Any] = Future()
        for worker in self._workers:
            worker.paused = Future()
        if fleet.group is None or fleet.group[0] != self._members:
            host = fleet.listeners.public
            fleet.group = (
                self._members,
                Rendezvous(
                    host, fleet.options.routing.broadcast or "", len(self._members), fleet.options.timeout
                ),
            )
        self._rendezvous = fleet.group[1]

    def run(self, chunks: list[int]) -> int:
        """Returns the bytes sent. Never raises: a failure shows in each engine's commit."""
        partition, ticket = self._snapshots.partition, self._rendezvous.ticket
        rows = [(partition.owner_of[chunk], chunk, partition.size(chunk)) for chunk in chunks]
        order = Broadcast(
            self._attempt, self._snapshots.id, torch.tensor(rows, dtype=torch.int64).view(-1, 3)
        )
        try:
            self._await(
                [member.ask(Join(self._attempt, ticket, i)) for i, member in enumerate(self._members)]
            )
            self.joined.set_result(None)
            for go_on in self._await([worker.paused for worker in self._workers]):
                _resolve(go_on, None)
            return sum(self._await([owner.ask(order) for owner in self._owners]))
        except Exception as error:
            _resolve(self.joined, TransportError(str(error)))
            self.abort()
            return 0

    def _await(self, futures: list[Future[T]]) -> list[T]:
        for future in futures:
            future.add_done_callback(self.abort_if_failed)
        for future in futures:
            concurrent.futures.wait([future, self._aborted], return_when=concurrent.futures.FIRST_COMPLETED)
            if self._aborted.done():
                raise TransportError("another member of the broadcast failed")
        return [future.result() for future in futures]

    def abort_if_failed(self, done: Future[Any]) -> None:
        if done.exception() is not None:
            self.abort()

    def abort(self) -> None:
        """Release everyone who waits on it."""
        if not _resolve(self._aborted, None):
            return
        self._fleet.group = None
        self._rendezvous.close()
        for member in self._members:
            member.ask(Abort(self._attempt))
        error = TransportError("another member of the broadcast failed")
        for worker in self._workers:
            worker.paused.add_done_callback(lambda paused: _resolve(paused.result(), error))


def _resolve(future: Future[Any], error: Exception | None) -> bool:
    """Returns whether it was the first to."""
    with contextlib.suppress(InvalidStateError):
        future.set_exception(error) if error else future.set_result(None)
        return True
    return False
