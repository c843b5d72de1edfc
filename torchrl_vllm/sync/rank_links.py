"""The trainer's ranks, as the first sees them: a link to each, which lasts from call to call."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, cast

from ..errors import NoRoomError, SyncError, WeightsError
from ..net.channel import Channel
from ..net.link import Link
from ..net.messages import Request, T, encode
from ..net.threads import background, forward, run_into
from ..protocol import VERSION, Slot
from ..protocol.ranks import Arrive, Begin, Copy, Dismiss, RankHello
from ..trainer import meeting, outcomes
from ..trainer.capture import RankCapture, SourceCache
from ..trainer.owner import Owner
from ..trainer.ranks import Weights, device_of, is_first_of_several, ranks_of
from ..wire.chunk_server import machine
from ..wire.layout import Layout
from .options import Options
from .peers import Listeners, Peer
from .report import SyncReport, with_names

_POLL_SECONDS = 0.01


class Rank(Peer):
    """The first rank has its ``owner``, and any other a ``link``.

    Attributes:
        layouts: The last that it was told of.
        arrival: The call that it waits in, and the future for that call's outcome.
    """

    def __init__(self, number: int, reach: Owner | tuple[Link, RankHello]) -> None:
        self.number = number
        self.layouts: dict[Slot, Layout] = {}
        self.arrival: tuple[int, Future[Any]] | None = None
        self.link: Link | None = None
        self.owner: Owner | None = None
        if isinstance(reach, Owner):
            self.owner = reach
            super().__init__(machine(reach.device), functools.partial(background, reach.handle))
        else:
            self.link, hello = reach
            super().__init__(hello.machine, self.link.ask)

    @property
    def alive(self) -> bool:
        return self.link is None or not self.link.lost.done()


def check(asked: Iterable[tuple[Rank, Future[Any]]]) -> None:
    """Raise if one of them has failed, with its number."""
    for rank, answer in asked:
        if answer.done() and (error := answer.exception()) is not None:
            if rank.link is None or isinstance(error, WeightsError):
                raise error
            kind = NoRoomError if isinstance(error, NoRoomError) else SyncError
            raise kind(f"Rank {rank.number} of the trainer failed: {error}")


def answers(asked: list[tuple[Rank, Future[T]]], timeout: float | None = None) -> list[T]:
    """Without a timeout, the ranks' links bound the wait."""
    concurrent.futures.wait([answer for _, answer in asked], timeout, concurrent.futures.FIRST_EXCEPTION)
    check(asked)
    if silent := [rank.number for rank, answer in asked if not answer.done()]:
        raise SyncError(f"Rank {silent[0]} of the trainer did not answer within {timeout:g} s.")
    return [answer.result() for _, answer in asked]


def ask_owners(ranks: list[Rank], request: Request[T]) -> list[T]:
    """About their snapshots, at any time. The first rank answers on this thread."""
    first, *others = ranks
    assert first.owner is not None
    asked = [(rank, rank.ask(request)) for rank in others]
    return [cast(T, first.owner.handle(request)), *answers(asked)]


class RankCall:
    """The ranks that wait in one call of the updater. Whatever the first does with the model, it has all do.

    Attributes:
        ranks: This one first.
        capture: This rank's own.
        outcome: What the others return from the call.
    """

    def __init__(
        self, ranks: list[Rank], capture: RankCapture, outcome: Future[object], timeout: float
    ) -> None:
        self.ranks, self.capture, self.outcome, self._timeout = ranks, capture, outcome, timeout

    def each(self, requests: Sequence[Request[T]]) -> list[T]:
        """One request for each rank. This one's runs on the caller's thread, beside the others'."""
        asked = [
            (rank, rank.ask(request)) for rank, request in zip(self.ranks[1:], requests[1:], strict=True)
        ]
        own = self.capture.handle(requests[0], functools.partial(check, asked))
        # A rank watches over the progress of its own copy.
        return [own, *answers(asked, None if isinstance(requests[0], Copy) else self._timeout)]

    def all(self, request: Request[T]) -> list[T]:
        return self.each([request] * len(self.ranks))


class RankLinks:
    def __init__(self, owner: Owner, listeners: Listeners, options: Options) -> None:
        self._owner, self._listeners, self._options = owner, listeners, options
        self._first = Rank(0, owner)
        self._others: dict[int, Rank] = {}
        self._cache = SourceCache()
        self._untold: list[Future[SyncReport]] = []
        self._news = threading.Event()
        listeners.handlers[RankHello] = self._serve

    @contextlib.contextmanager
    def call(self, weights: Weights, model: object, is_push: bool) -> Iterator[RankCall]:
        """Wait for the ranks that hold these weights too. They go on after the block, and get any exception in it."""
        numbers, outcome, timeout = ranks_of(weights), Future[object](), self._options.timeout
        if is_push and not numbers and is_first_of_several():
            outcomes.post(outcome, weights, timeout)
        try:
            self._owner.device = device_of(weights, self._options.routing.needs_gpu)
            capture = RankCapture(weights, model, numbers, self._cache, self._owner)
            ranks = self._meet(numbers, outcome)
            yield RankCall(ranks, capture, outcome, timeout)
        except BaseException as error:
            outcome.set_exception(error)
            raise
        for rank in ranks[1:]:
            rank.ask(Dismiss())

    def tell(self, call: RankCall, delivery: Future[SyncReport], wait: bool) -> Future[SyncReport]:
        """The delivery's outcome, once the other ranks have heard it: this one may act on it by exiting."""
        outcome, told = call.outcome, Future[SyncReport]()
        told.set_running_or_notify_cancel()

        def pass_on(_: object) -> None:
            run_into(outcome, lambda: encode(with_names(delivery.result())))
            run_into(told, delivery.result)

        # The caller's callbacks on a background push may push again, and so need a thread of their own.
        delivery.add_done_callback(pass_on if wait else lambda done: background(pass_on, done))
        self._untold = [*(earlier for earlier in self._untold if not earlier.done()), told]
        return told

    def drain(self) -> None:
        concurrent.futures.wait(self._untold)

    def _serve(self, channel: Channel, hello: RankHello) -> None:
        link = Link(channel, self._options.timeout, lambda reason: SyncError(f"it {reason}."))
        rank = Rank(hello.rank, (link, hello))

        def note(request: Request[Any], answer: Future[Any]) -> None:
            assert isinstance(request, Arrive)
            if hello.protocol != VERSION:
                older = f"rank {hello.rank}" if hello.protocol < VERSION else "the first rank"
                answer.set_exception(
                    SyncError(f"The ranks' releases differ. Upgrade torchrl-vllm on {older}.")
                )
                return
            rank.arrival = request.call, answer
            self._news.set()

        self._others[hello.rank] = rank
        link.run(note)

    def _meet(self, numbers: list[int], outcome: Future[Any]) -> list[Rank]:
        """This rank, and the others of ``numbers`` once they have all made the call. Each gets its outcome."""
        self._first.machine = machine(self._owner.device)
        met: dict[int, Rank] = {}
        began = time.monotonic()
        while absent := [number for number in numbers[1:] if number not in met]:
            if time.monotonic() - began > self._options.timeout:
                raise SyncError(
                    f"Rank {', '.join(map(str, absent))} of the trainer did not call within "
                    f"{self._options.timeout:g} s. Every rank must run the same updater call; ranks other than 0 "
                    "may pass no engines."
                )
            self._news.clear()
            asked = []
            for number in absent:
                rank = self._others.get(number)
                if rank is not None and rank.alive and rank.arrival is not None:
                    (call, answer), rank.arrival = rank.arrival, None
                    asked.append((rank, rank.ask(Begin(call)), answer))
                elif rank is None or not rank.alive or time.monotonic() - began > meeting.PATIENCE_SECONDS:
                    meeting.answer_knock(number, self._options.master_address, self._listeners.on)
            for rank, waiting, answer in asked:
                if waiting.exception() is None and waiting.result():  # It may have given up long ago.
                    met[rank.number] = rank
                    forward(outcome, answer)
            if not asked:
                self._news.wait(_POLL_SECONDS)
        return [self._first, *(met[number] for number in numbers[1:])]
