"""What the model practises: prompts, and the functions that score an answer or run an episode."""

from __future__ import annotations

import contextlib
import hashlib
import inspect
import json
import logging
import random
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from ..errors import ConfigError
from .answers import last_number, numeric_answers
from .keys import Config
from .prompts import PromptFile, Row, read_prompt_file
from .rewards import Answer, Reward, Score, ground_truth, import_function

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger("torchrl_vllm")
_MOST_HELD_OUT = 256


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


def _short_name(path: str) -> str:
    return re.split("[:.]", path)[-1]


def _source_digest(paths: Sequence[str], functions: Sequence[Callable[..., object]]) -> str:
    with contextlib.suppress(OSError, TypeError):  # It has no source.
        if text := "".join(
            _short_name(p) + inspect.getsource(f) for p, f in zip(paths, functions, strict=True)
        ):
            return _digest(text)
    return ""


class Task:
    """Everything is read and checked here, before anything starts."""

    def __init__(self, config: Config) -> None:
        self._config = config
        if config.prompts is None:
            sums = [{"prompt": f"What is {a} + {b}?", "answer": a + b} for a in range(10) for b in range(10)]
            file = PromptFile(sums, ["The built-in task"] * len(sums), spelling=(("answer", "answer"),))
        else:
            file = read_prompt_file(config.prompts, config.prompt_column)
        paths = [config.agent] if config.agent else config.rewards
        functions = [import_function(path, "agent" if config.agent else "reward") for path in paths]
        self.digests = {
            "prompts": _digest(json.dumps(file.rows, sort_keys=True, default=str)),
            "reward": _source_digest(paths, functions),
        }
        self.agent, self.rewards = self._checked_agent(functions[0]) if config.agent else None, []
        if not config.agent:
            names = [_short_name(path) for path in paths]
            names = [name if names.count(name) == 1 else f"{name}_{n}" for n, name in enumerate(names, 1)]
            named = zip(names, functions, strict=True) if paths else [("last_number", last_number)]
            self.rewards = [Reward(name, function, config, file) for name, function in named]
        self._places: dict[int, str] = {}
        rows = self._checked_rows(file)
        random.Random(config.seed).shuffle(rows)
        if config.validation:
            self.rows = rows
            self.held_out = self._checked_rows(
                read_prompt_file(config.validation, config.prompt_column, "validation")
            )
        else:
            kept = min(int(config.held_out * len(rows)), _MOST_HELD_OUT)
            self.held_out, self.rows = rows[:kept], rows[kept:]

    def _checked_agent(self, agent: Callable[..., float]) -> Callable[..., float]:
        try:
            inspect.signature(agent).bind("episode", "row")
        except TypeError:
            raise ConfigError(
                f"The agent {self._config.agent} must take (episode, row), and return a reward."
            ) from None
        return agent

    def _checked_rows(self, file: PromptFile) -> list[Row]:
        by_default = not self._config.rewards and not self._config.agent
        if by_default:
            truths = (
                {} if "answer" in r or (t := ground_truth(r)) is None else {"answer": t} for r in file.rows
            )
            file = file._replace(
                rows=[{**row, **truth} for row, truth in zip(file.rows, truths, strict=True)]
            )
        for reward in self.rewards:
            reward.check(file)
        rows = list(file.rows)
        if by_default:
            rows = [{**row, "answer": n} for row, n in zip(rows, numeric_answers(file), strict=True)]
        self._places |= {id(row): place for row, place in zip(rows, file.places, strict=True)}
        return rows

    def fit(self, tokenizer: PreTrainedTokenizerBase, context: int | None) -> None:
        """Refuse or drop the prompts that are too long. An agent writes its own."""
        rollout = self._config.rollout
        limits = [n for n in (rollout.max_prompt_tokens, context and context - 1) if n]
        if self.agent:
            return
        long = {}
        for row in (*self.rows, *self.held_out):
            try:
                length = len(self.tokens(row, tokenizer))
            except Exception as error:  # A template may raise anything.
                raise ConfigError(f"{self._places[id(row)]}: the chat template refuses it: {error}") from None
            if limits and length > min(limits):
                long[id(row)] = length
        if not long:
            return
        found = [f"{place} has {long[key]} tokens" for key, place in self._places.items() if key in long]
        more = f"; and {len(found) - 5} more" if len(found) > 5 else ""
        message = f"{'; '.join(found[:5])}{more}, over the limit of {min(limits)}"
        self.rows, self.held_out = (
            [r for r in rows if id(r) not in long] for rows in (self.rows, self.held_out)
        )
        if rollout.long_prompts == "refuse" or not self.rows:
            raise ConfigError(
                f"{message}. Shorten them, raise the limit (rollout.max_prompt_tokens, engine.options.max_model_len), "
                f"{'or set rollout.long_prompts to skip' if self.rows else 'or add shorter ones'}."
            )
        logger.warning("Skipping %d of the prompts: %s.", len(long), message)

    def batch(self, number: int) -> list[Row]:
        """The prompts of one batch. It depends on nothing else, so a resumed run goes on where it was."""
        count, size = self._config.rollout.prompts_per_step, len(self.rows)
        positions = [divmod(position, size) for position in range(number * count, (number + 1) * count)]
        orders = {
            e: random.Random(f"{self._config.seed}/{e}").sample(range(size), size)
            for e in {e for e, _ in positions}
        }
        return [self.rows[orders[epoch][index]] for epoch, index in positions]

    def tokens(self, row: Row, tokenizer: PreTrainedTokenizerBase) -> list[int]:
        prompt, system = row["prompt"], self._config.system_prompt
        if self._config.prompts is None and system is None:
            system = "You are helpful."  # Shorter than most templates' own, and prompts are most of the work.
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        # Parquet gives each message the keys of all the others, as None.
        messages = [
            {k: v for k, v in message.items() if v is not None or k == "content"} for message in messages
        ]
        if system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": system}, *messages]
        if tokenizer.chat_template is None:
            return tokenizer.encode("\n\n".join(message["content"] for message in messages))
        options = self._config.rollout.chat_template_kwargs
        return tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=False, **options
        )

    def total(self, scores: Sequence[Score]) -> float | None:
        """The weighted sum of one answer's rewards. None if each is."""
        weights = self._config.reward_weights or [1.0] * len(scores)
        terms = [w * value for w, s in zip(weights, scores, strict=True) if (value := s["score"]) is not None]
        return sum(terms) if terms else None

    def reward(self, row: Row, completion: str) -> float | None:
        """For one completion, from functions that are not ``async``."""
        return self.total([reward.score(row, [Answer(completion)], 0)[0] for reward in self.rewards])
