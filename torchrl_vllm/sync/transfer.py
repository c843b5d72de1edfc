"""One broadcast: the same bytes to every worker, or host, that wants them."""

from __future__ import annotations

import concurrent.futures
import secrets
import threading
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import torch

from ..errors import TransportError
from ..wire import stream
from ..wire.layout import Layout
from ..wire.snapshot import Snapshot
from ..wire.transport import Group, Rendezvous
from .session import Peer, Staged, Team


@dataclass(eq=False)
class Transfer:
    """Stages a snapshot in the receivers' shadows, or streams it into their models.

    Attributes:
        part: ``weights`` or ``adapter``.
        backend: ``gloo``, ``nccl``, or ``shm`` for none: every worker maps the snapshot itself.
        base: What the receivers hold already.
        receivers: Each worker that receives, with the others on its host that then share its shadow.
        ready: For each worker, done when a commit may be ordered.
    """

    part: str
    backend: str
    streaming: bool
    snapshot: Snapshot
    layout: Layout
    base: Snapshot | None
    receivers: dict[Peer, list[Peer]] = field(default_factory=dict)
    ready: dict[Peer, Future[Any]] = field(default_factory=dict)
    bytes_sent: int = 0

    def __post_init__(self) -> None:
        self._key = secrets.token_hex(8)
        self._aborted: Future[None] = Future()
        self._lock = threading.Lock()
        self._rendezvous: Rendezvous | None = None
        self._group: Group | None = None

    def add(self, receiver: Peer, sharers: list[Peer]) -> None:
        self.receivers[receiver] = sharers
        self.ready |= {peer: Future() for peer in (receiver, *sharers)}

    def run(self) -> None:
        """Never raises: each worker's outcome is in ``ready``, and for a stream in its commit."""
        replies: dict[Peer, Future[Any]] = {}
        shares: dict[Peer, Future[Any]] = {}
        layout = self.layout.to_json()
        failure: BaseException = TransportError("the transfer was broken off")
        try:
            if self.backend == "shm":
                self.snapshot.wait_complete()
                staged = Staged(self.snapshot.id, self.layout, self.snapshot.segment.address)
                shares = {peer: share(peer, self.part, staged, layout) for peer in self.ready}
            elif self.streaming:
                self._stream(layout, replies)
            else:
                self._stage(layout, replies)
        except BaseException as error:
            failure = error if isinstance(error, TransportError) else TransportError(str(error))
            self.abort()
        # A receiver that is alive answers an abort at once; one that is not loses its link in time.
        for receiver, reply in replies.items():
            if self.streaming or reply.exception() is not None:
                continue
            staged = Staged(self.snapshot.id, self.layout, reply.result())
            receiver.staged[self.part] = staged
            shares |= {peer: share(peer, self.part, staged, layout) for peer in self.receivers[receiver]}
        for peer, ready in self.ready.items():
            outcome = shares.get(peer) or replies.get(peer)
            if outcome is None:
                ready.set_exception(failure)
            elif not ready.done():
                outcome.add_done_callback(lambda done, ready=ready: _copy_outcome(done, ready))  # type: ignore[misc]

    def _stage(self, layout: str, replies: dict[Peer, Future[Any]]) -> None:
        for peer in self.receivers:
            held = peer.staged.pop(self.part, None)
            if held is not None and (held.id, held.layout) == (self.snapshot.id, self.layout):
                replies[peer] = Future()  # A late joiner's host has these weights already.
                replies[peer].set_result(held.address)
        if not replies:
            self._open("stage", layout, replies)
            self._send(self.base)

    def _stream(self, layout: str, replies: dict[Peer, Future[Any]]) -> None:
        paused = [peer.expect(f"{self._key}/paused") for peer in self.receivers]
        try:
            self._open("join", layout, replies)
            self._await(list(replies.values()))
            for ready in self.ready.values():
                ready.set_result(None)
            self._await(paused)
            self._send(None)
        finally:
            for peer in self.receivers:
                peer.forget(f"{self._key}/paused")

    def _await(self, futures: list[Future[Any]]) -> None:
        for future in futures:
            concurrent.futures.wait([future, self._aborted], return_when="FIRST_COMPLETED")
            if self._aborted.done() or future.exception():
                raise TransportError("another member of the broadcast failed")

    def _open(self, op: str, layout: str, replies: dict[Peer, Future[Any]]) -> None:
        peers = list(self.receivers)
        link = peers[0].link
        task = {"part": self.part, "id": self.snapshot.id, "layout": layout, "stream": self._key}
        task["base"] = self.base and self.base.id
        members = tuple((peer.session.key, peer.rank) for peer in peers)
        team = peers[0].groups.get(self.part)
        if (
            team is not None
            and (team.members, team.group.backend, team.group.aborted) == (members, self.backend, False)
            and all(peer.groups.get(self.part) is team for peer in peers)
        ):
            self._group, self._rendezvous = team.group, team.rendezvous
        else:
            self._rendezvous = Rendezvous(link.interface, self.backend, len(peers) + 1, link.timeout)
        task["ticket"] = self._rendezvous.ticket
        for rank, peer in enumerate(peers, 1):
            replies[peer] = peer.ask(op, rank=rank, **task)
        for reply in replies.values():
            reply.add_done_callback(self.abort_if_failed)
        if self._group is None:
            device = torch.device("cuda", self.snapshot.gpu or 0)
            self._group = Group.join(
                self._aborted.done, task["ticket"], 0, link.interface, device, link.timeout
            )
            team = Team(self._group, self._rendezvous, members)
            for peer in peers:
                peer.groups[self.part] = team

    def _send(self, base: Snapshot | None) -> None:
        assert self._group is not None
        for header, payload in stream.encode(self.snapshot, self.layout, base, portable=self.streaming):
            if self._aborted.done():
                raise TransportError("another member of the broadcast failed")
            for peer in self.receivers:
                peer.link.send({"op": "bucket", "stream": self._key, **header})
            if len(payload):
                self._group.broadcast(payload)
                self.bytes_sent += len(payload)

    def abort_if_failed(self, future: Future[Any]) -> None:
        if future.exception() is not None:
            self.abort()

    def abort(self) -> None:
        """Release everyone who waits on this transfer. Its group is never used again."""
        with self._lock:
            if not self._aborted.done():
                self._aborted.set_result(None)
        for peer in self.receivers:
            peer.link.send({"op": "abort", "stream": self._key})
        if self._group is not None:
            self._group.abort()
        if self._rendezvous is not None:
            self._rendezvous.close()


def share(peer: Peer, part: str, staged: Staged, layout: str) -> Future[Any]:
    # Only a shadow's owner can vouch for it: its address dies with the owner, whoever still has it mapped.
    peer.staged.pop(part, None)
    return peer.ask("share", part=part, id=staged.id, layout=layout, segment=staged.address)


def _copy_outcome(source: Future[Any], target: Future[Any]) -> None:
    if (error := source.exception()) is not None:
        target.set_exception(error)
    else:
        target.set_result(None)
