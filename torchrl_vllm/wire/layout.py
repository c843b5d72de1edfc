"""Which tensors there are, and where each lies in the bytes of a version."""

from __future__ import annotations

import bisect
import functools
import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..net.messages import decode, to_text

BUCKET_BYTES = 16 << 20
ALIGN = 64

Box = tuple[tuple[int, int], ...]
"""A rectangular part of a tensor: a start and a stop for each dimension."""


def whole(shape: Iterable[int]) -> Box:
    return tuple((0, size) for size in shape)


def enclose(a: Box, b: Box) -> Box:
    """The smallest box that holds both."""
    return tuple((min(x[0], y[0]), max(x[1], y[1])) for x, y in zip(a, b, strict=True))


class Spec(NamedTuple):
    """A tensor under its checkpoint name."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]

    @classmethod
    def of(cls, name: str, dtype: torch.dtype, shape: Iterable[int]) -> Spec:
        return cls(name, dtype, tuple(shape))

    @property
    def box(self) -> Box:
        return whole(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    def bytes_around(self, box: Box) -> tuple[int, int]:
        """The shortest stretch of its bytes that holds a box."""
        first = last = 0
        for (start, stop), size in zip(box, self.shape, strict=True):
            if stop <= start:
                return 0, 0
            first, last = first * size + start, last * size + stop - 1
        return first * self.dtype.itemsize, (last + 1) * self.dtype.itemsize


@dataclass(frozen=True)
class Manifest:
    """The tensors of a model. ``ties`` pairs each further name of a shared tensor with its first."""

    specs: tuple[Spec, ...]
    ties: tuple[tuple[str, str], ...] = ()

    def by_name(self) -> dict[str, Spec]:
        """Every name, tied ones included, with the spec of the tensor that it stands for."""
        specs = {spec.name: spec for spec in self.specs}
        return specs | {alias: specs[name] for alias, name in self.ties}


class Piece(NamedTuple):
    """The bytes ``start:stop`` of a layout, all of which belong to one tensor."""

    spec: Spec
    start: int
    stop: int


class Layout:
    """Tensors end to end, each aligned. The gaps between them are zero."""

    def __init__(self, specs: Iterable[Spec]) -> None:
        self.specs = tuple(specs)
        self.spans: dict[str, Piece] = {}
        offset = 0
        for spec in self.specs:
            self.spans[spec.name] = Piece(spec, offset, offset + spec.nbytes)
            offset += spec.nbytes + -spec.nbytes % ALIGN
        self.nbytes = offset
        self._ordered = list(self.spans.values())

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Layout) and self.specs == other.specs)

    def __hash__(self) -> int:
        return hash(self.specs)

    @functools.cached_property
    def text(self) -> str:
        """For a message. The same layout goes to every rank and worker, so it is encoded once."""
        return to_text(self.specs)

    @staticmethod
    def parse(text: str) -> Layout:
        return Layout(decode(json.loads(text), list[Spec]))

    @functools.cached_property
    def table(self) -> torch.Tensor:
        """For each tensor: its start, its stop, and the size of one value."""
        rows = [(start, stop, spec.dtype.itemsize) for spec, start, stop in self._ordered]
        return torch.tensor(rows, dtype=torch.int64).view(-1, 3)

    def bytes_around(self, name: str, box: Box) -> tuple[int, int]:
        spec, start, _ = self.spans[name]
        first, stop = spec.bytes_around(box)
        return start + first, start + stop

    def pieces(self, start: int, stop: int) -> Iterator[Piece]:
        """The parts of tensors that lie in ``start:stop``."""
        first = bisect.bisect_right(self._ordered, start, key=lambda span: span.stop)
        for index in range(first, len(self._ordered)):
            span = self._ordered[index]
            if span.start >= stop:
                return
            if span.stop > span.start:
                yield Piece(span.spec, max(span.start, start), min(span.stop, stop))

    def tensor(self, data: torch.Tensor, name: str) -> torch.Tensor:
        """One tensor out of all the bytes."""
        spec, start, stop = self.spans[name]
        return data[start:stop].view(spec.dtype).view(spec.shape)
