"""What the model practises: prompts, and a function that scores an answer."""

from __future__ import annotations

import contextlib
import hashlib
import importlib
import importlib.util
import inspect
import json
import math
import os
import random
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..errors import ConfigError
from .answers import last_number, numeric_answers
from .config import Config
from .prompts import PromptFile, Row, read_prompt_file

_MOST_HELD_OUT = 256


def import_function(path: str) -> Callable[..., Any]:
    """``package.module:function``, ``package.module.function`` or ``folder/file.py:function``."""
    where, _, name = path.rpartition(":" if ":" in path else ".")
    folder = str(Path(where).resolve().parent) if where.endswith(".py") else os.getcwd()
    sys.path[:0] = [folder] * (folder not in sys.path)
    try:
        return getattr(importlib.import_module(Path(where).stem if where.endswith(".py") else where), name)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise ConfigError(
            f"Cannot import the reward {path!r}: {error}. Write it as module:function."
        ) from None


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


class Task:
    """The reward function gets, by name, whichever of ``completion``, ``prompt`` and the columns it asks for."""

    def __init__(self, config: Config) -> None:
        self._config = config
        if config.prompts is None:
            rows = [{"prompt": f"What is {a} + {b}?", "answer": a + b} for a in range(10) for b in range(10)]
            file = PromptFile(rows, ["The built-in task"] * len(rows))
        else:
            file = read_prompt_file(config.prompts, config.prompt_column)
            rows = file.rows
        self._function = import_function(config.reward) if config.reward else last_number
        parameters = inspect.signature(self._function).parameters.values()
        self._wants = (
            None if any(p.kind is p.VAR_KEYWORD for p in parameters) else {p.name for p in parameters}
        )
        required = {
            p.name
            for p in parameters
            if p.default is p.empty and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
        }
        for place, row in zip(file.places, rows, strict=True):
            if lacking := sorted(required - {"completion", *row}):
                raise ConfigError(
                    f"{place}: the reward {config.reward or 'last_number'} asks for {lacking[0]!r}, but the row "
                    f"offers only: completion, {', '.join(row)}. Rename the parameter or the column, or set reward."
                )
        self.digests = {"prompts": _digest(json.dumps(rows, sort_keys=True)), "reward": ""}
        if config.reward:
            with contextlib.suppress(OSError, TypeError):  # It has no source.
                self.digests["reward"] = _digest(
                    re.split("[:.]", config.reward)[-1] + inspect.getsource(self._function)
                )
        else:
            rows = [{**row, "answer": n} for row, n in zip(rows, numeric_answers(file), strict=True)]
        random.Random(config.seed).shuffle(rows)
        kept = min(int(config.held_out * len(rows)), _MOST_HELD_OUT)
        self.held_out, self.rows = rows[:kept], rows[kept:]

    def batch(self, number: int) -> list[Row]:
        """The prompts of one batch. It depends on nothing else, so a resumed run goes on where it was."""
        count, size = self._config.rollout.prompts_per_step, len(self.rows)
        positions = [divmod(position, size) for position in range(number * count, (number + 1) * count)]
        orders = {
            e: random.Random(f"{self._config.seed}/{e}").sample(range(size), size)
            for e in {e for e, _ in positions}
        }
        return [self.rows[orders[epoch][index]] for epoch, index in positions]

    def tokens(self, row: Row, tokenizer: Any) -> list[int]:
        prompt, system = row["prompt"], self._config.system_prompt
        if self._config.prompts is None and system is None:
            system = "You are helpful."  # Shorter than most templates' own, and prompts are most of the work.
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": system}, *messages]
        if tokenizer.chat_template is None:
            return tokenizer.encode("\n\n".join(message["content"] for message in messages))
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)

    def reward(self, row: Row, completion: str) -> float:
        offered = {**row, "completion": completion}
        value = self._function(
            **{k: v for k, v in offered.items() if self._wants is None or k in self._wants}
        )
        try:
            if math.isfinite(value):
                return float(value)
        except (TypeError, ValueError):
            pass
        raise ConfigError(
            f"The reward returned {value!r} for {completion!r}. It must return a finite number."
        )
