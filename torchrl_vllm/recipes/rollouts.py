"""The recipe's use of an ``EpisodeCollector``: it plays what the schedule assigns, and writes it to the replay node."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import logging
import math
import os
import signal
import time
import traceback
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple, cast

import torch

from .. import Engine, EngineError, EnginePool, Episode, EpisodeCollector, Group, Outcome, RemoteReplayBuffer
from ..errors import NotFiniteError, ReplayError
from ..net import process, rpc
from ..net.messages import Json, Request
from ..net.threads import spawn
from ..rollouts.play import call_users
from ..rollouts.rows import chains
from ..rollouts.scores import Scores
from . import stored_groups
from .conversations import PromptRow, Renderer
from .keys import Config
from .rewards import PART, Answer, Rewards, Spelling
from .schedule import Ticket
from .user_code import import_advantage, import_agent

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger("torchrl_vllm")

_EPISODES_AT_ONCE = 256  # Of an agent, each of which may have a thread.
_TRAINER_SECONDS = 3600.0  # For the trainer or its node to answer.


class _Work(NamedTuple):
    """A row, for the collector."""

    prompt: PromptRow
    step: int
    ticket: Ticket | None = None
    began: float = 0.0


class _Turnstile:
    """Lets groups through in the order of their numbers."""

    def __init__(self) -> None:
        self._next, self._changed = 0, asyncio.Condition()

    @contextlib.asynccontextmanager
    async def turn(self, number: int) -> AsyncIterator[None]:
        async with self._changed:
            await self._changed.wait_for(lambda: self._next == number)
            yield
            self._next += 1
            self._changed.notify_all()


class Rollouts:
    def __init__(
        self,
        config: Config,
        tokenizer: PreTrainedTokenizerBase,
        engines: list[Engine],
        rewards: Rewards,
        agent: Callable[..., object] | None,
    ) -> None:
        self._config, self._tokenizer, self._rewards, self._agent = config, tokenizer, rewards, agent
        self._renderer = Renderer(config, tokenizer)
        self._advantage = import_advantage(config.advantage) if config.advantage else None
        self.pool = EnginePool(
            engines, tokenizer=tokenizer, tool_parser=config.rollout.tool_parser, timeout=config.sync.timeout
        )
        self._collectors: list[EpisodeCollector] = []
        self._closed = False

    def close(self) -> None:
        self._closed = True
        for collector in list(self._collectors):
            collector.shutdown()
        self.pool.close()

    def evaluate(self, prompts: list[PromptRow], step: int, version: int) -> list[list[Json]]:
        """For each prompt, in their order, the records of its samples."""
        config, work = self._config, [_Work(prompt, step) for prompt in prompts]
        groups = list(
            self._groups(work, config.evaluation.samples_per_prompt, config.evaluation_temperature, True)
        )
        if any(group.weight_version is not None and group.weight_version < version for group in groups):
            raise EngineError(f"The engines have not reached version {version}.")
        return [self._records(group) for group in sorted(groups, key=lambda group: group.number)]

    def fill(
        self,
        prompts: Mapping[str, PromptRow],
        assign: Callable[[], Ticket | None],
        buffer: RemoteReplayBuffer,
        index: int,
    ) -> None:
        """Write each group as soon as it is whole, until this is closed."""

        def assigned() -> Iterator[_Work]:
            while not self._closed:
                if ticket := assign():
                    yield _Work(prompts[ticket.name], ticket.born, ticket, time.time())

        rollout, in_order = self._config.rollout, self._config.mode == "sync"
        for group in self._groups(assigned(), rollout.samples_per_prompt, rollout.temperature, in_order):
            work = cast(_Work, group.row)
            assert work.ticket is not None
            note = stored_groups.Note(work.ticket, index, work.began, time.time(), group.weight_version)
            buffer.extend(stored_groups.pack(group, note, self._records(group)))

    def _groups(
        self, work: Iterable[_Work], size: int, temperature: float, in_order: bool
    ) -> Iterator[Group]:
        """With ``in_order``, a reward that may keep state gets the groups in the order of their prompts."""
        rollout, turnstile = self._config.rollout, _Turnstile()
        sampling: Json = {"max_tokens": rollout.max_new_tokens, "temperature": temperature}
        if rollout.stop:
            sampling["stop"] = rollout.stop

        async def play(episode: Episode, work: _Work) -> object:
            assert self._agent is not None
            return await call_users(self._agent, episode, copy.deepcopy(work.prompt.row))

        async def score(group: Group) -> list[Scores]:
            work = cast(_Work, group.row)
            answers = [Answer(o.completion, o.token_ids) for o in group.episodes]
            turn = turnstile.turn(group.number) if in_order else contextlib.nullcontext()
            return await self._rewards.score(work.prompt.row, answers, work.step, turn)

        async def tokens(work: _Work) -> list[int]:
            return self._renderer.tokens(work.prompt)

        if self._agent:
            sampling["chat_template_kwargs"] = rollout.chat_template_kwargs
            how: Json = {"agent": play, "failure_reward": rollout.failure_reward}
            how |= {"concurrency": _EPISODES_AT_ONCE, "episode_timeout": rollout.episode_timeout}
        else:  # The schedule bounds their number, and the pool and the rewards have deadlines of their own.
            how = {"prompt": tokens, "reward": score, "episode_timeout": math.inf}
            how["concurrency"] = max(
                _EPISODES_AT_ONCE, 2 * self._config.rows_per_step * (rollout.max_staleness + 1)
            )
        collector = EpisodeCollector(
            self.pool, rows=work, group_size=size, sampling=sampling, advantage=self._advantage, **how
        )
        self._collectors.append(collector)
        try:
            for group in collector.groups():
                for error in (outcome.error for outcome in group.failures):
                    if isinstance(error, EngineError) and not isinstance(error, NotFiniteError):
                        raise error  # The prompt has not had its chance.
                yield group
        finally:
            collector.shutdown()
            self._collectors.remove(collector)

    def _records(self, group: Group) -> list[Json]:
        prompt = cast(_Work, group.row).prompt
        return [self._record(prompt, outcome) for outcome in group.episodes + group.failures]

    def _record(self, prompt: PromptRow, outcome: Outcome) -> Json:
        """A line of ``completions.jsonl``."""
        if self._agent:
            parts = {
                "agent": outcome.reward,
                **{f"agent/{key}": value for key, value in outcome.scores.items()},
            }
        else:
            parts = {key.removeprefix(PART): value for key, value in outcome.scores.items()}
        record = {
            "prompt": prompt.row["prompt"],
            "completion": self._said(outcome) if self._agent else outcome.completion,
            "rewards": parts,
            "tokens": len(outcome.token_ids),
            "rows": outcome.rows,
            "finish_reason": outcome.finish_reason,
            "reward": outcome.reward,
            "advantage": outcome.advantage,
        }
        if prompt.row.get("data_source") not in (None, ""):
            record["data_source"] = str(prompt.row["data_source"])
        if outcome.error is not None:
            record["error"] = "".join(traceback.format_exception_only(outcome.error)).strip()
            record["transcript"] = outcome.messages
        return record

    def _said(self, outcome: Outcome) -> str:
        """Each of an agent's conversations, from its first reply on."""
        return "\n".join(
            self._tokenizer.decode(chain[-1].tokens[chain[0].start :]) for chain in chains(outcome.turns)
        )


class Briefing(NamedTuple):
    """What a collector's process needs besides the engines. It reads no prompt file, which may have changed."""

    config: Config
    prompts: Mapping[str, PromptRow]
    spelling: Spelling


class Assign(Request[Ticket | None]):
    """From a collector to the trainer: which group is it to start?"""

    collector: int


class ReportFailure(Request[None]):
    error: BaseException


@contextlib.contextmanager
def run_collector(
    briefing: Briefing, engines: list[Engine], node: str, trainer: str, index: int
) -> Iterator[int]:
    """The body of a collector's own process. It ends if it loses its engines or the node, and is then replaced."""
    from transformers import AutoTokenizer

    torch.set_num_threads(1)
    config, client = briefing.config, rpc.Client(trainer)
    agent = import_agent(config.agent) if config.agent else None
    rewards = Rewards(config, briefing.spelling)
    rollouts = Rollouts(config, AutoTokenizer.from_pretrained(config.model), engines, rewards, agent)

    def assign() -> Ticket | None:
        return client.ask(Assign(index), _TRAINER_SECONDS)

    def work() -> None:
        try:
            rollouts.fill(briefing.prompts, assign, RemoteReplayBuffer(node, timeout=_TRAINER_SECONDS), index)
        except (EngineError, ReplayError, ConnectionError) as error:
            logger.warning("Collector %d is ending: %s", index, error)
            os.kill(os.getpid(), signal.SIGTERM)
        except BaseException as error:  # Another collector would only raise it again.
            client.ask(ReportFailure(error), _TRAINER_SECONDS)

    with contextlib.closing(rewards), contextlib.closing(rollouts):
        process.run_once_ready(lambda _: spawn(work, name="collector"))
        yield os.getpid()
