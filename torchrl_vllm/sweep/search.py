"""Chooses each trial's parameters. A choice is a quantile for each parameter, so it can be replayed on resume."""

from __future__ import annotations

import random
import warnings
from typing import Any

from ..errors import require
from .space import Parameter, SearchSpace

SUBSTITUTES = {
    "bayesopt": "bayesopt is served by Optuna's Gaussian-process sampler.",
    "bohb": "bohb is served by Optuna's multivariate TPE sampler, the model inside BOHB.",
    "hyperband": "hyperband is served by asynchronous HyperBand, which stops trials and never pauses them.",
    "hyperbandforbohb": "hyperbandforbohb is served by asynchronous HyperBand, which never pauses a trial.",
}


class Search:
    def __init__(self, space: SearchSpace) -> None:
        self._space = space
        self._grid = list(space.grid())
        self._free = [parameter for parameter in space.parameters if parameter.strategy != "grid"]

    def __len__(self) -> int:
        return len(self._grid)

    def choose(self, number: int, finished: list[tuple[dict[str, float], float]]) -> dict[str, float]:
        """The quantiles of trial ``number``, given those of finished trials with their scores."""
        rng = random.Random(f"{self._space.seed}/{number}")
        if self._space.search_alg == "random":
            return {parameter.key: rng.random() for parameter in self._free}
        require("optuna", "sweeps")
        import optuna

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        shapes = {
            p.key: optuna.distributions.CategoricalDistribution(_centres(p))
            if p.categorical
            else optuna.distributions.FloatDistribution(0, 1)
            for p in self._free
        }
        options = {"seed": rng.randrange(1 << 31), "n_startup_trials": min(10, max(2, len(self) // 4))}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Optuna calls these samplers experimental.
            if self._space.search_alg == "bayesopt":
                sampler = optuna.samplers.GPSampler(**options)
            else:
                sampler = optuna.samplers.TPESampler(multivariate=self._space.search_alg == "bohb", **options)
            study = optuna.create_study(direction=f"{self._space.mode}imize", sampler=sampler)
            for quantiles, score in finished:
                study.add_trial(
                    optuna.trial.create_trial(params=quantiles, distributions=shapes, value=score)
                )
            return study.ask(shapes).params

    def parameters(self, number: int, quantiles: dict[str, float]) -> dict[str, Any]:
        fixed = self._grid[number]
        return {
            p.key: fixed[p.key] if p.key in fixed else p.at(quantiles[p.key]) for p in self._space.parameters
        }


def _centres(parameter: Parameter) -> list[float]:
    return [(index + 0.5) / len(parameter.values) for index in range(len(parameter.values))]
