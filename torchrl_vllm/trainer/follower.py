"""A rank other than the first. Inside a call it does what that one asks; between calls it serves its chunks."""

from __future__ import annotations

import concurrent.futures
import itertools
import queue
import threading
import time
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ..errors import SyncError
from ..net.channel import Address, Channel
from ..net.link import Link
from ..net.messages import Json, Request, encode
from ..net.threads import run_into, spawn
from ..protocol import VERSION
from ..protocol.ranks import (
    Allocate,
    Arrive,
    Begin,
    Copy,
    Dismiss,
    ListRanges,
    RankHello,
    ReadModel,
    ScoreTokens,
)
from ..wire.chunk_server import machine
from ..wire.messages import Abort
from . import meeting, outcomes
from .capture import RankCapture, SourceCache
from .owner import Owner
from .ranks import Weights, device_of, is_later_rank, ranks_of

Work = queue.SimpleQueue[tuple[Request[Any], Future[Any]] | None]
_POLL_SECONDS = 0.01


class _FirstRank(NamedTuple):
    """The link to it, and the snapshots that this rank keeps for it."""

    address: str
    link: Link
    owner: Owner


class Follower:
    """Its snapshots last as long as its link."""

    def __init__(self, timeout: float, needs_gpu: bool) -> None:
        self._timeout, self._needs_gpu, self._cache = timeout, needs_gpu, SourceCache()
        self._connection: _FirstRank | None = None
        self._calls = itertools.count()
        self._awaited: tuple[int, Future[Work]] | None = None
        self._work: Work | None = None
        self._outcomes: list[Future[object]] = []
        self._lock = threading.Lock()

    def follow(self, weights: Weights, model: object, has_engines: bool, is_push: bool) -> Future[Any] | None:
        """This rank's part in a call of the updater, and that call's outcome. None if this rank is to lead it.

        A rank other than 0 that has whole weights and no engines stands by, and only learns how a push has ended.
        """
        if numbers := ranks_of(weights):
            return None if dist.get_rank() == numbers[0] else self._take_part(weights, model, numbers)
        if has_engines or not is_later_rank():
            return None
        if is_push:
            return outcomes.outcome_for(weights, self._timeout)
        nothing: Future[Json] = Future()
        nothing.set_result({})
        return nothing

    def _take_part(self, weights: Weights, model: object, numbers: list[int]) -> Future[Any]:
        """Until the first rank needs this thread no more."""
        device = device_of(weights, self._needs_gpu)
        try:
            outcome, owner, work = self._arrive(device)
            self._outcomes = [*(earlier for earlier in self._outcomes if not earlier.done()), outcome]
            outcome.add_done_callback(lambda _: work.put(None))
            owner.device = device
            capture = RankCapture(weights, model, numbers, self._cache, owner)

            def check() -> None:
                if outcome.done():
                    outcome.result()

            while (item := work.get()) is not None:
                request, answer = item
                if isinstance(request, Dismiss):
                    answer.set_result(None)
                    return outcome
                run_into(answer, capture.handle, request, check)
                if not isinstance(error := answer.exception(), Exception | None):
                    raise error
            outcome.result()
            return outcome
        except BaseException as error:
            if not isinstance(error, Exception):  # Interrupted: the first rank must not wait for this one.
                self.close()
            raise
        finally:
            self._work = None

    def _arrive(self, device: torch.device) -> tuple[Future[Any], Owner, Work]:
        began, call, begun = time.monotonic(), next(self._calls), Future[Work]()
        self._awaited, outcome, knocked = (call, begun), None, False
        try:
            while time.monotonic() - began < self._timeout and not begun.done():
                linked = self._connection is not None and not self._connection.link.lost.done()
                if not linked or time.monotonic() - began > meeting.PATIENCE_SECONDS:
                    knocked = True
                    address = meeting.knock()
                    if address and not (linked and self._connection and self._connection.address == address):
                        linked, outcome = self._connect(address, device), None
                if linked and self._connection:
                    outcome = outcome or self._connection.link.ask(Arrive(call))
                    if outcome.done() and not self._connection.link.lost.done():
                        outcome.result()
                concurrent.futures.wait([begun], _POLL_SECONDS)
        finally:
            with self._lock:
                self._awaited = None
            if knocked:
                meeting.stop_knocking()
        if not begun.done():
            raise meeting.first_rank_is_absent(self._timeout)
        assert outcome is not None and self._connection is not None
        return outcome, self._connection.owner, begun.result()

    def _connect(self, address: str, device: torch.device) -> bool:
        self.close()
        try:
            channel = Channel.connect(Address.parse(address), min(self._timeout, 20))
            channel.send(encode(RankHello(dist.get_rank(), machine(device), VERSION)))
        except OSError as error:
            raise SyncError(
                f"Cannot reach the trainer's first rank at {Address.parse(address).where} ({error}). Give it "
                "master_address= and master_port= that this host can reach."
            ) from None
        link = Link(channel, self._timeout, lambda reason: SyncError(f"The trainer's first rank {reason}."))
        owner = Owner(self._timeout)
        owner.interface = link.interface

        def run() -> None:
            link.run(lambda request, answer: self._route(owner, request, answer))
            channel.close()
            owner.close()

        self._connection = _FirstRank(address, link, owner)
        self._thread = spawn(run, name="link")
        return True

    def _route(self, owner: Owner, request: Request[Any], answer: Future[Any]) -> None:
        match request:
            case Begin():
                with self._lock:
                    awaited = self._awaited if self._awaited and self._awaited[0] == request.call else None
                    if awaited:
                        # Only now, so that it gets nothing of an earlier call.
                        self._work = queue.SimpleQueue()
                        awaited[1].set_result(self._work)
                answer.set_result(awaited is not None)
            case ReadModel() | ListRanges() | Allocate() | Copy() | ScoreTokens() | Dismiss() if (
                work := self._work
            ):
                work.put((request, answer))
            case Abort():
                run_into(answer, owner.handle, request)
            case _:
                spawn(run_into, answer, owner.handle, request, name="owner")

    def drain(self) -> None:
        """Wait until engines need this rank's snapshots no more. The link bounds that."""
        concurrent.futures.wait(self._outcomes)

    def close(self) -> None:
        if self._connection is not None:
            self._connection.link.close(SyncError("This updater was closed."))
            self._thread.join(10)
            self._connection = None
