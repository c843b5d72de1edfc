"""Whether a model still holds what we put there. Others can load weights too, and tell nobody.

A parameter's sum is that of its 64-bit words, each times an odd number that stands for its page. It is as quick as
reading the memory, and what a patch adds to it is known beforehand.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Mapping

import torch
from torch import nn

from . import compat

PAGE = 4096


class Imprint:
    """The sum of each parameter, and the identity of each layer's packed weights, as they are now."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self.sums = model, _sums(model)
        self._packed = {name: weakref.ref(packed) for name, packed in _packed(model).items()}

    def changed(self, but: Collection[str] = ()) -> list[str]:
        """The parameters and layers that differ since. The layers named in ``but`` are not read."""
        sums, packed = _sums(self._model, but), _packed(self._model)
        names = [name for name in {**self.sums, **sums} if layer_of(name) not in but]
        return [name for name in names if sums.get(name) != self.sums.get(name)] + [
            name for name, before in self._packed.items() if before() is not packed.get(name, before)
        ]

    def layers_unlike(self, sums: Mapping[str, int]) -> set[str]:
        return {layer_of(name) for name, total in sums.items() if (self.sums.get(name, 0) - total) % 2**64}


def layer_of(parameter: str) -> str:
    return parameter.rpartition(".")[0]


def _packed(model: nn.Module) -> dict[str, object]:
    found = ((name, compat.opaque_weights(layer)) for name, layer in model.named_modules())
    return {name: packed for name, packed in found if packed is not None}


def _sums(model: nn.Module, but: Collection[str] = ()) -> dict[str, int]:
    """One pass over the memory, where it lies. Nothing waits for a GPU before the end."""
    sums = {
        name: weighted_sum(_bytes_of(p.data))
        for name, p in model.named_parameters()
        if p.numel() and layer_of(name) not in but
    }
    return {name: int(total) for name, total in sums.items()}


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """In the order in which they lie, so that a transposed weight is not copied."""
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    return tensor.reshape(-1).view(torch.uint8)


def weighted_sum(data: torch.Tensor) -> torch.Tensor:
    """Of bytes. The last word is filled up with zeros."""
    if data.storage_offset() % 8 or len(data) % 8:
        data = torch.cat([data, data.new_zeros(-len(data) % 8)])
    words = data.view(torch.int64)
    count, rest = divmod(len(words), PAGE // 8)
    if not count:
        return words.sum()
    pages = words[: len(words) - rest].view(count, -1).sum(1)
    total = pages.mul_(torch.arange(1, 2 * count, 2, device=data.device)).sum()
    return total + words[-rest:].sum() * (2 * count + 1) if rest else total


def added_by(old: torch.Tensor, new: torch.Tensor, places: torch.Tensor) -> int:
    """What a sum gains when the integers that start at these bytes change."""
    bits = -1 if old.itemsize == 8 else (1 << 8 * old.itemsize) - 1
    steps = (new.long() & bits) - (old.long() & bits)
    return int(((steps << 8 * (places & 7)) * (2 * (places // PAGE) + 1)).sum())
