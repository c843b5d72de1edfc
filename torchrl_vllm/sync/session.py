"""The trainer's connection to one engine: a link to each of its workers, for as long as all of them last."""

from __future__ import annotations

import concurrent.futures
import math
import secrets
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import torch

from ..engines.backend import LastSync
from ..engines.base import Engine
from ..errors import EngineDiedError, EngineError, ResendError, TransportError
from ..net.channel import Channel
from ..net.link import DIED, Link
from ..net.messages import Request, T
from ..net.threads import background
from ..protocol import VERSION, Slot, upgrade_advice
from ..protocol.engine import CallWorkers, CommitTurn, Connect, EndSync, InFlight, TakeTurn, WorkerState
from ..protocol.state import ServingState
from ..protocol.workers import (
    Commit,
    Committed,
    ForgetWeights,
    ModelInfo,
    ServerAccess,
    SetLayout,
    WatchPause,
    WorkerHello,
)
from ..wire.chunks import Partition
from ..wire.layout import Layout, Manifest
from ..wire.plan import LoadPlan
from .options import Options
from .peers import Peer
from .rank_links import Rank

_END_SYNC_SECONDS = 3.0


@dataclass(frozen=True)
class Agreed:
    """What one engine has accepted. Its workers keep their plans for this manifest only."""

    manifest: Manifest
    adapter: Layout | None
    dtypes: dict[str, torch.dtype]
    must_equal: frozenset[tuple[str, str]]
    """Tensors that the trainer holds apart and the engine ties."""


class WorkerLink(Peer):
    """One worker, and what the trainer believes it to hold. The worker checks each belief before it acts.

    Attributes:
        loaded: The snapshot in its model.
        staged: The snapshot in each of its own shadows.
        silent_since: When another host last failed to read from it.
        paused: Set before a broadcast. Resolves to the future that lets the worker go on.
    """

    plan: LoadPlan

    def __init__(self, session: Session, link: Link, hello: WorkerHello) -> None:
        super().__init__(hello.machine, link.ask)
        self.session, self.link = session, link
        self.rank, self.shares_memory = hello.rank, hello.shares_memory
        self.loaded: int | None = None
        self.staged: dict[Slot, int] = {}
        self.silent_since = -math.inf
        self.paused: Future[Future[None]] = Future()
        self._layouts: dict[Slot, tuple[Partition, bool]] = {}

    def reads_memory_of(self, rank: Rank) -> bool:
        near = self.shares_memory if rank.link is None else self.machine.host == rank.machine.host
        return near and self.session.may_map

    def set_layout(self, slot: Slot, partition: Partition, fetches: bool) -> None:
        """Tell it what it needs to know of a partition, unless it does."""
        known, whole = self._layouts.get(slot, (None, False))
        if known is not partition or (fetches and not whole):
            self._layouts[slot] = partition, fetches
            self.staged.pop(slot, None)
            ranges = partition.ranges if fetches else None
            self.ask(SetLayout(slot, partition.layout.text, ranges, partition.chunk_bytes))

    def handle(self, request: Request[Any], answer: Future[Any]) -> None:
        if self.paused.done():
            answer.set_exception(TransportError("the broadcast was given up"))
        else:
            self.paused.set_result(answer)


class Session:
    """Ends, for good, as soon as one worker is lost. ``error`` then says why.

    Attributes:
        address: Where its workers reach the first rank.
    """

    model: ModelInfo
    state: ServingState
    address: str

    def __init__(self, engine: Engine, options: Options) -> None:
        self.engine, self.backend, self.timeout = engine, engine.backend, options.timeout
        self.may_map = options.routing.near is not None
        self.key = secrets.token_hex(16)
        self.size = engine.tensor_parallel_size * engine.pipeline_parallel_size * engine.data_parallel_size
        self.replicas = engine.data_parallel_size
        self.workers: list[WorkerLink] = []
        self.error: Exception | None = None
        self.agreed: Agreed | None = None
        self.adapter_problem: str | None = None
        self.vllm_version = ""
        self._complete: Future[None] = Future()
        self._ended: Future[Any] = Future()
        self._lock = threading.Lock()

    def serve(self, channel: Channel, hello: WorkerHello) -> None:
        """Run one worker's link, on the listener's thread for it."""

        def lost_as(reason: str) -> Exception:
            return (EngineDiedError if reason == DIED else EngineError)(f"worker {hello.rank} {reason}")

        worker = WorkerLink(self, Link(channel, self.timeout, lost_as), hello)
        with self._lock:
            if self.error is not None or any(other.rank == worker.rank for other in self.workers):
                return
            self.workers = sorted([*self.workers, worker], key=lambda other: other.rank)
            self.model, self.vllm_version = hello.model, hello.vllm
            if len(self.workers) == self.size:
                self._complete.set_result(None)
        worker.link.lost.add_done_callback(lambda lost: self.end(lost.result(), unreachable=True))
        worker.link.run(worker.handle)

    def open(self, invitation: Connect) -> None:
        """Have every worker connect back."""
        self.address, deadline = invitation.address, time.monotonic() + self.timeout
        while True:
            # The call fails after the timeout without progress. An engine that is busy may take longer.
            states = self._call_workers(invitation)
            if other := next((state for state in states if state.protocol != VERSION), None):
                raise EngineError(upgrade_advice(VERSION, other.protocol))
            refusals = [state.error for state in states if state.error]
            if not refusals:
                break
            if not isinstance(refusals[0], ResendError) or time.monotonic() > deadline:
                raise refusals[0]
            time.sleep(0.2)
        self.wait([self._complete], self.timeout)

    def _call_workers(self, call: Connect | TakeTurn) -> list[WorkerState]:
        return self.wait([background(self.backend.ask, CallWorkers(call), self.timeout)])[0]

    def wait(self, futures: Iterable[Future[T]], timeout: float | None = None) -> list[T]:
        """Their results, or the first error among them or of the session. The links bound the wait."""
        futures = list(futures)
        for future in futures:
            if not concurrent.futures.wait([future, self._ended], timeout, "FIRST_COMPLETED").done:
                self.end(EngineError(f"did not answer within {timeout:g} s"), unreachable=True)
            if not future.done():
                assert self.error is not None
                raise self.error
            future.result()
        return [future.result() for future in futures]

    def ask(self, request: Request[T]) -> list[T]:
        """Have each worker's staging thread do something; the engine goes on generating."""
        return self.wait([worker.ask(request) for worker in self.workers])

    def take_turn(self, request: Request[T]) -> list[T]:
        """Have each worker's main thread do something, between two steps of the engine."""
        replies = [worker.ask(request) for worker in self.workers]
        self._call_workers(TakeTurn(self.key))
        return self.wait(replies, self.timeout)

    def commit(
        self,
        orders: list[Commit],
        in_flight: InFlight,
        shared: bool = False,
        on_failure: Callable[[], None] = lambda: None,
    ) -> tuple[float, list[Committed]]:
        """One order for each worker. Returns the seconds paused and their answers, and sets ``state``."""

        def watch(done: Future[Committed]) -> None:
            if done.exception() or done.result().error:
                on_failure()

        self._commits = [worker.ask(order) for worker, order in zip(self.workers, orders, strict=True)]
        for commit in self._commits:
            commit.add_done_callback(watch)
        turn = CommitTurn(self.key, orders[0].state, in_flight, orders[0].stream is not None, shared)
        [(self.state, stall)] = self.wait([background(self.backend.commit, turn, self, self.timeout)])
        LastSync.note()
        return stall, self.wait(self._commits, self.timeout)

    def end_sync(self) -> None:
        self.backend.ask(EndSync(), min(self.timeout, _END_SYNC_SECONDS))

    def watch_pause(self, server: ServerAccess | None) -> None:
        self.wait([self.workers[0].ask(WatchPause(server))])

    def states(self) -> list[ServingState | None]:
        return [commit.state for commit in self.wait(self._commits, self.timeout)]

    def holds(self, snapshot: int | None) -> bool:
        return snapshot is not None and all(worker.loaded == snapshot for worker in self.workers)

    def force_full_reload(self) -> None:
        for worker in self.workers:
            worker.loaded = None
            worker.staged.clear()
        self.ask(ForgetWeights())

    def end(self, error: Exception, unreachable: bool = False) -> None:
        with self._lock:
            if self.error is not None:
                return
            self.error = error
        self._ended.set_result(None)
        for worker in self.workers:
            worker.link.close(error)
        if unreachable:
            self.backend.interrupt()  # Requests that wait on it can now go elsewhere.
