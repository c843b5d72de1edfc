"""The inside of an episode: each turn, from what the agent asks to the reply in its record."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

from ..engines.completion import Completion, Sample, check_finite
from ..errors import EngineError, EpisodeError
from ..net.threads import background
from .ask import Ask
from .conversations import Reply
from .dispatcher import Dispatcher
from .job import CachedContext, can_resume
from .planning import Planner, TurnPlan
from .record import Record
from .router import Affinity
from .rows import Turn
from .sampling import EpisodeSampling, is_forcing, needs_rescoring

# A prompt with more new messages or characters than these is made on a thread, so that other episodes go on.
_FEW_MESSAGES, _FEW_CHARACTERS = 32, 1 << 14


class Dialogue:
    """``on_end`` is called once it has ended.

    Attributes:
        key: What a client needs to speak in it.
        engine_failure: That of the last turn, if its engine failed.
        ended: How it ended, to follow "This episode".
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        planner: Planner,
        rules: EpisodeSampling,
        on_end: Callable[[Dialogue], None],
    ) -> None:
        self.key = f"sk-{secrets.token_hex(24)}"
        self.planner, self.record = planner, Record(rules.temperature, dispatcher.notify)
        self.engine_failure: EngineError | None = None
        self.ended: str | None = None
        self._dispatcher, self._rules, self._on_end = dispatcher, rules, on_end
        self._limit = dispatcher.info.max_model_len
        self._affinity, self._context = Affinity(secrets.token_hex(8)), CachedContext()
        self._requests: set[Future[list[Completion]]] = set()
        self._used = time.monotonic()
        self._lock = threading.Lock()

    @property
    def idle_seconds(self) -> float:
        return 0.0 if self._requests else time.monotonic() - self._used

    async def plan(self, ask: Ask, limit: int) -> TurnPlan:
        if ask.tokens is not None:
            with self._lock:
                self._check_open()
                return self.planner.of_tokens(ask.tokens, self.record.extended_by, limit)
        with self._lock:
            self._check_open()
            conversation = self.record.follow(ask.messages, limit)
        new = conversation.messages(said.index if (said := conversation.last_reply()) else 0)
        if len(new) <= _FEW_MESSAGES and len(repr((new, ask.tools))) <= _FEW_CHARACTERS:
            return self.planner.of_messages(ask, conversation, limit)
        return await asyncio.wrap_future(background(self.planner.of_messages, ask, conversation, limit))

    async def turn(self, ask: Ask, on_growth: Callable[[Reply], None] | None = None) -> list[Reply]:
        """``on_growth`` may get the reply while it grows. What it has got is a turn, also if this is cancelled."""
        asked, self._used = self._dispatcher.checked(ask.sampling), time.monotonic()
        plan = await self.plan(ask, self._limit)
        sampling, decoder = self.planner.complete(ask, plan, self._rules.of_turn(asked), self._limit)
        dispatcher, affinity, temperature = self._dispatcher, self._affinity, self._rules.temperature
        # A reply that is sent as it grows must be fit for a row at any length.
        # An engine names the routed experts only at its end.
        is_final = can_resume(sampling) and not is_forcing(sampling) and not dispatcher.info.returns_experts
        if (
            not is_final
            or sampling.get("n", 1) > 1
            or needs_rescoring(dispatcher.engines, sampling, temperature)
        ):
            on_growth = None
        loop, growing, is_over = asyncio.get_running_loop(), None, False

        def grow(so_far: Completion) -> None:
            nonlocal growing
            with contextlib.suppress(EpisodeError, EngineError), self._lock:
                self._check_open()
                is_wanted = not is_over and not (growing and growing.is_continued)
                if on_growth and is_wanted and (decoded := decoder.so_far(check_finite(so_far))):
                    growing = self.record.add(plan, decoded, decoded.completion, growing)
                    growing.decoder = decoder
                    on_growth(growing)

        def on_tokens(sample: Sample) -> None:
            if sample.ending is None and sample.token_ids and not loop.is_closed():
                loop.call_soon_threadsafe(grow, sample.so_far())

        try:
            listener = on_tokens if on_growth else None
            sampled = await self._ask(
                lambda: dispatcher.submit(
                    [plan.prompt], sampling, affinity=affinity, on_tokens=listener, context=self._context
                )
            )
        except (EngineError, ValueError):
            self.retract([growing] if growing else [])
            raise
        finally:
            is_over = True
        decoded = list(map(decoder.whole, sampled))
        sampled = [each.completion for each in decoded]
        rescored = await self._ask(lambda: dispatcher.rescored(sampled, sampling, temperature, affinity))
        with self._lock:
            self._check_open()
            self.engine_failure = None
            if growing is not None and growing.is_continued:
                return [growing]
            return [
                self.record.add(plan, each, self._rules.trained(sampling, each.completion, own), growing)
                for each, own in zip(decoded, rescored, strict=True)
            ]

    def retract(self, replies: list[Reply]) -> None:
        """The agent never got these."""
        with self._lock:
            for reply in replies:
                self.record.remove(reply)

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
            self.engine_failure = error
            raise
        finally:
            self._used = time.monotonic()
            self._requests.discard(request)

    def _check_open(self) -> None:
        if self.ended is not None:
            raise EpisodeError(f"This episode {self.ended}. Open another with pool.episode().")

    def close(self) -> None:
        with contextlib.suppress(EpisodeError):
            self.end("was closed")

    def end(self, how: str) -> list[Turn]:
        with self._lock:
            self._check_open()
            self.ended, turns = how, self.record.close()
        self._on_end(self)
        for request in list(self._requests):
            request.cancel()
        return turns
