"""A sweep file: ``tune_config``, and a strategy with values for every other key."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import ConfigError
from ..textfiles import nearest, read_yaml

_RANGES = ("uniform", "loguniform", "randn", "randint", "lograndint")
STRATEGIES = (*_RANGES, *(f"q{name}" for name in _RANGES), "choice", "grid")
_CHOICES = {
    "mode": ("max", "min"),
    "search_alg": ("random", "bayesopt", "bohb", "optuna"),
    "scheduler": ("fifo", "hyperband", "hyperbandforbohb", "asha"),
}
_COUNTS = ("num_samples", "max_concurrent_trials", "grace_period", "reduction_factor", "max_t")
# Tune's options for its own actors and folders, which trials here do not use.
_IGNORED = ("reuse_actors", "chdir_to_trial_dir")
_MOST_SAMPLES = 1000


@dataclass(frozen=True)
class Parameter:
    """As in Ray Tune: ``randint`` leaves out its upper bound, and the quantized strategies include theirs."""

    key: str
    strategy: str
    values: list[Any]

    @property
    def categorical(self) -> bool:
        return self.strategy in ("choice", "grid")

    def at(self, quantile: float) -> Any:
        """The value at a point in [0, 1). Every search algorithm works on these, so each serves every strategy."""
        if self.categorical:
            return self.values[min(int(quantile * len(self.values)), len(self.values) - 1)]
        a, b, *step = self.values
        if self.strategy.endswith("randn"):
            value = a + b * statistics.NormalDist().inv_cdf(min(max(quantile, 1e-4), 1 - 1e-4))
            return _tidy(round(value / step[0]) * step[0]) if step else value
        value = a * (b / a) ** quantile if "log" in self.strategy else a + (b - a) * quantile
        if step:
            low, high = _multiples(a, b, step[0])
            value = _tidy(min(max(round(value / step[0]), low), high) * step[0])
            return int(value) if "int" in self.strategy else float(value)
        return min(math.floor(value), int(b) - 1) if "int" in self.strategy else value


def _tidy(value: float) -> float:
    return float(f"{value:.12g}")


def _multiples(low: float, high: float, step: float) -> tuple[int, int]:
    return math.ceil(_tidy(low / step)), math.floor(_tidy(high / step))


@dataclass(frozen=True)
class SearchSpace:
    metric: str
    parameters: list[Parameter]
    mode: str = "max"
    search_alg: str = "random"
    scheduler: str = "fifo"
    num_samples: int = 1
    max_concurrent_trials: int | None = None
    grace_period: int = 1
    reduction_factor: int = 3
    max_t: int = 3**12
    seed: int = 0
    time_budget_s: float | None = None

    def grid(self) -> Iterator[dict[str, Any]]:
        """The fixed part of each trial: every point of the grid, ``num_samples`` times."""
        axes = [parameter for parameter in self.parameters if parameter.strategy == "grid"]
        for _ in range(self.num_samples):
            for point in itertools.product(*(axis.values for axis in axes)):
                yield {axis.key: value for axis, value in zip(axes, point, strict=True)}


def read_space(path: str | Path) -> SearchSpace:
    entries = read_yaml(path)
    settings = entries.pop("tune_config", None)
    if not isinstance(settings, dict) or not isinstance(settings.get("metric"), str):
        raise ConfigError(f"{path}: tune_config.metric must name the metric that the script reports.")
    known = ["metric", "seed", "time_budget_s", *_CHOICES, *_COUNTS]
    settings = {key: value for key, value in settings.items() if value is not None and key not in _IGNORED}
    for key in settings.keys() & {"seed", "time_budget_s", *_COUNTS}:
        with contextlib.suppress(TypeError, ValueError):
            number = float(settings[key]) if type(settings[key]) in (str, float) else settings[key]
            settings[key] = int(number) if isinstance(number, float) and number.is_integer() else number
    budget = settings.get("time_budget_s", 1)
    if type(budget) not in (int, float) or not budget > 0:
        raise ConfigError(f"{path}: tune_config.time_budget_s must be a number of seconds, not {budget!r}.")
    if settings.get("num_samples") == -1:  # In Tune: until the time is up.
        if "time_budget_s" not in settings:
            raise ConfigError(f"{path}: tune_config.num_samples is -1, which needs a time_budget_s to end.")
        settings["num_samples"] = _MOST_SAMPLES
    for key, value in settings.items():
        where = f"{path}: tune_config.{key}"
        if key not in known:
            raise ConfigError(f"{where} is unknown. {nearest(key, known)}")
        if key in _CHOICES and value not in _CHOICES[key]:
            raise ConfigError(f"{where} cannot be {value!r}. {nearest(value, _CHOICES[key])}")
        least = {"seed": 0, "reduction_factor": 2}.get(key, 1)
        if key in (*_COUNTS, "seed") and (type(value) is not int or value < least):
            raise ConfigError(f"{where} must be a whole number of at least {least}, not {value!r}.")
    if "mode" not in settings:
        raise ConfigError(f"{path}: tune_config.mode must say whether to max or min the metric.")
    if not entries:
        raise ConfigError(f"{path} has no parameter to sweep.")
    return SearchSpace(
        parameters=[_parameter(f"{path}: {key}", str(key), entry) for key, entry in entries.items()],
        **settings,
    )


def _parameter(where: str, key: str, entry: Any) -> Parameter:
    if not isinstance(entry, dict) or not entry.keys() >= {"strategy", "values"}:
        raise ConfigError(f"{where} needs exactly a strategy and values, not {entry!r}.")
    strategy, values = entry["strategy"], entry["values"]
    if strategy not in STRATEGIES:
        raise ConfigError(f"{where} has the unknown strategy {strategy!r}. {nearest(strategy, STRATEGIES)}")
    if not isinstance(values, list) or not values:
        raise ConfigError(f"{where}: values must be a list such as [1, 2], not {values!r}.")
    if strategy in ("choice", "grid"):
        return Parameter(key, strategy, json.loads(json.dumps(values, default=str)))  # Dates stay text.
    names = ["mean", "deviation"] if strategy.endswith("randn") else ["low", "high"]
    if strategy.startswith("q"):
        names.append("step")
    if "log" in strategy and len(values) == len(names) + 1:  # A base, which changes no probability.
        if type(base := values[-1]) not in (int, float) or base <= 0 or base == 1:
            raise ConfigError(
                f"{where}: the last value is a logarithm's base, above 0 and not 1, but is {base!r}."
            )
        values = values[:-1]
    if len(values) != len(names) or any(type(v) not in (int, float) or not math.isfinite(v) for v in values):
        raise ConfigError(f"{where}: {strategy} takes the numbers [{', '.join(names)}], not {values!r}.")
    a, b, *step = values
    faults = {
        "a deviation above 0": "mean" in names and b <= 0,
        "low below high": "low" in names and (a > b or (a == b and strategy in ("randint", "lograndint"))),
        "low above 0": "log" in strategy and a <= 0,
        "whole numbers": "int" in strategy and any(value != int(value) for value in values),
        "a step above 0": bool(step) and step[0] <= 0,
    }
    if step and step[0] > 0 and "low" in names:
        low, high = _multiples(a, b, step[0])
        faults["a multiple of step between low and high"] = low > high
    if needed := next((fault for fault, holds in faults.items() if holds), None):
        raise ConfigError(f"{where}: {strategy} needs {needed}, but has {values!r}.")
    return Parameter(key, strategy, values)
