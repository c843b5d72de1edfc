"""Copies chunks out of the snapshot of a rank on the same host, each with the checksum that it has there."""

from __future__ import annotations

import threading
from collections.abc import Iterator

import torch

from ...errors import ResendError, TransportError
from ..checksum import checksum
from ..messages import ChunkHeader, ChunkRequest
from ..segment import DIRTY, Segment
from .base import Fetcher, Place


class ShmTransport:
    def __init__(self, address: str, fetcher: Fetcher) -> None:
        self._address, self._fetcher = address.removeprefix("shm://"), fetcher
        self._aborted = threading.Event()

    def fetch(
        self, request: ChunkRequest, place: Place | None
    ) -> Iterator[tuple[ChunkHeader, torch.Tensor | None]]:
        segment, partition = Segment.open(self._address, populate=False), self._fetcher.partition
        while segment.stamp == DIRTY and not self._aborted.wait(0.002):  # The first rank bounds a capture.
            self._fetcher.tick()
        for chunk in request.chunks:
            offset, size = partition.offset(chunk), partition.size(chunk)
            original = segment.data[offset : offset + size]
            header = ChunkHeader(chunk, size, checksum=checksum(original))
            payload = original.clone() if place is None else None
            for view in place(chunk) if place else ():
                segment.read_into(view, offset)
                offset += len(view)
            if self._aborted.is_set():
                raise TransportError("the transfer was aborted")
            if segment.stamp != request.id:
                raise ResendError("the snapshot was replaced")
            self._fetcher.tick()
            yield header, payload

    def abort(self) -> None:
        self._aborted.set()
