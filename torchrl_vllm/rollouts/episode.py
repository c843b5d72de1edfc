"""An episode: messages in and out for the agent, and token ids for the engine and the trainer."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self

from ..errors import EpisodeError
from ..net.messages import Json
from .ask import openai_ask
from .dialogue import Dialogue
from .rows import make_rows

if TYPE_CHECKING:
    from tensordict import TensorDictBase


class Episode:
    """One run of an agent, from :meth:`EnginePool.episode`. As a context manager, it is dropped if not finished.

    A turn whose messages extend an earlier turn's gets that turn's token ids, plus what the chat template adds.

    Attributes:
        api_key: What a client needs to speak in this episode.
    """

    def __init__(self, dialogue: Dialogue, base_url: Callable[[], str]) -> None:
        self.dialogue, self.api_key, self._base_url = dialogue, dialogue.key, base_url

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def base_url(self) -> str:
        return self._base_url()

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
        return (await self.dialogue.turn(openai_ask(messages, tools, sampling)))[0].as_openai()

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
        turns = self.dialogue.end("has finished")
        if not turns:
            raise EpisodeError("This episode ended without a turn, so there is nothing to train on.")
        return lazy_stack(make_rows(turns, float(reward)))

    def close(self) -> None:
        """Drop the episode, unless it has ended, and abort its requests."""
        self.dialogue.close()
