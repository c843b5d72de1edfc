"""Drives a ``vllm.LLM`` on one thread, and serves it to handles: generation, and commits between steps."""

from __future__ import annotations

import collections
import concurrent.futures
import contextlib
import functools
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic

import torch

from ..errors import EngineDiedError, EngineError
from ..net import process, rpc
from ..net.link import PendingAnswer
from ..net.messages import Json, T
from ..net.rpc import Caller, LinkedCaller
from ..net.threads import run_into, spawn
from ..patching import replaced
from ..protocol.engine import (
    CallWorkers,
    CommitTurn,
    Connect,
    Describe,
    EndSync,
    EngineInfo,
    EngineStatus,
    ReadCounters,
    Sleep,
    Status,
    Subscribe,
    WakeUp,
    WorkerState,
)
from ..protocol.generation import Generate, SamplePiece
from ..protocol.state import ServingState
from . import compat
from .commit import in_flight_for
from .generation import Generation, QueuedRequest, adapter_request
from .llm_controls import LLMControls
from .subscribers import Subscribers

if TYPE_CHECKING:
    from vllm import LLM

logger = logging.getLogger("torchrl_vllm")

_OWNER_SECONDS = 1.0  # Enough for the engine's thread to take the lock.
_DRAIN_SECONDS = {"wait": math.inf, "abort": 0.0, "keep": 0.0}


@dataclass(eq=False)
class _EngineTask(Generic[T]):
    """Work for the engine's thread. It lets requests finish until ``drain_until``, and none begin meanwhile."""

    function: Callable[[], T]
    drain_until: float
    future: Future[T] = field(default_factory=Future)


class EngineService:
    """Only its own thread touches the engine, unless it is idle and the LLM's owner calls ``generate``."""

    def __init__(self, llm: LLM, host: str, own_thread: bool = True) -> None:
        """Without ``own_thread``, the caller's thread must :meth:`run` it."""
        self._engine, self._is_users_llm = llm.llm_engine, own_thread
        self._failure: str | None = None
        self._generation = Generation(self._engine)
        self._subscribers = Subscribers(self._status, self._generation.loads)
        self._controls = LLMControls(self._engine, self._generation)
        self._tasks: collections.deque[_EngineTask[Any]] = collections.deque()
        self._wake = threading.Event()
        self._engine_lock = threading.RLock()
        self._ticks = 0
        self._turn_began = 0.0
        self._in_task = False
        self._owner: int | None = None  # The thread inside the LLM's own generate.
        try:
            unfit = self._controls.call_workers(Describe())[0].unfit
        except (NotImplementedError, RuntimeError) as error:
            raise EngineError(
                f"vLLM has not loaded our plug-in ({error}). Install torchrl-vllm where it runs, and name "
                "torchrl_vllm in VLLM_PLUGINS if you set that."
            ) from None
        if unfit:
            raise EngineError(unfit)
        self._gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        self._thread = spawn(self.run, threading.Event(), name="engine") if own_thread else None
        handlers: rpc.Handlers = {
            Describe: lambda *_: self._describe(),
            Status: lambda *_: self._status(),
            Subscribe: self._subscribe,
            ReadCounters: lambda *_: self._generation.counters(self._status().state.version),
            Generate: self._generate,
            CallWorkers: self._relay,
            CommitTurn: self._commit_turn,
            EndSync: lambda *_: self._end_sync(),
            Sleep: lambda request, caller: self.sleep(request.level, caller),
            WakeUp: lambda _, caller: self.wake_up(None, caller),
        }
        self._listener = rpc.serve(handlers, host)
        self.address = str(self._listener.address)

    def close(self) -> None:
        self._failure = self._failure or "it was closed"
        self._wake.set()
        if self._thread is not None:
            self._thread.join(5)
        self._listener.close()

    def _describe(self) -> EngineInfo:
        model, parallel = self._engine.vllm_config.model_config, self._engine.vllm_config.parallel_config
        return EngineInfo(
            model=model.model,
            tokenizer=model.tokenizer,
            tensor_parallel_size=parallel.tensor_parallel_size,
            pipeline_parallel_size=parallel.pipeline_parallel_size,
            seed=model.seed,
            seed_is_default=self._is_users_llm and model.seed == 0,
            dtype=str(model.dtype),
            quantization=model.quantization,
            logprobs_mode=model.logprobs_mode,
            returns_experts=compat.returns_experts(self._engine),
            max_model_len=model.max_model_len,
            generated_tokens=self._generation.counters(0).generated_tokens,
            sampling=compat.sampling_fields(),
        )

    def _stuck(self) -> float:
        began = self._turn_began
        return time.monotonic() - began if began else 0.0

    def _status(self) -> EngineStatus:
        if self._failure:
            raise EngineDiedError(self._failure)
        pausing = bool(self._tasks) or self._in_task
        return EngineStatus(
            self._controls.state,
            self._generation.loads().total(),
            self._stuck(),
            pausing,
            self._controls.unsettled,
        )

    def _subscribe(self, request: Subscribe, caller: LinkedCaller) -> PendingAnswer:
        answer = caller.answer
        # The workers' links watch over a task, however long it takes.
        answer.link.stalled = lambda: 0.0 if self._in_task else self._stuck()
        answer.link.send_in_background(request.timeout)
        self._subscribers.add(answer)
        return answer

    def _generate(self, request: Generate, caller: LinkedCaller) -> PendingAnswer | list[SamplePiece]:
        """A subscriber is answered later. Another client's thread waits here."""
        shares_link = caller.answer.number is not None
        queued = QueuedRequest(request, caller.answer if shares_link else Future())
        queued.future.add_done_callback(
            lambda done: self._generation.withdrawn.append(queued) if done.cancelled() else None
        )
        self._generation.waiting.append(queued)
        self._wake.set()
        return caller.answer if shares_link else self._await(queued.future, caller, patient=False)

    def _relay(self, request: CallWorkers, caller: Caller) -> list[WorkerState]:
        # Until it has connected, a worker has no link that would tell the trainer of a freeze.
        patient = not isinstance(request.message, Connect)
        return self._run(lambda: self._controls.call_workers(request.message), caller, patient=patient)

    def _commit_turn(self, request: CommitTurn, caller: Caller) -> tuple[ServingState, float]:
        in_flight = in_flight_for(request, self._controls.state)
        drain = _DRAIN_SECONDS[in_flight] if isinstance(in_flight, str) else in_flight
        paused = time.monotonic()  # While requests drain, no new one is taken up.

        def work() -> None:
            nonlocal paused
            if not drain:
                paused = time.monotonic()
            self._controls.commit(request)

        try:
            self._run(work, caller, drain)
        finally:
            self._subscribers.tell(wait=True)
        return self._controls.state, time.monotonic() - paused

    def _end_sync(self) -> None:
        self._controls.unsettled = False
        self._subscribers.tell(wait=True)

    def sleep(self, level: int, caller: Caller) -> None:
        self._run(lambda: self._controls.sleep(level), caller, drain=math.inf)

    def wake_up(self, tags: list[str] | None, caller: Caller) -> None:
        self._run(lambda: self._controls.wake_up(tags), caller)

    def guard(self, generate: Callable[..., T]) -> Callable[..., T]:
        """Wrap the LLM's own ``generate``, so that its owner's calls never overlap a commit."""

        @functools.wraps(generate)
        def guarded(*args: object, **kwargs: object) -> T:
            # What waits goes first, or a busy owner would starve it.
            if self._owner != threading.get_ident():
                waiting: list[_EngineTask[Any] | QueuedRequest] = [*self._tasks, *self._generation.waiting]
                concurrent.futures.wait([work.future for work in waiting], _OWNER_SECONDS)
            with self._engine_lock, self._counting_steps():
                self._controls.state.check_serving()
                if self._controls.state.adapter and kwargs.get("lora_request") is None:
                    kwargs["lora_request"] = adapter_request(self._controls.state)
                return generate(*args, **kwargs)

        return guarded

    @contextlib.contextmanager
    def _counting_steps(self) -> Iterator[None]:
        """The steps that the owner takes are signs of life too, for those who wait their turn."""

        def counted(method: Callable[..., T], *args: object, **kwargs: object) -> T:
            self._ticks += 1
            return method(*args, **kwargs)

        outer, self._owner = self._owner, threading.get_ident()
        try:
            with contextlib.ExitStack() as stack:
                for name in ("add_request", "step"):
                    method = functools.partial(counted, getattr(self._engine, name))
                    stack.enter_context(replaced(self._engine, name, method))
                yield
        finally:
            self._owner = outer

    def _run(self, function: Callable[[], T], caller: Caller, drain: float = 0.0, patient: bool = True) -> T:
        task = _EngineTask(function, time.monotonic() + drain)
        self._tasks.append(task)
        return self._await(task.future, caller, patient)

    def _await(self, future: Future[T], caller: Caller, patient: bool) -> T:
        """Pulse while the engine steps. The workers' links watch over a task, so its caller is ``patient``."""
        self._wake.set()
        seen = self._ticks
        try:
            while not concurrent.futures.wait([future], 0.25).done:
                if self._failure:
                    raise EngineDiedError(self._failure)
                if self._ticks != seen or (patient and self._in_task):
                    seen = self._ticks
                    caller.pulse()
        except OSError:  # The caller has left.
            future.cancel()
            raise
        return future.result()

    def run(self, stop: threading.Event) -> None:
        """Step the engine until it dies or is closed, or until ``stop`` is set."""
        try:
            if self._gpu is not None:
                torch.cuda.set_device(self._gpu)  # Each thread has its own.
            while not (self._failure or stop.is_set()):
                self._wake.wait(0.1)
                self._wake.clear()
                with self._engine_lock:
                    while self._has_work() and not (self._failure or stop.is_set()):
                        self._turn_began = time.monotonic()
                        self._turn()
                        self._turn_began = 0.0
                        self._ticks += 1
                        self._subscribers.tell_if_due()
                self._subscribers.tell_if_due()
        except Exception as error:
            logger.exception("The engine has died.")
            self._failure = f"it has died ({type(error).__name__}: {error})"
        self._subscribers.fail(EngineDiedError(self._failure or "it was closed"))

    def _has_work(self) -> bool:
        generation = self._generation
        return bool(self._tasks or generation.waiting or generation.running or generation.withdrawn)

    def _turn(self) -> None:
        generation = self._generation
        generation.drop_withdrawn()
        while self._tasks and not (generation.running and self._tasks[0].drain_until > time.monotonic()):
            task = self._tasks.popleft()
            if task.future.set_running_or_notify_cancel():
                self._in_task = True
                self._subscribers.tell()
                run_into(task.future, task.function)
                self._in_task = False
                self._subscribers.tell()
            # Between two tasks too, or back-to-back syncs would starve requests.
            generation.admit(self._controls.state)
        if not self._tasks:
            generation.admit(self._controls.state)
        if generation.running:
            generation.step()


@contextlib.contextmanager
def run_engine(host: str, options: Json) -> Iterator[str]:
    """The body of a local engine's process."""
    from vllm import LLM

    llm = LLM(**options)
    service = EngineService(llm, host, own_thread=False)
    # The thread that warmed the engine up has its device, streams, library handles and compiled code.
    process.run_once_ready(service.run)
    try:
        yield service.address
    finally:
        service.close()
        llm.llm_engine.engine_core.shutdown()
