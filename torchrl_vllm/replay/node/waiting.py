"""Trajectories that an ``MCAdvantage`` holds back for their group. They are acknowledged, so they are stored.

Each prompt's are a file in the folder ``waiting``. A write makes drafts of the files that it changes, named after its
ticket. They take effect with its commit.
"""

from __future__ import annotations

import collections
import contextlib
import json
import logging
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
import xxhash
from tensordict import LazyStackedTensorDict, TensorDictBase
from torchrl.envs import Compose, Transform

from ...net import frames
from ...net.messages import Json
from ..client import advantage
from ..protocol import WriteTicket
from ..rows import grouping, layouts, packing
from ..rows.batch import take_apart
from ..rows.packing import Packed
from ..rows.schema import Schema
from ..storage.contents import LOST
from ..storage.directory import WAITING
from ..storage.ledger import Ledger
from ..storage.mapped import failing_as

logger = logging.getLogger("torchrl_vllm")
_DIGEST_BYTES = 8
Queues = dict[Hashable, collections.deque[TensorDictBase]]


class Change(NamedTuple):
    """To the queue of one prompt. ``options`` are those of a client's transform, or None for the node's own."""

    options: Json | None
    holder: Transform
    prompt: Hashable
    before: list[TensorDictBase]
    after: list[TensorDictBase]

    @property
    def applies(self) -> bool:
        return list(map(id, self.before)) == list(map(id, self.holder.queues.get(self.prompt, ())))

    def apply(self) -> None:
        self.holder.queues.pop(self.prompt, None)
        if self.after:
            self.holder.queues[self.prompt].extend(self.after)


class _Draft(Queues):
    """Stands in for a transform's queues, with copies of those that it touches, unless they are ``given_up``."""

    def __init__(self, queues: Queues, given_up: set[Hashable]) -> None:
        self._queues, self._given_up = queues, given_up
        self.before: dict[Hashable, list[TensorDictBase]] = {}

    def __missing__(self, prompt: Hashable) -> collections.deque[TensorDictBase]:
        queue = self[prompt] = collections.deque[TensorDictBase]()
        if prompt not in self.before:
            self.before[prompt] = list(self._queues.get(prompt, ()))
            queue.extend(
                trajectory.copy() for trajectory in self.before[prompt] if prompt not in self._given_up
            )
        return queue


class Waiting:
    """A transform's queues change only once the write that changes them is committed."""

    def __init__(self, ledger: Ledger, own: Compose) -> None:
        self._ledger, self._own, self._folder = ledger, own, ledger.folder / WAITING
        self._for_clients: dict[str, Compose] = {}
        self._unread: list[tuple[Json | None, TensorDictBase]] = []
        with failing_as(f"Cannot read {self._folder}"):
            for draft in sorted(self._folder.glob("*.*.*")):
                _, writer, sequence = draft.name.split(".")
                (_adopt if ledger.has_seen(int(writer), int(sequence)) else Path.unlink)(draft)
            for path in sorted(self._folder.glob("*")):
                self._read(path)

    def _read(self, path: Path) -> None:
        data = bytearray(path.read_bytes())
        if data[:_DIGEST_BYTES] != xxhash.xxh3_64_digest(data[_DIGEST_BYTES:]):
            logger.warning("The part of a group in %s did not reach the disk whole, and is lost.", path)
            self._ledger.state[LOST] += 1
            return path.unlink()
        stored = frames.read(memoryview(data)[_DIGEST_BYTES:])
        if stored["id"] != self._ledger.meta["id"]:  # A dump has taken that buffer's place.
            return path.unlink()
        for schema, packed in stored["trajectories"]:
            rows = packing.unpack(Packed.from_message(packed), Schema.from_json(schema))
            self._unread.append((stored["options"], layouts.assemble(rows, None, {})))

    def _transform(self, options: Json | None) -> Compose:
        if options is None:
            return self._own
        if (key := json.dumps(options)) not in self._for_clients:
            self._for_clients[key] = Compose(advantage.from_options(options))
        return self._for_clients[key]

    def _take_up_stored(self) -> None:
        """Not before a write, since the node's own transform may be appended after its start."""
        stored, self._unread = self._unread, []
        for options, trajectory in stored:
            if (holder := advantage.find(self._transform(options))) is None:
                self._unread.append((options, trajectory))
            else:
                holder.queues[_prompt_of(holder, trajectory[0])].append(trajectory)

    def transform(
        self, options: Json | None, rows: TensorDictBase
    ) -> tuple[TensorDictBase | None, list[Change]]:
        """What comes out of a client's transform or the node's own, and what it would hold back."""
        self._take_up_stored()
        transform = self._transform(options)
        if (holder := advantage.find(transform)) is None or holder.is_shared:
            return advantage.inverse(transform, rows), []
        queues = holder.queues
        draft = holder.queues = _Draft(queues, _overshot(holder, rows))
        try:
            result = advantage.inverse(transform, rows)
        finally:
            holder.queues = queues
        changes = [
            Change(options, holder, prompt, before, list(draft.get(prompt, ())))
            for prompt, before in draft.before.items()
        ]
        return result, [change for change in changes if change.before or change.after]

    @contextlib.contextmanager
    def changing(self, changes: list[Change], ticket: WriteTicket) -> Iterator[None]:
        """They are made if the block commits the write with this ticket."""
        drafts = [self._folder / ".".join(map(str, (_name_of(change), *ticket))) for change in changes]
        try:
            with failing_as(f"Cannot write to {self._folder}"):
                self._folder.mkdir(0o700, exist_ok=True)
                for change, draft in zip(changes, drafts, strict=True):
                    draft.write_bytes(self._as_bytes(change))
            yield
        finally:
            committed = self._ledger.has_seen(*ticket)
            for change in changes if committed else ():
                change.apply()
            for draft in filter(Path.exists, drafts):
                (_adopt if committed else Path.unlink)(draft)

    def _as_bytes(self, change: Change) -> bytes:
        if not change.after:
            return b""
        trajectories = []
        for trajectory in change.after:
            batch = take_apart(LazyStackedTensorDict(*trajectory.unbind(0)))
            schema = Schema.infer(batch, None)
            trajectories.append([schema.to_json(), packing.pack(batch, schema).to_message()])
        stored = {"id": self._ledger.meta["id"], "options": change.options, "trajectories": trajectories}
        data = b"".join(frames.encode(stored))
        return xxhash.xxh3_64_digest(data) + data

    def clear(self) -> None:
        self._for_clients, self._unread = {}, []
        if holder := advantage.find(self._own):
            holder.clear_queues()
        with failing_as(f"Cannot empty {self._folder}", "The stored rows are gone"):
            for path in self._folder.glob("*"):
                path.unlink()


def _name_of(change: Change) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps([change.options, change.prompt]).encode())


def _adopt(draft: Path) -> None:
    """An empty draft stands for no file."""
    path = draft.with_name(draft.name.partition(".")[0])
    if draft.stat().st_size:
        draft.replace(path)
    else:
        path.unlink(missing_ok=True)
        draft.unlink()


def _prompt_of(holder: Transform, step: TensorDictBase) -> Hashable:
    """Under which ``MCAdvantage`` queues it."""
    prompt = step[holder.prompt_key]
    if not isinstance(prompt, torch.Tensor):
        return prompt
    return prompt.item() if prompt.numel() == 1 else tuple(prompt.reshape(-1).tolist())


def _overshot(holder: Transform, rows: TensorDictBase) -> set[Hashable]:
    """As on a node with a ``group_key``, a group that has lost a trajectory does not get the next group's."""
    prompts: set[Hashable] = set()
    if not holder.queues or holder.candidate_group_size != holder.grpo_size:
        return prompts
    with contextlib.suppress(KeyError, TypeError):  # Another transform has yet to make these keys.
        steps = rows.reshape(-1).unbind(0) if rows.ndim > 1 else rows.unbind(0)
        new = collections.Counter(_prompt_of(holder, step) for step in steps if step[holder.done_key].all())
        for prompt in new.keys() & holder.queues.keys():
            if not grouping.continues(had := len(holder.queues[prompt]), new[prompt], holder.grpo_size):
                logger.warning("Dropping %d trajectories whose group lacks others: %.80r", had, prompt)
                prompts.add(prompt)
    return prompts
