"""Turns prompts into scored rollouts in the replay buffer, through the engine pool."""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
import os
import statistics
import time
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase, lazy_stack

from .. import Completion, Engine, EngineError, EnginePool, EpisodeError, RemoteReplayBuffer, ReplayError
from ..collectors.episodes import run_episode
from ..net import rpc
from ..net.loop import LoopThread
from ..net.messages import Json
from ..net.threads import spawn
from .keys import Config
from .prompts import Row
from .rewards import Answer, Score
from .task import Task

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger("torchrl_vllm")
# Exit codes. A collector whose own code raised would only raise again.
REPLACEABLE, BROKEN = 3, 4
_EPISODES_AT_ONCE = 256


class Rollout(NamedTuple):
    """One completion or episode. Each of its rows has ``tokens``, and for each ``sampled`` and ``log_probs``."""

    rows: list[dict[str, torch.Tensor]]
    reward: float | None
    version: int
    record: Json
    """For ``completions.jsonl``."""


class Rollouts:
    def __init__(
        self,
        config: Config,
        task: Task,
        tokenizer: PreTrainedTokenizerBase,
        engines: list[Engine],
        index: int = 0,
    ) -> None:
        self._config, self._task, self._tokenizer, self._index = config, task, tokenizer, index
        self.pool = EnginePool(engines, tokenizer=tokenizer, timeout=config.sync.timeout)
        self._loop, self._episodes = LoopThread("rollouts"), asyncio.Semaphore(_EPISODES_AT_ONCE)
        if task.agent:
            self.pool.serve()

    def close(self) -> None:
        self._loop.close()
        self.pool.close()

    def collect(self, number: int, buffer: RemoteReplayBuffer) -> None:
        """Write one batch, whole. The buffer hands it out as one group."""
        rollout, began = self._config.rollout, time.time()
        groups = self.run(self._task.batch(number), rollout.samples_per_prompt, rollout.temperature, number)
        span = torch.tensor([self._index, began, time.time()], dtype=torch.float64)
        size, rows = sum(len(each.rows) for group in groups for each in group), []
        for place, group in enumerate(groups):
            for each, advantage in zip(group, advantages([each.reward for each in group]), strict=True):
                record = json.dumps(
                    {"group": place, **each.record, "reward": each.reward, "advantage": advantage}
                )
                truncated = each.record["finish_reason"] == "length"
                shared = {
                    "batch": number,
                    "batch_rows": size,
                    "generated": span,
                    "weight_version": each.version,
                }
                shared |= {"advantage": advantage, "truncated": truncated}
                rows += [
                    TensorDict({**row, **shared, "record": record * (n == 0)})
                    for n, row in enumerate(each.rows)
                ]
        buffer.extend(lazy_stack(rows))

    def run(self, prompts: Sequence[Row], count: int, temperature: float, step: int) -> list[list[Rollout]]:
        """``count`` rollouts of each prompt. Each group is scored as soon as it is there."""
        rollout = self._config.rollout
        # No top-p or top-k: the trainer could not reproduce the distribution that was sampled from.
        sampling: Json = {"max_tokens": rollout.max_new_tokens, "temperature": temperature}
        sampling |= {"stop": rollout.stop} if rollout.stop else {}
        if self._task.agent:
            return self._loop.submit(self._play(prompts, count, sampling)).result()
        with contextlib.ExitStack() as stack:
            started = []
            for row in prompts:
                tokens = self._task.tokens(row, self._tokenizer)
                generating = self.pool.submit(tokens, n=count, detokenize=bool(rollout.stop), **sampling)
                scoring = self._loop.submit(self._score_at_once(row, generating, step))
                stack.callback(scoring.cancel)
                stack.callback(generating.cancel)
                started.append((row, generating, scoring))
            # The pool and the rewards have deadlines of their own.
            return [
                self._finish(row, generating.result(), scoring, step) for row, generating, scoring in started
            ]

    def _answers(self, completions: list[Completion]) -> list[Answer]:
        decode, stops = self._tokenizer.decode, self._config.rollout.stop
        return [
            Answer(c.text if stops else decode(c.token_ids, skip_special_tokens=True), c.token_ids)
            for c in completions
        ]

    async def _score_at_once(
        self, row: Row, generating: Future[list[Completion]], step: int
    ) -> dict[str, list[Score]]:
        if not (rewards := [reward for reward in self._task.rewards if not reward.serial]):
            return {}
        answers = self._answers(await asyncio.wrap_future(generating))
        scores = await asyncio.gather(*(reward.score_at_once(row, answers, step) for reward in rewards))
        return {reward.name: own for reward, own in zip(rewards, scores, strict=True)}

    def _finish(
        self, row: Row, completions: list[Completion], scoring: Future[dict[str, list[Score]]], step: int
    ) -> list[Rollout]:
        rewards, answers = self._task.rewards, self._answers(completions)
        scores = {reward.name: reward.score(row, answers, step) for reward in rewards if reward.serial}
        scores |= scoring.result()
        group = []
        for index, (completion, answer) in enumerate(zip(completions, answers, strict=True)):
            own = {reward.name: scores[reward.name][index] for reward in rewards}
            named = {
                f"{n}/{key}".removesuffix("/score"): value for n, s in own.items() for key, value in s.items()
            }
            record = {"prompt": row["prompt"], "completion": answer.text, "rewards": named}
            record |= {"tokens": len(completion.token_ids), "finish_reason": completion.finish_reason}
            reward = self._task.total(list(own.values()))
            group.append(Rollout([_row_of(completion)], reward, min(completion.token_versions), record))
        return group

    async def _play(self, prompts: Sequence[Row], count: int, sampling: Json) -> list[list[Rollout]]:
        """An episode that fails is left out of its group."""
        rollout, agent, errors = self._config.rollout, self._task.agent, list[Exception]()
        assert agent is not None

        async def play(row: Row) -> list[Rollout]:
            async with self._episodes:
                episode = self.pool.episode(chat_template_kwargs=rollout.chat_template_kwargs, **sampling)
                try:
                    return [
                        self._of_episode(
                            row, await run_episode(episode, agent, dict(row), rollout.episode_timeout)
                        )
                    ]
                except Exception as error:
                    logger.warning("An episode failed: %r", error, exc_info=None if errors else error)
                    errors.append(error)
                    return []

        played = await asyncio.gather(
            *(asyncio.gather(*(play(row) for _ in range(count))) for row in prompts)
        )
        if len(errors) == len(prompts) * count:
            kind = EngineError if any(isinstance(error, EngineError) for error in errors) else EpisodeError
            raise kind(f"All {len(errors)} episodes of a batch failed, the last with {errors[-1]!r}")
        return [[each for found in group for each in found] for group in played]

    def _of_episode(self, prompt: Row, episode: TensorDictBase) -> Rollout:
        keys = {
            "tokens": ("tokens", "full"),
            "sampled": ("masks", "all_assistant_mask"),
            "log_probs": ("log_probs", "full"),
        }
        rows = [{name: row[key] for name, key in keys.items()} for row in episode.unbind(0)]
        reward = float(episode[0]["next", "reward"])
        said = (self._tokenizer.decode(row["tokens"][int(row["sampled"].int().argmax()) :]) for row in rows)
        record = {"prompt": prompt["prompt"], "completion": "\n".join(said), "rewards": {"agent": reward}}
        record |= {
            "tokens": sum(int(row["sampled"].sum()) for row in rows),
            "finish_reason": episode[-1]["finish_reason"],
        }
        return Rollout(rows, reward, int(episode["weight_version"].min()), record)


def _row_of(completion: Completion) -> dict[str, torch.Tensor]:
    tokens, start = (
        torch.tensor(completion.prompt_token_ids + completion.token_ids),
        len(completion.prompt_token_ids),
    )
    log_probs = torch.tensor([0.0] * start + completion.logprobs)
    return {"tokens": tokens, "sampled": torch.arange(len(tokens)) >= start, "log_probs": log_probs}


def advantages(rewards: list[float | None]) -> list[float]:
    """Against the others of the group. A rollout without a reward has none."""
    known = [reward for reward in rewards if reward is not None]
    if len(set(known)) < 2:
        return [0.0] * len(rewards)
    mean, spread = statistics.fmean(known), statistics.stdev(known) + 1e-4
    return [0.0 if reward is None else (reward - mean) / spread for reward in rewards]


@contextlib.contextmanager
def run_collector(
    config: Config, engines: list[Engine], address: str, schedule: str, context: int | None, index: int
) -> Iterator[int]:
    """The body of a collector's own process. It generates the batches that the ``schedule`` gives it."""
    from transformers import AutoTokenizer

    torch.set_num_threads(1)
    task, tokenizer = Task(config), AutoTokenizer.from_pretrained(config.model)
    if config.rollout.long_prompts == "skip":
        task.fit(tokenizer, context)
    buffer, trainer = RemoteReplayBuffer(address, timeout=3600), rpc.Client(schedule)
    rollouts = Rollouts(config, task, tokenizer, engines, index)

    def work() -> None:
        try:
            while True:
                if (number := trainer.call("assign", config.sync.timeout, collector=index)) is not None:
                    rollouts.collect(number, buffer)
        except BaseException as error:
            traceback.print_exc()
            os._exit(REPLACEABLE if isinstance(error, EngineError | ReplayError) else BROKEN)

    spawn(work, name="collector")
    yield os.getpid()
