"""What a step's rollouts say about the run."""

from __future__ import annotations

import collections
import statistics
from collections.abc import Sequence

from ..net.messages import Json

NAMES = (
    *("reward", "reward_std", "no_advantage", "unscored", "failed"),
    *("completion_length", "truncated", "rows_per_episode", "tokens_per_second"),
    *("loss", "kl", "entropy", "clip_fraction", "ratio_limited", "grad_norm", "lr", "logprob_gap"),
    *("held_out_reward", "sync_seconds", "changed_share", "staleness", "reruns", "replaced", "seconds"),
)
PREFIXES = ("rewards/", "reward/", "loss/", "held_out_reward/", "held_out_pass@")
"""Of the names that depend on the task."""


def mean_reward(rewards: Sequence[float | None]) -> float:
    return statistics.mean([reward for reward in rewards if reward is not None] or [0.0])


def of_rollouts(records: list[Json], seconds: float) -> dict[str, float]:
    """``records`` are lines of ``completions.jsonl``, which took so many seconds to generate and score."""
    groups, named = collections.defaultdict(list), collections.defaultdict(list)
    for record in records:
        groups[record["group"]].append(record)
        if "data_source" in record and record["reward"] is not None:
            named[f"reward/{record['data_source']}"].append(record["reward"])
        for name, value in record["rewards"].items():
            if value is not None:
                named[f"rewards/{name}"].append(value)
    scored = [[r["reward"] for r in group if r["reward"] is not None] for group in groups.values()]
    ended = [record for record in records if "error" not in record]
    return {
        "reward": mean_reward([record["reward"] for record in records]),
        "reward_std": statistics.mean(statistics.stdev(group) if len(group) > 1 else 0.0 for group in scored),
        "no_advantage": statistics.fmean(not any(r["advantage"] for r in group) for group in groups.values()),
        "unscored": sum(record["reward"] is None for record in ended) / len(records),
        "failed": (len(records) - len(ended)) / len(records),
        "completion_length": statistics.fmean(record["tokens"] for record in ended or records),
        "truncated": statistics.fmean(record["finish_reason"] == "length" for record in ended or records),
        "rows_per_episode": statistics.fmean(record.get("rows", 1) for record in ended or records),
        "tokens_per_second": sum(record["tokens"] for record in records) / seconds,
        **{name: mean_reward(values) for name, values in named.items()},
    }
