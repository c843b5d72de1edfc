"""EpisodeCollector: keeps episodes running, each at its own pace, and hands over whole groups."""

from __future__ import annotations

import asyncio
import collections
import inspect
import itertools
import logging
import queue
import secrets
import threading
import weakref
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from tensordict import TensorDictBase, lazy_stack
from torchrl.collectors import BaseCollector

from ..errors import EpisodeError
from ..net.loop import LoopThread
from ..net.messages import Json
from ..net.threads import background, spawn
from ..rollouts.episode import Episode
from ..rollouts.pool import EnginePool

if TYPE_CHECKING:
    from torchrl.data import ReplayBuffer
    from torchrl.envs import EnvBase

logger = logging.getLogger("torchrl_vllm")

Agent = Callable[[Episode, Any], Awaitable[float] | float]
_FEWEST_FAILURES = 32  # In a row, before the agent is taken for broken.


@dataclass(eq=False)
class Group:
    """One prompt's episodes. ``episodes`` has the rows of those that succeeded."""

    number: int
    row: object
    episodes: list[TensorDictBase] = field(default_factory=list)


async def run_episode(episode: Episode, agent: Agent, row: object, timeout: float) -> TensorDictBase:
    """An agent that is no coroutine gets a thread. Past the timeout, its calls to the model are refused."""
    with episode:
        try:
            async with asyncio.timeout(timeout) as limit:
                is_async = inspect.iscoroutinefunction(agent) or inspect.iscoroutinefunction(
                    type(agent).__call__
                )
                reward = (
                    agent(episode, row)
                    if is_async
                    else await asyncio.wrap_future(background(agent, episode, row))
                )
                return episode.finish(await reward if inspect.isawaitable(reward) else reward)
        except TimeoutError:
            if limit.expired():
                raise TimeoutError(f"The episode took more than {timeout:g} s (episode_timeout).") from None
            raise


def group_rows(episodes: list[TensorDictBase], number: int) -> TensorDictBase:
    """The episodes' rows, with what they have in common and each episode's advantage over the others."""
    rewards = torch.stack([rows[0]["next", "reward"] for rows in episodes])
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4) if len(episodes) > 1 else rewards * 0
    shared = {"group": secrets.randbits(62), "group_size": sum(map(len, episodes)), "prompt_index": number}
    return lazy_stack(
        [
            row.update({key: torch.tensor(value) for key, value in {**shared, "episode": index}.items()}).set(
                "advantage", advantages[index].clone()
            )
            for index, rows in enumerate(episodes)
            for row in rows.unbind(0)
        ]
    )


@dataclass
class _Runner:
    """The collector's work, on an event loop of its own. ``ready`` gets whole groups, then None or an error."""

    open_episode: Callable[[], Episode]
    agent: Agent
    group_size: int
    concurrency: int
    timeout: float

    def __post_init__(self) -> None:
        self.ready: queue.SimpleQueue[Group | BaseException | None] = queue.SimpleQueue()
        self.counts: collections.Counter[str] = collections.Counter()
        self.last_error: BaseException | None = None
        self._slots = asyncio.Semaphore(self.concurrency)
        self._judged: dict[Group, asyncio.Future[bool]] = {}
        self._unclaimed = 0
        self._claimed = asyncio.Event()
        self._failures = 0

    async def run(self, rows: Iterator[tuple[int, object]]) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                while True:
                    # Groups that nobody takes would only grow stale.
                    while self._unclaimed * self.group_size >= self.concurrency:
                        self._claimed.clear()
                        await self._claimed.wait()
                    if (item := await asyncio.wrap_future(background(next, rows, None))) is None:
                        break
                    group = Group(*item)
                    tasks.create_task(self._complete(group, await self._start(group, tasks), tasks))
            if self.counts["failed"] and not self.counts["episodes"]:
                raise ExceptionGroup("", [self._broken()])
            self.ready.put(None)
        except BaseExceptionGroup as errors:
            self.ready.put(errors.exceptions[0])

    async def _start(self, group: Group, tasks: asyncio.TaskGroup) -> list[asyncio.Task[None]]:
        started = []
        for _ in range(self.group_size):
            await self._slots.acquire()
            started.append(tasks.create_task(self._episode(group)))
        return started

    async def _complete(
        self, group: Group, episodes: list[asyncio.Task[None]], tasks: asyncio.TaskGroup
    ) -> None:
        while True:
            await asyncio.wait(episodes)
            if not group.episodes:
                return
            judged = self._judged[group] = asyncio.get_running_loop().create_future()
            self._unclaimed += 1
            self.ready.put(group)
            if await judged:
                return
            group.episodes = []
            episodes = await self._start(group, tasks)

    async def judge(self, group: Group, accepted: bool) -> None:
        """A group that is not accepted runs again."""
        self._unclaimed -= 1
        self._claimed.set()
        self._judged.pop(group).set_result(accepted)

    async def _episode(self, group: Group) -> None:
        self.counts["running"] += 1
        try:
            group.episodes.append(await run_episode(self.open_episode(), self.agent, group.row, self.timeout))
        except (Exception, asyncio.CancelledError, SystemExit) as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            self.counts["failed"] += 1
            self._failures, self.last_error = self._failures + 1, error
            first = error if self.counts["failed"] == 1 else None
            logger.warning("An episode of prompt %d failed: %r", group.number, error, exc_info=first)
            if self._failures >= max(_FEWEST_FAILURES, 2 * self.concurrency):
                raise self._broken() from error
        else:
            self.counts["episodes"] += 1
            self._failures = 0
        finally:
            self.counts["running"] -= 1
            self._slots.release()

    def _broken(self) -> EpisodeError:
        return EpisodeError(f"{self._failures} episodes in a row failed, the last with {self.last_error!r}")


class EpisodeCollector(BaseCollector):
    """A TorchRL collector of episodes. Each batch is one prompt's group, handed over as soon as it is whole.

    Its rows are those of :meth:`Episode.finish`, with ``advantage`` (over the group's other episodes),
    ``group``, ``group_size`` (in rows), ``episode`` and ``prompt_index``. An episode that raises or times out
    is logged and left out of its group.

    Args:
        engines: An :class:`EnginePool`, or engines to make one of.
        agent: ``async def agent(episode, row) -> reward``. A plain function runs on a thread.
        rows: The prompts, as any iterable. The collector ends when it does.
        env: In place of ``agent``, a function that makes a history-mode ``ChatEnv`` of batch size 1. A row is
            its query, or a mapping for its ``reset``. An episode ends when it is done or adds no message.
        group_size: Episodes for each prompt.
        concurrency: Episodes to keep running.
        episode_timeout: Seconds for one episode.
        max_staleness: A group with a token more than this many versions behind the engines runs again.
        max_turns: For ``env``.
        sampling: For :meth:`EnginePool.episode`.
        weight_updater: What ``update_policy_weights_()`` calls.
        replay_buffer: Gets each group, and iterating then yields None. :meth:`start` fills it in the background.

    Example:
        >>> async def agent(episode, row):
        ...     reply = await episode.chat([{"role": "user", "content": row}], max_tokens=8)
        ...     return float("4" in reply["content"])
        >>> [len(group) for group in EpisodeCollector(engine, agent, ["2 + 2?"], group_size=3)]
        [3]
    """

    def __init__(
        self,
        engines: object,
        agent: Agent | None = None,
        rows: Iterable[object] | None = None,
        *,
        env: Callable[[], EnvBase] | None = None,
        group_size: int = 1,
        concurrency: int = 32,
        episode_timeout: float = 600.0,
        max_staleness: int | None = None,
        max_turns: int = 16,
        sampling: Json | None = None,
        weight_updater: object = None,
        replay_buffer: ReplayBuffer | None = None,
    ) -> None:
        self.closed = True
        if (agent is None) == (env is None) or rows is None:
            raise TypeError("An EpisodeCollector needs rows, and either an agent or an env.")
        if min(group_size, concurrency, episode_timeout, max_turns) <= 0 or (max_staleness or 0) < 0:
            raise ValueError(
                "group_size, concurrency, episode_timeout and max_turns must be positive, and max_staleness at least 0."
            )
        super().__init__()
        self._closing: list[Callable[[], object]] = []
        if env is not None:
            from .env_agent import EnvAgent

            if isinstance(env, torch.nn.Module):
                raise TypeError(
                    "env is a function that makes an environment: each running episode needs its own."
                )
            agent = EnvAgent(env, max_turns)
            self._closing.append(agent.close)
        assert agent is not None
        self.policy = pool = engines if isinstance(engines, EnginePool) else EnginePool(engines)
        if pool is not engines:
            self._closing.append(pool.close)
        pool.episode(**sampling or {}).close()  # Wrong options show here, and not in each episode.
        if env is None:
            pool.serve()
        self._runner = _Runner(
            lambda: pool.episode(**sampling or {}), agent, group_size, concurrency, episode_timeout
        )
        self._rows, self._max_staleness = rows, max_staleness
        self._handed_below, self._handed = 0, set[int]()
        self._thread: LoopThread | None = None
        self._filler: threading.Thread | None = None
        self._error: BaseException | None = None
        self.total_frames, self.replay_buffer, self.closed = -1, replay_buffer, False
        self.weight_updater = weight_updater

    @property
    def pool(self) -> EnginePool:
        return self.policy

    def __len__(self) -> int:
        raise TypeError("An EpisodeCollector has no length: it ends when its rows do.")

    def __bool__(self) -> bool:
        return True

    def iterator(self) -> Iterator[TensorDictBase | None]:
        runner = self._runner
        if self._thread is None and not self.closed:
            self._thread = LoopThread("episodes")
            weakref.finalize(self, self._thread.close)
            below, handed = self._handed_below, set(self._handed)
            left = (
                item for item in itertools.islice(enumerate(self._rows), below, None) if item[0] not in handed
            )
            self._thread.submit(runner.run(left))
        # Each episode has a deadline, so this wait has one too.
        while not self.closed and isinstance(group := runner.ready.get(), Group):
            assert self._thread is not None and self.pool._running is not None
            rows = group_rows(group.episodes, group.number)
            behind = self.pool._running[1].newest_version - int(rows["weight_version"].min())
            fresh = self._max_staleness is None or behind <= self._max_staleness
            self._thread.submit(runner.judge(group, fresh))
            if not fresh:
                runner.counts["stale"] += 1
                continue
            if self.replay_buffer is not None:
                self.replay_buffer.extend(rows)
            self._note_handed(group.number)
            yield rows if self.replay_buffer is None else None
        if not self.closed:
            runner.ready.put(group)  # For whoever iterates again.
            if isinstance(group, BaseException):
                raise group

    def _note_handed(self, number: int) -> None:
        self._runner.counts["groups"] += 1
        self._handed.add(number)
        while self._handed_below in self._handed:
            self._handed.remove(self._handed_below)
            self._handed_below += 1

    def start(self) -> None:
        """Fill the replay buffer on a thread, until the rows end. :meth:`async_shutdown` raises what stopped it."""
        if self.replay_buffer is None:
            raise RuntimeError("start() needs a replay_buffer.")

        def fill() -> None:
            try:
                collections.deque(self.iterator(), maxlen=0)
            except BaseException as error:
                if not self.closed:
                    logger.error("The episode collector has stopped: %s", error)
                    self._error = error

        self._filler = self._filler or spawn(fill, name="episode-writer")

    def async_shutdown(self, timeout: float | None = None, close_env: bool = True) -> None:
        self.shutdown(timeout)
        if self._error is not None:
            raise self._error

    def stats(self) -> dict[str, int]:
        """Episodes ``running``, finished (``episodes``) and ``failed``; ``groups``, and ``stale`` ones."""
        return {
            name: self._runner.counts[name] for name in ("running", "episodes", "failed", "groups", "stale")
        }

    def shutdown(
        self, timeout: float | None = None, close_env: bool = True, raise_on_error: bool = True
    ) -> None:
        """Cancel the running episodes. A pool that was passed in stays open."""
        if self.closed:
            return
        self.closed = True
        self._runner.ready.put(None)
        if self._thread is not None:
            self._thread.close()
        if self._filler is not None and self._filler is not threading.current_thread():
            self._filler.join(timeout or 10)
        for close in self._closing:
            close()

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        """Engines have seeds of their own, and episodes interleave differently in each run."""
        return seed

    def state_dict(self) -> collections.OrderedDict[str, object]:
        """Which prompts were handed over. A new collector that loads this before it starts skips them."""
        return collections.OrderedDict(below=self._handed_below, others=sorted(self._handed))

    def load_state_dict(self, state_dict: Json) -> None:
        self._handed_below, self._handed = state_dict["below"], set(state_dict["others"])
