"""The trainer's connection to one engine: a link to each of its workers, for as long as all of them last."""

from __future__ import annotations

import concurrent.futures
import itertools
import secrets
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any, NamedTuple

from .. import errors
from ..engines.base import Engine
from ..errors import EngineDiedError, EngineError, ResendError
from ..net.threads import background
from ..wire.label import Label
from ..wire.layout import Layout
from ..wire.link import DIED, Link, Message
from ..wire.plan import LoadPlan
from ..wire.transport import Group, Rendezvous


class Staged(NamedTuple):
    id: int
    layout: Layout
    address: str


class Team(NamedTuple):
    """A group that the trainer has formed with these workers, kept from sync to sync."""

    group: Group
    rendezvous: Rendezvous
    members: tuple[tuple[str, int], ...]


class Peer:
    """One worker, and what the trainer believes it to hold. The worker checks each belief before it acts."""

    plan: LoadPlan

    def __init__(self, session: Session, link: Link, hello: Message) -> None:
        self.session, self.link = session, link
        self.rank: int = hello["rank"]
        self.host: str = hello["host"]
        self.gpu: str | None = hello["gpu"]
        self.shares_memory: bool = hello["shares_memory"]
        self.loaded: int | None = None
        self.staged: dict[str, Staged] = {}
        self.groups: dict[str, Team] = {}
        self._expected: dict[str, Future[Any]] = {}

    def expect(self, tag: str) -> Future[Any]:
        """The worker's message with this tag. It fails if the session ends first."""
        future: Future[Any] = Future()
        self._expected[tag] = future
        if self.session.error is not None:
            self.fail(self.session.error)
        return future

    def forget(self, tag: str) -> None:
        self._expected.pop(tag, None)

    def ask(self, op: str, **arguments: Any) -> Future[Any]:
        """Have the worker's staging thread do something; the engine goes on generating."""
        tag = secrets.token_hex(8)
        future = self.expect(tag)
        self.link.send({"op": op, "tag": tag, **arguments})
        return future

    def handle(self, message: Message) -> None:
        if (future := self._expected.pop(message["tag"], None)) is None:
            return
        if "error" in message:
            future.set_exception(errors.from_message(message["error"]))
        else:
            future.set_result(message["result"])

    def fail(self, error: Exception) -> None:
        for tag in list(self._expected):
            if (future := self._expected.pop(tag, None)) is not None:
                future.set_exception(error)


class Session:
    """Ends, for good, as soon as one worker is lost. ``error`` then says why."""

    model: Message
    label: Label

    def __init__(self, engine: Engine, timeout: float) -> None:
        self.engine, self.backend, self.timeout = engine, engine._backend, timeout
        self.key = secrets.token_hex(16)
        self.size = engine.tensor_parallel_size * engine.pipeline_parallel_size * engine.data_parallel_size
        self.peers: list[Peer] = []
        self.error: Exception | None = None
        self.agreed: Any = None
        self.adapter_problem: str | None = None
        self.vllm_version = ""
        self._complete: Future[None] = Future()
        self._ended: Future[None] = Future()
        self._lock = threading.Lock()

    def serve(self, link: Link, hello: Message) -> None:
        """Run one worker's link, on the listener's thread for it."""
        peer = Peer(self, link, hello)
        with self._lock:
            if self.error is not None or any(other.rank == peer.rank for other in self.peers):
                return
            self.peers = sorted([*self.peers, peer], key=lambda p: p.rank)
            self.model, self.vllm_version = hello["model"], hello["vllm"]
            if len(self.peers) == self.size:
                self._complete.set_result(None)
        reason = link.run(peer.handle)
        kind = EngineDiedError if reason == DIED else EngineError
        self.end(kind(f"worker {peer.rank} {reason}"), unreachable=True)

    def open(self, invitation: Message) -> None:
        """Have every worker connect back."""
        deadline = time.monotonic() + self.timeout
        message = {**invitation, "op": "connect", "key": self.key}
        while True:
            # The call fails after the timeout without progress. An engine that is busy may take longer.
            [replies] = self.wait([background(self.backend.call_workers, message, self.timeout)])
            refusals = [errors.from_message(reply["error"]) for reply in replies if "error" in reply]
            if not refusals:
                break
            if not isinstance(refusals[0], ResendError) or time.monotonic() > deadline:
                raise refusals[0]
            time.sleep(0.2)
        self.wait([self._complete], self.timeout)

    def wait(self, futures: Iterable[Future[Any]], timeout: float | None = None) -> list[Any]:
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

    def call(self, op: str, **arguments: Any) -> list[Any]:
        """Have each worker's main thread do something, between two steps of the engine."""
        tag = secrets.token_hex(8)
        replies = [peer.expect(tag) for peer in self.peers]
        message = {"op": op, "key": self.key, "tag": tag, **arguments}
        self.wait([background(self.backend.call_workers, message, self.timeout)])
        return self.wait(replies, self.timeout)

    def commit(
        self, order: Message, in_flight: str, watchers: Iterable[Callable[[Future[Any]], None]] = ()
    ) -> tuple[float, list[BaseException]]:
        """Returns the seconds paused and the workers' errors, and leaves the outcome in ``label``."""
        tag = secrets.token_hex(8)
        replies = [peer.expect(tag) for peer in self.peers]
        for reply, watcher in itertools.product(replies, watchers):
            reply.add_done_callback(watcher)
        self._labels = [peer.expect(f"{tag}/label") for peer in self.peers]
        order = {**order, "op": "commit", "key": self.key, "tag": tag}
        [(self.label, stall)] = self.wait(
            [background(self.backend.commit, order, in_flight, self, self.timeout)]
        )
        self.wait(self._labels, self.timeout)
        return stall, [error for reply in replies if (error := reply.exception(self.timeout))]

    def watch_pause(self, server: Message | None) -> None:
        server = server and {**server, "replicas": self.engine.data_parallel_size}
        self.wait([self.peers[0].ask("window", server=server)])

    def labels(self) -> list[str | None]:
        return self.wait(self._labels, self.timeout)

    def distrust(self) -> None:
        """Make the next sync send and load everything."""
        for peer in self.peers:
            peer.loaded = None
            peer.staged.clear()
        self.wait([peer.ask("forget") for peer in self.peers])

    def end(self, error: Exception, unreachable: bool = False) -> None:
        with self._lock:
            if self.error is not None:
                return
            self.error = error
        self._ended.set_result(None)
        for peer in self.peers:
            peer.link.close()
            peer.fail(error)
            for team in list(peer.groups.values()):
                team.group.abort()
                team.rendezvous.close()
            peer.groups.clear()
        if unreachable:
            self.backend.interrupt()  # Requests that wait on it can now go elsewhere.
