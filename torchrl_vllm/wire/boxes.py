"""A worker's box of a tensor, in bytes, since a chunk may end in the middle of a value.

The bytes of any stretch of the tensor that lie inside the box are themselves one stretch of the box.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch

from .layout import Box, Spec


def _in_bytes(spec: Spec, box: Box) -> tuple[Box, tuple[int, ...]]:
    size = spec.dtype.itemsize
    *outer, (low, high) = box or ((0, 1),)
    return (*outer, (low * size, high * size)), (*spec.shape[:-1], (spec.shape or (1,))[-1] * size)


def bytes_before(spec: Spec, box: Box, position: int) -> int:
    """How many of the tensor's bytes before ``position`` lie inside the box."""
    (box, shape), count = _in_bytes(spec, box), 0
    for dim, (low, high) in enumerate(box):
        row, position = divmod(position, math.prod(shape[dim + 1 :]))
        count += (min(max(row, low), high) - low) * math.prod(b - a for a, b in box[dim + 1 :])
        if not low <= row < high:
            break
    return count


def inside(spec: Spec, box: Box, first: int, data: torch.Tensor) -> Iterator[torch.Tensor]:
    """Views of what lies inside the box, in order, of the tensor's bytes from ``first`` on."""
    return _views(*_in_bytes(spec, box), first, data)


def _views(box: Box, shape: tuple[int, ...], first: int, data: torch.Tensor) -> Iterator[torch.Tensor]:
    (low, high), inner = box[0], math.prod(shape[1:])
    while len(data):
        row, offset = divmod(first, inner)
        if offset or len(data) < inner:
            count = min(len(data), inner - offset)
            if low <= row < high:
                yield from _views(box[1:], shape[1:], offset, data[:count])
        else:
            count = len(data) - len(data) % inner
            start, stop = max(low, row), min(high, row + count // inner)
            if start < stop:
                sides = (slice(start - row, stop - row), *(slice(*side) for side in box[1:]))
                yield data[:count].view(-1, *shape[1:])[sides]
        first, data = first + count, data[count:]


def join(views: list[torch.Tensor], out: torch.Tensor) -> torch.Tensor:
    for view, place in zip(views, out.split([view.numel() for view in views]) if views else (), strict=True):
        place.view(view.shape).copy_(view)
    return out
