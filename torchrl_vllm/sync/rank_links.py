"""The trainer's ranks, as the first sees them: a link to each, which lasts from call to call."""

from __future__ import annotations

import concurrent.futures
import functools
import threading
import time
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any

from ..errors import NoRoomError, SyncError, WeightsError
from ..net.channel import Channel
from ..net.link import Link
from ..net.messages import Request, T
from ..net.threads import background, forward
from ..protocol import VERSION, Slot
from ..protocol.ranks import Arrive, Begin, RankHello
from ..trainer import meeting
from ..trainer.owner import Owner
from ..wire.chunk_server import machine
from ..wire.layout import Layout
from .listeners import Listeners
from .options import Options
from .peer import Peer

_POLL_SECONDS = 0.01


class Rank(Peer):
    """``link`` is None for the first rank itself.

    Attributes:
        layouts: The last that it was told of.
        arrival: The call that it waits in, and the future for that call's outcome.
    """

    def __init__(self, number: int, reach: Owner | tuple[Link, RankHello]) -> None:
        self.number = number
        self.layouts: dict[Slot, Layout] = {}
        self.arrival: tuple[int, Future[Any]] | None = None
        self.link: Link | None = None
        if isinstance(reach, Owner):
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


def ask_all(ranks: Iterable[Rank], request: Request[T]) -> list[T]:
    return answers([(rank, rank.ask(request)) for rank in ranks])


class RankLinks:
    def __init__(self, owner: Owner, listeners: Listeners, options: Options) -> None:
        self.owner = owner
        self._listeners, self._options = listeners, options
        self._first = Rank(0, owner)
        self._others: dict[int, Rank] = {}
        self._news = threading.Event()
        listeners.handlers[RankHello] = self._serve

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

    def meet(self, numbers: list[int], outcome: Future[Any]) -> list[Rank]:
        """This rank, and the others of ``numbers`` once they have all made the call. Each gets its outcome."""
        self._first.machine = machine(self.owner.device)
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
