"""Turns chunks into tensors as they arrive, for a worker without a shadow. It keeps only its own box of each."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Iterable, Iterator, Mapping

import torch

from ..errors import ResendError, TransportError
from ..net.frames import memory_of
from ..protocol.workers import Stream
from ..wire import fault_points
from ..wire.boxes import bytes_before, inside, join
from ..wire.checksum import matches
from ..wire.chunks import Partition
from ..wire.layout import Box, Spec
from ..wire.messages import ChunkHeader, ChunkRequest
from ..wire.transports import collective
from ..wire.transports.base import Transport
from .boxed import Boxed


class _Assembly:
    """One tensor's box, while its bytes arrive."""

    def __init__(self, spec: Spec, box: Box, device: torch.device) -> None:
        self._spec, self._box, self._extent = spec, box, [high - low for low, high in box]
        self.missing = math.prod(self._extent) * spec.dtype.itemsize
        self._bytes = torch.empty(self.missing, dtype=torch.uint8, device=device)

    def _place(self, first: int, size: int) -> torch.Tensor:
        start, stop = (bytes_before(self._spec, self._box, edge) for edge in (first, first + size))
        self.missing -= stop - start
        return self._bytes[start:stop]

    def put(self, first: int, data: torch.Tensor) -> None:
        """Keep what lies inside the box, of the tensor's bytes from ``first`` on."""
        join(list(inside(self._spec, self._box, first, data)), self._place(first, len(data)))

    def put_trimmed(self, first: int, size: int, data: torch.Tensor) -> torch.Tensor:
        """``data`` begins with what lies inside the box, of so many bytes. Returns the rest of it."""
        place = self._place(first, size)
        place.copy_(data[: len(place)])
        return data[len(place) :]

    def tensor(self) -> torch.Tensor:
        if not self._bytes.numel():
            part = self._bytes.new_empty(self._extent, dtype=self._spec.dtype)
        else:
            part = self._bytes.view(self._spec.dtype).view(self._extent)
        return Boxed.of(part, self._box, self._spec.shape)


def tensors(
    partition: Partition,
    boxes: Mapping[str, Box],
    chunks: Iterable[tuple[int, torch.Tensor]],
    device: torch.device,
) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors of ``boxes`` in layout order, each in memory of its own. It reads ``chunks`` to their end."""
    layout = partition.layout
    waiting = collections.deque(name for name in layout.spans if name in boxes)
    assemblies: dict[str, _Assembly] = {}
    unfinished = set(waiting)

    def assembly(name: str) -> _Assembly:
        if name not in assemblies:
            assemblies[name] = _Assembly(layout.spans[name].spec, boxes[name], device)
        return assemblies[name]

    def finished() -> Iterator[tuple[str, torch.Tensor]]:
        while waiting and not assembly(waiting[0]).missing:
            unfinished.remove(name := waiting.popleft())
            yield name, assemblies.pop(name).tensor()

    for chunk, data in chunks:
        trimmed, offset = len(data) < partition.size(chunk), 0
        for address, size in partition.spans(chunk):
            for spec, start, stop in layout.pieces(address, address + size):
                if spec.name not in unfinished:
                    continue
                first, shift = start - layout.spans[spec.name].start, offset - address
                if trimmed:
                    data = assembly(spec.name).put_trimmed(first, stop - start, data)
                else:
                    assembly(spec.name).put(first, data[start + shift : stop + shift])
            offset += size
        yield from finished()
    yield from finished()
    if waiting:
        raise TransportError(f"the stream ended before {waiting[0]}")


def checked_chunks(
    number: int,
    stream: Stream,
    partition: Partition,
    boxes: Mapping[str, Box],
    connect: Callable[[str], Transport],
) -> Iterator[tuple[int, torch.Tensor]]:
    """The stream's chunks of snapshot ``number``, in its order. An owner may trim them to ``boxes``."""
    sources = [
        stream.owners[partition.owner_of[c]] if stream.owners else collective.ADDRESS for c in stream.chunks
    ]
    if "" in sources:
        raise TransportError("a rank of the trainer is gone")
    wanted = collections.defaultdict(list)
    for source, chunk in zip(sources, stream.chunks, strict=True):
        wanted[source].append(chunk)
    arrivals = {
        source: connect(source).fetch(ChunkRequest(number, None, own, boxes=dict(boxes)), None)
        for source, own in wanted.items()
    }
    for source, chunk in zip(sources, stream.chunks, strict=True):
        try:
            header, data = next(arrivals[source], (ChunkHeader(-1), None))
        except OSError as error:
            raise TransportError(f"a rank of the trainer stopped sending: {error}") from None
        if data is None or header.chunk != chunk:
            raise TransportError("a rank of the trainer has given these weights up")
        fault_points.passing("receive", memory_of(data) if data.is_cpu else None)
        if header.checksum and not matches(data, header.checksum):
            raise ResendError("a chunk does not match its owner's checksum")
        yield chunk, data
