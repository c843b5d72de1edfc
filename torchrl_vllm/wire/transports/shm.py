"""Copies chunks out of the snapshot of a rank on the same host, each with the checksum that it has there."""

from __future__ import annotations

import threading
from collections.abc import Iterator

import torch

from ...errors import ResendError, TransportError
from ..checksum import checksum
from ..protocol import ChunkHeader, ChunkRequest
from ..segment import DIRTY, Segment
from . import Fetcher, Place


class Transport:
    def __init__(self, address: str, reader: Fetcher) -> None:
        self._address, self._reader = address.removeprefix("shm://"), reader
        self._aborted = threading.Event()

    def fetch(
        self, want: ChunkRequest, place: Place | None
    ) -> Iterator[tuple[ChunkHeader, torch.Tensor | None]]:
        segment, partition = Segment.open(self._address, populate=False), self._reader.partition
        while segment.stamp == DIRTY and not self._aborted.wait(0.002):  # The first rank bounds a capture.
            self._reader.tick()
        for chunk in want.chunks:
            offset, size = partition.offset(chunk), partition.size(chunk)
            original = segment.data[offset : offset + size]
            header = ChunkHeader(chunk, size, checksum=checksum(original))
            payload = original.clone() if place is None else None
            for view in place(chunk) if place else ():
                segment.read_into(view, offset)
                offset += len(view)
            if self._aborted.is_set():
                raise TransportError("the transfer was aborted")
            if segment.stamp != want.id:
                raise ResendError("the snapshot was replaced")
            self._reader.tick()
            yield header, payload

    def abort(self) -> None:
        self._aborted.set()
