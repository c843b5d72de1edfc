"""The two routes without a shadow: an engine pauses, and its workers pull their slices or receive a broadcast."""

from __future__ import annotations

import concurrent.futures
import contextlib
from concurrent.futures import Future, InvalidStateError
from typing import Any

import torch

from ..errors import TransportError
from ..net.messages import T
from ..net.threads import background
from ..protocol.ranks import Broadcast
from ..protocol.workers import Stream
from ..wire.layout import Box
from ..wire.messages import Abort, Join
from ..wire.transports.collective import Rendezvous
from .fleet import Fleet
from .peers import Peer
from .session import Session, WorkerLink
from .staging import boxes_of, chunks_for, sources
from .versions import Snapshots

Changes = dict[Session, list[str] | None]
"""The tensors that each engine lacks; None for all."""


def _boxes_to_load(weights: Snapshots, changes: Changes) -> dict[WorkerLink, dict[str, Box]]:
    """Each worker's slices of the layers that changed."""
    boxes = {}
    for session, changed in changes.items():
        for worker in session.workers:
            worker.set_layout("weights", weights.partition, fetches=True)
            boxes[worker] = {
                name: worker.plan.uses[name].box for name in worker.plan.with_whole_layers(changed)
            }
    return boxes


def pulled(fleet: Fleet, attempt: int, weights: Snapshots, changes: Changes) -> dict[WorkerLink, Stream]:
    streams = {}
    for worker, boxes in _boxes_to_load(weights, changes).items():
        owners = [addresses[0] if addresses else "" for addresses in sources(worker, weights, fleet)]
        streams[worker] = Stream(attempt, list(boxes), chunks_for(weights.partition, boxes).tolist(), owners)
    return streams


class Collective:
    """One attempt at a broadcast. The group is kept in the fleet for the next, unless this one fails.

    Attributes:
        joined: Done when the group stands, which is before any engine is paused.
    """

    def __init__(self, fleet: Fleet, attempt: int, weights: Snapshots, changes: Changes) -> None:
        self.joined: Future[None] = Future()
        self._fleet, self._attempt, self._weights, self._changes = fleet, attempt, weights, changes
        self._workers = [worker for session in changes for worker in session.workers]
        self._members: list[Peer] = [*weights.owners, *self._workers]
        self._aborted: Future[Any] = Future()

    def start(self) -> dict[WorkerLink, Stream]:
        """Returns what each worker is to expect: every chunk that any of them needs."""
        fleet, options = self._fleet, self._fleet.options
        boxes = _boxes_to_load(self._weights, self._changes)
        together = boxes_of(use for own in boxes.values() for use in own.items())
        chunks = chunks_for(self._weights.partition, together).tolist()
        for worker in self._workers:
            worker.paused = Future()
        if fleet.group is None or fleet.group[0] != self._members:
            assert options.routing.broadcast is not None
            rendezvous = Rendezvous(
                fleet.listeners.public, options.routing.broadcast, len(self._members), options.timeout
            )
            fleet.group = self._members, rendezvous
        self._rendezvous = fleet.group[1]
        self._sending = background(self._send, chunks)
        return {worker: Stream(self._attempt, list(own), chunks, None) for worker, own in boxes.items()}

    def finish(self) -> int:
        """Returns the bytes sent. A failure shows in each engine's commit instead."""
        return self._sending.result()

    def _send(self, chunks: list[int]) -> int:
        partition, address = self._weights.partition, self._rendezvous.address
        rows = [(partition.owner_of[chunk], chunk, partition.size(chunk)) for chunk in chunks]
        order = Broadcast(self._attempt, self._weights.id, torch.tensor(rows, dtype=torch.int64).view(-1, 3))
        try:
            self._await(
                [member.ask(Join(self._attempt, address, i)) for i, member in enumerate(self._members)]
            )
            self.joined.set_result(None)
            for go_on in self._await([worker.paused for worker in self._workers]):
                _resolve(go_on, None)
            return sum(self._await([owner.ask(order) for owner in self._weights.owners]))
        except Exception as error:
            _resolve(self.joined, TransportError(str(error)))
            self.abort()
            return 0

    def _await(self, futures: list[Future[T]]) -> list[T]:
        for future in futures:
            future.add_done_callback(self._abort_if_failed)
        for future in futures:
            concurrent.futures.wait([future, self._aborted], return_when=concurrent.futures.FIRST_COMPLETED)
            if self._aborted.done():
                raise TransportError("another member of the broadcast failed")
        return [future.result() for future in futures]

    def _abort_if_failed(self, done: Future[Any]) -> None:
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
