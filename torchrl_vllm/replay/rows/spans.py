"""Copies between bytes that lie end to end and spans of a larger array. Every loop runs in C."""

from __future__ import annotations

import collections
from collections.abc import Iterator

import numpy as np
import xxhash

_TINY_BYTES = 64  # Up to this average, an index for each byte is quicker than a slice for each span.


def starts_of(sizes: np.ndarray) -> np.ndarray:
    """Where each begins if they lie end to end."""
    return sizes.cumsum() - sizes


def runs(starts: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The same bytes in the same order, without empty spans, and with neighbours joined."""
    if not sizes.all():
        starts, sizes = starts[sizes > 0], sizes[sizes > 0]
    begins = np.ones(len(starts), bool)
    begins[1:] = starts[1:] != (starts + sizes)[:-1]
    first = begins.nonzero()[0]
    return starts[first], np.add.reduceat(sizes, first)


def slices(starts: np.ndarray, sizes: np.ndarray) -> Iterator[slice]:
    return map(slice, starts.tolist(), (starts + sizes).tolist())


def positions(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Every index in the spans."""
    return np.repeat(starts - starts_of(sizes), sizes) + np.arange(sizes.sum())


def hashes(data: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Of each span, where they lie end to end."""
    pieces = map(data.data.__getitem__, slices(starts_of(sizes), sizes))
    return np.fromiter(map(xxhash.xxh3_64_intdigest, pieces), np.uint64, len(sizes))


def gather(source: np.ndarray, starts: np.ndarray, sizes: np.ndarray, out: np.ndarray) -> None:
    if len(out) <= _TINY_BYTES * len(sizes):
        out[:] = source[positions(starts, sizes)]
    else:
        np.concatenate(list(map(source.__getitem__, slices(*runs(starts, sizes)))), out=out)


def scatter(data: np.ndarray, starts: np.ndarray, sizes: np.ndarray, target: np.ndarray) -> None:
    if len(data) <= _TINY_BYTES * len(sizes):
        target[positions(starts, sizes)] = data
    else:
        pieces = map(data.__getitem__, slices(starts_of(sizes), sizes))
        collections.deque(map(target.__setitem__, slices(starts, sizes), pieces), 0)
