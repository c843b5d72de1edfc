"""What the model practises: prompts, and the functions that score an answer or run an episode."""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
from typing import TYPE_CHECKING, Self

from ..errors import ConfigError
from ..rollouts.chat.template import Templates
from .answers import numeric_answers
from .conversations import PromptRow, Renderer, as_messages, plain_prompt
from .keys import Config
from .prompts import PromptFile, Row, read_prompt_file
from .rewards import Rewards, ground_truth, short_name
from .user_code import import_advantage, import_agent, import_loss, sources_of

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger("torchrl_vllm")


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


class Task:
    """Everything is read and checked here, before any engine starts. Closing it ends the rewards' processes.

    Attributes:
        prompts: In the order of the ``file``.
        validation: None unless there is such a file.
        digests: Of the prompts, of the reward's own source, and of the whole files that it is in.
        longest_prompt: In tokens, of those that :meth:`too_long` has let through.
    """

    def __init__(self, config: Config) -> None:
        self._config = config
        if config.prompts is None:
            sums = [{"prompt": f"What is {a} + {b}?", "answer": a + b} for a in range(10) for b in range(10)]
            self.file = PromptFile(sums, ["The built-in task"] * len(sums), spelling=(("answer", "answer"),))
        else:
            self.file = read_prompt_file(config.prompts, config.prompt_column, "train", config.encoding)
        self.agent = import_agent(config.agent) if config.agent else None
        advantage = import_advantage(config.advantage) if config.advantage else None
        if config.loss:
            import_loss(config.loss)
        self.longest_prompt = 0
        with contextlib.ExitStack() as stack:
            self.rewards = stack.enter_context(contextlib.closing(Rewards(config, self.file.spelling)))
            self.prompts, self.validation = self._checked(self.file), None
            if config.validation:
                self.validation = self._checked(
                    read_prompt_file(config.validation, config.prompt_column, "validation", config.encoding)
                )
            self.close = stack.pop_all().close
        paths = [config.agent] if config.agent else config.rewards
        sources = [sources_of(self.agent)] if self.agent else self.rewards.sources
        own = "".join(short_name(path) + source for path, (source, _) in zip(paths, sources, strict=True))
        self.digests = {
            "prompts": digest(json.dumps(self.file.with_totals, sort_keys=True, default=str)),
            "reward": digest(own) if sources and all(source for source, _ in sources) else "",
            "reward files": digest("".join(whole for _, whole in sources)),
        }
        if advantage:  # Stored rollouts have their advantages.
            self.digests["advantage"] = digest(sources_of(advantage)[1])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _checked(self, file: PromptFile) -> list[PromptRow]:
        if self.agent:
            return [
                PromptRow(r, place, as_messages(r["prompt"]))
                for r, place in zip(file.rows, file.places, strict=True)
            ]
        self.rewards.check(file)
        rows = file.rows if self._config.rewards else _with_numeric_answers(file)
        return [
            plain_prompt(row, place, file.is_data_set, self.rewards.names)
            for row, place in zip(rows, file.places, strict=True)
        ]

    def too_long(self, tokenizer: PreTrainedTokenizerBase, context: int | None) -> list[PromptRow]:
        """The prompts to skip, unless they are refused. An agent writes its own, and its tool parser must fit."""
        rollout, renderer = self._config.rollout, Renderer(self._config, tokenizer)
        try:
            Templates(tokenizer, rollout.tool_parser)
        except ValueError as error:
            raise ConfigError(f"rollout.tool_parser: {error}") from None
        limits = [n for n in (rollout.max_prompt_tokens, context and context - 1) if n]
        long, found = [], []
        for prompt in [] if self.agent else (*self.prompts, *(self.validation or ())):
            try:
                length = len(renderer.tokens(prompt))
            except Exception as error:  # A template may raise anything.
                raise ConfigError(f"{prompt.place}: {error}") from None
            if limits and length > min(limits):
                long.append(prompt)
                found.append(f"{prompt.place} has {length} tokens")
            else:
                self.longest_prompt = max(self.longest_prompt, length)
        if not long:
            return []
        more = f"; and {len(found) - 5} more" if len(found) > 5 else ""
        message = f"{'; '.join(found[:5])}{more}, over the limit of {min(limits)}"
        some_fit = bool(set(map(id, self.prompts)) - set(map(id, long)))
        if rollout.long_prompts == "refuse" or not some_fit:
            raise ConfigError(
                f"{message}. Shorten them, raise the limit (rollout.max_prompt_tokens, engine.options.max_model_len), "
                f"{'or set rollout.long_prompts to skip' if some_fit else 'or add shorter ones'}."
            )
        logger.warning("Skipping %d of the prompts: %s.", len(long), message)
        return long


def _with_numeric_answers(file: PromptFile) -> list[Row]:
    """For the default reward."""
    rows = []
    for row, place in zip(file.rows, file.places, strict=True):
        if (answer := row.get("answer", ground_truth(row))) is None:
            raise ConfigError(
                f"{place}: the reward last_number asks for 'answer', but the row offers only: {', '.join(row)}. "
                "Rename the column, or set reward."
            )
        rows.append({**row, "answer": answer})
    numbers = numeric_answers(file._replace(rows=rows))
    return [{**row, "answer": number} for row, number in zip(rows, numbers, strict=True)]
