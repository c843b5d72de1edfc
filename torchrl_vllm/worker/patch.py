"""The values in which a staged version differs from the live parameters. They are found while the engine generates,
so that its pause is only a few scatters.

Each tensor is compared with the parameter itself, on the worker's device. So a patch gives what a load would, however
the version has arrived and whatever the parameter held.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from ..net.threads import at_once
from ..wire import fault_points
from ..wire.compiled import loading_kernels
from ..wire.plan import LoadPlan
from .copies import PlainCopy
from .differences import PIECE_BYTES, Comparer, DeviceComparer, HostComparer, Scatter
from .imprint import layer_of

# A parameter is loaded instead if more than this share changed, unless that is only a few values.
_MOST_CHANGED, _FEW = 1 / 8, 1 << 13
_LEAST_PATCHED = 1 / 4  # Of what changed. With less, the sync gets longer and its pause hardly shorter.


class ParameterPatch(NamedTuple):
    """``address`` is where the parameter lay, and ``sum`` what an imprint of it says afterwards."""

    parameter: nn.Parameter
    address: int
    scatters: list[Scatter]
    sum: int


@dataclass(frozen=True)
class Patch:
    """It stands in for the load of the tensors ``names``, which make up whole ``layers``."""

    names: set[str]
    layers: set[str]
    parameters: dict[str, ParameterPatch]

    @property
    def is_valid(self) -> bool:
        """False once a parameter has been given other memory."""
        return all(each.parameter.data_ptr() == each.address for each in self.parameters.values())

    def apply(self) -> None:
        """On the host, several threads take part: each value misses the cache."""
        scatters = [scatter for each in self.parameters.values() for scatter in each.scatters]
        threads = torch.get_num_threads() if scatters and scatters[0].target.is_cpu else 1

        def work(thread: int) -> None:
            own = scatters[thread::threads]
            for scatter in own[: len(own) // 2]:
                scatter.apply()
            if not thread:
                fault_points.passing("load")
            for scatter in own[len(own) // 2 :]:
                scatter.apply()

        for done in at_once(work, range(threads)[::-1]).values():
            done.result()


@dataclass(frozen=True)
class Comparison:
    """Prepares one patch.

    Attributes:
        parameters: The model's, by name. Nothing may write to them meanwhile.
        source: Gives the staged values that a copy reads, on the host.
        room: The bytes of a GPU that the patch may take.
        tick: Called at each sign of progress.
    """

    parameters: Mapping[str, nn.Parameter]
    source: Callable[[PlainCopy], torch.Tensor]
    device: torch.device
    room: int
    tick: Callable[[], None]

    def patch(
        self, plan: LoadPlan, changed: list[str], copies: Mapping[str, list[PlainCopy]]
    ) -> Patch | None:
        """For those layers of the ``changed`` tensors that are filled by ``copies`` alone, and changed little."""
        names = plan.with_whole_layers(changed)
        plain = {name for name in names if name in copies and all(map(self._fits, copies[name]))}
        plain -= set(plan.with_whole_layers(set(names) - plain))
        if _size(plan, plain) < _LEAST_PATCHED * _size(plan, names):
            return None
        filling: dict[str, list[PlainCopy]] = collections.defaultdict(list)
        for copy in (copy for name in plain for copy in copies[name]):
            filling[copy.parameter].append(copy)
        found = self._compare_all(filling) if filling else {}
        dense = [copy.tensor for name in filling.keys() - found.keys() for copy in filling[name]]
        plain -= set(plan.with_whole_layers(dense))
        layers = {layer for name in plain for layer in plan.uses[name].layers}
        parameters = {name: patch for name, patch in found.items() if layer_of(name) in layers}
        return Patch(plain, layers, parameters) if plain else None

    def _fits(self, copy: PlainCopy) -> bool:
        live = self.parameters.get(copy.parameter)
        return (
            live is not None
            and (live.numel(), live.device.type) == (copy.size, self.device.type)
            and live.is_contiguous()
            and not live.is_complex()
        )

    def _compare_all(self, filling: Mapping[str, list[PlainCopy]]) -> dict[str, ParameterPatch]:
        """Without the parameters that are better loaded."""
        left = collections.deque(sorted(filling, key=lambda name: (filling[name][0].size, name)))
        found: dict[str, ParameterPatch] = {}

        def work(comparer: Comparer) -> None:
            while True:
                try:
                    name = left.pop()
                except IndexError:
                    return
                if patch := self._compare(self.parameters[name], filling[name], comparer):
                    found[name] = patch

        if self.device.type == "cuda":
            # Nothing is left on this stream: reading a parameter's sum waits for its scatters.
            with torch.cuda.stream(_side_stream(self.device)):
                work(DeviceComparer(self.room))
            return found
        for _ in loading_kernels():
            self.tick()
        comparers = [HostComparer() for _ in range(min(len(left), torch.get_num_threads()))]
        for thread in at_once(work, comparers).values():
            thread.result()
        return found

    def _compare(
        self, parameter: nn.Parameter, copies: list[PlainCopy], comparer: Comparer
    ) -> ParameterPatch | None:
        live, scatters = parameter.data.view(-1), []
        most = max(int(_MOST_CHANGED * len(live)), _FEW)
        for copy in copies:
            first = copy.first
            for piece in _pieces(self.source(copy)):
                if (scatter := comparer.compare(piece, live, first, most)) is None:
                    return None
                scatters.append(scatter)
                first, most = first + piece.numel(), most - scatter.places.numel()
                self.tick()
        total = comparer.sum_of(live) + sum(scatter.added for scatter in scatters)
        return ParameterPatch(parameter, live.data_ptr(), scatters, total % 2**64)


def _size(plan: LoadPlan, names: Iterable[str]) -> int:
    return sum(math.prod(stop - start for start, stop in plan.uses[name].box) for name in names)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same, since torch keeps freed memory for the stream that had it."""
    return torch.cuda.Stream(device)


def _pieces(source: torch.Tensor) -> Iterator[torch.Tensor]:
    """In order."""
    if source.nbytes <= PIECE_BYTES:
        yield source
    elif rows := PIECE_BYTES // source[0].nbytes:
        yield from source.split(rows)
    else:
        for row in source:
            yield from _pieces(row)
