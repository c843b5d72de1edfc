"""TorchRL's ``MCAdvantage`` holds rows back until their group is whole. Parts from several clients meet at the node."""

from __future__ import annotations

import sys
import warnings
from typing import Any

from tensordict import LazyStackedTensorDict, TensorDictBase
from torchrl.envs import Compose, Transform

from ..rows.batch import Path, as_path

_KEYS = ("prompt_key", "rewards_key", "advantage_key", "done_key")
_NUMBERS = (
    *("grpo_size", "trajectory_return", "keep_return_bounds"),
    *("candidate_group_size", "candidate_selection_min_size"),
)


def find(transform: Compose) -> Transform | None:
    module = sys.modules.get("torchrl.objectives.llm")  # Slow to import, and nobody has one without it.
    return module and next((part for part in transform if isinstance(part, module.MCAdvantage)), None)


def inverse(transform: Compose, rows: TensorDictBase) -> TensorDictBase | None:
    """``MCAdvantage`` stacks a group densely if its lengths happen to be equal, which would fix them for good."""
    found = transform.inv(rows)
    is_lazy = isinstance(rows, LazyStackedTensorDict)
    if found is None or not is_lazy or isinstance(found, LazyStackedTensorDict) or find(transform) is None:
        return found
    return LazyStackedTensorDict(*found.unbind(0))


def prompt_key(transform: Compose) -> Path | None:
    advantage = find(transform)
    return None if advantage is None else as_path(advantage.prompt_key)


def unfinished(transform: Compose) -> tuple[TensorDictBase, dict[str, Any]] | None:
    """Takes the rows that the transform holds back, with what a node needs to finish their groups."""
    advantage = find(transform)
    if advantage is None or advantage.is_shared or not advantage.queued_groups:
        return None
    from torchrl.objectives.llm import MCAdvantage

    stock = vars(MCAdvantage(2).candidate_selector)
    if (
        advantage is not transform[0]
        or type(advantage) is not MCAdvantage
        or vars(advantage.candidate_selector) != stock
    ):
        warnings.warn(
            "MCAdvantage holds back part of a group in this client. If other clients have the rest, none of it will "
            "be stored. Give the transform to the node, or make a plain MCAdvantage this client's first transform.",
            stacklevel=3,
        )
        return None
    steps = [
        step for queue in advantage.queues.values() for trajectory in queue for step in trajectory.unbind(0)
    ]
    advantage.clear_queues()
    options = {name: as_path(getattr(advantage, name)) for name in _KEYS}
    return LazyStackedTensorDict(*steps), options | {name: getattr(advantage, name) for name in _NUMBERS}


def from_options(options: dict[str, Any]) -> Transform:
    """The transform that :func:`unfinished` has described."""
    from torchrl.objectives.llm import MCAdvantage

    return MCAdvantage(**{name: tuple(options[name]) for name in _KEYS}, **{n: options[n] for n in _NUMBERS})
