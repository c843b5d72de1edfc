"""Which tensors a model's loaders only copy into its parameters, and to where. Those can be patched."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch


class Write(NamedTuple):
    """One operation of a dry run on part of a parameter: a copy of a view of ``tensor``, or without one a constant."""

    target: torch.Tensor
    tensor: str | None = None
    view: torch.Tensor | None = None


class PlainCopy(NamedTuple):
    """A view of a ``tensor``, which fills a ``parameter`` of ``size`` elements from the element ``first`` on."""

    tensor: str
    parameter: str
    size: int
    first: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    def view_of(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.as_strided(self.shape, self.stride, int(tensor.storage_offset()) + self.offset)


def copies_into(
    name: str, parameter: torch.Tensor, writes: Sequence[Write], first_names: Mapping[str, str]
) -> list[PlainCopy] | None:
    """None unless each write is to a stretch of its own. ``first_names`` resolves tied tensors."""
    stretches, copies = [], dict[PlainCopy, None]()
    for target, tensor, view in (write for write in writes if write.target.numel()):
        if not (parameter.is_contiguous() and target.is_contiguous() and target.dtype == parameter.dtype):
            return None
        first = int(target.storage_offset())
        if tensor is not None and view is not None:
            if view.numel() != target.numel():
                return None
            geometry = tuple(view.shape), view.stride(), int(view.storage_offset())
            copy = PlainCopy(first_names[tensor], name, parameter.numel(), first, *geometry)
            if copy in copies:
                continue
            copies[copy] = None
        stretches.append((first, first + target.numel()))
    overlap = any(stop > start for (_, stop), (start, _) in itertools.pairwise(sorted(stretches)))
    return None if overlap else list(copies)
