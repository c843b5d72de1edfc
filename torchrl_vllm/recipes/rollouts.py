"""A TorchRL collector that turns prompts into scored rollouts in the replay buffer."""

from __future__ import annotations

import contextlib
import os
import time
import traceback
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase, lazy_stack
from torchrl.collectors.llm import LLMCollector
from torchrl.envs.llm import ChatEnv
from torchrl.modules.llm.policies import Tokens

from .. import Engine, EngineError, RemoteReplayBuffer, ReplayError, vLLMPolicy
from ..net.threads import spawn
from .config import Config
from .task import Task


class PromptEnv(ChatEnv):
    """One turn: each prompt of a batch several times over, and a reward for each reply.

    It hands the policy token ids, so that no text is ever tokenized twice.
    """

    def __init__(self, config: Config, task: Task, tokenizer: Any, first: int, stride: int) -> None:
        super().__init__(input_mode="tokens", batch_size=(config.rows_per_step,), tokenizer=tokenizer)
        self._task, self._repeats = task, config.rollout.samples_per_prompt
        self._number, self._stride = first, stride

    def _reset(self, tensordict: TensorDictBase | None, **_: Any) -> TensorDictBase:
        rows = self._task.batch(self._number)
        self._rows = [row for row in rows for _ in range(self._repeats)]
        prompts = [torch.tensor(self._task.tokens(row, self.tokenizer)) for row in rows]
        return lazy_stack(
            [TensorDict(tokens=Tokens(prompt=p)) for p in prompts for _ in range(self._repeats)]
        )

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        self._number += self._stride
        results = []
        for row, turn in zip(self._rows, tensordict.unbind(0), strict=True):
            text = self.tokenizer.decode(turn["tokens", "response"], skip_special_tokens=True)
            results.append(
                TensorDict(
                    tokens=Tokens(prompt=turn["tokens", "full"]),
                    query=str(row["prompt"]),
                    completion=text,
                    reward=torch.tensor([self._task.reward(row, text)]),
                    done=torch.tensor([True]),
                )
            )
        return lazy_stack(results)


class Rollouts:
    """Each call of :meth:`collect` puts one batch into the buffer, with group-relative advantages."""

    def __init__(
        self,
        config: Config,
        engines: list[Engine],
        buffer: RemoteReplayBuffer,
        first_batch: int,
        index: int = 0,
        updater: Any = None,
    ) -> None:
        from transformers import AutoTokenizer

        tokenizer, rollout = AutoTokenizer.from_pretrained(config.model), config.rollout
        self._group, self._index, self._began = rollout.samples_per_prompt, index, 0.0
        # No top-p or top-k: the trainer could not reproduce the distribution that was sampled from.
        sampling = {"max_new_tokens": rollout.max_new_tokens, "temperature": rollout.temperature}
        self.policy = vLLMPolicy(
            engines,
            tokenizer=tokenizer,
            input_mode="tokens",
            generate_kwargs={**sampling, "prompt_logprobs": None, "detokenize": False},
            timeout=config.sync.timeout,
        )
        stride = rollout.collectors if config.mode == "async" else 1
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # About recurrent policies, and weight_updater=.
            self.collector = LLMCollector(
                PromptEnv(config, Task(config), tokenizer, first_batch + index, stride),
                policy=self.policy,
                dialog_turns_per_batch=config.rows_per_step,
                postproc=self._to_rows,
                replay_buffer=buffer,
                weight_updater=updater,
            )
        self._batches = iter(self.collector)

    def collect(self) -> None:
        self._began = time.time()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            next(self._batches)

    def _to_rows(self, batch: TensorDictBase) -> TensorDictBase:
        turns = batch.reshape(-1).unbind(0)
        rewards = torch.stack([turn["next", "reward"][0] for turn in turns]).view(-1, self._group)
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
        span = torch.tensor([self._index, self._began, time.time()], dtype=torch.float64)
        return lazy_stack(
            [
                TensorDict(
                    tokens={key: turn["tokens", key] for key in ("full", "response")},
                    log_probs={"response": turn["log_probs", "response"]},
                    query=turn["next", "query"],
                    completion=turn["next", "completion"],
                    reward=reward,
                    advantage=advantage.view(1, 1),
                    weight_version=turn["weight_version"],
                    generated=span,
                )
                for turn, reward, advantage in zip(turns, rewards.view(-1), advantages.view(-1), strict=True)
            ]
        )


@contextlib.contextmanager
def run_collector(
    config: Config, engines: list[Engine], address: str, first_batch: int, index: int
) -> Iterator[int]:
    """The body of a collector's own process. It generates until it is ended."""
    torch.set_num_threads(1)
    buffer = RemoteReplayBuffer(address, timeout=24 * 3600)  # Held back for as long as the trainer needs.
    rollouts = Rollouts(config, engines, buffer, first_batch, index)

    def work() -> None:
        try:
            while True:
                rollouts.collect()
        except BaseException as error:
            traceback.print_exc()
            os._exit(REPLACEABLE if isinstance(error, EngineError | ReplayError) else BROKEN)

    spawn(work, name="collector")
    yield os.getpid()


# Exit codes. A collector whose own code raised would only raise again.
REPLACEABLE, BROKEN = 3, 4
