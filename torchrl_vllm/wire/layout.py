"""Which tensors there are, and where each lies in a stream of bytes that is cut into buckets."""

from __future__ import annotations

import bisect
import functools
import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ..net.frames import parse_dtype

BUCKET_BYTES = 16 << 20
ALIGN = 64

Box = tuple[tuple[int, int], ...]
"""A rectangular part of a tensor: a start and a stop for each dimension."""


def whole(shape: Iterable[int]) -> Box:
    return tuple((0, size) for size in shape)


def enclose(a: Box, b: Box) -> Box:
    """The smallest box that holds both."""
    return tuple((min(x[0], y[0]), max(x[1], y[1])) for x, y in zip(a, b, strict=True))


def as_box(value: Iterable[Iterable[int]]) -> Box:
    return tuple((start, stop) for start, stop in value)


class Spec(NamedTuple):
    """A tensor under its checkpoint name, and the box of it that is meant."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    box: Box

    @classmethod
    def of(cls, name: str, dtype: torch.dtype, shape: Iterable[int]) -> Spec:
        shape = tuple(shape)
        return cls(name, dtype, shape, whole(shape))

    @classmethod
    def from_json(cls, value: list[Any]) -> Spec:
        return cls(value[0], parse_dtype(value[1]), tuple(value[2]), as_box(value[3]))

    def to_json(self) -> list[Any]:
        return [self.name, str(self.dtype), self.shape, self.box]

    @property
    def extent(self) -> tuple[int, ...]:
        return tuple(stop - start for start, stop in self.box)

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(*side) for side in self.box)

    @property
    def nbytes(self) -> int:
        return math.prod(self.extent) * self.dtype.itemsize

    def restore(self, data: torch.Tensor) -> torch.Tensor:
        """The tensor at its full shape, from the bytes of its box. What lies outside is undefined."""
        part = data.view(self.dtype).view(self.extent)
        if self.extent == self.shape:
            return part
        tensor = part.new_empty(self.shape)
        tensor[self.slices] = part
        return tensor


@dataclass(frozen=True)
class Manifest:
    """The tensors of a model. ``ties`` pairs each further name of a shared tensor with its first."""

    specs: tuple[Spec, ...]
    ties: tuple[tuple[str, str], ...] = field(default=())

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> Manifest:
        return cls(tuple(map(Spec.from_json, value["specs"])), tuple((a, b) for a, b in value["ties"]))

    def to_json(self) -> dict[str, Any]:
        return {"specs": [spec.to_json() for spec in self.specs], "ties": self.ties}

    def by_name(self) -> dict[str, Spec]:
        """Every name, tied ones included, with the spec of the tensor that it stands for."""
        specs = {spec.name: spec for spec in self.specs}
        return specs | {alias: specs[name] for alias, name in self.ties}


class Piece(NamedTuple):
    """The bytes ``start:stop`` of the stream, all of which belong to one tensor."""

    spec: Spec
    start: int
    stop: int


class Layout:
    """Tensors end to end, each aligned. A tensor may span buckets; the gaps between tensors are zero."""

    def __init__(self, specs: Iterable[Spec], bucket_bytes: int = BUCKET_BYTES) -> None:
        self.specs = tuple(specs)
        self.bucket_bytes = bucket_bytes - bucket_bytes % ALIGN
        self.spans: dict[str, Piece] = {}
        offset = 0
        for spec in self.specs:
            self.spans[spec.name] = Piece(spec, offset, offset + spec.nbytes)
            offset += spec.nbytes + -spec.nbytes % ALIGN
        self.nbytes = offset
        self._json = ""
        self._ordered = list(self.spans.values())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and self.specs == other.specs

    def __hash__(self) -> int:
        return hash(self.specs)

    @staticmethod
    @functools.lru_cache(maxsize=4)
    def from_json(text: str) -> Layout:
        """As text, because the same layout comes with every sync and need be parsed only once."""
        specs, bucket_bytes = json.loads(text)
        return Layout(map(Spec.from_json, specs), bucket_bytes)

    def to_json(self) -> str:
        self._json = self._json or json.dumps([[spec.to_json() for spec in self.specs], self.bucket_bytes])
        return self._json

    def buckets(self) -> list[tuple[int, int]]:
        starts = range(0, self.nbytes, self.bucket_bytes)
        return [(start, min(start + self.bucket_bytes, self.nbytes)) for start in starts]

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
        """One tensor out of the whole stream ``data``."""
        spec, start, stop = self.spans[name]
        return spec.restore(data[start:stop])
