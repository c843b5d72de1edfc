"""The held-out prompts' figures: the mean reward and pass@k, in all and for each ``data_source``."""

from __future__ import annotations

import collections
import math
import statistics
from collections.abc import Sequence

from ..net.messages import Json
from .keys import EvaluationKeys
from .metrics import mean_reward


def pass_at(k: int, samples: int, passed: int) -> float:
    """The chance that k of the samples hold one that passes: the estimator of arXiv:2107.03374."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def figures(groups: Sequence[Sequence[Json]], options: EvaluationKeys) -> dict[str, float]:
    """``groups`` has each prompt's lines of ``evaluations.jsonl``. One without a reward does not pass."""
    count = options.samples_per_prompt
    tries = sorted({count, *(2**power for power in range(count.bit_length()))}) if count > 1 else []
    rewards = collections.defaultdict(list)
    for group in groups:
        rewards[""].append(own := [record["reward"] for record in group])
        if "data_source" in group[0]:
            rewards[f"/{group[0]['data_source']}"].append(own)
    found = {}
    for suffix, prompts in rewards.items():
        found[f"held_out_reward{suffix}"] = mean_reward([reward for own in prompts for reward in own])
        passed = [sum(r is not None and r >= options.pass_reward for r in own) for own in prompts]
        for k in tries:
            found[f"held_out_pass@{k}{suffix}"] = statistics.fmean(pass_at(k, count, n) for n in passed)
    return found


def summary(groups: Sequence[Sequence[Json]], found: dict[str, float]) -> str:
    scored = [[record for record in group if record["reward"] is not None] for group in groups]
    parts = [f"{found['held_out_reward']:.3f} on {sum(map(bool, scored))} prompts"]
    for name, value in found.items():
        if "@" in name and "/" not in name:
            parts.append(f"{name.removeprefix('held_out_')} {value:.3f}")
    if lacking := sum(map(len, groups)) - sum(map(len, scored)):
        parts.append(f"{lacking} more failed or have no reward")
    return "; ".join(parts)
