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
    """The sum of each parameter, and the identity of each layer's packed weights, as they are now.

    The parameters whose sums are ``known`` are not read.
    """

    def __init__(self, model: nn.Module, known: Mapping[str, int] | None = None) -> None:
        parameters, packed = _contents(model)
        known = known or {}
        self._model = model
        self.sums = {**known, **_sums({n: p for n, p in parameters.items() if n not in known})}
        self._packed = {name: weakref.ref(each) for name, each in packed.items()}

    def changed(self, but: Collection[str] = ()) -> list[str]:
        """The parameters and layers that differ since. The layers named in ``but`` are not read."""
        if not self._packed and all(layer_of(name) in but for name in self.sums):
            return []
        parameters, packed = _contents(self._model)
        names = [name for name in {**self.sums, **parameters} if layer_of(name) not in but]
        sums = _sums({name: parameters[name] for name in names if name in parameters})
        return [name for name in names if sums.get(name) != self.sums.get(name)] + [
            name for name, before in self._packed.items() if before() is not packed.get(name, before)
        ]


def layer_of(parameter: str) -> str:
    return parameter.rpartition(".")[0]


def _contents(model: nn.Module) -> tuple[dict[str, torch.Tensor], dict[str, object]]:
    """Its parameters, named as by ``named_parameters``, and its layers' packed weights. One walk is quicker."""
    parameters, packed, seen = dict[str, torch.Tensor](), dict[str, object](), set[int]()
    for prefix, layer in model.named_modules():
        for key, parameter in layer._parameters.items():
            if parameter is not None and id(parameter) not in seen and parameter.numel():
                seen.add(id(parameter))
                parameters[f"{prefix}.{key}" if prefix else key] = parameter
        if (opaque := compat.opaque_weights(layer)) is not None:
            packed[prefix] = opaque
    return parameters, packed


def _sums(parameters: Mapping[str, torch.Tensor]) -> dict[str, int]:
    """One pass over the memory, where it lies. Nothing waits for a GPU before the end."""
    sums = {name: weighted_sum(_bytes_of(parameter.data)) for name, parameter in parameters.items()}
    return {name: int(total) % 2**64 for name, total in sums.items()}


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
