"""What every transport offers, and what it is given."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import torch

from ..chunks import Partition
from ..messages import ChunkHeader, ChunkRequest
from ..segment import Segment

BEAT_SECONDS = 0.25
"""A source that has nothing to send yet says so this often."""


Place = Callable[[int], list[memoryview]]
"""For a chunk that comes whole, the memory to put it in."""


class Outgoing(NamedTuple):
    """A chunk that is ready to be sent: ``payload`` if it is a delta or trimmed, or else these spans of memory."""

    header: ChunkHeader
    segment: Segment
    spans: list[list[int]]
    payload: torch.Tensor | None = None


class Fetcher(NamedTuple):
    """What a transport may need to know of the worker that fetches.

    Attributes:
        partition: How the snapshot is cut.
        silence: Seconds without a sign of life after which to raise TimeoutError.
        tick: To be called at each sign of life.
    """

    partition: Partition
    silence: float
    tick: Callable[[], None]


class Transport(Protocol):
    """One fetch from one source. A failure is an OSError or a SyncError."""

    def fetch(
        self, request: ChunkRequest, place: Place | None
    ) -> Iterator[tuple[ChunkHeader, torch.Tensor | None]]:
        """Each chunk as it arrives, unchecked. A delta comes beside its header, and without ``place`` all do.

        Those bytes last until the next chunk is asked for. A relay may end before it has sent everything.
        """

    def abort(self) -> None:
        """From any thread."""
