"""A worker holds only its own box of a tensor, but vLLM's loaders expect the whole shape."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from ..wire.layout import Box

_aten = torch.ops.aten


class Boxed(torch.Tensor):
    """A tensor of full shape of which only a box exists. Slicing down to that box gives a real tensor.

    A loader that does anything else first gets the full shape in memory, undefined outside the box.
    """

    part: torch.Tensor
    box: Box
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def of(part: torch.Tensor, box: Box, shape: Iterable[int]) -> torch.Tensor:
        if (shape := tuple(shape)) == part.shape:
            return part
        boxed = torch.Tensor._make_wrapper_subclass(Boxed, shape, dtype=part.dtype, device=part.device)
        boxed.part, boxed.box = part, box
        return boxed

    def _sliced(self, dim: int = 0, start: int | None = None, stop: int | None = None) -> torch.Tensor:
        dim %= self.ndim
        start, stop, _ = slice(start, stop).indices(self.shape[dim])
        stop = max(start, stop)
        low, high = (min(max(edge, start), stop) for edge in self.box[dim])
        part = self.part.narrow(dim, low - self.box[dim][0] if high > low else 0, high - low)
        box = (*self.box[:dim], (low - start, high - start), *self.box[dim + 1 :])
        return Boxed.of(part, box, (*self.shape[:dim], stop - start, *self.shape[dim + 1 :]))

    @functools.cached_property
    def _full(self) -> torch.Tensor:
        full = self.part.new_empty(self.shape)
        full[tuple(slice(*side) for side in self.box)] = self.part
        return full

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        if func is _aten.narrow.default and args[2] >= 0:
            return args[0]._sliced(args[1], args[2], args[2] + args[3])
        if func is _aten.slice.Tensor and not kwargs and args[4:] in ((), (1,)):
            return args[0]._sliced(*args[1:4])
        args, kwargs = tree_map_only(Boxed, lambda boxed: boxed._full, (args, kwargs or {}))
        return func(*args, **kwargs)
