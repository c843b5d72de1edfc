"""Between a handle and its engine: to the engine's service, and through that to each worker's main thread."""

from __future__ import annotations

from typing import NamedTuple

from ..net.messages import Json, Message, Request
from . import VERSION
from .state import ServingState

InFlight = str | float
"""What a commit does with running requests; a number is the seconds to wait before it keeps the rest."""


class Describe(Request[Json]):
    """Also asked of the engine as a whole."""


class Connect(Message):
    """Open a link to the first rank. ``probe`` is shared memory to try, and ``host`` the first rank's."""

    address: str
    key: str
    trainer: str
    timeout: float
    probe: str
    host: str
    protocol: int


class TakeTurn(Message):
    """Carry out the request that waits on the link. For a commit, ``label`` is the new one and ``before`` the old."""

    key: str
    label: str = ""
    before: str = ""
    streaming: bool = False


class Restore(Message):
    """From a worker whose trainer has died, with the server paused: load the stash."""

    label: str


class WorkerState(NamedTuple):
    """``label`` is None until a sync first touches the worker, and ``asleep`` None where it is not known.

    ``unfit`` says why the engine cannot be used: it samples wrongly, or its vLLM lacks something.
    """

    label: str | None
    error: list[str] | None = None
    protocol: int = VERSION
    sampling: list[str] | None = None
    asleep: bool | None = None
    unfit: str | None = None


class Status(Request[Json]):
    """The answer has the fields of ``EngineStatus``."""


class CallWorkers(Request[list[Json]]):
    message: Message


class CommitTurn(Request[tuple[str, float]]):
    """Pause, give the workers their turn, and resume. The answer is the new label and the seconds paused.

    With ``shared``, other engines are being given the same version, until a ``EndSync``.
    """

    turn: TakeTurn
    in_flight: InFlight
    shared: bool = False


class EndSync(Request[None]):
    """The sync is over: an engine that lacks this one's version is not going to get it."""


class Sleep(Request[None]):
    level: int


class WakeUp(Request[None]):
    pass


class Subscribe(Request[None]):
    """Never answered. Its notes give the engine's status whenever that changes."""

    timeout: float


class ReadCounters(Request[Json]):
    pass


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
