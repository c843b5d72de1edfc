"""Drives a ``vllm.LLM`` on one thread, and serves it to handles: generation, and commits between steps."""

from __future__ import annotations

import collections
import concurrent.futures
import contextlib
import functools
import itertools
import json
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any
from unittest import mock

import torch

from ..errors import EngineDiedError, EngineError
from ..net import process, rpc
from ..net.threads import settle, spawn
from ..wire.label import ADAPTER_PATH, ASLEEP, BROKEN, STALE, WORKER_METHOD, Label, agreed
from ..wire.protocol import Describe, Json, Turn, decode, encode
from . import compat

logger = logging.getLogger("torchrl_vllm")

_OWNER_SECONDS = 1.0  # Enough for the engine's thread to take the lock.
_ADAPTER_IDS = 1 << 20  # Ours start here, clear of those that a user gives to adapters on disk.


@dataclass(eq=False)
class _Batch:
    """The prompts of one call, from when they are queued until the last is answered."""

    prompts: list[Any]
    sampling: dict[str, Any]
    future: Future[list[Any]] = field(default_factory=Future)
    outputs: dict[str, Any] = field(default_factory=dict)
    version: int = 0


@dataclass(eq=False)
class _Task:
    """Work for the engine's thread. While a ``drain`` task waits its turn, no request is admitted."""

    function: Callable[[], Any]
    drain: bool
    future: Future[Any] = field(default_factory=Future)


class EngineService:
    """Only its own thread touches the engine, unless it is idle and the LLM's owner calls ``generate``."""

    def __init__(self, llm: Any, host: str, own_thread: bool = True) -> None:
        """Without ``own_thread``, the caller's thread must :meth:`run` it."""
        self._engine = llm.llm_engine
        self._label = Label.parse(self._engine.get_weight_version())
        self._failure: str | None = None
        self._waiting: collections.deque[_Batch] = collections.deque()
        self._running: dict[str, _Batch] = {}
        self._tasks: collections.deque[_Task] = collections.deque()
        self._wake = threading.Event()
        self._engine_lock = threading.RLock()
        self._ids = itertools.count()
        self._ticks = 0
        self._turn_began = 0.0
        self._in_task = False
        self._owner: int | None = None  # The thread inside the LLM's own generate.
        try:
            self._call_workers(encode(Describe()))
        except (NotImplementedError, RuntimeError) as error:
            raise EngineError(
                f"vLLM has not loaded our plug-in ({error}). Install torchrl-vllm where it runs, and name "
                "torchrl_vllm in VLLM_PLUGINS if you set that."
            ) from None
        self._asleep: set[str] = set()  # vLLM's tags.
        self._gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        self._thread = spawn(self.run, threading.Event(), name="engine") if own_thread else None
        methods = ("describe", "status", "generate", "call_workers", "commit", "sleep", "wake_up")
        self._listener = rpc.serve({name: getattr(self, name) for name in methods}, host)
        self.address = str(self._listener.address)

    def close(self) -> None:
        self._failure = self._failure or "it was closed"
        self._wake.set()
        if self._thread is not None:
            self._thread.join(5)
        self._listener.close()

    def describe(self) -> Json:
        config = self._engine.vllm_config
        parallel = config.parallel_config
        return {
            "model": config.model_config.model,
            "tokenizer": config.model_config.tokenizer,
            "sizes": [parallel.tensor_parallel_size, parallel.pipeline_parallel_size, 1],
            "pid": os.getpid(),
            "seed": config.model_config.seed,
            "logprobs_mode": config.model_config.logprobs_mode,
            "sampling": compat.sampling_fields(),
        }

    def status(self) -> Json:
        if self._failure:
            raise EngineDiedError(self._failure)
        load = len(self._running) + sum(len(batch.prompts) for batch in list(self._waiting))
        began = self._turn_began
        return {"label": str(self._label), "load": load, "stuck": time.monotonic() - began if began else 0}

    def generate(self, prompts: list[Any], sampling: dict[str, Any]) -> list[Json]:
        batch = _Batch(prompts, sampling)
        self._waiting.append(batch)
        try:
            outputs = self._await(batch.future, patient=False)
        except OSError:  # The caller has left.
            self._tasks.append(_Task(lambda: self._abort([batch]), drain=False))
            raise
        return [_completion(output, sample, batch) for output in outputs for sample in output.outputs]

    def call_workers(self, message: Json) -> list[Json]:
        # Until it has connected, a worker has no link that would tell the trainer of a freeze.
        return self._run(lambda: self._call_workers(message), drain=False, patient=message["op"] != "connect")

    def commit(self, order: Json, in_flight: str) -> Json:
        """Pause, have the workers load, drop the caches, take the new label and resume."""
        turn = decode(order)
        if Label.parse(turn.label).adapter != self._label.adapter and in_flight == "keep":
            in_flight = "wait"  # A running request cannot gain or lose an adapter.
        asked = time.monotonic()
        began = self._run(lambda: self._commit(turn, in_flight), drain=in_flight == "wait")
        return {
            "label": str(self._label),
            "stall": time.monotonic() - (asked if in_flight == "wait" else began),
        }

    def sleep(self, level: int) -> None:
        def sleep() -> None:
            self._label = self._label._replace(state=ASLEEP)
            self._engine.sleep(level)
            self._asleep = {"weights", "kv_cache"} if level else {"scheduling"}

        self._run(sleep, drain=True)

    def wake_up(self, tags: list[str] | None = None) -> None:
        def wake_up() -> None:
            self._wake_parts(self._asleep if tags is None else set(tags))
            if self._label.state == ASLEEP:
                self._label = self._label._replace(state=STALE)

        self._run(wake_up, drain=False)

    def _wake_parts(self, tags: set[str]) -> None:
        if tags := tags & self._asleep:
            self._engine.wake_up(sorted(tags))
            self._asleep -= tags

    def guard(self, generate: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap the LLM's own ``generate``, so that its owner's calls never overlap a commit."""

        @functools.wraps(generate)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            if (
                self._owner != threading.get_ident()
            ):  # What waits goes first, or a busy owner would starve it.
                waiting: list[_Task | _Batch] = [*self._tasks, *self._waiting]
                concurrent.futures.wait([work.future for work in waiting], _OWNER_SECONDS)
            with self._engine_lock, self._counting_steps():
                self._check_serving()
                if self._label.adapter and kwargs.get("lora_request") is None:
                    kwargs["lora_request"] = self._adapter_request()
                return generate(*args, **kwargs)

        return guarded

    @contextlib.contextmanager
    def _counting_steps(self) -> Iterator[None]:
        """The steps that the owner takes are signs of life too, for those who wait their turn."""

        def counted(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            self._ticks += 1
            return method(*args, **kwargs)

        outer, self._owner = self._owner, threading.get_ident()
        try:
            with contextlib.ExitStack() as stack:
                for name in ("add_request", "step"):
                    method = functools.partial(counted, getattr(self._engine, name))
                    stack.enter_context(mock.patch.object(self._engine, name, method))
                yield
        finally:
            self._owner = outer

    def _run(self, function: Callable[[], Any], drain: bool, patient: bool = True) -> Any:
        task = _Task(function, drain)
        self._tasks.append(task)
        try:
            return self._await(task.future, patient)
        except OSError:
            task.future.cancel()
            raise

    def _await(self, future: Future[Any], patient: bool) -> Any:
        """Pulse while the engine steps. The workers' links watch over a task, so its caller is ``patient``."""
        self._wake.set()
        seen = self._ticks
        while not concurrent.futures.wait([future], 0.25).done:
            if self._failure:
                raise EngineDiedError(self._failure)
            if self._ticks != seen or (patient and self._in_task):
                seen = self._ticks
                rpc.pulse()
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
                    while (self._tasks or self._waiting or self._running) and not (
                        self._failure or stop.is_set()
                    ):
                        self._turn_began = time.monotonic()
                        self._turn()
                        self._turn_began = 0.0
                        self._ticks += 1
        except Exception as error:
            logger.exception("The engine has died.")
            self._failure = f"it has died ({type(error).__name__}: {error})"

    def _turn(self) -> None:
        while self._tasks and not (self._tasks[0].drain and self._running):
            task = self._tasks.popleft()
            if task.future.set_running_or_notify_cancel():
                self._in_task = True
                settle(task.future, task.function)
                self._in_task = False
            self._admit_waiting()  # Between two tasks too, or back-to-back syncs would starve requests.
        if not self._tasks:
            self._admit_waiting()
        if self._running:
            for output in self._engine.step():
                if output.finished:
                    self._finish(output.request_id, output)

    def _admit_waiting(self) -> None:
        while self._waiting:
            self._admit(self._waiting.popleft())

    def _check_serving(self) -> None:
        if self._label.state:
            raise EngineError(f"it is out of service ({self._label.state}) until a sync gives it weights")

    def _adapter_request(self) -> Any:
        from vllm.lora.request import LoRARequest

        return LoRARequest(self._label.adapter_name, _ADAPTER_IDS + self._label.version, ADAPTER_PATH)

    def _admit(self, batch: _Batch) -> None:
        try:
            self._check_serving()
            parameters = compat.sampling_parameters(batch.sampling)
            adapter = self._adapter_request() if self._label.adapter else None
            batch.version = self._label.version
            prompts = [{"prompt" if isinstance(p, str) else "prompt_token_ids": p} for p in batch.prompts]
            for prompt in self._engine.renderer.render_cmpl(prompts):
                request = f"torchrl-vllm-{next(self._ids)}"
                self._engine.add_request(request, prompt, parameters, lora_request=adapter)
                self._running[request], batch.outputs[request] = batch, None
        except Exception as error:
            self._engine.abort_request(list(batch.outputs))
            for request in batch.outputs:
                del self._running[request]
            known = isinstance(error, EngineError | TypeError)
            batch.future.set_exception(error if known else ValueError(str(error)))

    def _finish(self, request: str, output: Any) -> None:
        batch = self._running.pop(request, None)
        if batch is not None:
            batch.outputs[request] = output
            if all(batch.outputs.values()):
                batch.future.set_result(list(batch.outputs.values()))

    def _abort(self, batches: list[_Batch]) -> None:
        for batch in batches:
            if batch in self._waiting:
                self._waiting.remove(batch)
            requests = [request for request in batch.outputs if request in self._running]
            self._engine.abort_request(requests)
            for request in requests:
                self._finish(request, _Aborted(batch.sampling.get("n", 1)))

    def _call_workers(self, message: Json) -> list[Json]:
        return self._engine.collective_rpc(WORKER_METHOD, args=(json.dumps(message),))

    def _commit(self, turn: Turn, in_flight: str) -> float:
        began = time.monotonic()
        before = self._label
        if in_flight == "abort":
            self._abort(list(set(self._running.values())))
        if before.state == ASLEEP:
            before = before._replace(state=STALE)
        try:
            with self._paused():
                # The cache stays asleep, or is emptied first, so that the load has its memory to work in.
                self._wake_parts({"weights"})
                if not self._engine.reset_prefix_cache(reset_running_requests=True, reset_connector=True):
                    raise EngineError("it could not drop its prefix cache")
                self._engine.reset_encoder_cache()
                replies = self._call_workers(encode(replace(turn, before=str(before))))
                label = agreed(before, [reply["label"] for reply in replies])
                self._wake_parts(self._asleep)
                self._engine.set_weight_version(str(label))
                self._label = label
        except BaseException:
            self._label = before._replace(state=BROKEN)
            raise
        finally:
            if self._label.state:
                self._abort(list(set(self._running.values())))
        return began

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        """An engine core in a process of its own would go on stepping the requests that are kept."""
        if not self._running:
            yield
            return
        self._engine.sleep(level=0, mode="keep")
        try:
            yield
        finally:
            self._engine.wake_up(["scheduling"])


class _Aborted:
    """Stands for the output of an aborted request: ``n`` empty samples."""

    prompt_token_ids = prompt_logprobs = logprobs = weight_versions = None
    text, token_ids, finish_reason = "", (), "abort"

    def __init__(self, n: int) -> None:
        self.outputs = [self] * n


def _completion(output: Any, sample: Any, batch: _Batch) -> Json:
    def chosen(tokens: Any, logprobs: Any) -> list[float]:
        return [top[token].logprob for token, top in zip(tokens, logprobs, strict=True) if top]

    def tables(logprobs: Any) -> list[list[tuple[int, float]]]:
        return [[(token, entry.logprob) for token, entry in top.items()] for top in logprobs or () if top]

    spans = sample.weight_versions or []
    versions = [Label.parse(span.version).version for span in spans for _ in range(span.start, span.end)]
    prompt = output.prompt_token_ids or []
    return {
        "text": sample.text,
        "token_ids": list(sample.token_ids),
        "logprobs": chosen(sample.token_ids, sample.logprobs) if sample.logprobs else [],
        "version": versions[0] if versions else batch.version,
        "token_versions": versions,
        "finish_reason": sample.finish_reason,
        "prompt_token_ids": prompt,
        "prompt_logprobs": chosen(prompt, output.prompt_logprobs) if output.prompt_logprobs else None,
        "top_logprobs": tables(sample.logprobs)
        if batch.sampling.get("logprobs") or batch.sampling.get("logprob_token_ids")
        else None,
        "top_prompt_logprobs": tables(output.prompt_logprobs)
        if batch.sampling.get("prompt_logprobs")
        else None,
    }


@contextlib.contextmanager
def run_engine(host: str, options: dict[str, Any]) -> Iterator[str]:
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
