"""What every engine offers to users, over the one interface that every kind of engine implements."""

from __future__ import annotations

import asyncio
import collections
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol, Self, TypedDict

import torch

from ..errors import EngineError
from ..net.messages import Json
from ..protocol.generation import Generate
from ..protocol.state import ServingState
from .completion import Completion, samples_for
from .destination import Destination, EngineStatus, Line
from .sampling import check_prompts, check_sampling, with_logprobs

_RATE_SECONDS = 5.0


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
        """Resolves once every commit that was answered before the call has been passed on. None if they have."""

    async def generate(self, request: Generate, deliver: Callable[[list[Json]], None]) -> None:
        """Deliver each sample's pieces as they come. Cancelling aborts the request."""


class Backend(Line, Protocol):
    """How to reach an engine."""

    def describe(self) -> Json:
        """``model``, ``tokenizer``, and ``sizes``: tensor-, pipeline- and data-parallel."""

    def generate(self, request: Generate) -> list[Json]: ...

    def stream(self) -> RequestStream: ...

    def counters(self) -> Json:
        """``label``, ``running``, ``waiting``, ``cache_usage``, and totals of generated, prompt and cached tokens."""

    def sleep(self, level: int) -> None: ...

    def wake_up(self) -> None: ...


class EngineStats(TypedDict):
    version: int
    running: int
    waiting: int
    tokens_per_second: float
    cache_usage: float | None
    cache_hit_rate: float
    generated_tokens: int
    prompt_tokens: int
    cached_tokens: int


class Engine(Destination):
    """A handle to a vLLM engine: a context manager, safe to call from several threads.

    A pickled or copied handle reaches the same engine, and closing it leaves the engine running.

    Attributes:
        tensor_parallel_size: As the engine reports it.
        pipeline_parallel_size: Likewise.
        data_parallel_size: Likewise.
        log_path: vLLM's output, on the engine's host, for as long as it runs. None if we did not start it.
    """

    _backend: Backend
    log_path: Path | None = None

    def __init__(self, backend: Backend, name: str, info: Json | None = None) -> None:
        super().__init__(backend, name)
        with self._reaching():
            self._info = info or backend.describe()
        self.tensor_parallel_size, self.pipeline_parallel_size, self.data_parallel_size = self._info["sizes"]
        self._replicas, self._adapter_problem = self.data_parallel_size, self._info.get("adapter_problem")
        self._workers = self.tensor_parallel_size * self.pipeline_parallel_size * self.data_parallel_size
        self._counted: collections.deque[tuple[float, int]] = collections.deque(maxlen=1024)
        if info is None:
            self._counted.append((time.monotonic(), self._info.get("generated_tokens", 0)))

    def __repr__(self) -> str:
        return f"{self._name} (TP={self.tensor_parallel_size})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Engine, (self._backend, self._name, self._info), {"log_path": self.log_path}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def stats(self) -> EngineStats:
        """What the engine is doing, for all of its clients together.

        ``running`` and ``waiting`` count samples. ``tokens_per_second`` is since this handle's last call that
        lies five seconds back or more, or else since its first. ``cache_usage`` is the share of the KV cache
        that requests hold, and ``cache_hit_rate`` the share of all prompt tokens so far that came from it.
        """
        with self._reaching():
            counters = self._backend.counters()
        now, generated = time.monotonic(), counters["generated_tokens"]
        self._counted.append((now, generated))
        counted = list(self._counted)
        then, before = next((c for c in reversed(counted) if now - c[0] >= _RATE_SECONDS), counted[0])
        return EngineStats(
            version=ServingState.parse(counters["label"]).version,
            running=counters["running"],
            waiting=counters["waiting"],
            tokens_per_second=max(0, generated - before) / (now - then) if now > then else 0.0,
            cache_usage=counters["cache_usage"],
            cache_hit_rate=counters["cached_tokens"] / max(1, counters["prompt_tokens"]),
            generated_tokens=generated,
            prompt_tokens=counters["prompt_tokens"],
            cached_tokens=counters["cached_tokens"],
        )

    def generate(self, prompts: str | Sequence[str | Sequence[int]], **sampling: Any) -> list[Completion]:
        """Generate ``n`` completions for each prompt, in order.

        Args:
            prompts: Texts, or lists of token ids.
            **sampling: Fields of ``vllm.SamplingParams``, such as ``max_tokens``, ``temperature`` and ``n``.
        """
        items, sampling = (
            check_prompts(prompts),
            with_logprobs(check_sampling(sampling, self._info.get("sampling"))),
        )
        if not items:
            return []
        request = Generate(items, sampling)
        with self._reaching():
            pieces = self._backend.generate(request)
        samples = samples_for(request)
        for piece in pieces:
            samples[piece["index"]].add(piece)
        return [sample.completion() for sample in samples]

    def score(self, token_ids: Sequence[Sequence[int]]) -> list[list[float]]:
        """The log-probability of each token after the first, for each sequence."""
        for _ in range(3):
            completions = self.generate(token_ids, max_tokens=1, prompt_logprobs=0, detokenize=False)
            if all(completion.finish_reason != "abort" for completion in completions):
                return [completion.prompt_logprobs or [] for completion in completions]
        raise EngineError(f"{self._name}: three syncs in a row aborted the request.")

    def sleep(self, level: int = 1) -> None:
        """Finish the running requests and free the GPU. Needs ``enable_sleep_mode=True``.

        The next sync wakes the engine, and it serves nothing before that.
        """
        with self._reaching():
            self._backend.sleep(level)

    def wake_up(self) -> None:
        """Take back GPU memory. The engine still serves nothing until a sync gives it weights."""
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()  # It may need what this process has only cached.
        with self._reaching():
            self._backend.wake_up()
