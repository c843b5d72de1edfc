"""Chooses slots: for new rows through TorchRL's writers, and for batches through its samplers."""

from __future__ import annotations

import heapq
import math
import zlib
from typing import Any

import numpy as np
import torch
from torchrl.data import (
    PrioritizedSampler,
    RandomSampler,
    SamplerWithoutReplacement,
    SliceSampler,
    TensorDictMaxValueWriter,
    TensorDictReplayBuffer,
    TensorDictRoundRobinWriter,
)
from torchrl.data.replay_buffers.samplers import ConsumingSampler, PromptGroupSampler

from ...errors import ReplayError
from ..client.interface import UNSHARED
from ..protocol import indices
from .index import Selection, Shard
from .view import CELL, View, keys_named_by

_REJECTION_ROUNDS = 2000


class Selector:
    """A TorchRL buffer whose rows are cell numbers. What it must remember, the core keeps for each cell."""

    def __init__(self, view: View, options: dict[str, Any]) -> None:
        self.view = view
        if options.get("writer") is None:
            options = {**options, "writer": TensorDictRoundRobinWriter(**UNSHARED)}
        self._buffer = TensorDictReplayBuffer(storage=view, **options)
        self.sampler, self.writer = self._buffer.sampler, self._buffer.writer
        self.prioritized = isinstance(self.sampler, PrioritizedSampler)
        self.consuming = isinstance(self.sampler, ConsumingSampler)
        # A consuming node's claim table chooses for it, so it keeps nothing in its sampler.
        self.uniform = type(self.sampler) is RandomSampler or self.consuming
        self.most_draws: float = self.sampler.max_sample_count if self.consuming else math.inf
        self.overwrites_oldest = type(self.writer) is TensorDictRoundRobinWriter
        view.named = set(keys_named_by(self.sampler, self.writer))
        grouped = isinstance(self.sampler, PromptGroupSampler)
        self.group_key = next(keys_named_by(self.sampler), None) if grouped else None
        # A sampler that never repeats a row gives every client different ones by itself.
        self.shards_by_slot = not grouped and not isinstance(self.sampler, SamplerWithoutReplacement)
        self.splits = self.uniform or self.prioritized
        """Whether any share of a batch can be drawn here, and the rest elsewhere."""

    def place(self, cells: np.ndarray, cursor: int) -> tuple[np.ndarray, int]:
        """The slot for each new row (-1 if the writer turns it down), and the new cursor."""
        view = self.view
        if self.overwrites_oldest:  # As the writer would, at a fraction of its cost.
            slots = np.arange(cursor, cursor + len(cells)) % view.max_size
            if self.uniform:
                view._len = min(view.max_size, max(view._len, cursor + len(cells)))
            else:
                view.note(slots)
                self.sampler.mark_update(torch.from_numpy(slots), storage=view)
                self.sampler.extend(torch.from_numpy(slots))
            return slots, (cursor + len(cells)) % view.max_size
        view.assigned = []
        self._buffer._extend(view.describe(cells).set(CELL, torch.from_numpy(cells)))
        slots = np.full(len(cells), -1)
        for targets, sources in view.assigned:
            slots[np.searchsorted(cells, sources)] = targets
        return slots, self.writer._cursor

    def rows_changed(self, slots: np.ndarray) -> None:
        """Fields were patched: drop what samplers have derived from them, but not priorities or draws."""
        self.view.note(slots, set_cursor=False)
        if isinstance(self.sampler, PromptGroupSampler):
            self.sampler._invalidate_cache()
        elif isinstance(self.sampler, SliceSampler):
            self.sampler._cache.clear()

    def most_rows(self, count: int) -> int:
        """The size of a batch for which ``count`` rows are asked."""
        return min(count, len(self.view)) if isinstance(self.sampler, SamplerWithoutReplacement) else count

    def seed(self) -> int:
        return int(torch.randint(1 << 62, (), generator=self.sampler._rng))

    def weigh(self, allowed: Selection | None) -> tuple[int, float, float]:
        """How many rows qualify, their priorities together, and the least priority of any row."""
        rows, sampler = len(self.view), self.sampler
        count = rows if allowed is None else allowed.count
        if not self.prioritized or not count:
            return count, count, 1.0
        mass = sampler._sum_tree.query(0, rows) if allowed is None else allowed.mass
        return count, float(mass), float(sampler._min_tree.query(0, rows))

    def draw(
        self, count: int, allowed: Selection | None, shard: Shard, wait: bool
    ) -> tuple[np.ndarray, dict[str, Any]] | None:
        """A batch of slots and the sampler's notes; None if there is too little."""
        view, sampler = self.view, self.sampler
        if len(view) < (count if wait else 1):
            return None
        if isinstance(sampler, PromptGroupSampler) and (allowed is not None or shard is not None):
            return self._draw_groups(count, allowed, shard)
        if allowed is None:
            if self.uniform:
                return torch.randint(len(view), (count,), generator=sampler._rng).numpy(), {}
            if wait and not sampler.can_sample(view, count):
                return None
            return self._sample(count)
        if isinstance(sampler, SliceSampler):
            raise ValueError("A slice sampler cannot be combined with min_version or shard.")
        if allowed.count < (count if wait else 1):
            return None
        if self.uniform:
            return allowed.at(torch.randint(allowed.count, (count,), generator=sampler._rng).numpy()), {}
        return self._reject(count, allowed)

    def _sample(self, count: int) -> tuple[np.ndarray, dict[str, Any]]:
        index, info = self.sampler.sample(self.view, count)
        return indices(index[0] if isinstance(index, tuple) else index), info

    def _reject(self, count: int, allowed: Selection) -> tuple[np.ndarray, dict[str, Any]]:
        draws, missing = [], count
        for _ in range(_REJECTION_ROUNDS):
            slots, info = self._sample(
                missing if isinstance(self.sampler, SamplerWithoutReplacement) else count
            )
            keep = np.flatnonzero(allowed.has(slots))[:missing]
            draws.append((slots[keep], {key: value[keep] for key, value in info.items()}))
            missing -= len(keep)
            if not missing or self.sampler.ran_out:
                notes = {key: torch.cat([info[key] for _, info in draws]) for key in info}
                return np.concatenate([slots for slots, _ in draws]), notes
        raise ReplayError("The sampler almost never draws a row that min_version and shard allow.")

    def _draw_groups(
        self, count: int, fresh: Selection | None, shard: Shard
    ) -> tuple[np.ndarray, dict[str, Any]] | None:
        sampler = self.sampler
        sampler._maybe_build_index(self.view)
        groups, cached = sampler._group_index, sampler.cache_groups
        allowed = {
            key: slots if fresh is None else slots[fresh.has(slots.numpy())]
            for key, slots in groups.items()
            if shard is None or zlib.crc32(repr(key).encode()) % shard[1] == shard[0]
        }
        sampler._group_index, sampler.cache_groups = {k: s for k, s in allowed.items() if len(s)}, True
        try:
            return self._sample(count) if sampler._group_index else None
        finally:
            sampler._group_index, sampler.cache_groups = groups, cached

    def priorities(self, slots: np.ndarray) -> np.ndarray:
        """As they stand in the sampler's tree, with its exponent applied."""
        return np.asarray(self.sampler._sum_tree[torch.from_numpy(slots)], np.float64)

    def give_back(self, slots: np.ndarray) -> None:
        """Undo a draw that reached nobody."""
        sampler = self.sampler
        if type(sampler) is SamplerWithoutReplacement:
            left = torch.empty(0, dtype=torch.long) if sampler.ran_out else sampler._sample_list
            sampler._sample_list, sampler.ran_out = torch.cat([torch.from_numpy(slots), left]), False

    def restore(self, cursor: int, writes: int, priorities: np.ndarray) -> None:
        """Pick up after a restart, from each slot's priority."""
        sampler, writer, view = self.sampler, self.writer, self.view
        writer._cursor, writer._write_count = cursor, writes
        if not len(priorities):
            return
        oldest_first = np.roll(np.arange(len(priorities)), -cursor)
        view.note(oldest_first)
        if self.uniform and self.overwrites_oldest:
            return
        sampler.mark_update(torch.from_numpy(oldest_first), storage=view)
        sampler.extend(torch.from_numpy(oldest_first))
        if self.prioritized and len(known := np.flatnonzero(priorities > 0)) and sampler._alpha:
            raw = (priorities[known] ** (1 / sampler._alpha) - sampler._eps).clip(min=0)
            sampler.update_priority(torch.from_numpy(known), torch.from_numpy(raw).float(), storage=view)
        if isinstance(writer, TensorDictMaxValueWriter):
            ranks = view[:].get(writer._rank_key).reshape(len(view), -1).float()
            reduced = getattr(
                torch, {"max": "amax", "min": "amin"}.get(writer._reduction, writer._reduction)
            )(ranks, 1)
            scores = reduced if isinstance(reduced, torch.Tensor) else reduced.values
            writer._current_top_values = [(score, slot) for slot, score in enumerate(scores.tolist())]
            heapq.heapify(writer._current_top_values)

    def empty(self) -> None:
        self._buffer.empty(empty_write_count=False)
