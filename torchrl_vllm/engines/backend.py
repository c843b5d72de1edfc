"""The one interface that every kind of engine implements."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable
from typing import Protocol

from ..errors import EngineDiedError
from ..net.messages import Request, T
from ..net.rpc import SilenceError
from ..protocol.engine import CommitTurn, EngineStatus
from ..protocol.generation import Generate, SamplePiece
from ..protocol.state import ServingState
from ..protocol.workers import ServerAccess


class LastSync:
    """When this process last learned that an engine has taken a version. A stream may tell of that only later."""

    at = -math.inf

    @classmethod
    def note(cls) -> None:
        cls.at = time.monotonic()


class RequestStream(Protocol):
    """A connection for any number of requests at once. It lives on one event loop, for as long as it runs."""

    async def run(self, on_status: Callable[[EngineStatus], None]) -> None:
        """Connect, and pass on each change of status. Raises when the engine is lost, as its requests then do."""

    @property
    def silent(self) -> float:
        """Seconds since the engine last said anything."""

    @property
    def stuck(self) -> float: ...

    def refresh(self) -> asyncio.Future[None] | None:
        """Resolves once every commit that was answered before the call has been passed on.

        None where the engine has sent them already, which is soon enough for routing.
        """

    async def catch_up(self) -> None:
        """Like ``refresh``, but it always waits for the engine's word."""

    async def generate(self, request: Generate, deliver: Callable[[list[SamplePiece]], None]) -> None:
        """Deliver each sample's pieces as they come. Cancelling aborts the request."""


class WorkerLinks(Protocol):
    """The updater's own line to an engine's workers, for backends whose replies do not cover them all."""

    replicas: int

    def watch_pause(self, server: ServerAccess | None) -> None:
        """Have a worker resume ``server`` if the trainer dies; None once that is no longer needed."""

    def states(self) -> list[ServingState | None]:
        """What each worker holds after the commit."""


class Backend(Protocol):
    """How to reach an engine. Picklable. A failure to reach it is an OSError or an EngineError."""

    address: str
    """The same in every copy of the handle."""

    host: str
    timeout: float

    def ask(self, request: Request[T], timeout: float) -> T:
        """``Generate``, or a request of ``protocol/engine.py`` other than ``CommitTurn`` and ``Subscribe``."""

    def commit(
        self, request: CommitTurn, workers: WorkerLinks, timeout: float
    ) -> tuple[ServingState, float]: ...

    def stream(self) -> RequestStream: ...

    def interrupt(self) -> None:
        """Fail this process's calls in flight. Later calls work."""


def means_death(error: BaseException) -> bool:
    """One that is only silent may come back."""
    return isinstance(error, EngineDiedError | ConnectionError) and not isinstance(error, SilenceError)
