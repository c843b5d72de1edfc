"""A group in the replay node. Each episode takes one slot, with its rows end to end, or with none if it failed.

So every group has the same size there, and the node's capacity does not depend on how many rows an agent makes.
"""

from __future__ import annotations

import collections
import json
import secrets
from typing import NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase, lazy_stack

from .. import Group
from ..net.messages import Json
from ..objectives.rows import LOG_PROBS, TOKENS, TRAINED
from ..rollouts.pace import MOST_RERUNS
from .keys import Config
from .schedule import HELD_STEPS, Ticket

_FOR_EACH_TOKEN = {
    TOKENS: torch.int64,
    LOG_PROBS: torch.float32,
    TRAINED: torch.bool,
    "token_versions": torch.int64,
}
_FOR_EACH_ROW = {"temperature": torch.float32, "advantage": torch.float32}


class Note(NamedTuple):
    """Who generated a group, from when until when, and under which version at the earliest."""

    ticket: Ticket
    collector: int
    began: float
    ended: float
    weight_version: int | None


class StoredGroup(NamedTuple):
    """For each episode, ``episodes`` has its rows and ``records`` its line of ``completions.jsonl``."""

    note: Note
    episodes: list[list[TensorDictBase]]
    records: list[Json]

    @property
    def has_advantage(self) -> bool:
        return any(record["advantage"] for record in self.records)


def node_options(config: Config) -> tuple[int, Json]:
    """The capacity is for twice the groups that await a checkpoint or are under way, were each to run most often."""
    steps = min(config.checkpoint_every, HELD_STEPS) + 2 * (config.rollout.max_staleness + 2)
    options = {
        "consume_after_n_samples": 1,
        "group_key": "group",
        "group_size": config.rollout.samples_per_prompt,
    }
    runs = MOST_RERUNS + 1 + config.replacements_per_prompt
    return 2 * runs * steps * config.rows_per_step, options


def pack(group: Group, note: Note, records: list[Json]) -> TensorDictBase:
    rows, by_episode = group.rows(), collections.defaultdict(list)
    for row in () if rows is None else rows.unbind(0):
        by_episode[int(row["episode"])].append(row)
    key, slots = secrets.randbits(62), []
    for index, record in enumerate(records):
        own = by_episode[index]
        slot = {
            name: torch.cat([torch.empty(0, dtype=dtype), *(row[name].reshape(-1) for row in own)])
            for name, dtype in (_FOR_EACH_TOKEN | _FOR_EACH_ROW).items()
        }
        slot["lengths"] = torch.tensor([len(row[TOKENS]) for row in own], dtype=torch.int64)
        if age := max((int(row["context_age"]) for row in own), default=0):
            record = {**record, "context_age": age}
        record = {**record, "engines": [row["engine"] for row in own]}
        slots.append(TensorDict({**slot, "group": key, "about": json.dumps([note, record], default=str)}))
    return lazy_stack(slots)


def unpack(batch: TensorDictBase) -> list[StoredGroup]:
    groups: dict[int, StoredGroup] = {}
    for slot in batch.unbind(0):
        (ticket, *note), record = json.loads(slot["about"])
        group = groups.setdefault(int(slot["group"]), StoredGroup(Note(Ticket(*ticket), *note), [], []))
        lengths = slot["lengths"].tolist()
        columns = {name: slot[name].split(lengths) for name in _FOR_EACH_TOKEN}
        columns |= {"temperature": slot["temperature"], "advantage": slot["advantage"].view(-1, 1, 1)}
        rows = [{name: parts[n].clone() for name, parts in columns.items()} for n in range(len(lengths))]
        age = torch.tensor(record.get("context_age", 0))
        for row, engine in zip(rows, record.pop("engines", ()), strict=False):
            row["engine"] = engine
        group.episodes.append([TensorDict({**row, "context_age": age}) for row in rows])
        group.records.append(record)
    return list(groups.values())
