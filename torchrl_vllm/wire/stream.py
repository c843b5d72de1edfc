"""Turns chunks into tensors as they arrive, for a worker without a shadow. It keeps only its own box of each."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from ..errors import ResendError, TransportError
from ..net.frames import memory_of
from . import fault_points
from .checksum import matches
from .chunks import Partition
from .layout import Box, Spec
from .protocol import Parcel, Stream, Want
from .transports import Transport, collective

_aten = torch.ops.aten


class Boxed(torch.Tensor):
    """A tensor of full shape of which only a box exists. Slicing down to that box gives a real tensor.

    A loader that does anything else first gets the full shape in memory, undefined outside the box.
    """

    part: torch.Tensor
    box: Box
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def of(part: torch.Tensor, box: Box, shape: Iterable[int]) -> torch.Tensor:
        if (shape := tuple(shape)) == part.shape:
            return part
        boxed = torch.Tensor._make_wrapper_subclass(Boxed, shape, dtype=part.dtype, device=part.device)
        boxed.part, boxed.box = part, box
        return boxed

    def _sliced(self, dim: int = 0, start: int | None = None, stop: int | None = None) -> torch.Tensor:
        dim %= self.ndim
        start, stop, _ = slice(start, stop).indices(self.shape[dim])
        stop = max(start, stop)
        low, high = (min(max(edge, start), stop) for edge in self.box[dim])
        part = self.part.narrow(dim, low - self.box[dim][0] if high > low else 0, high - low)
        box = (*self.box[:dim], (low - start, high - start), *self.box[dim + 1 :])
        return Boxed.of(part, box, (*self.shape[:dim], stop - start, *self.shape[dim + 1 :]))

    def _full(self) -> torch.Tensor:
        full = self.part.new_empty(self.shape)
        full[tuple(slice(*side) for side in self.box)] = self.part
        return full

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        if func is _aten.narrow.default and args[2] >= 0:
            return args[0]._sliced(args[1], args[2], args[2] + args[3])
        if func is _aten.slice.Tensor and not kwargs and args[4:] in ((), (1,)):
            return args[0]._sliced(*args[1:4])
        args, kwargs = tree_map_only(Boxed, Boxed._full, (args, kwargs or {}))
        return func(*args, **kwargs)


def _put(part: torch.Tensor, box: Box, shape: tuple[int, ...], first: int, values: torch.Tensor) -> None:
    """Copy what lies in ``box`` of a tensor's flat elements from ``first`` on, into ``part``."""
    (low, high), inner = box[0], math.prod(shape[1:])
    while len(values):
        row, offset = divmod(first, inner)
        if offset or len(values) < inner:
            count = min(len(values), inner - offset)
            if low <= row < high:
                _put(part[row - low], box[1:], shape[1:], offset, values[:count])
        else:
            count = len(values) - len(values) % inner
            start, stop = max(low, row), min(high, row + count // inner)
            if start < stop:
                sides = (slice(start - row, stop - row), *(slice(*side) for side in box[1:]))
                part[start - low : stop - low] = values[:count].view(-1, *shape[1:])[sides]
        first, values = first + count, values[count:]


class _Assembly:
    """One tensor's box, in bytes: a chunk may end in the middle of a value."""

    def __init__(self, spec: Spec, box: Box, device: torch.device) -> None:
        self._spec, self._box, size = spec, box, spec.dtype.itemsize
        *outer, (low, high) = box or ((0, 1),)
        self._byte_box = (*outer, (low * size, high * size))
        self._byte_shape = (*spec.shape[:-1], (spec.shape or (1,))[-1] * size)
        self._bytes = torch.empty([b - a for a, b in self._byte_box], dtype=torch.uint8, device=device)
        self._span = spec.bytes_around(box)
        self.missing = self._span[1] - self._span[0]

    def put(self, first: int, data: torch.Tensor) -> None:
        _put(self._bytes, self._byte_box, self._byte_shape, first, data)
        self.missing -= max(0, min(first + len(data), self._span[1]) - max(first, self._span[0]))

    def tensor(self) -> torch.Tensor:
        extent = [high - low for low, high in self._box]
        if not self._bytes.numel():
            part = self._bytes.new_empty(extent, dtype=self._spec.dtype)
        else:
            part = self._bytes.view(self._spec.dtype).view(extent)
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
        for address, size in partition.spans(chunk):
            for spec, start, stop in layout.pieces(address, address + size):
                if spec.name in unfinished:
                    first = start - layout.spans[spec.name].start
                    assembly(spec.name).put(first, data[start - address : stop - address])
            data = data[size:]
        yield from finished()
    yield from finished()
    if waiting:
        raise TransportError(f"the stream ended before {waiting[0]}")


def checked_chunks(
    number: int, stream: Stream, partition: Partition, connect: Callable[[str], Transport]
) -> Iterator[tuple[int, torch.Tensor]]:
    """The stream's chunks of snapshot ``number``, in its order."""
    sources = [
        stream.owners[partition.owner_of[c]] if stream.owners else collective.ADDRESS for c in stream.chunks
    ]
    if "" in sources:
        raise TransportError("a rank of the trainer is gone")
    wanted = collections.defaultdict(list)
    for source, chunk in zip(sources, stream.chunks, strict=True):
        wanted[source].append(chunk)
    arrivals = {
        source: connect(source).fetch(Want(number, None, own), None) for source, own in wanted.items()
    }
    for source, chunk in zip(sources, stream.chunks, strict=True):
        try:
            parcel, data = next(arrivals[source], (Parcel(-1), None))
        except OSError as error:
            raise TransportError(f"a rank of the trainer stopped sending: {error}") from None
        if data is None or parcel.chunk != chunk:
            raise TransportError("a rank of the trainer has given these weights up")
        fault_points.passing("receive", memory_of(data) if data.is_cpu else None)
        if parcel.checksum and not matches(data, parcel.checksum):
            raise ResendError("a chunk does not match its owner's checksum")
        yield chunk, data
