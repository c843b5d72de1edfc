"""Reward functions in our signature, verl's and TRL's, and how they are called."""

from __future__ import annotations

import asyncio
import contextlib
import importlib
import importlib.util
import inspect
import logging
import math
import numbers
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from ..errors import ConfigError
from ..net.threads import background
from .keys import Config
from .prompts import PromptFile, Row

logger = logging.getLogger("torchrl_vllm")
_CONCURRENCY = 16

Score = dict[str, float | None]
"""The reward under ``score``, and any other numbers that the function returned."""


class Answer(NamedTuple):
    text: str
    token_ids: Sequence[int] = ()


def import_function(path: str, what: str = "reward") -> Callable[..., Any]:
    """``package.module:function``, ``package.module.function`` or ``folder/file.py:function``."""
    where, _, name = path.rpartition(":" if ":" in path else ".")
    file = Path(where).resolve() if where.endswith(".py") else None
    folder = str(file.parent) if file else os.getcwd()
    sys.path[:0] = [folder] * (folder not in sys.path)
    try:
        return getattr(_import_file(file) if file else importlib.import_module(where), name)
    except (ImportError, AttributeError, ValueError, SyntaxError, OSError) as error:
        raise ConfigError(
            f"Cannot import the {what} {path!r}: {error}. Write it as module:function."
        ) from None


def _import_file(file: Path) -> object:
    """Under its own name, unless another module has that: verl's rewards lie in files such as ``math.py``."""
    for name in (file.stem, re.sub(r"\W", "_", str(file))):
        known = sys.modules.get(name)
        if known is not None and Path(getattr(known, "__file__", None) or "").resolve() == file:
            return known
        if known is None:
            break
    spec: Any = importlib.util.spec_from_file_location(name, file)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def ground_truth(row: Row) -> object:
    """Where verl's data has it, or else in a column of its own."""
    if isinstance(model := row.get("reward_model"), Mapping) and "ground_truth" in model:
        return model["ground_truth"]
    return row.get("ground_truth", row.get("answer"))


class Reward:
    """One function. It gets, by name, whichever of the offered arguments it asks for.

    Attributes:
        serial: Whether it is called one at a time, in order, and on the caller's thread.
    """

    def __init__(self, name: str, function: Callable[..., Any], config: Config, file: PromptFile) -> None:
        self.name, self._function, self._config, self._spelling = name, function, config, file.spelling
        parameters = inspect.signature(function).parameters.values()
        names = {p.name for p in parameters}
        self._wants = None if any(p.kind is p.VAR_KEYWORD for p in parameters) else names
        self._required = {
            p.name
            for p in parameters
            if p.default is p.empty and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
        }
        # A column may have any of these names, and a function that asks for it is then one of ours.
        foreign = set() if "completion" in names else names - {name for name, _ in file.spelling}
        self._style = "trl" if foreign & {"completions", "completion_ids"} else "ours"
        self._style = "verl" if "solution_str" in foreign else self._style
        self._is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(
            type(function).__call__
        )
        limit = config.scoring.concurrency or (
            1 if self._style == "ours" and not self._is_async else _CONCURRENCY
        )
        self.serial, self._slots = limit == 1 and not self._is_async, asyncio.Semaphore(limit)

    def check(self, file: PromptFile) -> None:
        for place, row in zip(file.places, file.rows, strict=True):
            [offered] = self._calls(row, [Answer("")], 0)
            if lacking := sorted(self._required - offered.keys()):
                raise ConfigError(
                    f"{place}: the reward {self.name} asks for {lacking[0]!r}, but the row offers only: "
                    f"{', '.join(offered)}. Rename the parameter or the column, or set reward."
                )

    def _calls(self, row: Row, answers: Sequence[Answer], step: int) -> list[dict[str, Any]]:
        """What is offered to each call for one prompt's answers. TRL's functions get them all in one."""
        if self._style == "ours":
            return [{"completion": answer.text, **row} for answer in answers]
        if self._style == "verl":
            given = {"data_source": row.get("data_source"), "extra_info": row.get("extra_info") or {}}
            truth = {} if (value := ground_truth(row)) is None else {"ground_truth": value}
            asked = {key: row[key] for key in row.keys() & (self._wants or self._required)}
            return [{**asked, **given, **truth, "solution_str": answer.text} for answer in answers]
        columns = {written: row.get(name) for name, written in self._spelling} | row
        is_chat = not isinstance(row["prompt"], str)
        return [
            {
                **{
                    key: [value] * len(answers)
                    for key, value in columns.items()
                    if key not in ("prompt", "completion")
                },
                "prompts": [row["prompt"]] * len(answers),
                "completions": [
                    [{"role": "assistant", "content": a.text}] if is_chat else a.text for a in answers
                ],
                "completion_ids": [list(answer.token_ids) for answer in answers],
                "trainer_state": SimpleNamespace(global_step=step, max_steps=self._config.steps),
                "log_extra": _ignore,
                "log_metric": _ignore,
            }
        ]

    def _call(self, offered: dict[str, Any]) -> Any:
        return self._function(**{k: v for k, v in offered.items() if self._wants is None or k in self._wants})

    def score(self, row: Row, answers: Sequence[Answer], step: int) -> list[Score]:
        return self._scores([self._call(offered) for offered in self._calls(row, answers, step)], answers)

    async def score_at_once(self, row: Row, answers: Sequence[Answer], step: int) -> list[Score]:
        """A function that is not ``async`` gets a thread, which a timeout cannot stop."""

        async def call(offered: dict[str, Any]) -> object:
            async with self._slots:
                seconds = self._config.scoring.timeout
                try:
                    async with asyncio.timeout(seconds) as limit:
                        if self._is_async:
                            return await self._call(offered)
                        return await asyncio.wrap_future(background(self._call, offered))
                except TimeoutError:
                    if not limit.expired():
                        raise
            logger.warning(
                "The reward %s took over %g s (scoring.timeout), and counts as None.", self.name, seconds
            )
            return [None] * len(answers) if self._style == "trl" else None

        return self._scores(await asyncio.gather(*map(call, self._calls(row, answers, step))), answers)

    def _scores(self, results: list[Any], answers: Sequence[Answer]) -> list[Score]:
        if self._style == "trl":
            [whole] = results
            if (
                isinstance(whole, str | Mapping)
                or not hasattr(whole, "__len__")
                or len(whole) != len(answers)
            ):
                raise ConfigError(
                    f"The reward {self.name} returned {whole!r:.200} for {len(answers)} completions. "
                    "It must return a list with a number for each."
                )
            results = list(whole)
        return [self._score(result, answer) for result, answer in zip(results, answers, strict=True)]

    def _score(self, result: Any, answer: Answer) -> Score:
        given = result if isinstance(result, Mapping) and "score" in result else {"score": result}
        others = {
            str(k): float(v) for k, v in given.items() if isinstance(v, numbers.Real) and math.isfinite(v)
        }
        value = given["score"]
        with contextlib.suppress(TypeError, ValueError):
            if value is None or (self._style == "trl" and math.isnan(value)):
                return {**others, "score": None}
            if math.isfinite(value):
                return {**others, "score": float(value)}
        raise ConfigError(
            f"The reward {self.name} returned {result!r:.200} for {answer.text!r:.200}. It must return a finite "
            "number, None, or a dict with a score."
        )


def _ignore(*_: object, **__: object) -> None:
    pass
