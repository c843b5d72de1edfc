"""Lossless deltas: the positions and new bits of the elements that changed.

A delta is the new values, then a count for each block of 65536 elements, then a 16-bit position within its
block for each value: two bytes of overhead for each changed element.
"""

from __future__ import annotations

import numpy as np
import torch

from ..errors import ResendError

_BLOCK_BITS = 16
_SAMPLE = 1 << 14
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _differing(new: torch.Tensor, old: torch.Tensor) -> torch.Tensor:
    # Finding the groups of eight with a change, and then the changes in them, is far faster than torch.
    groups = np.packbits(new.numpy() != old.numpy())
    changed = (groups != 0).nonzero()[0]
    bits = np.unpackbits(groups.take(changed)).view(bool).nonzero()[0]
    return torch.from_numpy(changed.take(bits >> 3) << 3 | bits & 7)


def _sections(elements: int, count: int, width: int) -> tuple[int, int, int]:
    """Where the counts start, where the positions start, and the size of the whole."""
    counts = count * width + -(count * width) % 4
    positions = counts + 4 * (((elements - 1) >> _BLOCK_BITS) + 1)
    return counts, positions, positions + 2 * count


def encode(new: torch.Tensor, old: torch.Tensor, width: int) -> tuple[int, torch.Tensor] | None:
    """How many values of ``width`` bytes differ, and their delta. None if dense is cheaper."""
    after, before = new.view(_INTEGERS[width]), old.view(_INTEGERS[width])
    # Past half the dense size, finding and scattering the changes costs more than it saves.
    most = 0.5 * width / (width + 2)
    step = max(1, len(after) // _SAMPLE) | 1
    if step > 8 and len(_differing(after[::step], before[::step])) * step > most * len(after):
        return None
    index = _differing(after, before)
    count = len(index)
    if not count:
        return 0, new[:0]
    counts_at, positions_at, total = _sections(len(after), count, width)
    if count > most * len(after) or total >= len(new):
        return None
    delta = torch.zeros(total, dtype=torch.uint8)
    torch.index_select(after, 0, index, out=delta[: count * width].view(after.dtype))
    edges = torch.arange((positions_at - counts_at) // 4 + 1) << _BLOCK_BITS
    delta[counts_at:positions_at].view(torch.int32).copy_(torch.searchsorted(index, edges).diff())
    delta[positions_at:].view(torch.int16).copy_(index)  # Keeps the low 16 bits.
    return count, delta


def apply(target: torch.Tensor, spans: list[list[int]], delta: torch.Tensor, width: int, count: int) -> None:
    """Turn old bytes into new ones. They lie in ``target`` at ``spans``, given as start and size."""
    if not count:
        return
    corrupt = ResendError("a delta was corrupted in transit")
    if width not in _INTEGERS:
        raise corrupt
    elements = sum(size for _, size in spans) // width
    counts_at, positions_at, total = _sections(elements, count, width)
    if total != len(delta):
        raise corrupt
    counts = delta[counts_at:positions_at].view(torch.int32).long()
    if counts.min() < 0 or counts.sum() != count:
        raise corrupt
    index = torch.repeat_interleave(counts, output_size=count) << _BLOCK_BITS
    index |= delta[positions_at:].view(torch.int16).long() & 0xFFFF
    if index.max() >= elements:
        raise corrupt
    if len(spans) == 1:
        index += spans[0][0] // width
    else:
        starts, sizes = (torch.tensor(spans) // width).unbind(1)
        ends = sizes.cumsum(0)
        index += (starts - ends + sizes)[torch.searchsorted(ends, index, right=True)]
    values = target.view(_INTEGERS[width])
    values.index_copy_(0, index, delta[: count * width].view(values.dtype))
