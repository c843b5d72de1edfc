"""TorchRL's history mode: each turn's token ids extend the last turn's, and line up with the rendered history."""

from __future__ import annotations

import functools
import logging
import re
from typing import TYPE_CHECKING, NamedTuple

import torch
from tensordict import TensorDictBase
from torchrl.data.llm import History
from torchrl.envs.llm.transforms import IncrementalTokenizer
from torchrl.modules.llm.policies import ChatHistory

from ..net.messages import Json
from ..rollouts.chat.encoding import MARK, Encoder
from .history_text import TextKeeping, encoder_for
from .masks import shared_length

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger("torchrl_vllm")


def messages_of(history: History) -> list[Json]:
    messages = history.view(-1).tolist(tolist_first=True)
    return [message for message in messages if message["role"] != "<none>"]


def with_reply(prompt: History, content: str) -> ChatHistory:
    reply = History(role="assistant", content=content)
    history = ChatHistory(prompt=prompt, full=prompt.append(reply, inplace=False))
    history.response = reply
    return history


class Closed(NamedTuple):
    """A finished turn. ``kept`` of the tokens in ``full`` are the prompt's and the sampled ones, in their places."""

    history: ChatHistory
    full: list[int]
    kept: int


class Turns:
    """A policy's chat template. With ``retokenize``, a turn's tokens are always the rendered history's."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, template: Json, retokenize: bool) -> None:
        self._tokenizer, self._template, self._retokenize = tokenizer, template, retokenize
        self._warned = False

    @property
    def _encoder(self) -> Encoder:
        return encoder_for(self._tokenizer, self._template["chat_template"])

    def _render(self, history: History, prompting: bool) -> str:
        """With marks in the outside text."""
        marking = TextKeeping(self._tokenizer, leaves_marks=True)
        return history.apply_chat_template(
            tokenizer=marking, add_generation_prompt=prompting, **self._template
        )

    def decode(self, tokens: list[int]) -> str:
        return self._encoder.decode(tokens)

    def _extend(self, tokens: list[int], text: str) -> list[int] | None:
        """``tokens`` and more that together spell ``text``, if it begins with them."""
        if not tokens or not text.replace(MARK, "").startswith(known := self.decode(tokens)):
            return None
        place = len(known)
        for mark in re.finditer(MARK, text):
            if mark.start() < place:
                place += len(MARK)
        return tokens + self._encoder.after(tokens[-1], text[place:])

    def is_forged(self, history: History, tokens: list[int]) -> bool:
        """Whether these are the history's tokens, but with control tokens where a message only spells them."""
        if all(self._encoder.marked(message) == message for message in messages_of(history)):
            return False
        return self.decode(tokens) == self._render(history, prompting=True).replace(MARK, "")

    def prompt(self, history: History, last_turn: list[int]) -> list[int]:
        """``last_turn`` is what the environment carried over, which may be another episode's."""
        text = self._render(history, prompting=True)
        return self._extend(last_turn, text) or self._encoder.encode(text)

    def close(self, prompt: History, tokens: list[int], response: list[int], stopped: bool) -> Closed:
        """The template writes the token that ends a turn, so the message must not have it too."""
        has_end = stopped and not self._tokenizer.decode(response[-1:], skip_special_tokens=True)
        history = with_reply(prompt, self.decode(response[:-1] if has_end else response))
        sampled, text = tokens + response, self._render(history.full, prompting=False)
        full = self._extend(sampled, text) or sampled
        if self._retokenize and full != (rendered := self._encoder.encode(text)):
            kept = shared_length(sampled, rendered)
            if kept < len(sampled) and not self._warned:
                self._warned = True
                logger.warning(
                    "A reply's text tokenizes otherwise than it was sampled, so its tokens from there on are masked "
                    "off. For a trainer in tokens mode, retokenize=False on the policy keeps them."
                )
            return Closed(history, rendered, kept)
        return Closed(history, full, len(sampled))


def fit(values: torch.Tensor, closed: Closed, filler: float) -> torch.Tensor:
    """Values for the sampled tokens, at the length of the closed turn."""
    return torch.cat([values[: closed.kept], values.new_full((len(closed.full) - closed.kept,), filler)])


class _ReadAsLists:
    def __init__(self, td: TensorDictBase) -> None:
        self.get = functools.partial(td.get, as_list=True)


def mend_incremental_tokenizer() -> None:
    """TorchRL 0.15's reads the last turn's tokens as one tensor, which fails unless all rows have one length."""
    step = IncrementalTokenizer._step
    if not hasattr(step, "__wrapped__"):

        @functools.wraps(step)
        def ragged_step(
            self: IncrementalTokenizer, td: TensorDictBase, following: TensorDictBase
        ) -> TensorDictBase:
            return step(self, _ReadAsLists(td), following)

        IncrementalTokenizer._step = ragged_step
