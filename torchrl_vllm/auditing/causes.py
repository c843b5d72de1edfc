"""Divides each token's gap among five causes. The parts add up to the gap."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from ..sync.verify import rounding_gap
from . import sampler
from .rescoring import Rescored, rivals
from .rollouts import Rollout
from .sampler import Logits

K = TypeVar("K", bound=Hashable)

STALENESS, KEPT_CACHE, NUMERICS = "staleness", "kept cache", "numerics"
SAMPLING, SOMETHING_ELSE = "sampling settings", "something else served"
CAUSES = (STALENESS, KEPT_CACHE, NUMERICS, SAMPLING, SOMETHING_ELSE)

NOTHING = rounding_gap(["torch.float32"], quantized=False, on_gpu=False)
"""A mean gap that is not worth a word."""
_IN_FLOAT32 = rounding_gap(["torch.float32"], quantized=False, on_gpu=True)
_FEWEST_TOKENS, _STANDARD_ERRORS, _LEAST_CHANCE = 16, 5.0, 1e-8
_PLAIN = 0.05  # A version that leaves so little of a gap needs no statistics.


def size(values: Tensor) -> float:
    return float(values.abs().mean())


def _groups(keys: Sequence[K]) -> Iterator[tuple[K, Tensor]]:
    places: dict[K, list[int]] = {}
    for place, key in enumerate(keys):
        places.setdefault(key, []).append(place)
    return ((key, torch.tensor(own)) for key, own in places.items())


def _who(engine: str) -> str:
    return engine or "The engine"


class Diagnosis:
    """Each cause in turn takes what it can account for, of what the engine has reported beyond its own version.

    Attributes:
        parts: For each cause, what it adds to the trainer's log-probability less the engine's.
        findings: For two of the causes, sentences on where each was found.
        engines_rounding: The size of the engines' part in the numerics.
        trainers_rounding: That of the trainer's.
    """

    def __init__(self, tokens: Rescored, logits: Logits, rollouts: list[Rollout], kept: list[int]) -> None:
        self._tokens, self._logits, self._kept = tokens, logits, kept
        self._rollouts = [rollouts[row] for row in tokens.row.tolist()]
        self._rounding = tokens.rounded - tokens.exact
        self._left = tokens.reported - tokens.exact
        self.parts = {cause: torch.zeros(len(tokens.row)) for cause in CAUSES}
        self.findings: dict[str, list[str]] = {SAMPLING: [], SOMETHING_ELSE: []}
        self.parts[STALENESS] = tokens.stored - tokens.exact
        samplers = list(_groups([(rollout.engine, rollout.temperature) for rollout in self._rollouts]))
        for (engine, temperature), own in samplers:
            self._find_settings(engine, temperature, own)
        for _, own in _groups(tokens.row.tolist()):
            if len(aged := own[tokens.is_aged[own]]):
                self._find_kept_cache(aged)
        engines = [rollout.engine for rollout in self._rollouts]
        for (engine, version), own in _groups(list(zip(engines, tokens.version.tolist(), strict=True))):
            self._find_other_weights(engine, version, own)
        for (engine, temperature), own in samplers:
            self._check_draws(engine, temperature, own)
        self.parts[NUMERICS] = tokens.trainer - tokens.stored - self._left
        self.engines_rounding, self.trainers_rounding = size(self._left), size(tokens.trainer - tokens.stored)

    def _take(self, cause: str, own: Tensor, values: Tensor) -> None:
        self.parts[cause][own] -= values
        self._left[own] -= values

    def _take_the_rest(self, cause: str, own: Tensor) -> None:
        """Rounding keeps as much as it has when we compute in the engine's precision."""
        self._take(cause, own, self._left[own] - self._rounding[own])

    def _most_rounding(self, own: Tensor) -> float:
        """An engine rounds in other places than we do, and a few tokens may be unlucky."""
        return (3 + 6 / math.sqrt(len(own))) * max(size(self._rounding[own]), size(self._rounding))

    def _find_settings(self, engine: str, temperature: float, own: Tensor) -> None:
        tokens, plain = self._tokens, own[~self._tokens.is_aged[own]]
        fitted = plain if len(plain) >= _FEWEST_TOKENS else own
        excess = (tokens.reported - tokens.cached)[fitted]
        if len(fitted) < _FEWEST_TOKENS or size(excess) <= NOTHING:
            return
        settings = sampler.fit(self._logits.at(fitted), temperature, excess)
        rest = size(excess - self._logits.at(fitted).shift(settings, temperature))
        # Among so many settings some fit by chance, and a higher temperature imitates wrong weights a little.
        least_gain = max(0.1 + 2 / math.sqrt(len(fitted)), 0.75 * (rest > self._most_rounding(fitted)))
        if rest > (1 - least_gain) * size(excess):
            return
        self._take(SAMPLING, own, self._logits.at(own).shift(settings, temperature))
        found = settings.describe(temperature)
        self.findings[SAMPLING].append(
            f"{_who(engine)} reported log-probabilities under {found}, and the trainer takes the model's own at a "
            f"temperature of {temperature:g}."
        )

    def _find_kept_cache(self, aged: Tensor) -> None:
        """A row does not say which blocks were computed again, so the replay of its cache may be off."""
        tokens = self._tokens
        replayed = (tokens.cached - tokens.exact)[aged]
        if size(self._left[aged] - replayed) < 1.5 * size(self._left[aged]):
            self._take(KEPT_CACHE, aged, replayed)
        rounding = self._most_rounding(aged) + NOTHING
        most = 2 * max(size((tokens.oldest - tokens.exact)[aged]), size(replayed))
        if rounding < size(self._left[aged]) <= rounding + most:
            self._take_the_rest(KEPT_CACHE, aged)

    def _find_other_weights(self, engine: str, version: int, own: Tensor) -> None:
        how = self._find_rival(version, own)
        rest, rounding = size(self._left[own]), self._most_rounding(own) + NOTHING
        if rest > rounding and not how and rest < 0.1 * size(self.parts[SAMPLING][own]):
            self._take_the_rest(SAMPLING, own)  # The settings lie between two that we try.
        elif rest > (most := rounding if how else rounding + _IN_FLOAT32):
            self._take_the_rest(SOMETHING_ELSE, own)
            how = how or f"are {rest:.2g} nats off, where rounding explains at most {most:.2g}"
        if how:
            sentence = f"{_who(engine)} said version {version}, but its log-probabilities {how}."
            self.findings[SOMETHING_ELSE].append(sentence)

    def _find_rival(self, version: int, own: Tensor) -> str:
        """Says which other version explains these tokens better, if one does."""
        tokens, plain = self._tokens, own[~self._tokens.is_aged[own]]
        steps = dict(zip(rivals(self._kept, version), (tokens.rivals - tokens.exact[:, None]).T, strict=True))
        # Replies that are alike count once.
        distinct = plain[
            [int(same[0]) for _, same in _groups(tokens.exact[plain].round(decimals=5).tolist())]
        ]
        rests = {
            n: size((self._left - step)[plain])
            for n, step in steps.items()
            if self._is_nearer(distinct, step)
        }
        if not rests:
            return ""
        number = min(rests, key=lambda n: rests[n])
        is_plain = rests[number] < _PLAIN * size(self._left[plain])
        self._take(SOMETHING_ELSE, own, steps[number][own])
        return f"are {'those of' if is_plain else 'nearer to'} version {number}"

    def hidden_step(self) -> float | None:
        """What one step changes in these tokens, if that is too little to be told from their rounding."""
        step = size(self._tokens.rivals[:, :2] - self._tokens.exact[:, None])
        count = len(self._left) / len(self._tokens.version.unique())
        return step if 0 < step * math.sqrt(count) < 2 * _STANDARD_ERRORS * size(self._rounding) else None

    def _is_nearer(self, own: Tensor, step: Tensor) -> bool:
        """Over many tokens this shows a missed step that rounding hides in each."""
        if len(own) < _FEWEST_TOKENS // 2 or size(step[own]) <= NOTHING:
            return False
        gains = self._left[own].abs() - (self._left - step)[own].abs()
        is_plain = size((self._left - step)[own]) < _PLAIN * size(self._left[own])
        return is_plain or float(gains.mean() / gains.std()) * math.sqrt(len(own)) > _STANDARD_ERRORS

    def _check_draws(self, engine: str, temperature: float, own: Tensor) -> None:
        """An engine may report the model's own log-probabilities, and still draw from others. That leaves no gap."""
        tokens = self._tokens
        own = own[self.parts[SOMETHING_ELSE][own] == 0]
        if len(own) < _FEWEST_TOKENS or self.parts[SAMPLING][own].any():
            return
        cut, chance = sampler.tightest_cut(self._logits.at(own), temperature)
        luck, variance = self._logits.at(own).luck(temperature)
        spread = math.sqrt(max(variance.sum(), luck.square().sum()))
        gap = size((tokens.reported - tokens.exact)[own])
        if chance < math.log(_LEAST_CHANCE):
            how = f"all its tokens lie within {cut.describe(temperature)}"
        elif abs(luck.sum()) > _STANDARD_ERRORS * spread and abs(luck.mean()) > gap:
            way = "likelier" if luck.sum() > 0 else "less likely"
            how = f"its tokens are {abs(luck.mean()):.2g} nats {way} than the model's would be"
        else:
            return
        self.findings[SAMPLING].append(
            f"{_who(engine)} reported the model's own log-probabilities but did not draw from them: {how}. That adds "
            "no gap, and still biases the gradient."
        )
