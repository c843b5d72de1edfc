"""The inside of a pool: it runs each request as a job on one event loop, and has what all episodes share."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import logging
import os
import secrets
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING

from ..engines.backend import LastSync
from ..engines.base import Engine
from ..engines.completion import Completion, Sample
from ..engines.sampling import check_sampling, with_logprobs
from ..errors import EngineError, require
from ..net.loop import LoopThread
from ..net.messages import Json
from ..net.threads import background
from ..protocol.generation import Generate, Prompt, is_greedy
from .chat.template import Templates
from .job import CachedContext, Job
from .rescoring import rescored
from .router import Affinity, Router
from .sampling import EpisodeSampling, needs_rescoring

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger("torchrl_vllm")

_NOTE_SECONDS = 0.1  # The most that is lost of a request when its engine dies.
_LIVE_SECONDS = 0.02
_MOST_NOTICES = 100


class Dispatcher:
    """The arguments are an ``EnginePool``'s. Its thread starts with the first request, and again after a fork.

    Attributes:
        info: The first engine's.
        closed: Whether it refuses new requests and episodes.
    """

    def __init__(
        self,
        engines: list[Engine],
        tokenizer: PreTrainedTokenizerBase | str | None,
        tool_parser: str | None,
        timeout: float,
    ) -> None:
        self.engines, self.info = engines, engines[0].info
        self._timeout, self._tokenizer, self._parser_name = timeout, tokenizer, tool_parser
        self._chat_templates: Templates | None = None
        self._loading: Future[PreTrainedTokenizerBase] | None = None
        self._overridden: set[str] = set()  # The sampling options that the log has named.
        self._noticed: set[str] = set()
        self._thread: LoopThread | None = None
        self._router = Router(engines)
        self._caught_up = time.monotonic()
        self.closed = False
        self._lock = threading.RLock()

    def check_open(self) -> None:
        if self.closed:
            raise EngineError("This pool was closed.")

    def checked(self, sampling: Json) -> Json:
        return with_logprobs(check_sampling(sampling, self.info.sampling))

    def generate(self, prompts: list[Prompt], sampling: Json, resume: bool = True) -> list[list[Completion]]:
        groups: dict[object, list[int]] = {}
        for index, prompt in enumerate(prompts):
            groups.setdefault(prompt if isinstance(prompt, str) else tuple(prompt), []).append(index)
        futures = {
            self.submit([prompts[index] for index in group], sampling, resume=resume, number=group[0]): group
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

    def submit(
        self,
        prompts: list[Prompt],
        sampling: Json,
        *,
        affinity: Affinity | None = None,
        resume: bool = True,
        on_tokens: Callable[[Sample], None] | None = None,
        number: int | None = None,
        context: CachedContext | None = None,
    ) -> Future[list[Completion]]:
        """``prompts`` are all the same, and ``number`` is their place in the caller's list."""
        every = _LIVE_SECONDS if on_tokens else _NOTE_SECONDS if resume else None
        if sampling.get("seed") in (None, -1) and not is_greedy(sampling) and self._draws_alike():
            # As samples of one prompt, since only those get different seeds.
            sampling = {**sampling, "n": len(prompts) * sampling.get("n", 1), "seed": secrets.randbits(62)}
            prompts = prompts[:1]
        request = Generate(prompts, sampling, every, affinity.name if affinity else None)
        with self._lock:
            thread = self._started()
            job = Job(
                self._router,
                request,
                self._timeout,
                self._tokenizer_if_any,
                affinity,
                resume,
                on_tokens,
                context or CachedContext(),
            )
            return thread.submit(_run(job, number))

    def _draws_alike(self) -> bool:
        """Whether an engine may draw the random numbers that another does. Requests then need their own seeds."""
        engines = list(self.engines)
        return len({engine.info.seed for engine in engines}) < len(engines) or any(
            engine.info.seed_is_default or engine.data_parallel_size > 1 for engine in engines
        )

    def rescored(
        self, sampled: list[Completion], sampling: Json, temperature: float, affinity: Affinity | None = None
    ) -> Future[list[Completion]]:
        """The same completions, with the model's own log-probabilities at ``temperature``."""

        async def score(prompt: list[int], options: Json) -> Completion:
            [reply] = await asyncio.wrap_future(self.submit([prompt], options, affinity=own, resume=False))
            return reply

        async def rescore() -> list[Completion]:
            context = min(engine.info.max_model_len for engine in self.engines)
            return await asyncio.gather(*(rescored(each, temperature, context, score) for each in sampled))

        own = affinity or Affinity(secrets.token_hex(8))
        if needs_rescoring(self.engines, sampling, temperature):
            with self._lock:
                return self._started().submit(rescore())
        unchanged: Future[list[Completion]] = Future()
        unchanged.set_result(sampled)
        return unchanged

    @property
    def newest_version(self) -> int:
        """As last heard."""
        return self._router.newest_version

    def catch_up(self) -> None:
        """Hear of every sync that has returned in this process. The engines are asked only once after each."""
        began = time.monotonic()
        with self._lock:
            if self.closed or LastSync.at < self._caught_up:
                return
            thread = self._started()
            heard = thread.submit(self._router.catch_up())
        with contextlib.suppress(concurrent.futures.CancelledError, TimeoutError):  # It was closed meanwhile.
            heard.result(self._timeout)
        self._caught_up = began

    def _started(self) -> LoopThread:
        self.check_open()
        if self._thread is None or self._thread.pid != os.getpid():
            self._thread, self._router = LoopThread("pool"), Router(self.engines)
            self._stop = weakref.finalize(self, self._thread.close)
        return self._thread

    def _load_tokenizer(self) -> Future[PreTrainedTokenizerBase]:
        def load() -> PreTrainedTokenizerBase:
            if self._tokenizer is not None and not isinstance(self._tokenizer, str):
                return self._tokenizer
            require("transformers", "vllm")
            from transformers import AutoTokenizer

            name = self._tokenizer or self.info.tokenizer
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

    @property
    def templates(self) -> Templates:
        self._chat_templates = self._chat_templates or Templates(self.tokenizer, self._parser_name)
        return self._chat_templates

    def notify(self, line: str, detail: str = "") -> None:
        """A line is a warning the first time, since each episode of an agent is apt to give it again."""
        is_new = line not in self._noticed and len(self._noticed) < _MOST_NOTICES
        if is_new:
            self._noticed.add(line)
        logger.log(logging.WARNING if is_new else logging.DEBUG, "%s%s", line, detail)

    def episode_sampling(self, pinned: Json, training: bool) -> EpisodeSampling:
        checked = check_sampling(pinned, self.info.sampling)
        return EpisodeSampling(list(self.engines), checked, training, self._overridden)

    def close(self) -> None:
        with self._lock:
            self.closed = True
        if self._thread is not None:
            self._stop()


async def _run(job: Job, number: int | None) -> list[Completion]:
    try:
        return await job.run()
    except ValueError as error:
        prompt = job.request.prompts[0]
        which = f"Prompt {number}" if number is not None else f"The prompt {prompt[:40]!r:.60}..."
        raise ValueError(f"{which} was refused: {str(error).removeprefix('Prompt 0: ')}") from None
