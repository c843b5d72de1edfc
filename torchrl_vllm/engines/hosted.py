"""The backend for engines that run our own service: local, Ray and attached ones."""

from __future__ import annotations

import time
from collections.abc import Callable

from ..net import aio
from ..net.link import Link
from ..net.messages import Request, T, decode
from ..net.rpc import Client
from ..protocol.engine import (
    CommitTurn,
    EngineStatus,
    Status,
    Subscribe,
)
from ..protocol.generation import Generate, SamplePiece
from ..protocol.state import ServingState
from .backend import WorkerLinks


class HostedBackend:
    def __init__(self, address: str, timeout: float) -> None:
        self.address, self.timeout = address, timeout
        self._client = Client(address)
        self.host = self._client.address.host

    def ask(self, request: Request[T], timeout: float) -> T:
        return self._client.ask(request, timeout)

    def commit(self, request: CommitTurn, workers: WorkerLinks, timeout: float) -> tuple[ServingState, float]:
        return self.ask(request, timeout)

    def stream(self) -> HostedStream:
        return HostedStream(self._client, self.timeout)

    def interrupt(self) -> None:
        self._client.close()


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

    async def catch_up(self) -> None:
        await aio.answer_of(self._link.ask(Status()))  # The answer comes behind those notes.

    async def generate(self, request: Generate, deliver: Callable[[list[SamplePiece]], None]) -> None:
        asked = self._link.ask(request, lambda note: deliver(decode(note, list[SamplePiece])))
        deliver(await aio.answer_of(asked))
