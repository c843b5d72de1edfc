"""Segment trees in numpy, for TorchRL's prioritized samplers where its C++ extension does not load."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
import torch
from torchrl.data import PrioritizedSampler


class _Tree:
    """Leaves at ``width`` and beyond; node ``i`` combines ``2i`` and ``2i + 1``. All operations are O(log n)."""

    combine: Any
    identity: float

    def __init__(self, size: int) -> None:
        self.size = size
        self.capacity = self._width = 1 << max(size - 1, 1).bit_length()
        self._nodes = np.full(2 * self._width, self.identity)

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: Any) -> Any:
        leaves = self._nodes[np.asarray(index) + self._width]
        return torch.as_tensor(leaves, dtype=torch.float32) if isinstance(index, torch.Tensor) else leaves

    def __setitem__(self, index: Any, value: Any) -> None:
        nodes = np.asarray(index).reshape(-1) + self._width
        self._nodes[nodes] = np.asarray(value).reshape(-1)
        for _ in range(self._width.bit_length() - 1):
            nodes = nodes >> 1
            self._nodes[nodes] = type(self).combine(self._nodes[2 * nodes], self._nodes[2 * nodes + 1])

    def query(self, start: int, stop: int) -> float:
        parts = [self.identity]
        start, stop = start + self._width, stop + self._width
        while start < stop:
            if start % 2:
                parts.append(self._nodes[start])
            if stop % 2:
                parts.append(self._nodes[stop - 1])
            start, stop = (start + 1) >> 1, stop >> 1
        return float(type(self).combine.reduce(parts))


class SumTree(_Tree):
    combine, identity = np.add, 0.0

    def scan_lower_bound(self, mass: Any) -> np.ndarray:
        """For each mass, the first leaf at which the running sum reaches it."""
        left = np.array(np.asarray(mass), dtype=np.float64, ndmin=1)
        nodes = np.ones(left.shape, np.int64)
        for _ in range(self._width.bit_length() - 1):
            nodes <<= 1
            below = self._nodes[nodes]
            right = left > below
            left -= below * right
            nodes += right
        return nodes - self._width


class MinTree(_Tree):
    combine, identity = np.minimum, np.inf


def install() -> None:
    """Fill the names that TorchRL leaves as None. With its extension loaded, nothing changes."""
    module = sys.modules[PrioritizedSampler._init.__module__]
    for namespace in (vars(module), PrioritizedSampler._init.__globals__):
        for name, tree in (("Sum", SumTree), ("Min", MinTree)):
            for bits in (32, 64):
                if namespace.get(f"{name}SegmentTreeFp{bits}", tree) is None:
                    namespace[f"{name}SegmentTreeFp{bits}"] = tree
