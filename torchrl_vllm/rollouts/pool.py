"""EnginePool: a future for each request, on whichever engine suits it."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import functools
import logging
import os
import secrets
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Self, TypedDict

from ..engines.attached import as_engines
from ..engines.base import Engine, EngineStats
from ..engines.completion import Completion, Sample
from ..engines.sampling import check_prompts, check_sampling, with_logprobs
from ..errors import EngineError, require
from ..net.channel import LOOPBACK
from ..net.loop import LoopThread
from ..net.messages import Json
from ..net.threads import background
from ..protocol.generation import Generate, Prompt, is_greedy
from .chat.template import Templates
from .episode import Episode
from .episodes import Episodes
from .job import Job
from .planning import Planner
from .rescoring import rescored
from .router import Affinity, Router
from .sampling import EpisodeSampling, needs_rescoring

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from .server.app import AgentServer

logger = logging.getLogger("torchrl_vllm")

_NOTE_SECONDS = 0.1  # The most that is lost of a request when its engine dies.
_LIVE_SECONDS = 0.02
_STATS_SECONDS = 5.0
_MOST_NOTICES = 100


class PoolStats(TypedDict):
    version: int
    running: int
    waiting: int
    tokens_per_second: float
    cache_usage: float | None
    cache_hit_rate: float
    episodes: int
    engines: list[EngineStats | None]


class EnginePool:
    """Runs any number of requests and episodes at once on a set of engines, with one thread for all of them.

    A request goes to the least loaded engine that serves the newest version. If that engine dies, or a sync
    aborts the request, it goes on from the tokens that have arrived. Closing the pool cancels its requests
    and leaves the engines running. A pickled copy uses the same engines.

    Args:
        engines: One engine or several; a ``vllm.LLM`` counts as one.
        tokenizer: A tokenizer or its name, for episodes. By default, the first engine's.
        tool_parser: The name of one of vLLM's tool-call parsers. By default, calls are read in the form in which
            the chat template writes them.
        timeout: Seconds that a request waits when no engine is in service.
        max_episodes: The most episodes that may be open.
        episode_expiry: Seconds without a turn after which an open episode is dropped.

    Attributes:
        engines: The engines in use. Change the list to add or remove one.

    Example:
        >>> with EnginePool([engine]) as pool:
        ...     len(pool.submit("Hello", n=2, max_tokens=4).result())
        2
    """

    def __init__(
        self,
        engines: object,
        *,
        tokenizer: PreTrainedTokenizerBase | str | None = None,
        tool_parser: str | None = None,
        timeout: float = 300.0,
        max_episodes: int = 10_000,
        episode_expiry: float = 3600.0,
    ) -> None:
        self.engines: list[Engine] = as_engines(engines)
        if not self.engines:
            raise ValueError("An EnginePool needs at least one engine.")
        if min(timeout, max_episodes, episode_expiry) <= 0:
            raise ValueError("timeout, max_episodes and episode_expiry must be positive.")
        self._info = self.engines[0].info
        self._options: Json = {
            "tokenizer": tokenizer,
            "tool_parser": tool_parser,
            "timeout": timeout,
            "max_episodes": max_episodes,
            "episode_expiry": episode_expiry,
        }
        self._timeout, self._tokenizer, self._parser_name = timeout, tokenizer, tool_parser
        self._chat_templates: Templates | None = None
        self._loading: Future[PreTrainedTokenizerBase] | None = None
        self._episodes = Episodes(max_episodes, episode_expiry)
        self._overridden: set[str] = set()  # The sampling options that the log has named.
        self._noticed: set[str] = set()
        self._running: tuple[LoopThread, Router] | None = None
        self._server: AgentServer | None = None
        self._closed = False
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[object, ...]:
        # A policy that is copied with its pool shares the list of engines.
        return functools.partial(EnginePool, **self._options), (self.engines,), {"engines": self.engines}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def submit(self, prompt: str | Sequence[int], **sampling: Any) -> Future[list[Completion]]:
        """A future of one prompt's ``n`` completions. Cancelling it frees the engine's slot.

        Its callbacks run on the pool's thread, and must not wait for the pool.

        Args:
            prompt: A text, or a list of token ids.
            **sampling: Fields of ``vllm.SamplingParams``.
        """
        return self._submit(check_prompts([prompt]), self._checked(sampling))

    async def agenerate(self, prompt: str | Sequence[int], **sampling: Any) -> list[Completion]:
        """As :meth:`submit`, for any event loop."""
        return await asyncio.wrap_future(self.submit(prompt, **sampling))

    def generate(self, prompts: str | Sequence[str | Sequence[int]], **sampling: Any) -> list[Completion]:
        """``n`` completions for each prompt, in order. Equal prompts go to one engine together."""
        samples = self._generate(check_prompts(prompts), self._checked(sampling))
        return [completion for own in samples for completion in own]

    def _checked(self, sampling: Json) -> Json:
        return with_logprobs(check_sampling(sampling, self._info.sampling))

    def _generate(self, prompts: list[Prompt], sampling: Json, resume: bool = True) -> list[list[Completion]]:
        groups: dict[object, list[int]] = {}
        for index, prompt in enumerate(prompts):
            groups.setdefault(prompt if isinstance(prompt, str) else tuple(prompt), []).append(index)
        futures = {
            self._submit([prompts[index] for index in group], sampling, resume=resume, number=group[0]): group
            for group in sorted(groups.values(), key=len, reverse=True)
        }
        n, results = sampling.get("n", 1), {}
        try:
            for future in concurrent.futures.as_completed(futures):
                if future.cancelled():
                    raise EngineError("This pool was closed.")
                completions = future.result()
                for place, index in enumerate(futures[future]):
                    results[index] = completions[place * n : (place + 1) * n]
        finally:
            for future in futures:
                future.cancel()
        return [results[index] for index in range(len(prompts))]

    def _submit(
        self,
        prompts: list[Prompt],
        sampling: Json,
        *,
        affinity: Affinity | None = None,
        resume: bool = True,
        on_tokens: Callable[[Sample], None] | None = None,
        number: int | None = None,
    ) -> Future[list[Completion]]:
        """``prompts`` are all the same, and ``number`` is their place in the caller's list."""
        every = _LIVE_SECONDS if on_tokens else _NOTE_SECONDS if resume else None
        if sampling.get("seed") in (None, -1) and not is_greedy(sampling) and self._draws_alike():
            # As samples of one prompt, since only those get different seeds.
            sampling = {**sampling, "n": len(prompts) * sampling.get("n", 1), "seed": secrets.randbits(62)}
            prompts = prompts[:1]
        request = Generate(prompts, sampling, every, affinity.name if affinity else None)
        with self._lock:
            thread, router = self._started()
            job = Job(router, request, self._timeout, self._tokenizer_if_any, affinity, resume, on_tokens)
            return thread.submit(_run(job, number))

    def _draws_alike(self) -> bool:
        """Whether an engine may draw the random numbers that another does. Requests then need their own seeds."""
        engines = list(self.engines)
        return len({engine.info.seed for engine in engines}) < len(engines) or any(
            engine.info.seed_is_default or engine.data_parallel_size > 1 for engine in engines
        )

    def _rescored(
        self, sampled: list[Completion], sampling: Json, temperature: float, affinity: Affinity | None = None
    ) -> Future[list[Completion]]:
        """The same completions, with the model's own log-probabilities at ``temperature``."""

        async def generate(prompt: list[int], options: Json) -> Completion:
            [reply] = await asyncio.wrap_future(self._submit([prompt], options, affinity=own, resume=False))
            return reply

        async def rescore() -> list[Completion]:
            context = min(engine.info.max_model_len for engine in self.engines)
            return await asyncio.gather(*(rescored(each, temperature, context, generate) for each in sampled))

        own = affinity or Affinity(secrets.token_hex(8))
        if needs_rescoring(self.engines, sampling, temperature):
            with self._lock:
                return self._started()[0].submit(rescore())
        unchanged: Future[list[Completion]] = Future()
        unchanged.set_result(sampled)
        return unchanged

    @property
    def _newest_version(self) -> int:
        return 0 if self._running is None else self._running[1].newest_version

    def _started(self) -> tuple[LoopThread, Router]:
        if self._closed:
            raise EngineError("This pool was closed.")
        if self._running is None or self._running[0].pid != os.getpid():
            self._running = LoopThread("pool"), Router(self.engines)
            self._stop = weakref.finalize(self, self._running[0].close)
        return self._running

    def _load_tokenizer(self) -> Future[PreTrainedTokenizerBase]:
        def load() -> PreTrainedTokenizerBase:
            if self._tokenizer is not None and not isinstance(self._tokenizer, str):
                return self._tokenizer
            require("transformers", "vllm")
            from transformers import AutoTokenizer

            name = self._tokenizer or self._info.tokenizer
            try:
                return AutoTokenizer.from_pretrained(name)
            except (OSError, ValueError) as error:
                raise EngineError(
                    f"Cannot load the tokenizer {name!r} here. Give the pool a tokenizer=."
                ) from error

        with self._lock:
            self._loading = self._loading or background(load)
            return self._loading

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self._load_tokenizer().result()

    async def _tokenizer_if_any(self) -> PreTrainedTokenizerBase | None:
        with contextlib.suppress(EngineError, ImportError):
            return await asyncio.wrap_future(self._load_tokenizer())
        return None

    def episode(
        self, *, chat_template_kwargs: Json | None = None, training: bool = False, **sampling: Any
    ) -> Episode:
        """Open an episode.

        Args:
            chat_template_kwargs: For the chat template, such as ``enable_thinking``.
            training: Sample as an :class:`EpisodeCollector` does: override the options that only reshape the
                model's distribution, and leave the tokens that a grammar forces out of the rows' masks.
            **sampling: Fields of ``vllm.SamplingParams`` for every turn. They outrank what the agent asks for,
                so that a trainer decides how it is sampled; the agent may only lower ``max_tokens``.
        """
        if self._closed:
            raise EngineError("This pool was closed.")
        planner = Planner(self._templates, dict(chat_template_kwargs or {}), self._notify)
        return self._episodes.add(Episode(self, planner, self._episode_sampling(sampling, training)))

    @property
    def _templates(self) -> Templates:
        self._chat_templates = self._chat_templates or Templates(self.tokenizer, self._parser_name)
        return self._chat_templates

    def _notify(self, line: str, detail: str = "") -> None:
        """A line is a warning the first time, since each episode of an agent is apt to give it again."""
        is_new = line not in self._noticed and len(self._noticed) < _MOST_NOTICES
        if is_new:
            self._noticed.add(line)
        logger.log(logging.WARNING if is_new else logging.DEBUG, "%s%s", line, detail)

    def _episode_sampling(self, pinned: Json, training: bool) -> EpisodeSampling:
        checked = check_sampling(pinned, self._info.sampling)
        return EpisodeSampling(list(self.engines), checked, training, self._overridden)

    def serve(self, host: str = LOOPBACK, port: int = 0, *, max_request_bytes: int = 16 << 20) -> str:
        """Start the server for agents on a thread, and return its base URL. Each episode has its own key.

        Args:
            host: The address to listen on. Name a public one for agents on other machines.
            port: By default, a free one.
            max_request_bytes: A larger request is refused.
        """
        from .server.app import AgentServer

        with self._lock:
            self._started()
            if self._server is None:
                self._server = AgentServer(self._episodes, self._info, host, port, max_request_bytes)
            elif host not in (LOOPBACK, self._server.host) or port not in (0, self._server.port):
                raise ValueError(f"This pool already serves at {self._server.url}.")
            return self._server.url

    def stats(self) -> PoolStats:
        """The sums of :meth:`Engine.stats` and the open episodes. ``engines`` has None for one that is silent."""
        asking = [background(engine.stats) for engine in list(self.engines)]
        concurrent.futures.wait(asking, _STATS_SECONDS)
        each = [future.result() if future.done() and not future.exception() else None for future in asking]
        known = [stats for stats in each if stats is not None]
        usages = [usage for stats in known if (usage := stats["cache_usage"]) is not None]
        return PoolStats(
            version=max((stats["version"] for stats in known), default=0),
            running=sum(stats["running"] for stats in known),
            waiting=sum(stats["waiting"] for stats in known),
            tokens_per_second=sum(stats["tokens_per_second"] for stats in known),
            cache_usage=sum(usages) / len(usages) if usages else None,
            cache_hit_rate=sum(s["cached_tokens"] for s in known)
            / max(1, sum(s["prompt_tokens"] for s in known)),
            episodes=len(self._episodes),
            engines=each,
        )

    def close(self) -> None:
        """Cancel all requests, drop the open episodes, and stop serving."""
        with self._lock:
            self._closed = True
            server, self._server = self._server, None
        self._episodes.close()
        if server is not None:
            server.close()
        if self._running is not None:
            self._stop()


async def _run(job: Job, number: int | None) -> list[Completion]:
    try:
        return await job.run()
    except ValueError as error:
        prompt = job.request.prompts[0]
        which = f"Prompt {number}" if number is not None else f"The prompt {prompt[:40]!r:.60}..."
        raise ValueError(f"{which} was refused: {str(error).removeprefix('Prompt 0: ')}") from None
