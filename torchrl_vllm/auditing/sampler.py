"""Finds the sampling settings under which a model gives the log-probabilities that an engine has reported."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_EXACT, _BINS = 512, 256
_FITTED_TOKENS = 192
_MOST_RULED_OUT = 0.03  # Rounding moves the edge of a cut.
_PRICE = 1.15  # Each setting must cut the error by this factor.

_TOP_K = (*range(1, 65), 80, 100, 128, 200, 256, 500)
_CUTS = [  # Of top_k, top_p and min_p.
    (0, 1.0, 0.0),
    *((k, 1.0, 0.0) for k in _TOP_K),
    *(
        (k, p / 100, 0.0)
        for k in (0, 5, 10, 20, 40, 50, 64, 100)
        for p in (*range(10, 90, 5), *range(90, 100))
    ),
    *((0, 1.0, least) for least in (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5)),
]
_PRICES = _PRICE ** torch.tensor([(k > 0) + (p < 1) + (least > 0) for k, p, least in _CUTS])
_BENDS = {
    "temperature": [n / 20 for n in range(1, 41)],
    "repetition_penalty": [1.0, 1.02, 1.03, 1.05, 1.1, 1.15, 1.2, 1.25, 1.3, 1.4, 1.5, 2.0],
    "presence_penalty": [0.0, 0.1, 0.2, 0.3, 0.5, 0.6, 1.0, 1.5, 2.0],
    "frequency_penalty": [0.0, 0.1, 0.2, 0.3, 0.5, 0.6, 1.0, 1.5, 2.0],
}


class SamplerSettings(NamedTuple):
    """As vLLM names them."""

    temperature: float
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    top_k: float = 0
    top_p: float = 1.0
    min_p: float = 0.0

    def beside(self, temperature: float) -> dict[str, float]:
        """Those that differ from plain sampling at that temperature."""
        pairs = zip(self._fields, self, SamplerSettings(temperature), strict=True)
        return {name: own for name, own, plain in pairs if not math.isclose(own, plain, rel_tol=1e-6)}

    def describe(self, temperature: float) -> str:
        return ", ".join(f"{name}={value:g}" for name, value in self.beside(temperature).items())


class Logits(NamedTuple):
    """For each token, those of the vocabulary in little room: its own first, the highest, and the rest in bins.

    Attributes:
        counts: How many logits each value stands for. The token's own is among the others, and so has 0.
        seen: Whether that token is in the context.
        repeats: How often it is in the reply so far.
    """

    values: Tensor
    counts: Tensor
    seen: Tensor
    repeats: Tensor

    @classmethod
    def of(cls, logits: Tensor, tokens: Tensor, places: Sequence[int], reply_starts: Sequence[int]) -> Logits:
        """``logits`` has a row for the token at each of these ``places``."""
        top = logits.topk(min(_EXACT, logits.shape[1]))
        ids = torch.cat([tokens[places, None], top.indices], 1)
        ceiling = top.values[:, -1:]
        bins = ((ceiling - logits) * (_BINS / 24)).clamp(0, _BINS - 1).long().scatter(1, top.indices, _BINS)
        counts, sums = (
            logits.new_zeros(len(logits), _BINS + 1).scatter_add(1, bins, added)[:, :_BINS]
            for added in (torch.ones_like(logits), (logits - ceiling).clamp(min=-1e3))
        )
        seen, repeats = torch.zeros(2, len(logits), ids.shape[1] + _BINS, dtype=torch.int16)
        for row, (place, start) in enumerate(zip(places, reply_starts, strict=True)):
            for found, first in ((seen, 0), (repeats, start)):
                found[row, : ids.shape[1]] = tokens[first:place].bincount(minlength=logits.shape[1])[ids[row]]
        values = torch.cat([logits.gather(1, ids), ceiling + (sums / counts).nan_to_num(-1e3)], 1)
        counts = torch.cat([torch.zeros_like(ceiling), torch.ones_like(top.values), counts], 1)
        return cls(values.cpu(), counts.cpu(), seen != 0, repeats)

    def at(self, index: Tensor) -> Logits:
        return Logits(*(column[index] for column in self))

    def log_probs(self, settings: SamplerSettings) -> Tensor:
        return self.under_cuts(settings, [settings[-3:]])[0][:, 0]

    def under_cuts(
        self, settings: SamplerSettings, cuts: Sequence[tuple[float, ...]]
    ) -> tuple[Tensor, Tensor]:
        """A column for each, in place of the settings' own: the log-probabilities, and which tokens it rules out."""
        top_k, top_p, min_p = torch.tensor(cuts, dtype=torch.float32).T
        values, penalty = self.values, settings.repetition_penalty
        values = values.where(~self.seen, torch.where(values > 0, values / penalty, values * penalty))
        values = (
            values
            - settings.presence_penalty * (self.repeats > 0)
            - settings.frequency_penalty * self.repeats
        )
        values = values / settings.temperature
        values = values - (values + self.counts.log()).logsumexp(1, keepdim=True)
        ordered, order = values[:, 1:].sort(1, descending=True)
        counts = self.counts[:, 1:].gather(1, order)
        masses = (ordered.exp() * counts).cumsum(1)
        last = masses.shape[1] - 1
        kept = masses[:, (top_k.long() - 1).where(top_k > 0, last).clamp(max=last)]
        edge = torch.searchsorted(masses, wanted := (kept * top_p).contiguous()).clamp(max=last)
        kept = masses.gather(1, edge).where((counts.gather(1, edge) == 1) & (top_p < 1), wanted)
        edge = torch.searchsorted(-ordered, -(ordered[:, :1] + min_p.log()), right=True) - 1
        kept = kept.minimum(masses.gather(1, edge))
        likelier = (ordered.exp() * counts * (ordered > values[:, :1])).sum(1, keepdim=True)
        return values[:, :1] - kept.log(), (likelier > kept - 1e-6) & (kept < 1 - 1e-5)

    def luck(self, temperature: float) -> tuple[Tensor, Tensor]:
        """By how much each token's log-probability exceeds the one to expect of a draw; and the variance of that."""
        values = self.values / temperature
        masses = (values + self.counts.log()).softmax(1)
        values = values - (masses * values).sum(1, keepdim=True)
        return values[:, 0], (masses * values.square()).sum(1)

    def shift(self, settings: SamplerSettings, temperature: float) -> Tensor:
        """What they add to the log-probabilities of plain sampling."""
        return self.log_probs(settings) - self.log_probs(SamplerSettings(temperature))


def fit(logits: Logits, temperature: float, excess: Tensor) -> SamplerSettings:
    """The fewest settings whose shift is near ``excess``. One at a time is varied, each with its best cut."""
    some = torch.arange(0, len(excess), -(-len(excess) // _FITTED_TOKENS))
    logits, plain = logits.at(some), SamplerSettings(temperature)
    reported = (excess[some] + logits.log_probs(plain))[:, None]

    def with_best_cut(settings: SamplerSettings) -> tuple[float, SamplerSettings]:
        bends = SamplerSettings(*settings[:-3])
        log_probs, ruled_out = logits.under_cuts(bends, _CUTS)
        errors = (log_probs - reported).abs().mean(0) + 1e-5
        errors[ruled_out.float().mean(0) > _MOST_RULED_OUT] = math.inf
        costs = errors * _PRICES * _PRICE ** len(bends.beside(temperature))
        return float(costs.min()), SamplerSettings(*settings[:-3], *_CUTS[costs.argmin()])

    cost, best = with_best_cut(plain)
    for _ in range(6):
        nearby = [round(best.temperature + n / 100, 2) for n in range(-4, 5)]
        choices = {
            **_BENDS,
            "temperature": [temperature, *_BENDS["temperature"], *(t for t in nearby if t > 0)],
        }
        tried = (best._replace(**{name: value}) for name, values in choices.items() for value in values)
        if (better := min(map(with_best_cut, tried)))[0] >= cost:
            break
        cost, best = better
    return best


def tightest_cut(logits: Logits, temperature: float) -> tuple[SamplerSettings, float]:
    """That all of these tokens lie within; and the logarithm of the chance that they would do so unasked."""
    log_probs, ruled_out = logits.under_cuts(SamplerSettings(temperature), _CUTS)
    chances = (log_probs[:, :1] - log_probs).sum(0).where(~ruled_out.any(0), 0)
    best = int((chances / _PRICES).argmin())
    return SamplerSettings(temperature, 1.0, 0.0, 0.0, *_CUTS[best]), float(chances[best])
