"""One checksum over many tensors. Being frozen proves nothing: weights get reloaded and averaged."""

from __future__ import annotations

import collections
import hashlib
import os

import torch

from ..net.threads import background
from ..wire.checksum import checksum


class Fingerprint:
    """Starts at once on threads, which leave the caller a core. :meth:`result` joins in with what is left."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self._left = collections.deque(enumerate(tensors))
        self._sums = [""] * len(tensors)
        # On a GPU a checksum must follow the caller's stream, and takes no time anyway.
        threads = min(8, len(os.sched_getaffinity(0)) // 2) if all(t.is_cpu for t in tensors) else 0
        self._helpers = [background(self._work) for _ in range(threads)]

    def _work(self) -> None:
        while True:
            try:
                index, tensor = self._left.popleft()
            except IndexError:
                return
            self._sums[index] = checksum(tensor)

    def result(self) -> str:
        self._work()
        for helper in self._helpers:
            helper.result()
        return hashlib.sha256("".join(self._sums).encode()).hexdigest()
