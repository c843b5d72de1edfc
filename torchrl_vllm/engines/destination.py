"""What a sync needs of whoever takes weights: an engine, or the parameter server."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

from ..errors import EngineDiedError, EngineError
from ..net.messages import Json, Message
from ..net.rpc import SilenceError
from ..protocol.engine import CommitTurn
from ..protocol.state import ServingState
from ..protocol.workers import ServerAccess


class EngineStatus(NamedTuple):
    """An engine at one moment.

    Attributes:
        load: Its unfinished samples. A stream leaves out its own.
        stuck: Seconds that its current step has taken so far, where that is known.
        pausing: Whether it holds new requests back for a commit.
        unsettled: Whether other engines are still being given its version.
    """

    label: ServingState
    load: int = 0
    stuck: float = 0.0
    pausing: bool = False
    unsettled: bool = False


class WorkerLinks(Protocol):
    """The updater's own line to an engine's workers, for backends whose replies do not cover them all."""

    @property
    def replicas(self) -> int: ...

    def watch_pause(self, server: ServerAccess | None) -> None:
        """Have a worker resume ``server`` if the trainer dies; None once that is no longer needed."""

    def labels(self) -> list[str | None]:
        """What each worker holds after the commit."""


class Line(Protocol):
    """How to reach a destination. Picklable. A failure to reach it is an OSError or an EngineError."""

    address: str
    """The same in every copy of the handle."""

    host: str
    timeout: float

    def status(self, timeout: float) -> EngineStatus: ...

    def call_workers(self, message: Message, timeout: float) -> list[Json]:
        """Run an operation on every worker's main thread."""

    def commit(
        self, request: CommitTurn, workers: WorkerLinks, timeout: float
    ) -> tuple[ServingState, float]: ...

    def end_sync(self, timeout: float) -> None: ...

    def interrupt(self) -> None:
        """Fail this process's calls in flight. Later calls work."""


class Destination:
    """A handle, equal to every other that reaches the same process."""

    _workers = _replicas = 1
    _adapter_problem: str | None = None

    def __init__(self, backend: Line, name: str) -> None:
        self._backend, self._name = backend, name
        self._closed = False
        self._release: Callable[[], object] = lambda: None
        self._post_mortem: Callable[[], str] = lambda: ""

    def __repr__(self) -> str:
        return self._name

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Destination) and self._backend.address == other._backend.address

    def __hash__(self) -> int:
        return hash(self._backend.address)

    @contextlib.contextmanager
    def _reaching(self) -> Iterator[None]:
        if self._closed:
            raise EngineError(f"{self._name} was closed.")
        try:
            yield
        except (OSError, EngineError) as error:
            raise EngineError(f"{self._name}: {self._explain(error)}") from None

    def _explain(self, error: BaseException) -> str:
        """The error's text, with what the engine's starter knows if it may have died."""
        more = self._post_mortem() if means_death(error) and not self._closed else ""
        return f"{str(error).rstrip('.')}. {more}" if more else str(error)

    def _status(self, timeout: float) -> EngineStatus:
        with self._reaching():
            return self._backend.status(timeout)

    @property
    def version(self) -> int:
        """The weight version of the last sync that it committed; 0 before the first."""
        return self._status(self._backend.timeout).label.version

    def close(self) -> None:
        """Drop the connections, and end the process if this handle started it."""
        if not self._closed:
            self._closed = True
            self._backend.interrupt()
            self._release()


def means_death(error: BaseException) -> bool:
    """One that is only silent may come back."""
    return isinstance(error, EngineDiedError | ConnectionError) and not isinstance(error, SilenceError)
