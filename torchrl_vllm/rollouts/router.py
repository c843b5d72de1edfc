"""Chooses an engine for each request, from what the engines last said. It lives on the pool's event loop."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
import time
from dataclasses import dataclass

from ..engines.backend import RequestStream, means_death
from ..engines.base import Engine
from ..errors import EngineError
from ..net.threads import background
from ..protocol.engine import EngineStatus

logger = logging.getLogger("torchrl_vllm")

_TICK_SECONDS = 0.25
_QUIET_SECONDS = 1.0  # After which an engine gets no new requests, if another can take them.
_FROZEN_SECONDS, _STUCK_SECONDS = 5.0, 30.0  # After which its requests move too.
_RECONNECT_SECONDS = 1.0
_UNSETTLED_SECONDS = 600.0  # The trainer may have died in the middle of a sync.
# An episode leaves its engine when that has this many times the least load, and this much more.
_BUSIER_FACTOR, _BUSIER_MARGIN = 2, 8


class PooledEngine:
    """One engine. While it has a ``status``, its ``stream`` takes requests.

    Attributes:
        load: This pool's unfinished samples on it.
        error: Why the last attempt to reach it failed; ``tried`` says when that attempt began.
    """

    stream: RequestStream
    task: asyncio.Task[None]

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.status: EngineStatus | None = None
        self.load = 0
        self.error: BaseException | None = None
        self.added = self.version_since = time.monotonic()
        self.tried = -math.inf
        self.wanted = asyncio.Event()
        self.running: asyncio.Task[None] | None = None

    @property
    def frozen(self) -> bool:
        return self.stream.silent > _FROZEN_SECONDS or self.stream.stuck > _STUCK_SECONDS


@dataclass
class Affinity:
    """Keeps an episode's requests on the engine that has its prefix in the cache."""

    name: str
    member: PooledEngine | None = None


class Router:
    """``engines`` is the pool's own list, which its user may change at any time."""

    def __init__(self, engines: list[Engine]) -> None:
        self._engines = engines
        self._known: list[Engine] = []
        self._members: dict[Engine, PooledEngine] = {}
        self._changed = asyncio.Event()
        self._ticking: asyncio.Task[None] | None = None
        self._turn = 0

    @property
    def newest_version(self) -> int:
        """From any thread."""
        statuses = [member.status for member in list(self._members.values())]
        return max((status.state.version for status in statuses if status), default=0)

    async def catch_up(self) -> None:
        """Hear from each engine that is not frozen."""
        streams = [m.stream for m in self._members.values() if m.status and not m.frozen]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FROZEN_SECONDS):
                await asyncio.gather(*(stream.catch_up() for stream in streams), return_exceptions=True)

    async def choose(self, affinity: Affinity | None, deadline: float) -> PooledEngine:
        """Raises EngineError at once if all engines are dead, and TimeoutError at the deadline."""
        asked = time.monotonic()
        while True:
            self._follow_list()
            if len(self._members) > 1:
                await self._refresh()
            if candidates := self._candidates():
                return self._least_loaded(candidates, affinity)
            members = list(self._members.values())
            if all(
                m.tried >= asked and m.status is None and m.error and means_death(m.error) for m in members
            ):
                raise EngineError(f"No engine is alive. {await self.explain()}")
            if time.monotonic() > deadline:
                raise TimeoutError
            for member in members:
                member.wanted.set()
            await self._changed.wait()

    async def _refresh(self) -> None:
        streams = [m.stream for m in self._members.values() if m.status and m.stream.silent < _QUIET_SECONDS]
        if polls := [poll for stream in streams if (poll := stream.refresh()) is not None]:
            await asyncio.wait(polls, timeout=_QUIET_SECONDS)

    def _candidates(self) -> list[PooledEngine]:
        """Those that serve the newest version, or the one before while a sync is still committing."""
        now, members = time.monotonic(), self._members.values()
        if any(m.status is None and m.error is None and now - m.added < _QUIET_SECONDS for m in members):
            return []  # It may have the newest.
        serving = {
            m: m.status for m in members if m.status and m.status.state.serving and not m.engine.closed
        }
        serving = {m: status for m, status in serving.items() if not m.frozen} or serving
        if not serving:
            return []
        oldest = newest = max(status.state.version for status in serving.values())
        ahead = [(m, status) for m, status in serving.items() if status.state.version == newest]
        if all(status.unsettled and now - m.version_since < _UNSETTLED_SECONDS for m, status in ahead):
            oldest -= 1
        current = [m for m, status in serving.items() if status.state.version >= oldest]
        return [m for m in current if m.stream.silent < _QUIET_SECONDS and not serving[m].pausing] or current

    def _least_loaded(self, candidates: list[PooledEngine], affinity: Affinity | None) -> PooledEngine:
        def load(member: PooledEngine) -> int:
            return member.load + (member.status.load if member.status else 0)

        first = self._turn % len(candidates)  # Idle engines take turns at being first.
        chosen = min(candidates[first:] + candidates[:first], key=load)
        own = affinity.member if affinity else None
        if (
            own is not None
            and own in candidates
            and load(own) <= _BUSIER_FACTOR * load(chosen) + _BUSIER_MARGIN
        ):
            return own
        self._turn += 1
        if affinity is not None:
            affinity.member = chosen
        return chosen

    async def explain(self) -> str:
        """What keeps each engine from serving."""
        errors = [(m.engine, m.error) for m in self._members.values() if m.status is None and m.error]
        states = [
            f"{m.engine!r} is {m.status.state.condition.value}."
            for m in self._members.values()
            if m.status and not m.status.state.serving
        ]
        # Asking how a process ended can take a moment.
        explaining = background(
            lambda: [f"{engine.name}: {engine.explain(error)}" for engine, error in errors]
        )
        return " ".join([*await asyncio.wrap_future(explaining), *states])

    def _follow_list(self) -> None:
        engines = list(self._engines)
        if len(engines) == len(self._known) and all(
            a is b for a, b in zip(engines, self._known, strict=True)
        ):
            return
        self._known, old, members = engines, self._members, {}
        for engine in dict.fromkeys(engines):
            if engine in old:
                members[engine] = old[engine]
                members[engine].engine = engine
            else:
                members[engine] = PooledEngine(engine)
                members[engine].task = asyncio.create_task(self._stay_connected(members[engine]))
        for engine in old.keys() - members.keys():
            old[engine].task.cancel()  # Its requests go on elsewhere.
        self._members = members
        self._ticking = self._ticking or asyncio.create_task(self._tick())

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _stay_connected(self, member: PooledEngine) -> None:
        def on_status(status: EngineStatus) -> None:
            before, member.status, member.error = member.status, status, None
            if before is None or before.state != status.state:
                member.version_since = time.monotonic()
                self._announce()

        while True:
            began = time.monotonic()
            member.wanted.clear()
            error: BaseException = ConnectionError("it was closed.")
            if not member.engine.closed:
                member.stream = member.engine.backend.stream()
                member.running = running = asyncio.create_task(member.stream.run(on_status))
                try:
                    await asyncio.wait([running])
                finally:
                    running.cancel()
                error = (not running.cancelled() and running.exception()) or EngineError("it is frozen")
            if member.status is not None and member.load:
                logger.warning("%r was lost (%s). Its requests go on elsewhere.", member.engine, error)
            member.status, member.error, member.tried = None, error, began
            self._announce()
            await asyncio.sleep(0.05)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_RECONNECT_SECONDS):
                    await member.wanted.wait()

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            self._follow_list()
            healthy = any(m.stream.silent < _QUIET_SECONDS and not m.frozen for m in self._candidates())
            for member in self._members.values():
                if healthy and member.status and member.load and member.frozen and member.running:
                    member.running.cancel()
            self._announce()  # Those who wait look at their deadlines.
