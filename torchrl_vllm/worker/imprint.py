"""Whether a model still holds what we put there. Others can load weights too, and tell nobody."""

from __future__ import annotations

import weakref

import torch
from torch import nn

from . import compat

_PAGE = 4096


class Imprint:
    """A checksum of each parameter, and the identity of each layer's packed weights, as they are now."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._sums = model, _checksums(model)
        self._packed = {name: weakref.ref(packed) for name, packed in _packed(model).items()}

    def changed(self) -> list[str]:
        """The parameters and layers that differ since."""
        sums, packed = _checksums(self._model), _packed(self._model)
        return [name for name in {**self._sums, **sums} if sums.get(name) != self._sums.get(name)] + [
            name for name, before in self._packed.items() if before() is not packed.get(name, before)
        ]


def _packed(model: nn.Module) -> dict[str, object]:
    found = ((name, compat.opaque_weights(layer)) for name, layer in model.named_modules())
    return {name: packed for name, packed in found if packed is not None}


@torch.no_grad()
def _checksums(model: nn.Module) -> dict[str, int]:
    """One pass over the memory, where it lies. Nothing waits for a GPU before the end."""
    sums = {name: _checksum(tensor.data) for name, tensor in model.named_parameters() if tensor.numel()}
    return {name: int(total) for name, total in sums.items()}


def _checksum(tensor: torch.Tensor) -> torch.Tensor:
    in_memory_order = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    data = in_memory_order.reshape(-1).view(torch.uint8)
    paged = 0 if data.storage_offset() % 8 else len(data) - len(data) % _PAGE
    pages = data[:paged].view(torch.int64).view(-1, _PAGE // 8).sum(1) if paged else data[:0].long()
    parts = torch.cat([pages + (pages >> 32), data[paged:].long()])
    return (parts * torch.arange(1, 2 * len(parts), 2, device=data.device)).sum()
