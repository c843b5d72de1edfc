"""Which prompts are held out, and which of each epoch have been trained on.

Prompts are known by their content, so neither an edit of the file nor other settings can repeat or leak one.
"""

from __future__ import annotations

import collections
import itertools
import json
import logging
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

from ..errors import ConfigError
from ..net.messages import Json
from .conversations import PromptRow
from .keys import Config
from .task import Task, digest

logger = logging.getLogger("torchrl_vllm")

T = TypeVar("T")
_MOST_HELD_OUT = 256
_ANOTHER_RUN = "Undo that, or set another output_dir."


class Visit(NamedTuple):
    """One prompt in one epoch."""

    name: str
    epoch: int


def key_of(prompt: PromptRow, by: str) -> str:
    """What stays the same when a prompt is moved, or has its spaces or its answer mended."""
    if by == "row":
        return digest(json.dumps(prompt.row, sort_keys=True, default=str))
    return digest(" ".join(" ".join(f"{m['role']} {m.get('content')}" for m in prompt.messages).split()))


def known_by(task: Task) -> str:
    """An agent gets the whole row, and may have its task in other columns."""
    if not task.agent:
        return "prompt"
    prompts, rows = (len({key_of(prompt, by) for prompt in task.prompts}) for by in ("prompt", "row"))
    return "row" if 2 * prompts <= rows else "prompt"


def names_of(prompts: Sequence[PromptRow], by: str) -> list[str]:
    """Each one's key, and a number where that has come before."""
    counts, names = collections.Counter[str](), []
    for key in (key_of(prompt, by) for prompt in prompts):
        names.append(f"{key}-{counts[key]}" if counts[key] else key)
        counts[key] += 1
    return names


def key_in(name: str) -> str:
    return name.partition("-")[0]


def split(items: Sequence[T], seed: int, share: float | None) -> tuple[list[T], list[T]]:
    """Those to hold out, and the others, both shuffled."""
    shuffled = list(items)
    random.Random(seed).shuffle(shuffled)
    count = min(int((share or 0) * len(items)), _MOST_HELD_OUT)
    return shuffled[:count], shuffled[count:]


def epoch_order(items: Sequence[T], seed: int, epoch: int) -> list[T]:
    return [items[index] for index in random.Random(f"{seed}/{epoch}").sample(range(len(items)), len(items))]


def first_state(task: Task, by: str, share: float | None, held_out: set[str]) -> Json:
    """``shared`` has the prompts that the user put into both files."""
    keys = {key_of(prompt, by) for prompt in task.prompts}
    validation = {key_of(prompt, by) for prompt in task.validation or ()}
    held_out, shared = held_out if share is not None else validation - keys, validation & keys
    return {
        "by": by,
        "share": share,
        "held_out": sorted(held_out),
        "shared": sorted(shared),
        "epoch": 0,
        "done": {},
    }


class Position:
    """What is held out is settled at a run's first start. A prompt that is added later joins the current epoch.

    Args:
        skipped: The prompts that are too long.
        state: From :meth:`state`, for a run that resumes.

    Attributes:
        training: The prompts to train on, by their names.
        held_out: Those to evaluate on.
    """

    def __init__(self, config: Config, task: Task, skipped: Sequence[PromptRow], state: Json | None) -> None:
        self._seed, share = config.seed, None if config.validation else config.held_out
        by = state["by"] if state else known_by(task)
        names_by_key = collections.defaultdict(list)
        prompts = dict(zip(names_of(task.prompts, by), task.prompts, strict=True))
        for name in prompts:
            names_by_key[key_in(name)].append(name)
        drawn, others = split(list(names_by_key), config.seed, share)
        self._state = state or first_state(task, by, share, set(drawn))
        held_out, too_long = set(self._state["held_out"]), set(map(id, skipped))
        fitting = [n for key in drawn + others for n in names_by_key[key] if id(prompts[n]) not in too_long]
        self.training = {name: prompts[name] for name in fitting if key_in(name) not in held_out}
        if task.validation is None:
            self.held_out = [prompts[name] for name in fitting if key_in(name) in held_out]
        else:
            self.held_out = [prompt for prompt in task.validation if id(prompt) not in too_long]
        if state:
            self._check_same_evaluation(config, share, task.validation or self.held_out)
        if not self.training:
            raise ConfigError("Every prompt is held out or too long, so none is left to train on. Add some.")
        if shared := self._state["shared"]:
            logger.warning(
                "%d of the prompts in validation are in prompts too, and are trained on.", len(shared)
            )
        self._epoch: int = self._state["epoch"]
        self._done = collections.defaultdict(set, {int(e): set(n) for e, n in self._state["done"].items()})
        self._close_epochs()

    def _check_same_evaluation(self, config: Config, share: float | None, evaluated: list[PromptRow]) -> None:
        def described(share: float | None) -> str:
            return "a validation file" if share is None else f"held_out: {share:g}"

        run, before = f"{config.output_dir} holds a run", {*self._state["held_out"], *self._state["shared"]}
        if share != self._state["share"]:
            raise ConfigError(
                f"{run} that is evaluated by {described(self._state['share'])}, not by {described(share)}. "
                + _ANOTHER_RUN
            )
        now = {key_of(prompt, self._state["by"]): prompt for prompt in evaluated}
        if new := [prompt for key, prompt in now.items() if key not in before]:
            raise ConfigError(
                f"{run} that began without this prompt in its validation, and may have been trained on it: "
                f"{new[0].place}. {_ANOTHER_RUN}"
            )
        if before and not now:
            raise ConfigError(
                f"{run} whose held-out prompts have all been changed or removed. {_ANOTHER_RUN}"
            )
        if len(now) < len(before):
            logger.warning(
                "%d of the %d held-out prompts were changed or removed, or are too long. Evaluating on the others.",
                len(before) - len(now),
                len(before),
            )

    def upcoming(self) -> Iterator[Visit]:
        """Without end: all that have not been trained on at the time of this call, in their order."""
        names, done = list(self.training), {epoch: set(names) for epoch, names in self._done.items()}
        return (
            Visit(name, epoch)
            for epoch in itertools.count(self._epoch)
            for name in epoch_order(names, self._seed, epoch)
            if name not in done.get(epoch, ())
        )

    def finish(self, visit: Visit) -> None:
        self._done[visit.epoch].add(visit.name)
        self._close_epochs()

    def _close_epochs(self) -> None:
        while self.training.keys() <= self._done[self._epoch]:
            del self._done[self._epoch]
            self._epoch += 1

    def state(self) -> Json:
        done = {str(epoch): sorted(names) for epoch, names in sorted(self._done.items())}
        return {**self._state, "epoch": self._epoch, "done": done}
