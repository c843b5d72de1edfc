"""Between a handle and its engine: to the engine's service, and through that to each worker's main thread."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from ..net.messages import Message, Request
from . import VERSION
from .state import ServingState

InFlight = Literal["wait", "abort", "keep"] | float
"""What a commit does with running requests; a number is the seconds to wait before it keeps the rest."""


PRECISIONS = ("float32", "float16", "bfloat16", "8-bit", "4-bit")
"""In which an engine may compute, the finest first."""


class EngineInfo(Struct):
    """What never changes about an engine.

    Attributes:
        seed_is_default: Whether nobody chose its seed, so that other engines may have the same.
        generated_tokens: Up to when it was asked.
        sampling: The fields of its ``SamplingParams``.
        adapter_problem: Why it cannot be given an adapter, although its workers could apply one.
    """

    model: str = ""
    tokenizer: str = ""
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    data_parallel_size: int = 1
    seed: int | None = None
    seed_is_default: bool = False
    dtype: str = ""
    quantization: str | None = None
    logprobs_mode: str = ""
    returns_experts: bool = False
    max_model_len: int = 0
    generated_tokens: int = 0
    sampling: list[str] | None = None
    adapter_problem: str | None = None

    @property
    def precision(self) -> str:
        """A method of quantization whose name does not say may have four bits."""
        if self.quantization:
            return "8-bit" if "8" in self.quantization else "4-bit"
        return self.dtype.removeprefix("torch.")


def coarsest(precisions: Iterable[str]) -> str:
    """Empty if none is known."""
    return max((each for each in precisions if each in PRECISIONS), key=PRECISIONS.index, default="")


class Describe(Request[EngineInfo]):
    """Also asked of each worker, which answers with its ``WorkerState``."""


class EngineAddress(Struct):
    """A handle, in a form that crosses the network without pickle."""

    address: str
    timeout: float
    name: str
    info: EngineInfo
    api_key: str | None = None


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
    """Carry out the request that waits on the link. For a commit, ``before`` is the engine's state so far."""

    key: str
    before: ServingState = ServingState()


class Restore(Message):
    """From a worker whose trainer has died, with the server paused: load the stash, as ``state``."""

    state: ServingState


WorkerCall = Describe | Connect | TakeTurn | Restore
"""What a worker's main thread can be given. It answers each with its ``WorkerState``."""


class WorkerState(Struct):
    """``state`` is None until a sync first touches the worker, and ``asleep`` None where it is not known.

    ``unfit`` says why the engine cannot be used: it samples wrongly, or its vLLM lacks something.
    """

    state: ServingState | None = None
    error: Exception | None = None
    protocol: int = VERSION
    sampling: list[str] | None = None
    asleep: bool | None = None
    unfit: str | None = None


class EngineStatus(Struct):
    """An engine at one moment.

    Attributes:
        load: Its unfinished samples. A stream leaves out its own.
        stuck: Seconds that its current step has taken so far, where that is known.
        pausing: Whether it holds new requests back for a commit.
        unsettled: Whether other engines are still being given its version.
    """

    state: ServingState
    load: int = 0
    stuck: float = 0.0
    pausing: bool = False
    unsettled: bool = False


class Status(Request[EngineStatus]):
    pass


class CallWorkers(Request[list[WorkerState]]):
    message: WorkerCall


class CommitTurn(Request[tuple[ServingState, float]]):
    """Pause, give the workers their turn, and resume. The answer is the new state and the seconds paused.

    With ``shared``, other engines are being given the same version, until an ``EndSync``.
    """

    key: str
    state: ServingState
    in_flight: InFlight
    streaming: bool = False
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


class EngineCounters(Struct):
    """The tokens are totals since its start. ``cache_usage`` is the share of the KV cache that requests hold."""

    running: int
    waiting: int
    generated_tokens: int
    prompt_tokens: int
    cached_tokens: int
    cache_usage: float | None
    version: int


class ReadCounters(Request[EngineCounters]):
    pass
