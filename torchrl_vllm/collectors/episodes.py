"""EpisodeCollector: keeps episodes running, each at its own pace, and hands over whole groups."""

from __future__ import annotations

import collections
import itertools
import logging
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from tensordict import TensorDictBase
from torchrl.collectors import BaseCollector

from ..net.loop import LoopThread
from ..net.messages import Json
from ..net.threads import spawn
from ..replay.client.calls import NoAnswerError
from ..replay.client.interface import BufferInterface
from ..rollouts.episode import Episode
from ..rollouts.groups import Group
from ..rollouts.pool import EnginePool
from ..rollouts.runner import Rules, Runner

if TYPE_CHECKING:
    from torchrl.data import ReplayBuffer
    from torchrl.envs import EnvBase

logger = logging.getLogger("torchrl_vllm")

_WRITE_SECONDS = 5.0  # For one attempt, so that a shutdown is noticed.
_SILENT_NODE_SECONDS = 3600.0


class EpisodeCollector(BaseCollector):
    """A TorchRL collector of episodes. Each batch is one prompt's group, handed over as soon as it is whole.

    Its rows are those of :meth:`Episode.finish`, with ``advantage`` (over the group's other episodes),
    ``group``, ``group_size`` (in rows), ``episode`` and ``prompt_index``. An episode that raises or times out
    is logged and left out of its group. Sampling options that only reshape the model's distribution, such as
    ``top_p``, are overridden.

    Args:
        engines: An :class:`EnginePool`, or engines to make one of.
        agent: ``async def agent(episode, row) -> reward``. A plain function runs on a thread. The reward is a
            number, or a dict with a ``score``.
        rows: The prompts, as any iterable. The collector ends when it does.
        env: In place of ``agent``, a function that makes a history-mode ``ChatEnv`` of batch size 1. A row is
            its query, or a mapping for its ``reset``. An episode ends when it is done or adds no message.
        group_size: Episodes for each prompt.
        concurrency: Episodes to keep running.
        episode_timeout: Seconds for one episode, and again for a call of ``reward``.
        max_staleness: Start only as many groups as can be used within this many versions. One that is older all
            the same runs again, up to twice.
        max_turns: For ``env``.
        sampling: For :meth:`EnginePool.episode`.
        weight_updater: What ``update_policy_weights_()`` calls.
        replay_buffer: Gets each group, and iterating then yields None. :meth:`start` fills it in the background.
        prompt: In place of ``agent``, a function from a row to text, messages or token ids. Each reply is an
            episode of one turn, and one request makes all of a group's. It needs ``reward``.
        reward: ``reward(group)`` gives a reward, or None, for each of a :class:`Group`'s ``episodes``.
        failure_reward: With it, an agent's episode that fails keeps its rows, and gets this reward.
        advantage: ``advantage(rewards)`` gives a number for each reward of a group that has at least two. By default
            it is the reward less their mean, over their standard deviation.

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
        agent: Callable[[Episode, Any], object] | None = None,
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
        prompt: Callable[[Any], object] | None = None,
        reward: Callable[[Group], object] | None = None,
        failure_reward: float | None = None,
        advantage: Callable[[list[float]], object] | None = None,
    ) -> None:
        self.closed = True
        if [agent, env, prompt].count(None) != 2 or rows is None or (prompt and not reward):
            raise TypeError("An EpisodeCollector needs rows, and an agent, an env, or a prompt and a reward.")
        if failure_reward is not None and not math.isfinite(failure_reward):
            raise ValueError(f"failure_reward is a finite number, not {failure_reward}.")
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
        self.policy = pool = engines if isinstance(engines, EnginePool) else EnginePool(engines)
        if pool is not engines:
            self._closing.append(pool.close)
        sampling = dict(sampling or {})
        pool.episode(training=True, **sampling).close()  # Wrong options show here, and not in each episode.
        if env is None and prompt is None:
            pool.serve()
        rules = Rules(
            agent,
            prompt,
            reward,
            failure_reward,
            sampling,
            group_size,
            concurrency,
            episode_timeout,
            max_staleness,
            advantage,
        )
        self._runner, self._rows = Runner(pool, rules), rows
        self._unwritten: Group | None = None
        self._started = False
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
        while group := self._unwritten or self._next_group():
            rows = group.rows()
            if rows is not None and self.replay_buffer is not None:
                self._unwritten = group  # If the buffer raises, whoever iterates again tries again.
                self._write(rows, self.replay_buffer)
                self._unwritten = None
            self._note_handed(group)
            if rows is not None:
                yield rows if self.replay_buffer is None else None

    def groups(self) -> Iterator[Group]:
        """In place of iterating: each prompt's :class:`Group`, with its failures, also if it has no rows."""
        while group := self._next_group():
            self._note_handed(group)
            yield group

    def _next_group(self) -> Group | None:
        runner = self._runner
        if self._thread is None and not self.closed:
            self._thread = LoopThread("episodes")
            weakref.finalize(self, self._thread.close)
            below, handed = self._handed_below, set(self._handed)
            left = (
                item for item in itertools.islice(enumerate(self._rows), below, None) if item[0] not in handed
            )
            self._thread.submit(runner.run(left))
        runner.wanted = True
        while not self.closed and self._thread is not None:
            group = runner.ready.get()  # Each episode has a deadline, so this wait has one too.
            if self.closed:
                break
            if not isinstance(group, Group):
                runner.ready.put(group)  # For whoever iterates again.
                if group is None:
                    break
                raise group
            if runner.judge(group):
                return group
        return None

    def _write(self, rows: TensorDictBase, buffer: ReplayBuffer) -> None:
        """A started collector waits for a trainer that holds writers back, or that is stopped with its node."""
        if not self._started or not isinstance(buffer, BufferInterface):
            buffer.extend(rows)
            return
        answered = time.monotonic()
        while True:
            try:
                buffer.extend(rows, timeout=_WRITE_SECONDS)
                return
            except TimeoutError as error:
                if not isinstance(error, NoAnswerError):
                    answered = time.monotonic()
                if self.closed or time.monotonic() - answered > _SILENT_NODE_SECONDS:
                    raise

    def _note_handed(self, group: Group) -> None:
        self._runner.counts["groups"] += group.weight_version is not None
        self._handed.add(group.number)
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

        self._started = True
        self._filler = self._filler or spawn(fill, name="episode-writer")

    def async_shutdown(self, timeout: float | None = None, close_env: bool = True) -> None:
        self.shutdown(timeout)
        if self._error is not None:
            raise self._error

    def stats(self) -> dict[str, int]:
        """Episodes ``running``, finished (``episodes``) and ``failed``; ``groups``, and ``stale`` ones.

        ``rows`` are those of the finished episodes. There are more of them if an agent rewrites its history.
        """
        names = ("running", "episodes", "rows", "failed", "groups", "stale")
        return {name: self._runner.counts[name] for name in names}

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
