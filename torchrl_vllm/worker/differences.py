"""Compares staged values with a stretch of a live parameter: on the host with our kernels, on a GPU with torch."""

from __future__ import annotations

import logging
from typing import NamedTuple, Protocol

import numpy as np
import torch

from . import imprint

logger = logging.getLogger("torchrl_vllm")

PIECE_BYTES = 16 << 20
"""The most that is compared at once. A GPU needs about four times that while it generates."""


class Scatter(NamedTuple):
    """New ``values`` for some ``places`` of ``target``, all as integers; and what they add to an imprint's sum."""

    target: torch.Tensor
    places: torch.Tensor
    values: torch.Tensor
    added: int

    def apply(self) -> None:
        target, places, values, _ = self
        if not target.is_cpu:
            places, values = places.to(target.device).long(), values.to(target.device)
        target.index_copy_(0, places, values)


class Comparer(Protocol):
    """For one thread."""

    def compare(self, new: torch.Tensor, live: torch.Tensor, first: int, most: int) -> Scatter | None:
        """``new`` is on the host, and belongs in the flat ``live`` from ``first`` on. None if over ``most`` differ."""

    def sum_of(self, live: torch.Tensor) -> int:
        """As in an imprint."""


_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class HostComparer:
    def __init__(self) -> None:
        from ..wire import kernels

        self._kernels, self._places = kernels, np.empty(PIECE_BYTES // 4, np.int64)

    def compare(self, new: torch.Tensor, live: torch.Tensor, first: int, most: int) -> Scatter | None:
        if new.dtype != live.dtype or not new.is_contiguous():
            new = new.to(live.dtype).contiguous()
        width, integers = live.itemsize, _INTEGERS[live.itemsize]
        own = live.view(integers).numpy()[first : first + new.numel()]
        after, before = new.view(integers).numpy().reshape(-1).view(np.uint8), own.view(np.uint8)
        count, places, values, added = self._kernels.changes(
            after, before, width, self._places[:most], first * width, imprint.PAGE
        )
        if count < 0:
            return None
        return Scatter(
            torch.from_numpy(own), torch.from_numpy(places), torch.from_numpy(values.view(own.dtype)), added
        )

    def sum_of(self, live: torch.Tensor) -> int:
        return self._kernels.weighted_sum(live.view(torch.uint8).numpy(), imprint.PAGE)


class DeviceComparer:
    """Its scatters stay on the GPU until they take ``room`` bytes there. The others wait on the host."""

    def __init__(self, room: int) -> None:
        self._room = room

    def compare(self, new: torch.Tensor, live: torch.Tensor, first: int, most: int) -> Scatter | None:
        target = live.view(_INTEGERS[live.itemsize])[first : first + new.numel()]
        try:
            new = new.to(live.device, non_blocking=True).to(live.dtype).reshape(-1).view(target.dtype)
            differs = new != target
            if int(differs.sum(dtype=torch.int32)) > min(most, PIECE_BYTES // 16):
                return None
            places = differs.nonzero().view(-1)
            values = new[places]
            added = imprint.added_by(target[places], values, (first + places) * live.itemsize)
            places = places.int()
        except torch.OutOfMemoryError:
            logger.debug("The GPU has no room to compare a tensor, so that is loaded.")
            return None
        self._room -= places.nbytes + values.nbytes
        if self._room < 0:
            places, values = places.cpu(), values.cpu()
        return Scatter(target, places, values, added)

    def sum_of(self, live: torch.Tensor) -> int:
        return int(imprint.weighted_sum(live.view(torch.uint8)))
