"""One version of the weights in the trainer's shared memory, readable while it is still being written."""

from __future__ import annotations

import contextlib
import math
import secrets
import threading
from collections.abc import Iterator

import torch

from ..errors import WeightsError
from .layout import Layout, Piece
from .segment import DIRTY, Segment


class Snapshot:
    """Written once, in layout order, by one thread. Readers wait for the bytes that they ask for.

    Engines on the trainer's host load straight from it: it is their shadow.
    """

    def __init__(self, layout: Layout, segment: Segment | None = None) -> None:
        self.layout = layout
        self.segment = segment or Segment.create(layout.nbytes)
        self.segment.stamp = DIRTY
        self._views = self.segment.views(layout)
        self.id = secrets.randbits(62) + 1
        self.gpu: int | None = None  # The device that the weights came from.
        self._written = 0
        self._awaited: list[int] = []
        self._error: BaseException | None = None
        self._progress = threading.Condition()
        self._stream: torch.cuda.Stream | None = None
        self._copying: list[torch.Tensor] = []
        self._sums: list[tuple[str, torch.Tensor]] = []

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Completes the snapshot on leaving, if it is finite; or hands the exception to every reader."""
        try:
            yield
            self._advance(self._written)
            self._refuse_non_finite()
            self.segment.stamp = self.id
            self._advance(self.layout.nbytes + 1)
        except BaseException as error:
            self.fail(error)
            raise

    def write(self, name: str, tensor: torch.Tensor) -> None:
        """Copy in the next tensor, cast to its dtype in the layout."""
        spec, start, stop = self.layout.spans[name]
        target = self._views[name]
        if target.is_cuda:
            tensor = tensor.to(target.device)
        if tensor.is_cuda:
            self._copy_from_device(name, target, tensor)
        elif spec.nbytes > self.layout.bucket_bytes and tensor.ndim:
            # In steps, so that readers of a large tensor need not wait for its end.
            row = spec.nbytes // len(tensor)
            rows = max(1, self.layout.bucket_bytes // row)
            for first in range(0, len(tensor), rows):
                self._add_up(name, target[first : first + rows].copy_(tensor[first : first + rows]))
                self._advance(min(stop, start + (first + rows) * row))
        else:
            self._add_up(name, target.copy_(tensor))
        if stop - self._written >= self.layout.bucket_bytes // 4:
            self._advance(stop)

    def _add_up(self, name: str, values: torch.Tensor) -> None:
        """A sum is finite only if every term is, and is cheap while the values are still in the cache."""
        if values.is_floating_point():
            self._sums.append((name, (values.float() if values.itemsize == 1 else values).sum()))

    def _refuse_non_finite(self) -> None:
        for name, total in self._sums:
            # A sum can also overflow, hence the second look.
            if not math.isfinite(total) and not (values := self._views[name]).float().isfinite().all():
                raise WeightsError(
                    f"{name} holds NaN or infinity as {values.dtype}: training has diverged, or a value is "
                    "too large for that dtype. No engine was changed."
                )
        self._sums.clear()

    def _copy_from_device(self, name: str, target: torch.Tensor, tensor: torch.Tensor) -> None:
        if self._stream is None or self._stream.device != tensor.device:
            self._advance(self._written)
            self.segment.pin()
            self.gpu = tensor.device.index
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

    @property
    def complete(self) -> bool:
        return self.segment.stamp == self.id

    def fail(self, error: BaseException) -> None:
        with self._progress:
            self._error = error
            self._progress.notify_all()

    def wait(self, stop: int) -> None:
        """Wait until the bytes before ``stop`` are written. The writer's own deadlines bound this."""
        with self._progress:
            self._awaited.append(stop)
            self._progress.wait_for(lambda: self._written >= stop or self._error is not None)
            self._awaited.remove(stop)
            if self._error is not None:
                raise self._error

    def raw(self, name: str) -> torch.Tensor:
        """The bytes of one tensor."""
        _, start, stop = self.layout.spans[name]
        self.wait(stop)
        return self.segment.data[start:stop]

    def tensor(self, name: str) -> torch.Tensor:
        return self.layout.spans[name].spec.restore(self.raw(name))

    def read(self, layout: Layout, start: int, stop: int) -> torch.Tensor:
        """Bytes ``start:stop`` of the stream that ``layout``, a selection of boxes, describes."""
        if layout is self.layout:
            self.wait(stop)
            return self.segment.data[start:stop]
        data = torch.zeros(stop - start, dtype=torch.uint8)
        for piece in layout.pieces(start, stop):
            data[piece.start - start : piece.stop - start] = self._read_piece(layout, piece)
        return data

    def _read_piece(self, layout: Layout, piece: Piece) -> torch.Tensor:
        spec, origin, _ = layout.spans[piece.spec.name]
        start, stop = piece.start - origin, piece.stop - origin
        if spec.extent == spec.shape:
            return self.raw(spec.name)[start:stop]
        row = spec.nbytes // spec.extent[0]
        first = start // row
        rows = self.tensor(spec.name)[spec.slices][first : math.ceil(stop / row)]
        return rows.contiguous().view(-1).view(torch.uint8)[start - first * row : stop - first * row]

    def wait_complete(self) -> None:
        self.wait(self.layout.nbytes + 1)  # Passed only once the writer has finished without an error.

    def changes(self, base: Snapshot) -> list[str]:
        """The tensors that differ from ``base``."""
        self.wait_complete()
        return [name for name in self.layout.spans if not same_bytes(self.raw(name), base.raw(name))]


class SnapshotPool:
    """Reuses the memory of snapshots that are no longer needed."""

    def __init__(self, kind: type[Segment] = Segment) -> None:
        self._kind = kind
        self._snapshots: list[Snapshot] = []

    def take(self, layout: Layout, needed: list[Snapshot]) -> Snapshot:
        spare = [old for old in self._snapshots if old not in needed and old.layout == layout]
        self._snapshots = [old for old in self._snapshots if old in needed] + spare[1:]
        if spare:
            self._snapshots.append(Snapshot(layout, spare[0].segment))
        else:
            self._snapshots.append(Snapshot(layout, self._kind.create(layout.nbytes)))
        return self._snapshots[-1]


def same_bytes(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a.nbytes % 8 or a.nbytes != b.nbytes or not a.nbytes:
        return torch.equal(a, b)
    return torch.equal(a.view(torch.int64), b.view(torch.int64))
