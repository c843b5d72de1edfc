"""A TorchRL ``ChatEnv``, with its tool and reward transforms, as an agent."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from tensordict import NonTensorData, TensorDict, TensorDictBase, lazy_stack
from torch import Tensor

from ..net.threads import background
from ..rollouts.ask import Ask
from ..rollouts.episode import Episode
from .history import messages_of, with_reply

if TYPE_CHECKING:
    from torchrl.envs import EnvBase


class EnvAgent:
    """Each running episode has an environment to itself. Tools block, so environments step on threads."""

    def __init__(self, make_env: Callable[[], EnvBase], max_turns: int) -> None:
        self._make_env, self._max_turns = make_env, max_turns
        self._idle: list[EnvBase] = []

    async def __call__(self, episode: Episode, row: object) -> float:
        env = self._idle.pop() if self._idle else await asyncio.wrap_future(background(self._make_env))
        busy = background(self._reset, env, row)
        try:
            td, reward = await asyncio.wrap_future(busy), 0.0
            for _ in range(self._max_turns):
                messages = messages_of(td[0]["history"].prompt)
                [reply] = await episode.dialogue.turn(Ask(messages))
                # With its reasoning, which an environment's own parsers and rewards look for in the text.
                busy = background(self._step, env, td, reply.decoded.completion.text)
                td, gained, done = await asyncio.wrap_future(busy)
                reward += gained
                # Without a tool's result or another message, the model has nothing to answer.
                if done or len(messages_of(td[0]["history"].prompt)) == len(messages) + 1:
                    break
        except BaseException:
            busy.add_done_callback(lambda _: env.close(raise_if_closed=False))
            raise
        self._idle.append(env)
        return reward

    @staticmethod
    def _reset(env: EnvBase, row: object) -> TensorDictBase:
        if tuple(env.batch_size) != (1,) or env.input_mode != "history":
            raise ValueError('env must make a ChatEnv with batch_size=(1,) and input_mode="history".')
        if isinstance(row, TensorDictBase):
            return env.reset(lazy_stack([row.copy()]))
        columns = row if isinstance(row, Mapping) else {env.data_key: row}
        values = {k: v if isinstance(v, Tensor) else NonTensorData(v) for k, v in columns.items()}
        return env.reset(lazy_stack([TensorDict(values)]))

    @staticmethod
    def _step(env: EnvBase, td: TensorDictBase, content: str) -> tuple[TensorDictBase, float, bool]:
        row = td[0].copy()
        stepped = env.step(lazy_stack([row.set("history", with_reply(row["history"].prompt, content))]))
        reward = stepped.get(("next", "reward"), None)
        return (
            env.step_mdp(stepped),
            0.0 if reward is None else float(reward.sum()),
            bool(stepped["next", "done"].any()),
        )

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close(raise_if_closed=False)
