"""An episode: messages in and out for the agent, and token ids for the engine and the trainer."""

from __future__ import annotations

import asyncio
import contextlib
import math
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Self

from ..engines.completion import Completion, Sample, check_finite
from ..errors import EngineError, EpisodeError
from ..net.messages import Json
from ..net.threads import background
from .ask import Ask, openai_ask
from .conversations import Reply
from .job import can_resume
from .planning import Planner, TurnPlan
from .record import Record
from .router import Affinity
from .rows import Turn, make_rows
from .sampling import EpisodeSampling, is_forcing, needs_rescoring

if TYPE_CHECKING:
    from tensordict import TensorDictBase

    from .pool import EnginePool

# A prompt with more new messages or characters than these is made on a thread, so that other episodes go on.
_FEW_MESSAGES, _FEW_CHARACTERS = 32, 1 << 14


class Episode:
    """One run of an agent, from :meth:`EnginePool.episode`. As a context manager, it is dropped if not finished.

    A turn whose messages extend an earlier turn's gets that turn's token ids, plus what the chat template adds.

    Attributes:
        api_key: What a client needs to speak in this episode.
    """

    def __init__(self, pool: EnginePool, planner: Planner, rules: EpisodeSampling) -> None:
        self.api_key = f"sk-{secrets.token_hex(24)}"
        self._pool, self._planner, self._rules = pool, planner, rules
        self._limit: int = pool._info.max_model_len
        self._affinity = Affinity(secrets.token_hex(8))
        self._record = Record(rules.temperature, pool._notify)
        self._requests: set[Future[list[Completion]]] = set()
        self._engine_failure: EngineError | None = None  # Until a later turn succeeds.
        self._used = time.monotonic()
        self._ended: str | None = None
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def base_url(self) -> str:
        if self._pool._server is None:
            raise EpisodeError("This episode's pool does not serve. Call pool.serve() first.")
        return self._pool._server.url

    async def chat(
        self, messages: Sequence[object], tools: Sequence[Json] | None = None, **sampling: Any
    ) -> Json:
        """The assistant's next message, in OpenAI's form. Cancelling aborts the request, and records nothing.

        Args:
            messages: The whole conversation so far.
            tools: In OpenAI's form.
            **sampling: Fields of ``vllm.SamplingParams``, and those of a chat completion that shape the reply,
                such as ``tool_choice`` or ``reasoning_effort``. By default, a reply may fill the context.
        """
        if sampling.get("n", 1) != 1:
            raise ValueError("chat gives one message. For several, call it several times.")
        return (await self._turn(openai_ask(messages, tools, sampling)))[0].as_openai()

    async def _plan(self, ask: Ask, limit: int) -> TurnPlan:
        if ask.tokens is not None:
            with self._lock:
                self._check_open()
                return self._planner.of_tokens(ask.tokens, self._record.extended_by, limit)
        with self._lock:
            self._check_open()
            conversation = self._record.follow(ask.messages, limit)
        new = conversation.messages(said.index if (said := conversation.last_reply()) else 0)
        if len(new) <= _FEW_MESSAGES and len(repr((new, ask.tools))) <= _FEW_CHARACTERS:
            return self._planner.of_messages(ask, conversation, limit)
        return await asyncio.wrap_future(background(self._planner.of_messages, ask, conversation, limit))

    async def _turn(self, ask: Ask, on_growth: Callable[[Reply], None] | None = None) -> list[Reply]:
        """``on_growth`` may get the reply while it grows. What it has got is a turn, also if this is cancelled."""
        asked, self._used = self._pool._checked(ask.sampling), time.monotonic()
        plan = await self._plan(ask, self._limit)
        sampling, decoder = self._planner.complete(ask, plan, self._rules.of_turn(asked), self._limit)
        pool, affinity, temperature = self._pool, self._affinity, self._rules.temperature
        # A reply that is sent as it grows must be fit for a row at any length.
        # An engine names the routed experts only at its end.
        is_final = can_resume(sampling) and not is_forcing(sampling) and not pool._info.returns_experts
        if not is_final or sampling.get("n", 1) > 1 or needs_rescoring(pool.engines, sampling, temperature):
            on_growth = None
        loop, growing, is_over = asyncio.get_running_loop(), None, False

        def grow(so_far: Completion) -> None:
            nonlocal growing
            with contextlib.suppress(EpisodeError, EngineError), self._lock:
                self._check_open()
                is_wanted = not is_over and not (growing and growing.is_settled)
                if on_growth and is_wanted and (decoded := decoder.so_far(check_finite(so_far))):
                    growing = self._record.add(plan, decoded, decoded.completion, growing)
                    growing.decoder = decoder
                    on_growth(growing)

        def on_tokens(sample: Sample) -> None:
            if sample.ending is None and sample.token_ids and not loop.is_closed():
                loop.call_soon_threadsafe(grow, sample.so_far())

        try:
            listener = on_tokens if on_growth else None
            sampled = await self._ask(
                lambda: pool._submit([plan.prompt], sampling, affinity=affinity, on_tokens=listener)
            )
        except (EngineError, ValueError):
            self._retract([growing] if growing else [])
            raise
        finally:
            is_over = True
        decoded = list(map(decoder.whole, sampled))
        sampled = [each.completion for each in decoded]
        rescored = await self._ask(lambda: pool._rescored(sampled, sampling, temperature, affinity))
        with self._lock:
            self._check_open()
            self._engine_failure = None
            if growing is not None and growing.is_settled:
                return [growing]
            return [
                self._record.add(plan, each, self._rules.trained(sampling, each.completion, own), growing)
                for each, own in zip(decoded, rescored, strict=True)
            ]

    def _retract(self, replies: list[Reply]) -> None:
        """The agent never got these."""
        with self._lock:
            for reply in replies:
                self._record.remove(reply)

    async def _ask(self, submit: Callable[[], Future[list[Completion]]]) -> list[Completion]:
        """A request that ends with this episode."""
        with self._lock:
            self._check_open()
            self._requests.add(request := submit())
        try:
            return await asyncio.wrap_future(request)
        except asyncio.CancelledError:
            if not ((task := asyncio.current_task()) and task.cancelling()):
                self._check_open()  # That is who cancelled the request.
            raise
        except EngineError as error:
            self._engine_failure = error
            raise
        finally:
            self._used = time.monotonic()
            self._requests.discard(request)

    def _check_open(self) -> None:
        if self._ended is not None:
            raise EpisodeError(f"This episode {self._ended}. Open another with pool.episode().")

    def finish(self, reward: float) -> TensorDictBase:
        """End the episode, and return a lazy stack with one row for each unbroken conversation in it.

        Raises:
            EpisodeError: It has ended already, or has no turn.
        """
        from tensordict import lazy_stack

        try:
            if not math.isfinite(reward):
                raise ValueError
        except (TypeError, ValueError):
            raise ValueError(f"A reward is a finite number, not {reward!r:.200}.") from None
        turns = self._end("has finished")
        if not turns:
            raise EpisodeError("This episode ended without a turn, so there is nothing to train on.")
        return lazy_stack(make_rows(turns, float(reward)))

    def close(self) -> None:
        """Drop the episode, unless it has ended, and abort its requests."""
        with contextlib.suppress(EpisodeError):
            self._end("was closed")

    def _end(self, how: str) -> list[Turn]:
        with self._lock:
            self._check_open()
            self._ended, turns = how, self._record.close()
        self._pool._episodes.remove(self)
        for request in list(self._requests):
            request.cancel()
        return turns
