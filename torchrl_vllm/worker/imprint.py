"""Whether a model still holds what we put there. Others can load weights too, and tell nobody."""

from __future__ import annotations

import weakref
from collections.abc import Collection

import torch
from torch import nn

from ..wire.checksum import checksum
from . import compat

_PAGE = 4096


class Imprint:
    """A checksum of each parameter, and the identity of each layer's packed weights, as they are now."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._sums = model, _checksums(model)
        self._packed = {name: weakref.ref(packed) for name, packed in _packed(model).items()}

    def changed(self, but: Collection[str] = ()) -> list[str]:
        """The parameters and layers that differ since. The layers named in ``but`` are not read."""
        sums, packed = _checksums(self._model, but), _packed(self._model)
        names = [name for name in {**self._sums, **sums} if _layer_of(name) not in but]
        return [name for name in names if sums.get(name) != self._sums.get(name)] + [
            name for name, before in self._packed.items() if before() is not packed.get(name, before)
        ]


def _layer_of(parameter: str) -> str:
    return parameter.rpartition(".")[0]


def _packed(model: nn.Module) -> dict[str, object]:
    found = ((name, compat.opaque_weights(layer)) for name, layer in model.named_modules())
    return {name: packed for name, packed in found if packed is not None}


def _checksums(model: nn.Module, but: Collection[str] = ()) -> dict[str, str]:
    """One pass over the memory, where it lies. Nothing waits for a GPU before the end."""
    tensors = {
        name: _bytes_of(p.data)
        for name, p in model.named_parameters()
        if p.numel() and _layer_of(name) not in but
    }
    sums = {name: checksum(data) if data.is_cpu else weighted_sum(data) for name, data in tensors.items()}
    return {name: total if isinstance(total, str) else str(int(total)) for name, total in sums.items()}


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """In the order in which they lie, so that a transposed weight is not copied."""
    in_order = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    return in_order.reshape(-1).view(torch.uint8)


def weighted_sum(data: torch.Tensor) -> torch.Tensor:
    """Of the sums of its pages. A third of the work of a chunk's checksum, and enough against a load."""
    paged = 0 if data.storage_offset() % 8 else len(data) - len(data) % _PAGE
    pages = data[:paged].view(torch.int64).view(-1, _PAGE // 8).sum(1) if paged else data[:0].long()
    parts = torch.cat([pages + (pages >> 32), data[paged:].long()])
    return (parts * torch.arange(1, 2 * len(parts), 2, device=data.device)).sum()
