"""JSON values and tensors among the ranks of a process group. Torch's collectives for objects would pickle them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

import torch
import torch.distributed as dist

from . import frames

T = TypeVar("T")


class Collectives:
    """Every rank makes the same calls. ``device`` is where the group's backend wants its tensors."""

    def __init__(self, group: dist.ProcessGroup | None, device: torch.device) -> None:
        self._group, self._device = group, device
        self.count = dist.get_world_size(group) if dist.is_initialized() else 1
        self.is_first = self.count == 1 or dist.get_rank(group) == 0

    def from_first(self, value: T) -> T:
        if self.count == 1:
            return value
        [frame] = self._frames([value if self.is_first else None])
        dist.broadcast(frame, 0, self._group)
        return value if self.is_first else _read(frame)

    def deal(self, values: Sequence[T] | None) -> T:
        """The first rank gives a value for each."""
        if self.count == 1 and values:
            return values[0]
        dealt = self._frames([None, *values[1:]] if values else [None])
        own = torch.empty_like(dealt[0])
        dist.scatter(own, dealt if self.is_first else None, 0, self._group)
        return values[0] if values else _read(own)

    def from_each(self, value: T) -> list[T]:
        if self.count == 1:
            return [value]
        [own] = self._frames([value])
        gathered = [torch.empty_like(own) for _ in range(self.count)]
        dist.all_gather(gathered, own, self._group)
        return [_read(frame) for frame in gathered]

    def _frames(self, values: Sequence[object]) -> list[torch.Tensor]:
        """Each is padded to the longest on any rank."""
        encoded = [bytearray().join(frames.encode(value)) for value in values]
        size = torch.tensor([max(map(len, encoded))], device=self._device)
        dist.all_reduce(size, dist.ReduceOp.MAX, self._group)
        padded = (frame.ljust(int(size)) for frame in encoded)
        return [torch.frombuffer(frame, dtype=torch.uint8).to(self._device) for frame in padded]


def _read(frame: torch.Tensor) -> T:  # type: ignore[type-var]
    return frames.read(frames.memory_of(frame.cpu()))
