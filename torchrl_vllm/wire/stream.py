"""A layout's bytes as a stream of buckets: each a small header, and a payload for the transport."""

from __future__ import annotations

import collections
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from ..errors import ResendError
from ..net.threads import background
from . import delta
from .checksum import checksum, matches
from .layout import Layout
from .snapshot import Snapshot

Header = dict[str, Any]
"""The bucket's ``checksum``; for a delta its ``size``, and one ``count`` or ``counts`` by piece (None: dense)."""

Receive = Callable[[torch.Tensor], None]
_ENCODERS = min(4, os.cpu_count() or 1)


def _padded(size: int) -> int:
    return size + -size % 8


def _itemsize(layout: Layout, start: int, stop: int) -> int:
    return min((piece.spec.dtype.itemsize for piece in layout.pieces(start, stop)), default=1)


def encode(
    snapshot: Snapshot, layout: Layout, base: Snapshot | None = None, portable: bool = False
) -> Iterator[tuple[Header, torch.Tensor]]:
    """The buckets of ``layout``, as deltas against ``base`` where that is cheaper. Works ahead on threads."""

    def bucket(start: int, stop: int) -> tuple[Header, torch.Tensor]:
        new = snapshot.read(layout, start, stop)
        header: Header = {"checksum": checksum(new, portable)}
        if base is None:
            return header, new
        old = base.read(base.layout if layout is snapshot.layout else layout, start, stop)
        # A sparse bucket is one delta, which saves the overhead of each tensor. Otherwise each decides alone.
        if sparse := delta.encode(new, old, _itemsize(layout, start, stop)):
            return {**header, "count": sparse[0], "size": len(sparse[1])}, sparse[1]
        counts: list[int | None] = []
        parts = []
        for piece in layout.pieces(start, stop):
            span = slice(piece.start - start, piece.stop - start)
            count, part = delta.encode(new[span], old[span], piece.spec.dtype.itemsize) or (None, new[span])
            counts.append(count)
            parts += [part, new.new_zeros(-len(part) % 8)]
        if all(count is None for count in counts):
            return header, new
        payload = torch.cat(parts)
        return {**header, "counts": counts, "size": len(payload)}, payload

    # Without deltas one thread keeps up, and more would only compete with the copy into the snapshot.
    threads = 1 if base is None else _ENCODERS
    with ThreadPoolExecutor(threads, "torchrl-vllm-encode") as pool:
        ahead: collections.deque[Future[tuple[Header, torch.Tensor]]] = collections.deque()
        for start, stop in layout.buckets():
            ahead.append(pool.submit(bucket, start, stop))
            if len(ahead) > threads:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()


def verify(bucket: torch.Tensor, header: Header) -> None:
    if not matches(bucket, header["checksum"]):
        raise ResendError("a bucket does not match the trainer's checksum")


def receive_into(
    shadow: torch.Tensor, layout: Layout, next_header: Callable[[], Header], receive: Receive
) -> None:
    """Bring ``shadow`` up to date and verify it."""

    def finish(start: int, stop: int, header: Header, payload: torch.Tensor | None) -> None:
        if payload is not None and "count" in header:
            delta.apply(shadow[start:stop], payload, _itemsize(layout, start, stop), header["count"])
        elif payload is not None:
            for piece, count in zip(layout.pieces(start, stop), header["counts"], strict=True):
                target, itemsize = shadow[piece.start : piece.stop], piece.spec.dtype.itemsize
                size = len(target) if count is None else delta.size(len(target), itemsize, count)
                if count is None:
                    target.copy_(payload[:size])
                else:
                    delta.apply(target, payload[:size], itemsize, count)
                payload = payload[_padded(size) :]
        verify(shadow[start:stop], header)

    with ThreadPoolExecutor(1, "torchrl-vllm-verify") as pool:
        previous: Future[None] | None = None
        for start, stop in layout.buckets():
            header = next_header()
            payload = torch.empty(header["size"], dtype=torch.uint8) if "size" in header else None
            if header.get("size") != 0:
                receive(shadow[start:stop] if payload is None else payload)
            if previous is not None:
                previous.result()
            previous = pool.submit(finish, start, stop, header, payload)
        if previous is not None:
            previous.result()


def receive_tensors(
    layout: Layout, next_header: Callable[[], Header], receive: Receive, buffers: torch.Tensor
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield verified tensors as they arrive through the two rows of ``buffers``.

    Each tensor gets memory of its own: a loader may hold on to it until its layer is complete.
    """
    buckets = layout.buckets()

    def fetch(index: int) -> torch.Tensor:
        start, stop = buckets[index]
        header, bucket = next_header(), buffers[index % 2, : stop - start]
        receive(bucket)
        verify(bucket, header)
        return bucket

    yield from ((s.name, buffers.new_empty(s.shape, dtype=s.dtype)) for s in layout.specs if not s.nbytes)
    arriving = background(fetch, 0) if buckets else None
    for index, (start, stop) in enumerate(buckets):
        assert arriving is not None
        bucket = arriving.result()
        if index + 1 < len(buckets):
            arriving = background(fetch, index + 1)
        for piece in layout.pieces(start, stop):
            spec, origin, end = layout.spans[piece.spec.name]
            if piece.start == origin:
                data = buffers.new_empty(spec.nbytes)
            data[piece.start - origin : piece.stop - origin] = bucket[
                piece.start - start : piece.stop - start
            ]
            if piece.stop == end:
                yield spec.name, spec.restore(data)
        if buffers.is_cuda:
            torch.cuda.current_stream(buffers.device).synchronize()  # Before this row is overwritten.
