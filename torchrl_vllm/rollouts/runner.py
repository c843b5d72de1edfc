"""Keeps episodes running, each at its own pace. A group goes on by itself as soon as its episodes have ended."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import logging
import queue
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass

from ..errors import EpisodeError
from ..net.messages import Json
from ..net.threads import background
from . import groups
from .groups import Group, Outcome
from .pace import MOST_RERUNS, Pace
from .play import call_users, play_agent, play_prompt
from .pool import EnginePool
from .sampling import derived_seed

logger = logging.getLogger("torchrl_vllm")

_FEWEST_FAILURES = 32  # In a row, before the agent is taken for broken.
_VERSION_SECONDS = 0.02  # How often a runner that its pace holds back looks for a new version.


@dataclass(frozen=True)
class Rules:
    """As the arguments of ``EpisodeCollector``. There is either an ``agent`` or a ``prompt``."""

    agent: Callable[..., object] | None
    prompt: Callable[..., object] | None
    reward: Callable[..., object] | None
    failure_reward: float | None
    sampling: Json
    group_size: int
    concurrency: int
    timeout: float
    max_staleness: int | None
    advantage: Callable[[list[float]], object] | None


class Runner:
    """Lives on one event loop. Whoever takes a group from ``ready`` has it judged, and may then use it.

    Attributes:
        ready: Gets each group, and at the end None or an error.
        wanted: Whether somebody is waiting for a group.
    """

    def __init__(self, pool: EnginePool, rules: Rules) -> None:
        self._pool, self._rules = pool, rules
        self.ready: queue.SimpleQueue[Group | BaseException | None] = queue.SimpleQueue()
        self.counts: collections.Counter[str] = collections.Counter()
        self.wanted = False
        self._pace = None if rules.max_staleness is None else Pace(rules.max_staleness)
        self._slots, self._starting = asyncio.Semaphore(rules.concurrency), asyncio.Lock()
        self._verdicts: dict[Group, tuple[int, Future[bool]]] = {}
        # Groups that are not judged yet; and of those, the ones not running.
        self._under_way = self._ended = 0
        self._judged = asyncio.Event()
        self._failures = 0
        self._last_error: BaseException | None = None

    async def run(self, rows: Iterator[tuple[int, object]]) -> None:
        try:
            async with asyncio.TaskGroup() as self._tasks:
                while True:
                    async with self._starting:
                        await self._room()
                    if (item := await asyncio.wrap_future(background(next, rows, None))) is None:
                        break
                    number, row = item
                    self._tasks.create_task(self._complete(number, row, await self._start(number, row, 0)))
            if self._failures and self._failures == self.counts["failed"] and not self.counts["episodes"]:
                raise self._broken()
            self.ready.put(None)
        except BaseExceptionGroup as errors:
            self.ready.put(errors.exceptions[0])
        except asyncio.CancelledError:
            self.ready.put(
                EpisodeError("The episodes' event loop has stopped, as when a task calls sys.exit().")
            )
            raise
        except Exception as error:
            self.ready.put(error)

    async def _room(self) -> None:
        """Groups that nobody takes would only grow stale."""
        rules, pace = self._rules, self._pace
        while True:
            if pace is not None:
                pace.see(self._pool.dispatcher.newest_version)
            crowded = self._ended * rules.group_size >= rules.concurrency
            if not crowded and (pace is None or pace.has_room(self._under_way, self.wanted)):
                return
            self._judged.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(None if crowded else _VERSION_SECONDS):
                    await self._judged.wait()

    async def _start(self, number: int, row: object, attempt: int) -> list[asyncio.Task[list[Outcome]]]:
        """A task for each episode of an agent, or one for all samples of a prompt."""
        rules, started = self._rules, []
        async with self._starting:
            await self._room()
            self._under_way += 1
            for index, count in enumerate([1] * rules.group_size if rules.agent else [rules.group_size]):
                for _ in range(min(count, rules.concurrency)):
                    await self._slots.acquire()
                options = dict(rules.sampling)
                if options.get("seed") not in (None, -1):
                    options["seed"] = derived_seed(options["seed"], number, attempt, index)
                started.append(self._tasks.create_task(self._play(number, row, count, options)))
        return started

    async def _play(self, number: int, row: object, count: int, options: Json) -> list[Outcome]:
        rules, pool = self._rules, self._pool
        self.counts["running"] += count
        try:
            if rules.prompt is not None:
                outcomes = await play_prompt(pool, rules.prompt, row, count, options, rules.timeout)
            else:
                assert rules.agent is not None
                episode = pool.episode(training=True, **options)
                outcomes = [await play_agent(episode, rules.agent, row, rules.timeout, rules.failure_reward)]
        finally:
            self.counts["running"] -= count
            for _ in range(min(count, rules.concurrency)):
                self._slots.release()
        self._count(number, outcomes[0], count)
        return outcomes

    def _count(self, number: int, outcome: Outcome, count: int) -> None:
        if (error := outcome.error) is not None:
            first = None if self.counts["failed"] else error
            logger.warning("An episode of prompt %d failed: %r", number, error, exc_info=first)
            self._last_error = error
        self.counts["episodes" if error is None else "failed"] += count
        self.counts["rows"] += count * outcome.rows if error is None else 0
        self._failures = 0 if outcome.trains else self._failures + count
        if self._failures >= max(_FEWEST_FAILURES, 2 * self._rules.concurrency, count + 1):
            raise self._broken() from error

    def _broken(self) -> EpisodeError:
        return EpisodeError(f"{self._failures} episodes in a row failed, the last with {self._last_error!r}")

    async def _complete(self, number: int, row: object, playing: list[asyncio.Task[list[Outcome]]]) -> None:
        for attempt in range(MOST_RERUNS + 1):
            if attempt:
                playing = await self._start(number, row, attempt)
            group = Group(number, row)
            for outcomes in await asyncio.gather(*playing):
                (group.episodes if outcomes[0].error is None else group.failures).extend(outcomes)
            self._ended += 1
            await self._score(group)
            verdict: Future[bool] = Future()
            self._verdicts[group] = attempt, verdict
            self.ready.put(group)
            used = await asyncio.wrap_future(verdict)
            self._under_way -= 1
            self._ended -= 1
            self._judged.set()
            if used:
                if self._pace is not None and group.weight_version is not None:
                    self._pace.use(self._pool.dispatcher.newest_version)
                return

    async def _score(self, group: Group) -> None:
        rules = self._rules
        if rules.reward is not None:
            try:
                async with asyncio.timeout(rules.timeout) as limit:
                    results = await call_users(rules.reward, group)
            except SystemExit as exit_:
                raise EpisodeError(f"The reward called sys.exit({exit_.code!r}).") from exit_
            except TimeoutError:
                if not limit.expired():
                    raise
                logger.warning(
                    "The reward of prompt %d outlasted episode_timeout, and is None.", group.number
                )
                results = [None] * len(group.episodes)
            groups.score_group(group, results)
        groups.compare(group, rules.advantage)

    def judge(self, group: Group) -> bool:
        """From the thread that took it: whether to use this group now. If not, it runs again."""
        (attempt, verdict), pace, version = self._verdicts.pop(group), self._pace, group.weight_version
        use = True
        if pace is not None and version is not None:
            self._pool.dispatcher.catch_up()
            late = self._pool.dispatcher.newest_version - version > pace.max_staleness
            use = not late or attempt == MOST_RERUNS
            self.counts["stale"] += int(late)
            if use and late:
                logger.warning(
                    "The group of prompt %d was older than max_staleness %d times. Handing it over as it is.",
                    group.number,
                    attempt + 1,
                )
        self.wanted = not use or version is None
        with contextlib.suppress(InvalidStateError):  # The runner has stopped.
            verdict.set_result(use)
        return use
