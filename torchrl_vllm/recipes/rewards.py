"""Reward functions in our signature, verl's and TRL's: what each is called with, and how their results add up."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import re
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace
from typing import NamedTuple

from ..errors import ConfigError, EpisodeError
from ..net.messages import Json
from ..rollouts.scores import Scores
from .answers import last_number
from .keys import Config
from .prompts import PromptFile, Row
from .reward_process import ignore
from .reward_workers import Importer, RewardWorkers

logger = logging.getLogger("torchrl_vllm")
_CONCURRENCY = 16
_LONG_CALL_SECONDS = 5.0
PART = "rewards/"
"""In a rollout's scores, before the name of each function."""

Spelling = tuple[tuple[str, str], ...]


class Answer(NamedTuple):
    text: str
    token_ids: Sequence[int] = ()


def short_name(path: str) -> str:
    return re.split("[:.]", path)[-1]


def ground_truth(row: Row) -> object:
    """Where verl's data has it, or else in a column of its own."""
    if isinstance(model := row.get("reward_model"), Mapping) and "ground_truth" in model:
        return model["ground_truth"]
    return row.get("ground_truth", row.get("answer"))


class _Function:
    """One reward. It gets, by name, whichever of the offered arguments it asks for.

    Attributes:
        limit: How many of its calls may run at once.
    """

    def __init__(self, name: str, described: Json, config: Config, spelling: Spelling) -> None:
        self.name, self._config, self._spelling = name, config, spelling
        self.names, self._required = set(described["names"]), set(described["required"])
        self._takes_any, self.is_async = described["takes_any"], described["is_async"]
        # A column may have any of these names, and a function that asks for it is then one of ours.
        foreign = set() if "completion" in self.names else self.names - {name for name, _ in spelling}
        self.style = "trl" if foreign & {"completions", "completion_ids"} else "ours"
        self.style = "verl" if "solution_str" in foreign else self.style
        may_keep_state = self.style == "ours" and not self.is_async
        self.limit = config.scoring.concurrency or (1 if may_keep_state else _CONCURRENCY)
        self.has_returned, self.exits = False, 0

    def check(self, file: PromptFile) -> None:
        for place, row in zip(file.places, file.rows, strict=True):
            [offered] = self._offers(row, [Answer("")], 0)
            if lacking := sorted(self._required - offered.keys()):
                raise ConfigError(
                    f"{place}: the reward {self.name} asks for {lacking[0]!r}, but the row offers only: "
                    f"{', '.join(offered)}. Rename the parameter or the column, or set reward."
                )

    def calls(self, row: Row, answers: Sequence[Answer], step: int) -> list[tuple[Json, Sequence[Answer]]]:
        """The arguments of each call for one prompt, and the answers that it scores. TRL's get them all in one."""
        shares = [answers] if self.style == "trl" else [[answer] for answer in answers]
        return [
            ({key: value for key, value in offered.items() if self._takes_any or key in self.names}, share)
            for offered, share in zip(self._offers(row, answers, step), shares, strict=True)
        ]

    def _offers(self, row: Row, answers: Sequence[Answer], step: int) -> list[Json]:
        if self.style == "ours":
            return [{"completion": answer.text, **row} for answer in answers]
        if self.style == "verl":
            given = {"data_source": row.get("data_source"), "extra_info": row.get("extra_info") or {}}
            truth = {} if (value := ground_truth(row)) is None else {"ground_truth": value}
            asked = {key: row[key] for key in row.keys() & self.names}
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
                "log_extra": ignore,
                "log_metric": ignore,
            }
        ]


class Rewards:
    """The configuration's functions, in processes of their own. Any event loop may ask for scores.

    Attributes:
        sources: For each function, its source and its file's.
    """

    def __init__(self, config: Config, spelling: Spelling) -> None:
        self._config, self._stack = config, contextlib.ExitStack()
        self._functions: list[_Function] = []
        self.sources: list[tuple[str, str]] = []
        self._may_advise = config.mode == "async" and not config.scoring.concurrency
        if not (paths := config.rewards):
            return
        importer, names = Importer(paths), list(map(short_name, paths))
        for number, (name, described) in enumerate(zip(names, importer.functions, strict=True), 1):
            unique = name if names.count(name) == 1 else f"{name}_{number}"
            self._functions.append(_Function(unique, described, config, spelling))
            self.sources.append(described["sources"])
        side_by_side = [f for f in self._functions if f.limit > 1 and not f.is_async]
        if side_by_side and not importer.can_fork and not config.scoring.concurrency:
            logger.warning(
                "Calling %s one at a time: importing it started a thread or opened a file, a connection or a GPU, "
                "which processes cannot share. scoring.concurrency imports it in that many.",
                ", ".join(function.name for function in side_by_side),
            )
            while side_by_side:
                side_by_side.pop().limit = 1
        several = bool(side_by_side) or len({function.is_async for function in self._functions}) > 1
        self._workers = RewardWorkers(paths, importer, fork=several and importer.can_fork)
        in_order = ThreadPoolExecutor(1, "torchrl-vllm-reward")
        self._lanes = [
            ThreadPoolExecutor(f.limit, "torchrl-vllm-reward") if f.limit > 1 else in_order
            for f in self._functions
        ]
        for lane in self._lanes:
            self._stack.callback(lane.shutdown, cancel_futures=True)
        self._stack.callback(self._workers.close)  # First, which ends the calls that the lanes wait for.

    def close(self) -> None:
        self._stack.close()

    def names(self, column: str) -> bool:
        """Whether a function has a parameter of this name."""
        return any(column in function.names for function in self._functions)

    def check(self, file: PromptFile) -> None:
        for function in self._functions:
            function.check(file)

    async def score(
        self,
        row: Row,
        answers: Sequence[Answer],
        step: int,
        turn: contextlib.AbstractAsyncContextManager[None],
    ) -> list[Scores]:
        """For each answer its reward, and each function's numbers.

        Args:
            turn: Functions that are called in order get these answers once it is entered.
        """
        if not self._functions:
            values = [last_number(answer.text, row["answer"]) for answer in answers]
            return [self._total({"last_number": {"score": value}}) for value in values]
        calls = self._submit(row, answers, step, in_order=False)
        async with turn:
            calls |= self._submit(row, answers, step, in_order=True)
        every = [asyncio.wrap_future(call) for own in calls.values() for call in own]
        await asyncio.gather(*every)
        found = {
            function.name: [scores for call in calls[function] for scores in call.result()]
            for function in self._functions
        }
        return [self._total({name: own[n] for name, own in found.items()}) for n in range(len(answers))]

    def _submit(
        self, row: Row, answers: Sequence[Answer], step: int, in_order: bool
    ) -> dict[_Function, list[Future[Sequence[Scores | None]]]]:
        return {
            function: [
                self._lanes[number].submit(self._call, number, arguments, share)
                for arguments, share in function.calls(row, answers, step)
                if share
            ]
            for number, function in enumerate(self._functions)
            if (function.limit == 1) == in_order
        }

    def _call(self, number: int, arguments: Json, answers: Sequence[Answer]) -> Sequence[Scores | None]:
        """None for each answer if the function did not get to its end."""
        function, seconds = self._functions[number], self._config.scoring.timeout
        call = number, arguments, len(answers) if function.style == "trl" else None, seconds
        started = time.monotonic()
        if function.is_async or function.limit == 1:
            result = self._workers.kept(function.is_async).call(*call)
        else:
            with self._workers.any_idle() as worker:
                result = worker.call(*call)
        if self._may_advise and function.limit == 1 and time.monotonic() - started > _LONG_CALL_SECONDS:
            self._may_advise = False
            logger.warning(
                "A call of the reward %s held up all scoring for %.0f s, since it is called in order. "
                "If it keeps no state, set scoring.concurrency.",
                function.name,
                time.monotonic() - started,
            )
        what = f"{len(answers)} completions" if function.style == "trl" else f"{answers[0].text!r:.200}"
        if result.ending == "returned":
            function.has_returned = True
            return result.scores
        if result.ending == "raised":
            raise EpisodeError(f"The reward {function.name} raised an error for {what}:\n{result.detail}")
        if result.ending == "unusable":
            wanted = "a list with a number for each"
            if function.style != "trl":
                wanted = "a finite number, None, or a dict with a score"
            raise ConfigError(
                f"The reward {function.name} returned {result.detail} for {what}. It must return {wanted}."
            )
        if result.ending == "exited":
            function.exits += len(answers)
            if not function.has_returned and function.exits >= self._config.rows_per_step:
                raise EpisodeError(
                    f"The reward {function.name} {result.detail} in each call. It must return."
                )
        if not self._workers.closed:
            how = result.detail or f"took over {seconds:g} s (scoring.timeout)"
            logger.warning("The reward %s %s, so there is no advantage for %s.", function.name, how, what)
        return [None] * len(answers)

    def _total(self, found: Mapping[str, Scores | None]) -> Scores:
        """A function that returns None has no opinion. One that never returned leaves the sum unknown."""
        weights = self._config.reward_weights or [1.0] * len(found)
        parts, terms = {}, []
        for weight, (name, scores) in zip(weights, found.items(), strict=True):
            for key, value in (scores or {"score": None}).items():
                parts[PART + (name if key == "score" else f"{name}/{key}")] = value
            if scores is not None and scores["score"] is not None:
                terms.append(weight * scores["score"])
        return {"score": sum(terms) if terms and None not in found.values() else None, **parts}
