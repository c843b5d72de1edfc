"""The backend for engines that run our own service: local, Ray and attached ones."""

from __future__ import annotations

import time
from collections.abc import Callable

from ..net import aio
from ..net.link import Link
from ..net.messages import Json, decode
from ..net.rpc import Client
from ..protocol.engine import (
    CallWorkers,
    CommitTurn,
    Describe,
    EndSync,
    EngineCounters,
    EngineInfo,
    EngineStatus,
    ReadCounters,
    Sleep,
    Status,
    Subscribe,
    WakeUp,
    WorkerCall,
    WorkerState,
)
from ..protocol.generation import Generate
from ..protocol.state import ServingState
from .backend import WorkerLinks


class HostedBackend:
    def __init__(self, address: str, timeout: float) -> None:
        self.address, self.timeout = address, timeout
        self._client = Client(address)
        self.host = self._client.address.host

    def status(self, timeout: float) -> EngineStatus:
        return self._client.ask(Status(), timeout)

    def call_workers(self, message: WorkerCall, timeout: float) -> list[WorkerState]:
        return self._client.ask(CallWorkers(message), timeout)

    def commit(self, request: CommitTurn, workers: WorkerLinks, timeout: float) -> tuple[ServingState, float]:
        return self._client.ask(request, timeout)

    def end_sync(self, timeout: float) -> None:
        self._client.ask(EndSync(), timeout)

    def interrupt(self) -> None:
        self._client.close()

    def describe(self) -> EngineInfo:
        return self._client.ask(Describe(), self.timeout)

    def generate(self, request: Generate) -> list[Json]:
        return self._client.ask(request, self.timeout)

    def stream(self) -> HostedStream:
        return HostedStream(self._client, self.timeout)

    def counters(self) -> EngineCounters:
        return self._client.ask(ReadCounters(), self.timeout)

    def sleep(self, level: int) -> None:
        self._client.ask(Sleep(level), self.timeout)

    def wake_up(self) -> None:
        self._client.ask(WakeUp(), self.timeout)


class HostedStream:
    """All requests share one link, on which the engine also tells of each change in its status."""

    _link: Link

    def __init__(self, client: Client, timeout: float) -> None:
        self._address, self._timeout = client.address, timeout

    async def run(self, on_status: Callable[[EngineStatus], None]) -> None:
        async with aio.linked(self._address, self._timeout) as self._link:
            await aio.answer_of(
                self._link.ask(Subscribe(self._timeout), lambda note: on_status(decode(note, EngineStatus)))
            )

    @property
    def silent(self) -> float:
        return time.monotonic() - self._link.heard

    @property
    def stuck(self) -> float:
        return self._link.other_stalled

    def refresh(self) -> None:
        """An engine tells its subscribers before it answers a commit."""

    async def generate(self, request: Generate, deliver: Callable[[list[Json]], None]) -> None:
        deliver(await aio.answer_of(self._link.ask(request, deliver)))
