"""One owner's ranges of one version, in shared memory. Chunks are served while later ones are being written."""

from __future__ import annotations

import contextlib
import math
import secrets
import threading
from collections.abc import Iterator, Mapping

import torch

from ..errors import WeightsError
from . import boxes, delta
from .checksum import checksum, checksum_of_parts
from .chunks import Held, Portion
from .compiled import expect_deltas, loading_kernels
from .layout import Box
from .messages import ChunkHeader, ChunkRequest
from .segment import DIRTY, Segment
from .transports.base import BEAT_SECONDS, Outgoing

_STEP_BYTES = 4 << 20  # Readers learn of progress in steps of this size.


def new_id() -> int:
    return 1 + secrets.randbits(62)


class Snapshot:
    """Written once, in layout order, by one thread.

    Where one rank owns everything, engines on its host load straight from it: it is their shadow.

    Args:
        number: Its id.
        portion: What it holds.
        memory: A new segment, or an earlier snapshot of the same portion to take the place of.
    """

    def __init__(self, number: int, portion: Portion, memory: Segment | Snapshot) -> None:
        self.id, self.portion = number, portion
        self.segment: Segment = memory.segment if isinstance(memory, Snapshot) else memory
        self._views: dict[str, torch.Tensor] = memory._views if isinstance(memory, Snapshot) else {}
        self.segment.stamp = DIRTY
        self._written = 0
        self._awaited: list[int] = []
        self._error: BaseException | None = None
        self._progress = threading.Condition()
        self._stream: torch.cuda.Stream | None = None
        self._copying: list[torch.Tensor] = []
        self._sums: list[tuple[str, float | torch.Tensor]] = []

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Completes the snapshot on leaving, if it is finite; or hands the exception to every reader."""
        try:
            yield
            self._advance(self._written)
            self._refuse_non_finite()
            self.segment.stamp = self.id
            self._advance(self.portion.nbytes)
        except BaseException as error:
            self.fail(error)
            raise

    def write(self, name: str, values: torch.Tensor) -> None:
        """Copy in this owner's elements of the next tensor, cast to its dtype in the layout."""
        if (held := self.portion.held.get(name)) is None:
            return
        if held.offset % held.spec.dtype.itemsize:  # After an odd number of narrower values.
            values = values.to(held.spec.dtype).contiguous()
            self._add_up(name, values)
            self.raw(name).copy_(values.view(-1).view(torch.uint8))
        else:
            self._copy(held, self._view(held), values)
        if held.offset + held.nbytes - self._written >= _STEP_BYTES:
            self._advance(held.offset + held.nbytes)

    def _view(self, held: Held) -> torch.Tensor:
        if (view := self._views.get(held.spec.name)) is None:
            view = self.raw(held.spec.name).view(held.spec.dtype)
            view = self._views[held.spec.name] = (
                view.view(held.spec.shape) if len(view) == held.spec.numel else view
            )
        return view

    def _copy(self, held: Held, target: torch.Tensor, values: torch.Tensor) -> None:
        name = held.spec.name
        values = values if values.shape == target.shape else values.reshape(target.shape)
        if values.is_cuda:
            self._copy_from_device(name, target, values)
        elif held.nbytes > 4 * _STEP_BYTES:
            # In steps, so that readers of a large tensor need not wait for its end.
            row = held.nbytes // len(values)
            rows = max(1, 4 * _STEP_BYTES // row)
            for first in range(0, len(values), rows):
                self._add_up(name, target[first : first + rows].copy_(values[first : first + rows]))
                self._advance(held.offset + min(held.nbytes, (first + rows) * row))
        else:
            self._add_up(name, target.copy_(values))

    def _add_up(self, name: str, values: torch.Tensor) -> None:
        """A sum is finite only if every term is, and is cheap while the values are still in the cache."""
        if values.is_floating_point():
            total = (values.float() if values.itemsize == 1 else values).sum()
            # A small tensor that is kept would pin the freed memory around it. Reading a GPU's would wait.
            self._sums.append((name, float(total) if total.is_cpu else total))

    def _refuse_non_finite(self) -> None:
        for name, total in self._sums:
            # A sum can also overflow, hence the second look.
            if not math.isfinite(total) and not (values := self.values(name)).float().isfinite().all():
                raise WeightsError(
                    f"{name} holds NaN or infinity as {values.dtype}: training has diverged, or a value is "
                    "too large for that dtype. No engine was changed."
                )
        self._sums.clear()

    def _copy_from_device(self, name: str, target: torch.Tensor, tensor: torch.Tensor) -> None:
        if self._stream is None or self._stream.device != tensor.device:
            self._advance(self._written)
            self.segment.pin(tensor.device)
            self._stream = torch.cuda.Stream(tensor.device)
        tensor = tensor.to(target.dtype).contiguous()
        self._add_up(name, tensor)
        self._stream.wait_stream(torch.cuda.current_stream(tensor.device))
        with torch.cuda.stream(self._stream):
            target.copy_(tensor, non_blocking=True)
        self._copying.append(tensor)  # Its memory must not be reused before the copy ends.

    def _advance(self, written: int) -> None:
        if self._stream is not None:
            self._stream.synchronize()
            self._copying.clear()
        with self._progress:
            self._written = written
            if written >= min(self._awaited, default=math.inf):  # A reader woken in vain slows the copy.
                self._progress.notify_all()

    def fail(self, error: BaseException) -> None:
        """It will never be whole, or its memory is about to be reused."""
        with self._progress:
            self._error = self._error or error
            self._progress.notify_all()

    def check(self) -> None:
        if self._error is not None:
            raise self._error

    def _has(self, stop: int) -> bool:
        """Whether the bytes before ``stop`` are written, after waiting a moment for them."""
        with self._progress:
            if self._written < stop and self._error is None:
                self._awaited.append(stop)
                self._progress.wait_for(
                    lambda: self._written >= stop or self._error is not None, BEAT_SECONDS
                )
                self._awaited.remove(stop)
            self.check()
            return self._written >= stop

    def raw(self, name: str) -> torch.Tensor:
        """This owner's bytes of one tensor."""
        held = self.portion.held[name]
        return self.segment.data[held.offset : held.offset + held.nbytes]

    def values(self, name: str) -> torch.Tensor:
        held, raw = self.portion.held[name], self.raw(name)
        return (raw.clone() if held.offset % held.spec.dtype.itemsize else raw).view(held.spec.dtype)

    def chunk(self, chunk: int) -> torch.Tensor:
        return self.segment.data[slice(*self.portion.bounds(chunk))]

    def outgoing(self, request: ChunkRequest, base: Snapshot | None) -> Iterator[Outgoing | None]:
        """The chunks in order, as deltas where that is cheaper; and None now and then while one is not ready."""
        if request.boxes is None:
            expect_deltas(self.portion.layout)
        for chunk in request.chunks:
            start, stop = self.portion.bounds(chunk)
            while not self._has(stop):
                yield None
            if request.boxes is not None and (trimmed := self._trimmed(chunk, request.boxes)) is not None:
                header = ChunkHeader(chunk, len(trimmed), checksum=checksum(trimmed))
                self.check()
                yield Outgoing(header, self.segment, [], trimmed)
                continue
            new, sparse, width = self.segment.array[start:stop], None, 0
            if base is not None:
                old, width = base.segment.array[start:stop], self.portion.width(chunk)
                share = delta.sampled_share(new, old, width)
                if not share and not delta.differs(new.ctypes.data, old.ctypes.data, len(new)):
                    sparse = 0, torch.empty(0, dtype=torch.uint8)
                elif share <= delta.MOST_CHANGED:
                    yield from loading_kernels()
                    while not self._has(self.portion.nbytes):  # Side by side, both would take twice as long.
                        yield None
                    sparse = delta.encode(new, old, width)
            header = ChunkHeader(chunk, len(new), checksum=checksum_of_parts([new.data]))
            if sparse is not None:
                header = ChunkHeader(chunk, len(sparse[1]), width, sparse[0], header.checksum)
            self.check()
            yield Outgoing(header, self.segment, [[start, len(new)]], sparse[1] if sparse else None)

    def _trimmed(self, chunk: int, wanted: Mapping[str, Box]) -> torch.Tensor | None:
        """The chunk's bytes that lie inside these boxes. None if that saves too little to pay for the copy."""
        (start, stop), views = self.portion.bounds(chunk), list[torch.Tensor]()
        for held in self.portion.held_in(chunk):
            low, high = max(start, held.offset), min(stop, held.offset + held.nbytes)
            if held.spec.name in wanted and low < high:
                first = held.first * held.spec.dtype.itemsize + low - held.offset
                views += boxes.inside(held.spec, wanted[held.spec.name], first, self.segment.data[low:high])
        size = sum(view.numel() for view in views)
        return (
            boxes.join(views, torch.empty(size, dtype=torch.uint8)) if size < 0.9 * (stop - start) else None
        )

    def changes(self, base: Snapshot) -> list[str]:
        """The tensors that differ from ``base``."""
        if not self.segment.data.is_cpu:
            return [name for name in self.portion.held if not self.raw(name).equal(base.raw(name))]
        new, old = self.segment.data.data_ptr(), base.segment.data.data_ptr()
        return [
            name
            for name, held in self.portion.held.items()
            if delta.differs(new + held.offset, old + held.offset, held.nbytes)
        ]

    def count_changes(self, base: Snapshot) -> float:
        """From the portion's sample of values."""
        changed = 0.0
        for places, weight in self.portion.sample:
            differ = self.segment.data[places] != base.segment.data[places]
            changed += weight * int(differ.any(1).sum())
        return changed
