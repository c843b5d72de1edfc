"""Which rows belong together, and which are to be apart."""

from __future__ import annotations

import heapq

import numpy as np
import torch

from ...net.frames import memory_of
from . import spans, texts
from .batch import Column, Path, bytes_of, name_of


def required(column: Column | None, key: Path) -> Column:
    if column is None or column.has is not None:
        raise ValueError(
            f"A row lacks {name_of(key)}, by which this buffer groups rows. Put it in every row."
        )
    return column


def group_ids(column: Column) -> np.ndarray:
    """A number for each row, the same in every process for rows whose values are equal."""
    values = column.values
    if isinstance(values, torch.Tensor):
        data = bytes_of(values)
        steps = np.ones(len(values), np.int64) if column.lengths is None else column.lengths
        sizes = steps * (len(data) // max(len(values), 1))
    elif isinstance(values[0], torch.Tensor):
        data, sizes = texts.join([memory_of(bytes_of(item)) for item in values])
    else:
        data, sizes = texts.to_bytes(values)
    return (spans.hashes(data.numpy(), sizes) >> 1).astype(np.int64)


def continues(had: int, new: int, size: int) -> bool:
    """Whether a write's ``new`` rows of one key are for the unfinished group of that key, which ``had`` so many.

    If they would overshoot it, they are the next group's, and the unfinished one has lost a row.
    """
    return had + new <= size or (had + new) % size == 0


def balanced(lengths: np.ndarray, parts: int) -> list[np.ndarray]:
    """Rows for each part: as many as the others give or take one, and nearly as many tokens."""
    if not 1 <= parts <= len(lengths):
        raise ValueError(f"A batch of {len(lengths)} rows cannot be balanced over {parts} ranks.")
    owner, loads = np.zeros(len(lengths), np.int64), np.zeros(parts, np.int64)
    room = np.bincount(np.arange(len(lengths)) % parts).tolist()
    lightest = [(0, part) for part in range(parts)]
    for row in np.argsort(-lengths, kind="stable").tolist():
        _, part = heapq.heappop(lightest)
        owner[row] = part
        loads[part] += lengths[row]
        room[part] -= 1
        if room[part]:
            heapq.heappush(lightest, (int(loads[part]), part))
    for _ in range(8 * parts):  # Then swap rows between the heaviest and the lightest, while that helps.
        heavy, light = (np.flatnonzero(owner == part)[:512] for part in (loads.argmax(), loads.argmin()))
        moved = lengths[heavy][:, None] - lengths[light]
        gap = np.abs(np.ptp(loads) - 2 * moved)
        if gap.min() >= np.ptp(loads):
            break
        i, j = np.unravel_index(gap.argmin(), gap.shape)
        loads[[owner[heavy[i]], owner[light[j]]]] += [-moved[i, j], moved[i, j]]
        owner[[heavy[i], light[j]]] = owner[[light[j], heavy[i]]]
    return [np.flatnonzero(owner == part) for part in range(parts)]
