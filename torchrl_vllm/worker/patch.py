"""The values in which a staged version differs from the live parameters. They are found while the engine generates,
so that its pause is only a few scatters.

Each tensor is compared with the parameter itself, on the worker's device. So a patch gives what a load would, however
the version has arrived.
"""

from __future__ import annotations

import collections
import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from ..net.threads import at_once
from ..wire import fault_points
from ..wire.compiled import loading_kernels
from ..wire.plan import LoadPlan
from . import imprint
from .copies import PlainCopy

logger = logging.getLogger("torchrl_vllm")

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_PIECE_BYTES = 16 << 20  # Compared at once. A GPU needs about twice that while it generates.
# A tensor is loaded instead if more than this share changed, unless that is only a few values.
_MOST_CHANGED, _FEW = 1 / 8, 1 << 13


class Scatter(NamedTuple):
    """New ``values`` at ``places`` of ``target``, a stretch of a parameter; and what they add to its imprint."""

    parameter: str
    target: torch.Tensor
    places: torch.Tensor
    values: torch.Tensor
    added: int


@dataclass(frozen=True)
class Patch:
    """It stands in for the load of some whole layers.

    Attributes:
        names: Their tensors.
        sums: What an imprint of their parameters must say afterwards.
    """

    names: set[str]
    layers: set[str]
    scatters: list[Scatter]
    sums: dict[str, int]

    def apply(self) -> None:
        for index, (_, target, places, values, _) in enumerate(self.scatters):
            if index == len(self.scatters) // 2:
                fault_points.passing("load")
            target.index_copy_(0, places.to(target.device).long(), values.to(target.device))


class Comparison:
    """Prepares one patch.

    Args:
        parameters: The model's, by name. Nothing may write to them meanwhile.
        source: Gives the staged values that a tensor's copy reads, on the host.
        room: The bytes of a GPU that the patch may take. The rest of it waits on the host.
        tick: Called at each sign of progress.
    """

    def __init__(
        self,
        parameters: Mapping[str, torch.Tensor],
        source: Callable[[str, PlainCopy], torch.Tensor],
        device: torch.device,
        room: int,
        tick: Callable[[], None],
    ) -> None:
        self._parameters, self._source, self._device = parameters, source, device
        self._room, self._tick = room, tick

    def patch(
        self,
        plan: LoadPlan,
        changed: list[str],
        copies: Mapping[str, list[PlainCopy]],
        sums: Mapping[str, int],
    ) -> Patch | None:
        """For those layers of the ``changed`` tensors that have only ``copies``. ``sums`` is the present imprint."""
        names = plan.with_whole_layers(changed)
        unfit = set(plan.with_whole_layers([name for name in names if not self._fits(copies.get(name))]))
        found = self._compare_all({name: copies[name] for name in names if name not in unfit})
        dense = set(plan.with_whole_layers([name for name, scatters in found.items() if scatters is None]))
        if not (patched := [name for name in found if name not in dense]):
            return None
        scatters = [scatter for name in patched for scatter in found[name] or ()]
        layers = {layer for name in patched for layer in plan.uses[name].layers}
        expected = {name: total for name, total in sums.items() if imprint.layer_of(name) in layers}
        for scatter in scatters:
            expected[scatter.parameter] = expected.get(scatter.parameter, 0) + scatter.added
        return Patch(set(patched), layers, scatters, expected)

    def _fits(self, copies: list[PlainCopy] | None) -> bool:
        return copies is not None and all(
            (live := self._parameters.get(copy.parameter)) is not None
            and (live.numel(), live.device.type) == (copy.size, self._device.type)
            and live.is_contiguous()
            and live.itemsize in _INTEGERS
            for copy in copies
        )

    def _compare_all(self, copies: Mapping[str, list[PlainCopy]]) -> dict[str, list[Scatter] | None]:
        """None for a tensor that is better loaded."""
        if self._device.type == "cuda":
            with torch.cuda.stream(stream := _side_stream(self._device)):
                found = {name: self._compare(name, own, self._on_device) for name, own in copies.items()}
            stream.synchronize()
            return found
        for _ in loading_kernels() if copies else ():
            self._tick()
        found, left = {}, collections.deque(sorted(copies, key=lambda name: copies[name][0].size))

        def work(_: int) -> None:
            on_host = _HostComparer()
            while True:
                try:
                    name = left.pop()
                except IndexError:
                    return
                found[name] = self._compare(name, copies[name], on_host)

        for thread in at_once(work, range(min(len(left), torch.get_num_threads()))).values():
            thread.result()
        return found

    def _compare(self, name: str, copies: list[PlainCopy], differences: _Differences) -> list[Scatter] | None:
        scatters = []
        for copy in copies:
            live, source = self._parameters[copy.parameter].data, self._source(name, copy)
            flat, first = live.view(-1).view(_INTEGERS[live.itemsize]), copy.first
            most = max(int(_MOST_CHANGED * source.numel()), _FEW)
            for piece in _pieces(source):
                target = flat[first : first + piece.numel()]
                if (found := differences(piece, live.dtype, target, first * live.itemsize, most)) is None:
                    return None
                if len(found[0]):
                    scatters.append(Scatter(copy.parameter, target, *found))
                first, most = first + piece.numel(), most - len(found[0])
                self._tick()
        return scatters

    def _on_device(
        self, piece: torch.Tensor, dtype: torch.dtype, target: torch.Tensor, start: int, most: int
    ) -> _Found | None:
        try:
            new = piece.to(self._device, non_blocking=True).to(dtype).reshape(-1).view(target.dtype)
            differs = new != target
            if int(differs.sum(dtype=torch.int32)) > min(most, max(len(new) // 4, _FEW)):
                return None
            places = differs.nonzero().view(-1)
            values = new[places]
            added = imprint.added_by(target[places], values, start + places * target.itemsize)
            places = places.int()
        except torch.OutOfMemoryError:
            logger.debug("The GPU has no room to compare a tensor, so that is loaded.")
            return None
        self._room -= places.nbytes + values.nbytes
        return (places, values, added) if self._room >= 0 else (places.cpu(), values.cpu(), added)


_Found = tuple[torch.Tensor, torch.Tensor, int]
_Differences = Callable[[torch.Tensor, torch.dtype, torch.Tensor, int, int], _Found | None]
"""Takes new values, the dtype that they become, their target, the byte at which that starts, and a limit."""


class _HostComparer:
    """``_Differences`` for one thread."""

    def __init__(self) -> None:
        self._places = np.empty(_PIECE_BYTES // 4, np.int64)

    def __call__(
        self, piece: torch.Tensor, dtype: torch.dtype, target: torch.Tensor, start: int, most: int
    ) -> _Found | None:
        from ..wire import kernels

        new = piece.to(dtype).contiguous().view(-1).view(torch.uint8).numpy()
        old, width = target.numpy().view(np.uint8), target.itemsize
        if (count := kernels.find(new, old, width, self._places[:most])) < 0:
            return None
        places, values, added = kernels.gather(new, old, width, self._places[:count], start, imprint.PAGE)
        return torch.from_numpy(places), torch.from_numpy(values.view(target.numpy().dtype)), added


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same, since torch keeps freed memory for the stream that had it."""
    return torch.cuda.Stream(device)


def _pieces(source: torch.Tensor) -> Iterator[torch.Tensor]:
    """In order."""
    if source.nbytes <= _PIECE_BYTES:
        yield source
    elif rows := _PIECE_BYTES // source[0].nbytes:
        yield from source.split(rows)
    else:
        for row in source:
            yield from _pieces(row)
