"""Keeps the workers of a quantized engine in step: quantizing a layer all-reduces across them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
import torch.distributed as dist

from ..errors import TransportError

_FAILED, _NO, _YES = range(3)


class Ballot:
    """Votes before each collective. A worker that has failed casts one last vote, which ends the others' loads.

    Without a group there is nobody to wait for, and every vote is free.
    """

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self._group = group
        self._over = False

    def _cast(self, vote: int) -> int:
        if self._group is None:
            return vote
        self._over = True  # And so it stays, if the group itself fails.
        dist.all_reduce(lowest := torch.tensor(vote), dist.ReduceOp.MIN, self._group)
        self._over = int(lowest) == _FAILED
        return int(lowest)

    def unanimous(self, yes: bool = True) -> bool:
        if (outcome := self._cast(_YES if yes else _NO)) == _FAILED:
            raise TransportError("another worker of this engine failed")
        return outcome == _YES

    @contextlib.contextmanager
    def voting(self) -> Iterator[None]:
        self._over = False
        try:
            yield
        except Exception:
            if not self._over:
                self._cast(_FAILED)
            raise
        self.unanimous()
