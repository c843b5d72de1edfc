"""EnginePool: a future for each request, on whichever engine suits it."""

from __future__ import annotations

import asyncio
import concurrent.futures
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Self, TypedDict

from ..engines.attached import as_engines
from ..engines.base import Engine, EngineStats
from ..engines.completion import Completion
from ..engines.sampling import check_prompts
from ..errors import EpisodeError
from ..net.channel import LOOPBACK
from ..net.messages import Json
from ..net.threads import background
from .dialogue import Dialogue
from .dispatcher import Dispatcher
from .episode import Episode
from .episodes import Episodes
from .planning import Planner

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from .server.app import AgentServer


_STATS_SECONDS = 5.0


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
        if not (handles := as_engines(engines)):
            raise ValueError("An EnginePool needs at least one engine.")
        if min(timeout, max_episodes, episode_expiry) <= 0:
            raise ValueError("timeout, max_episodes and episode_expiry must be positive.")
        self._options: Json = {
            "tokenizer": tokenizer,
            "tool_parser": tool_parser,
            "timeout": timeout,
            "max_episodes": max_episodes,
            "episode_expiry": episode_expiry,
        }
        self.dispatcher = Dispatcher(handles, tokenizer, tool_parser, timeout)
        self._episodes = Episodes(max_episodes, episode_expiry)
        self._server: AgentServer | None = None
        self._lock = threading.Lock()

    def __getstate__(self) -> tuple[list[Engine], Json]:
        return self.engines, self._options

    def __setstate__(self, state: tuple[list[Engine], Json]) -> None:
        engines, options = state
        EnginePool.__init__(self, engines, **options)
        self.dispatcher.engines = engines  # A policy that is copied with its pool shares this list.

    @property
    def engines(self) -> list[Engine]:
        """The engines in use. Change the list to add or remove one."""
        return self.dispatcher.engines

    @engines.setter
    def engines(self, engines: object) -> None:
        self.dispatcher.engines[:] = as_engines(engines)

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self.dispatcher.tokenizer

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
        return self.dispatcher.submit(check_prompts([prompt]), self.dispatcher.checked(sampling))

    async def agenerate(self, prompt: str | Sequence[int], **sampling: Any) -> list[Completion]:
        """As :meth:`submit`, for any event loop."""
        return await asyncio.wrap_future(self.submit(prompt, **sampling))

    def generate(self, prompts: str | Sequence[str | Sequence[int]], **sampling: Any) -> list[Completion]:
        """``n`` completions for each prompt, in order. Equal prompts go to one engine together."""
        samples = self.dispatcher.generate(check_prompts(prompts), self.dispatcher.checked(sampling))
        return [completion for own in samples for completion in own]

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
        dispatcher = self.dispatcher
        dispatcher.check_open()
        planner = Planner(dispatcher.templates, dict(chat_template_kwargs or {}), dispatcher.notify)
        dialogue = Dialogue(
            dispatcher, planner, dispatcher.episode_sampling(sampling, training), self._episodes.remove
        )
        return Episode(self._episodes.add(dialogue), self._base_url)

    def _base_url(self) -> str:
        if self._server is None:
            raise EpisodeError("This episode's pool does not serve. Call pool.serve() first.")
        return self._server.url

    def serve(self, host: str = LOOPBACK, port: int = 0, *, max_request_bytes: int = 16 << 20) -> str:
        """Start the server for agents on a thread, and return its base URL. Each episode has its own key.

        Args:
            host: The address to listen on. Name a public one for agents on other machines.
            port: By default, a free one.
            max_request_bytes: A larger request is refused.
        """
        from .server.app import AgentServer

        with self._lock:
            self.dispatcher.check_open()
            if self._server is None:
                self._server = AgentServer(
                    self._episodes, self.dispatcher.info, host, port, max_request_bytes
                )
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
        self.dispatcher.closed = True
        self._episodes.close()
        with self._lock:
            server, self._server = self._server, None
            if server is not None:
                server.close()
            self.dispatcher.close()
