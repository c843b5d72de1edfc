"""What a node was made with, and what its folder remembers of that."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from torchrl.data import PrioritizedSampler, RandomSampler, TensorDictRoundRobinWriter
from torchrl.data.replay_buffers.samplers import ConsumingSampler

from ...errors import ReplayError
from ...net.messages import Json
from ..rows.batch import Path, as_path
from .rate_limit import RateLimit

_DEFAULTS: Json = {
    **dict.fromkeys(("ragged", "length_key", "group_key", "group_size", "samples_per_insert")),
    **dict.fromkeys(("consume_after_n_samples", "alpha", "sampler", "writer")),
    **{"version_key": "weight_version", "priority_key": "td_error", "beta": 0.4},
    **{"min_size": 0, "tolerance": 0.0, "drop_oldest": False},
}
_KEYS = ("version_key", "priority_key", "length_key", "group_key", "group_size")
_WAYS_TO_SAMPLE = ("consume_after_n_samples", "alpha", "sampler")


@dataclass(frozen=True)
class Settings:
    """``ReplayBufferNode`` documents them. ``selector`` has TorchRL's own options, and ``stored`` all as JSON."""

    capacity: int
    ragged: list[Path] | None
    version_key: Path
    priority_key: Path
    length_key: Path | None
    group_key: Path | None
    group_size: int | Path | None
    drop_oldest: bool
    limit: RateLimit
    selector: dict[str, Any]
    stored: Json

    def __post_init__(self) -> None:
        if (self.group_key is None) != (self.group_size is None):
            raise TypeError("Pass group_key= and group_size= together.")
        if isinstance(self.group_size, int) and not 1 <= self.group_size <= self.capacity:
            raise ValueError(f"group_size is from 1 to the capacity, {self.capacity}, not {self.group_size}.")

    @classmethod
    def of(cls, capacity: int, options: dict[str, Any], remembered: Json) -> Settings:
        """An option that is None is as the folder remembers it."""
        given = {name: value for name, value in options.items() if value is not None}
        if "alpha" in given and "sampler" in given:
            raise TypeError("Pass either alpha= or sampler=.")
        stored = _merged(_as_json(given), remembered)
        now = _DEFAULTS | stored
        selector: dict[str, Any] = {
            name: given[name] for name in ("sampler", "writer", "generator", "batch_size") if name in given
        }
        if "sampler" not in given and now["alpha"] is not None:
            selector["sampler"] = PrioritizedSampler(capacity, now["alpha"], now["beta"])
        if "consume_after_n_samples" in given or "sampler" not in given:
            selector["consume_after_n_samples"] = now["consume_after_n_samples"]
        keys: Json = {
            name: now[name] if isinstance(now[name], int | None) else as_path(now[name]) for name in _KEYS
        }
        return cls(
            capacity,
            ragged=None if now["ragged"] is None else [as_path(key) for key in now["ragged"]],
            drop_oldest=now["drop_oldest"],
            limit=RateLimit(now["samples_per_insert"], now["min_size"], now["tolerance"]),
            selector=selector,
            stored=stored,
            **keys,
        )

    def groups_as(self, stored: Json) -> bool:
        """Whether rows that were stored under these options have their groups already."""
        return all(stored.get(name) == self.stored.get(name) for name in ("group_key", "group_size"))


def _as_json(given: dict[str, Any]) -> Json:
    """A sampler or a writer that no other option stands for is known only by its class."""
    options = {name: value for name, value in given.items() if name in _DEFAULTS}
    options |= {name: as_path(given[name]) for name in _KEYS if not isinstance(given.get(name), int | None)}
    if "ragged" in given:
        options["ragged"] = [as_path(key) for key in given["ragged"]]
    sampler, writer = given.get("sampler"), given.get("writer")
    if isinstance(sampler, ConsumingSampler):
        options |= {"sampler": None, "consume_after_n_samples": sampler.max_sample_count}
    elif sampler is not None and type(sampler) is PrioritizedSampler:
        options |= {"sampler": None, "alpha": sampler.alpha, "beta": sampler.beta}
    elif sampler is not None:
        options["sampler"] = None if type(sampler) is RandomSampler else type(sampler).__name__
    if writer is not None:
        options["writer"] = None if type(writer) is TensorDictRoundRobinWriter else type(writer).__name__
    return json.loads(json.dumps(options, default=lambda number: number.item()))


def _merged(given: Json, remembered: Json) -> Json:
    if given.keys() & _WAYS_TO_SAMPLE:
        if "consume_after_n_samples" in remembered and "consume_after_n_samples" not in given:
            raise ReplayError(
                "This folder's rows are consumed as they are read, and with this sampler they would come again. "
                "Leave out sampler= and alpha=, or copy the rows to a new node with loads()."
            )
        remembered = {name: value for name, value in remembered.items() if name not in _WAYS_TO_SAMPLE}
    for name, plain in (("sampler", "RandomSampler"), ("writer", "TensorDictRoundRobinWriter")):
        if name in remembered and name not in given:
            raise ReplayError(
                f"This folder was made with {name}={remembered[name]}(...), which it cannot store. Pass that again, "
                f"or {name}={plain}() to do without."
            )
    return {name: value for name, value in (remembered | given).items() if value is not None}
