"""The handle that users hold, whatever the kind of engine."""

from __future__ import annotations

import collections
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self, TypedDict

import torch

from ..errors import EngineError
from ..net.messages import Request, T
from ..protocol.engine import Describe, EngineInfo, EngineStatus, ReadCounters, Sleep, Status, WakeUp
from ..protocol.generation import Generate
from .backend import Backend, means_death
from .completion import Completion, samples_for
from .sampling import check_prompts, check_sampling, with_logprobs

_RATE_SECONDS = 5.0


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


class Engine:
    """A handle to a vLLM engine: a context manager, safe to call from several threads.

    A pickled or copied handle reaches the same engine, and closing it leaves the engine running.

    Attributes:
        tensor_parallel_size: As the engine reports it.
        pipeline_parallel_size: Likewise.
        data_parallel_size: Likewise.
        log_path: vLLM's output, on the engine's host, for as long as it runs. None if we did not start it.
    """

    log_path: Path | None = None

    def __init__(
        self,
        backend: Backend,
        name: str,
        info: EngineInfo | None = None,
        release: Callable[[], object] = lambda: None,
    ) -> None:
        self.backend, self.name, self.closed = backend, name, False
        self._release = release
        self._post_mortem: Callable[[], str] = lambda: ""
        self.info = info or self._ask(Describe())
        self.tensor_parallel_size = self.info.tensor_parallel_size
        self.pipeline_parallel_size = self.info.pipeline_parallel_size
        self.data_parallel_size = self.info.data_parallel_size
        self._counted: collections.deque[tuple[float, int]] = collections.deque(maxlen=1024)
        if info is None:
            self._counted.append((time.monotonic(), self.info.generated_tokens))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Engine) and self.backend.address == other.backend.address

    def __hash__(self) -> int:
        return hash(self.backend.address)

    def __repr__(self) -> str:
        return f"{self.name} (TP={self.tensor_parallel_size})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Engine, (self.backend, self.name, self.info), {"log_path": self.log_path}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Drop the connections, and end the process if this handle started it."""
        if not self.closed:
            self.closed = True
            self.backend.interrupt()
            self._release()

    def _ask(self, request: Request[T], timeout: float | None = None) -> T:
        if self.closed:
            raise EngineError(f"{self.name} was closed.")
        try:
            return self.backend.ask(request, timeout or self.backend.timeout)
        except (OSError, EngineError) as error:
            raise EngineError(f"{self.name}: {self.explain(error)}") from None

    def explain(self, error: BaseException) -> str:
        """The error's text, with what the engine's starter knows if it may have died."""
        more = self._post_mortem() if means_death(error) and not self.closed else ""
        return f"{str(error).rstrip('.')}. {more}" if more else str(error)

    def status(self, timeout: float) -> EngineStatus:
        return self._ask(Status(), timeout)

    @property
    def version(self) -> int:
        """The weight version of the last sync that it committed; 0 before the first."""
        return self._ask(Status()).state.version

    def stats(self) -> EngineStats:
        """What the engine is doing, for all of its clients together.

        ``running`` and ``waiting`` count samples. ``tokens_per_second`` is since this handle's last call that
        lies five seconds back or more, or else since its first. ``cache_usage`` is the share of the KV cache
        that requests hold, and ``cache_hit_rate`` the share of all prompt tokens so far that came from it.
        """
        counters = self._ask(ReadCounters())
        now, generated = time.monotonic(), counters.generated_tokens
        self._counted.append((now, generated))
        counted = list(self._counted)
        then, before = next((c for c in reversed(counted) if now - c[0] >= _RATE_SECONDS), counted[0])
        return EngineStats(
            version=counters.version,
            running=counters.running,
            waiting=counters.waiting,
            tokens_per_second=max(0, generated - before) / (now - then) if now > then else 0.0,
            cache_usage=counters.cache_usage,
            cache_hit_rate=counters.cached_tokens / max(1, counters.prompt_tokens),
            generated_tokens=generated,
            prompt_tokens=counters.prompt_tokens,
            cached_tokens=counters.cached_tokens,
        )

    def generate(self, prompts: str | Sequence[str | Sequence[int]], **sampling: Any) -> list[Completion]:
        """Generate ``n`` completions for each prompt, in order.

        Args:
            prompts: Texts, or lists of token ids.
            **sampling: Fields of ``vllm.SamplingParams``, such as ``max_tokens``, ``temperature`` and ``n``.
        """
        items, sampling = check_prompts(prompts), check_sampling(sampling, self.info.sampling)
        if not items:
            return []
        request = Generate(items, with_logprobs(sampling))
        samples = samples_for(request)
        for piece in self._ask(request):
            samples[piece.index].add(piece)
        return [sample.completion() for sample in samples]

    def score(self, token_ids: Sequence[Sequence[int]]) -> list[list[float]]:
        """The log-probability of each token after the first, for each sequence."""
        for _ in range(3):
            completions = self.generate(token_ids, max_tokens=1, prompt_logprobs=0, detokenize=False)
            if not any(each.finish_reason == "abort" or each.context_age for each in completions):
                return [completion.prompt_logprobs or [] for completion in completions]
        raise EngineError(f"{self.name}: three syncs in a row interrupted the request.")

    def sleep(self, level: int = 1) -> None:
        """Finish the running requests and free the GPU. Needs ``enable_sleep_mode=True``.

        The next sync wakes the engine, and it serves nothing before that.
        """
        self._ask(Sleep(level))

    def wake_up(self) -> None:
        """Take back GPU memory. The engine still serves nothing until a sync gives it weights."""
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()  # It may need what this process has only cached.
        self._ask(WakeUp())
