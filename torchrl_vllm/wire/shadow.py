"""An engine host's copy of a version. It takes chunks in any order, and passes each on as soon as it is checked."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator

import torch

from ..errors import ResendError, SyncError
from ..net.frames import memory_of
from . import delta, fault_points
from .checksum import checksum_of_parts
from .chunks import Partition
from .compiled import expect_deltas
from .memory import check_memory
from .messages import ChunkHeader, ChunkRequest
from .segment import DIRTY, Segment
from .transports.base import BEAT_SECONDS, Outgoing

# A relay that has heard nothing for so long falls silent too, and its readers go elsewhere.
_STUCK_SECONDS = 8.0


class Shadow:
    """It has the layout's addresses, and memory only for the chunks that its host needs.

    Attributes:
        id: The snapshot that it holds, or is being filled with.
        came_as_deltas: Whether most of the one before that did.
    """

    def __init__(self, partition: Partition) -> None:
        expect_deltas(partition.layout)
        self.partition = partition
        self.segment = Segment.create(partition.layout.nbytes, sparse=True)
        self.id, self._base = DIRTY, DIRTY
        self.came_as_deltas = False
        self._versions: list[int | None] = [None] * len(partition)  # None: no memory yet.
        self._arrived: dict[int, tuple[ChunkHeader, torch.Tensor | None]] = {}
        self._order: list[int] = []
        self._filling = False
        self._heard = 0.0
        self._changed = threading.Condition()

    def begin(self, number: int, base: int | None, chunks: list[int]) -> None:
        """Chunks that it already has of this very snapshot stay."""
        check_memory(sum(self.partition.size(chunk) for chunk in chunks if self._versions[chunk] is None))
        with self._changed:
            if number != self.id:
                self.segment.stamp = DIRTY
                deltas = sum(patch is not None for _, patch in self._arrived.values())
                self.came_as_deltas = 2 * deltas > len(self._arrived)
                self.id, self._base, self._arrived, self._order = number, base or DIRTY, {}, []
            self._filling = True
            self.tick()

    def end(self, complete: bool) -> None:
        with self._changed:
            if complete:
                self.segment.stamp = self.id
            self._filling = False
            self._changed.notify_all()

    def tick(self) -> None:
        self._heard = time.monotonic()

    def holds(self, chunk: int, number: int | None) -> bool:
        return bool(number) and self._versions[chunk] == number

    def _views(self, chunk: int) -> list[memoryview]:
        return [self.segment.view(*span) for span in self.partition.spans(chunk)]

    def place(self, chunk: int) -> list[memoryview]:
        """Where a whole chunk goes. From here on, its old bytes are no base for a delta."""
        if self._versions[chunk] is None:
            for start, size in self.partition.spans(chunk):
                self.segment.reserve(start, size)
        self._versions[chunk] = DIRTY
        return self._views(chunk)

    def accept(self, header: ChunkHeader, patch: torch.Tensor | None) -> None:
        """Check a chunk that has been placed, or apply and check a delta. Raises ResendError if it is corrupt."""
        chunk = header.chunk
        views = self._views(chunk)
        fault_points.passing("receive", views[0] if patch is None else memory_of(patch))
        if patch is not None:
            self._versions[chunk] = DIRTY
            delta.apply(self.segment.array, self.partition.spans(chunk), patch, header.width, header.changes)
        if checksum_of_parts(views) != header.checksum:
            raise ResendError("a chunk does not match its owner's checksum")
        with self._changed:
            self._versions[chunk] = self.id
            self._arrived[chunk] = header, patch
            self._order.append(chunk)
            self._changed.notify_all()

    def outgoing(self, request: ChunkRequest) -> Iterator[Outgoing | None]:
        """The chunks in the order of their arrival; and None now and then while more are to come."""
        wanted, seen = set(request.chunks), 0
        while wanted:
            with self._changed:
                waiting = request.wait and self._filling
                if seen == len(self._order) and waiting:
                    self._changed.wait(BEAT_SECONDS)
                if self.id != request.id:
                    raise SyncError("a newer version has replaced this one")
                fresh, seen = self._order[seen:], len(self._order)
                ready = [self._arrived[chunk] for chunk in fresh if chunk in wanted]
            for header, patch in ready:
                wanted.remove(header.chunk)
                yield self._pass_on(header, patch if request.base == self._base else None)
            if not waiting:
                return
            if not ready and time.monotonic() - self._heard < _STUCK_SECONDS:
                yield None

    def _pass_on(self, header: ChunkHeader, patch: torch.Tensor | None) -> Outgoing:
        """Under the owner's checksum."""
        chunk = header.chunk
        if patch is None:
            header = ChunkHeader(chunk, self.partition.size(chunk), checksum=header.checksum)
        return Outgoing(header, self.segment, self.partition.spans(chunk), patch)
