"""A prompt's episodes, side by side: their rewards, their failures, and the advantage of each over the others."""

from __future__ import annotations

import contextlib
import secrets
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch

from ..errors import ConfigError, EngineError
from ..net.messages import Json
from .rows import Turn, chains, make_rows
from .scores import Scores, as_scores

if TYPE_CHECKING:
    from tensordict import TensorDictBase

_LEAST_SPREAD = 1e-4  # Added to a group's standard deviation, as in TRL.


@dataclass(eq=False)
class Outcome:
    """How one episode of a :class:`Group` ended.

    Attributes:
        completion: The text of its last reply.
        token_ids: All tokens that the model generated in it.
        rows: How many it makes: one for each unbroken conversation.
        finish_reason: Of its last reply.
        messages: An agent's last conversation.
        error: Why it failed, if it did.
        reward: None if it has none, and so no advantage.
        scores: The other numbers of a reward that was a dict.
        advantage: Over the others of its group.
    """

    completion: str = ""
    messages: list[Json] = field(default_factory=list)
    error: BaseException | None = None
    reward: float | None = None
    scores: Scores = field(default_factory=dict)
    advantage: float = 0.0
    turns: list[Turn] = field(default_factory=list, repr=False)

    @property
    def token_ids(self) -> list[int]:
        return [token for turn in self.turns for token in turn.completion.token_ids]

    @property
    def rows(self) -> int:
        return len(chains(self.turns))

    @property
    def finish_reason(self) -> str | None:
        return self.turns[-1].completion.finish_reason if self.turns else None

    @property
    def trains(self) -> bool:
        return bool(self.turns) and (self.error is None or self.reward is not None)


@dataclass(eq=False)
class Group:
    """One prompt's episodes.

    Attributes:
        number: The prompt's place among the collector's rows.
        row: The prompt, as the collector got it.
        episodes: An :class:`Outcome` for each episode that ended well.
        failures: One for each that raised or timed out.
    """

    number: int
    row: object
    episodes: list[Outcome] = field(default_factory=list)
    failures: list[Outcome] = field(default_factory=list)

    @property
    def weight_version(self) -> int | None:
        """The oldest version that generated a token of its rows. None if it has no rows."""
        turns = [turn for o in self.episodes + self.failures if o.trains for turn in o.turns]
        return min((turn.version for turn in turns), default=None)

    def rows(self) -> TensorDictBase | None:
        """What iterating the collector gives. ``episode`` counts through ``episodes``, and then ``failures``.

        A failure has rows only if it has a reward. Any other episode without one has the mean of the group's.
        """
        from tensordict import lazy_stack

        outcomes = self.episodes + self.failures
        mean = statistics.mean([o.reward for o in outcomes if o.reward is not None] or [0.0])
        rows = [
            row.update({"episode": torch.tensor(index), "advantage": torch.tensor([[outcome.advantage]])})
            for index, outcome in enumerate(outcomes)
            if outcome.trains
            for row in make_rows(outcome.turns, mean if outcome.reward is None else outcome.reward)
        ]
        shared = {"group": secrets.randbits(62), "group_size": len(rows), "prompt_index": self.number}
        for row in rows:
            row.update({key: torch.tensor(value) for key, value in shared.items()})
        return lazy_stack(rows) if rows else None


def score(outcome: Outcome, result: object) -> None:
    outcome.scores = as_scores(result)
    outcome.reward = outcome.scores.pop("score")


def fail(outcome: Outcome, error: BaseException, reward: float | None) -> None:
    """An engine's failure says nothing about the policy, so it never gets the reward for one."""
    outcome.error, outcome.reward = error, None if isinstance(error, EngineError) else reward


def score_group(group: Group, results: object) -> None:
    each = list(results) if isinstance(results, Iterable) and not isinstance(results, str | Mapping) else None
    if each is None or len(each) != len(group.episodes):
        raise ValueError(f"The reward gave {results!r:.200} for {len(group.episodes)} episodes.")
    for outcome, result in zip(group.episodes, each, strict=True):
        score(outcome, result)


def compare(group: Group, rule: Callable[[list[float]], object] | None = None) -> None:
    """An episode without a reward has no advantage, and moves no other's."""
    scored = [outcome for outcome in group.episodes + group.failures if outcome.reward is not None]
    rewards = [outcome.reward for outcome in scored if outcome.reward is not None]
    if len(rewards) < 2:
        return
    found = advantages(rewards) if rule is None else _checked(rule(rewards), len(scored))
    for outcome, advantage in zip(scored, found, strict=True):
        outcome.advantage = advantage


def advantages(rewards: Sequence[float]) -> list[float]:
    """Each reward less their mean, over their standard deviation."""
    if len(set(rewards)) < 2:
        return [0.0] * len(rewards)
    # Quartered, so that nothing overflows. The statistics module adds up exactly.
    mean, spread = statistics.mean(rewards) / 4, statistics.stdev(r / 4 for r in rewards) + _LEAST_SPREAD / 4
    return [(reward / 4 - mean) / spread for reward in rewards]


def _checked(result: object, count: int) -> list[float]:
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        found = torch.as_tensor(result, dtype=torch.float64)
        if found.shape == (count,) and found.float().isfinite().all():
            return found.tolist()
    raise ConfigError(
        f"The advantage gave {result!r:.200} for {count} rewards. It must give a finite number for each."
    )
