"""Who owns which bytes of a layout, and how they are cut into chunks.

An owner packs its ranges end to end in its snapshot. A *chunk* is a stretch of that, so it has one owner, is
contiguous there, and lands in one or more *spans* of an engine host's shadow.
"""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from .layout import ALIGN, Layout, Spec

# A sample has so many runs of so many values: each run costs a miss of the cache. It gives 1% to a twentieth of itself.
_RUNS, _RUN = 4096, 16


class Held(NamedTuple):
    """The elements of one tensor that an owner holds, and the byte at which they start in its snapshot."""

    spec: Spec
    first: int
    elements: int
    offset: int

    @property
    def nbytes(self) -> int:
        return self.elements * self.spec.dtype.itemsize


def holding_all(specs: Sequence[Spec]) -> torch.Tensor:
    rows = [(index, 0, spec.numel) for index, spec in enumerate(specs) if spec.numel]
    return torch.tensor(rows, dtype=torch.int64).view(-1, 3)


def byte_ranges(layout: Layout, holdings: torch.Tensor) -> torch.Tensor:
    """Rows of start and stop. Whoever has a tensor's end has the gap after it, so that all ranges tile the layout."""
    start, stop, itemsize = layout.table[holdings[:, 0]].unbind(1)
    begin = start + holdings[:, 1] * itemsize
    end = begin + holdings[:, 2] * itemsize
    return torch.stack([begin, torch.where(end == stop, end + -end % ALIGN, end)], 1)


def _sample_of(total: int) -> torch.Tensor:
    """A run at random from each stretch. A fixed stride might meet the same few columns in every row."""
    if total <= _RUNS * _RUN:
        return torch.arange(total)
    edges = torch.arange(_RUNS + 1) * (total // _RUN) // _RUNS
    draws = torch.randint(1 << 62, (_RUNS,), generator=torch.Generator().manual_seed(0))
    return ((edges[:-1] + draws % edges.diff())[:, None] * _RUN + torch.arange(_RUN)).view(-1)


class Portion:
    """One owner's ranges, as its snapshot holds them. An owner of everything has the layout itself."""

    def __init__(
        self, layout: Layout, holdings: torch.Tensor, chunk_bytes: int, first_chunk: int = 0
    ) -> None:
        self.layout, self.chunk_bytes, self.first_chunk = layout, chunk_bytes, first_chunk
        sizes = byte_ranges(layout, holdings).diff().view(-1)
        self.nbytes = int(sizes.sum())
        self._offsets: list[int] = (sizes.cumsum(0) - sizes).tolist()
        self._ordered = [
            Held(layout.specs[index], first, count, offset)
            for (index, first, count), offset in zip(holdings.tolist(), self._offsets, strict=True)
        ]
        self.held = {held.spec.name: held for held in self._ordered}

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Portion) and self._ordered == other._ordered)

    def bounds(self, chunk: int) -> tuple[int, int]:
        start = (chunk - self.first_chunk) * self.chunk_bytes
        if not 0 <= start < self.nbytes:
            raise IndexError(f"Chunk {chunk} has another owner.")
        return start, min(start + self.chunk_bytes, self.nbytes)

    def held_in(self, chunk: int) -> list[Held]:
        start, stop = self.bounds(chunk)
        return self._ordered[
            bisect.bisect(self._offsets, start) - 1 : bisect.bisect_left(self._offsets, stop)
        ]

    @functools.cached_property
    def sample(self) -> list[tuple[torch.Tensor, float]]:
        """For each size of value: where some lie, with a row of bytes for each; and how many each stands for."""
        found = []
        for size in sorted({held.spec.dtype.itemsize for held in self._ordered}):
            own = [(held.offset, held.elements) for held in self._ordered if held.spec.dtype.itemsize == size]
            offsets, counts = torch.tensor(own).unbind(1)
            ends, total = counts.cumsum(0), int(counts.sum())
            chosen = _sample_of(total)
            tensor = torch.searchsorted(ends, chosen, right=True)
            firsts = offsets[tensor] + (chosen - (ends - counts)[tensor]) * size
            found.append((firsts[:, None] + torch.arange(size), total / max(1, len(chosen))))
        return found

    def width(self, chunk: int) -> int:
        """The widest integers in which this chunk can be compared and patched."""
        inside = self.held_in(chunk)
        return math.gcd(8, *(number for held in inside for number in (held.spec.dtype.itemsize, held.offset)))


class Partition:
    """All owners' ranges. Chunks are numbered owner by owner.

    Args:
        layout: What is divided.
        ranges: Rows of owner, start and stop, in that order of sorting.
        chunk_bytes: A multiple of 64.
    """

    def __init__(self, layout: Layout, ranges: torch.Tensor, chunk_bytes: int) -> None:
        self.layout, self.ranges, self.chunk_bytes = layout, ranges, chunk_bytes
        owner, start, stop = ranges.unbind(1)
        packed = (stop - start).cumsum(0) - (stop - start)  # As if all snapshots lay end to end.
        self.owned_bytes: list[int] = torch.bincount(owner, (stop - start).double()).long().tolist()
        self.first_chunk, self.owner_of, begins, base = [0], list[int](), list[int](), 0
        for index, size in enumerate(self.owned_bytes):
            begins += range(base, base + size, chunk_bytes)
            self.owner_of += [index] * (len(begins) - self.first_chunk[-1])
            self.first_chunk.append(len(begins))
            base += size
        self._begins = [*begins, base]
        cuts = torch.cat([packed, torch.tensor(begins, dtype=torch.int64)]).unique()
        within = torch.searchsorted(packed, cuts, right=True) - 1
        addresses = start[within] + cuts - packed[within]
        self._spans = torch.stack([addresses, cuts.diff(append=torch.tensor([base]))], 1)
        self._first_span = torch.searchsorted(cuts, torch.tensor(self._begins))
        self._span_bounds: list[int] = self._first_span.tolist()

    @classmethod
    def of(cls, layout: Layout, holdings: Sequence[torch.Tensor], chunk_bytes: int) -> Partition:
        """From each owner's holdings. Raises ValueError unless every byte has exactly one owner."""
        owners = torch.arange(len(holdings)).repeat_interleave(torch.tensor([len(rows) for rows in holdings]))
        start, stop = byte_ranges(layout, torch.cat(list(holdings))).unbind(1)
        order = start.argsort()
        edges = torch.cat([start[order], torch.tensor([layout.nbytes])])
        if len(wrong := (edges != torch.cat([torch.tensor([0]), stop[order]])).nonzero()):
            piece = next(layout.pieces(max(0, int(edges[wrong[0]]) - ALIGN), layout.nbytes))
            raise ValueError(f"some of {piece.spec.name} has no owner, or two")
        # A range that continues the one before it is merged into that.
        fresh = torch.ones(len(start), dtype=torch.bool)
        fresh[1:] = (start[1:] != stop[:-1]) | (owners[1:] != owners[:-1])
        return cls(layout, torch.stack([owners[fresh], start[fresh], stop[fresh.roll(-1)]], 1), chunk_bytes)

    def __len__(self) -> int:
        return len(self.owner_of)

    def size(self, chunk: int) -> int:
        return self._begins[chunk + 1] - self._begins[chunk]

    def offset(self, chunk: int) -> int:
        """Where it starts in its owner's snapshot."""
        return (chunk - self.first_chunk[self.owner_of[chunk]]) * self.chunk_bytes

    def spans(self, chunk: int) -> list[list[int]]:
        """The address in the layout, and the size, of each of its parts."""
        return self._spans[self._span_bounds[chunk] : self._span_bounds[chunk + 1]].tolist()

    def covering(self, intervals: Iterable[tuple[int, int]]) -> torch.Tensor:
        """The chunks that overlap these stretches of the layout, which do not overlap each other.

        They come in the order of their first bytes, in which tensors are complete soonest.
        """
        wanted = torch.tensor(sorted(i for i in intervals if i[1] > i[0]), dtype=torch.int64).view(-1, 2)
        if not len(wanted):
            return wanted.view(-1)
        address, size = self._spans.T.contiguous()
        starts, stops = wanted.T.contiguous()
        touched = torch.searchsorted(starts, address + size) > torch.searchsorted(stops, address, right=True)
        count = torch.cat([torch.zeros(1, dtype=torch.int64), touched.cumsum(0)])[self._first_span]
        chunks = count.diff().nonzero().view(-1)
        return chunks[address[self._first_span[chunks]].argsort()]
