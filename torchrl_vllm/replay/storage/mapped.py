"""A file that several processes map, and that one of them grows."""

from __future__ import annotations

import contextlib
import itertools
import mmap
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import numpy as np
import torch

from ...errors import ReplayError
from ...net.memory import Recycler
from ..rows import spans

_SMALL_FILE_BYTES = 64 << 20
_THREADED_BYTES = 1 << 20
_SMALLEST_RUN_BYTES = 32 << 10  # Scattered cells that are smaller go in one indexed copy.

# Read only; read and write; or also create.
Mode = Literal["r", "r+", "a"]
_FLAGS = {"r": os.O_RDONLY, "r+": os.O_RDWR, "a": os.O_RDWR | os.O_CREAT}


@contextlib.contextmanager
def failing_as(what: str, advice: str = "Nothing was changed") -> Iterator[None]:
    """Turns the failure of a system call into a ReplayError."""
    try:
        yield
    except OSError as error:
        raise ReplayError(f"{what}: {error.strerror or error}. {advice}.") from None


def _worth_threads(size: int) -> bool:
    """On one thread, numpy copies a third faster than torch, and its calls cost less."""
    return size >= _THREADED_BYTES and torch.get_num_threads() > 1


class MappedFile:
    """A file of rows of ``width`` bytes. Only the node grows it; anyone maps what has been added.

    ``capacity`` is about the number of rows that it will have, where that is known.
    """

    def __init__(self, path: Path, width: int, mode: Mode, capacity: int = 0) -> None:
        self._path, self.width, self._capacity = path, width, capacity
        self._access = mmap.ACCESS_COPY if mode == "r" else mmap.ACCESS_WRITE  # torch wants it writable.
        with failing_as(f"Cannot open {path}"):
            self.fd = os.open(path, _FLAGS[mode], 0o600)
        self._allocated = 0
        self._recycler = Recycler()
        self._mapping = threading.Lock()
        self._map()

    def _map(self) -> None:
        """The old mapping stays in use unless the new one succeeds."""
        advice = "Nothing was changed. Check the limits on open files (ulimit -n) and on memory"
        with self._mapping, failing_as(f"Cannot map {self._path}", advice):
            rows = os.fstat(self.fd).st_size // self.width if self.width else 1 << 40
            if rows and self.width:
                memory = mmap.mmap(self.fd, rows * self.width, access=self._access)
                array = np.frombuffer(memory, np.uint8).reshape(rows, self.width)
            else:
                array = np.empty((rows, self.width), np.uint8)
            self.array, self.tensor = array, torch.from_numpy(array)
            self.words = array.view(np.int64) if self.width % 8 == 0 else array
            self.rows = rows  # Last: other threads go by it.

    @property
    def large(self) -> bool:
        return (self._capacity or self.rows) * self.width > _SMALL_FILE_BYTES

    def reach(self, rows: int) -> None:
        if rows > self.rows:
            self._map()

    def allocate(self, rows: int, expected: int = 0) -> None:
        """Reserve the disk space now: a write to a mapped hole on a full disk would be a SIGBUS.

        The file is longer than that, up to ``expected`` rows, so that it is seldom mapped again.
        """
        if rows <= self._allocated or not self.width:
            return
        advice = "Nothing was written. Free some disk space, or use a smaller capacity"
        with failing_as(f"Cannot grow {self._path} to {rows * self.width} bytes", advice):
            before = os.fstat(self.fd)
            try:
                start = self._allocated * self.width
                os.posix_fallocate(self.fd, start, rows * self.width - start)
            except OSError:
                # Some file systems refuse when they are full, even if the file has all of its blocks.
                if not rows * self.width <= before.st_size <= before.st_blocks * 512:
                    raise
            if rows * self.width > before.st_size and (expected or self.rows):
                os.ftruncate(self.fd, max(rows + rows // 8, min(4 * rows, expected)) * self.width)
        self.reach(rows)
        self._allocated = rows

    def _prefers_pwrite(self, size: int, crowded: bool) -> bool:
        """Writing to a mapped page is fastest, but faults the first time in each process, and again after each
        write-back to disk. In a large file, or one that is ``crowded`` with writers, a process seldom comes
        back to a page before that, and ``pwrite`` is up to eight times faster. A writer that gets its own cells
        back is not crowded.
        """
        return size >= mmap.PAGESIZE and (self.large or crowded)

    def _pwrite(self, data: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> None:
        sources = spans.starts_of(sizes)
        try:
            while len(sizes):
                pieces = map(data.data.__getitem__, spans.slices(sources, sizes))
                done = np.array(list(map(os.pwrite, itertools.repeat(self.fd), pieces, starts.tolist())))
                short = done < sizes
                sources = (sources + done)[short]
                starts = (starts + done)[short]
                sizes = (sizes - done)[short]
        except OSError as error:
            raise ReplayError(f"Cannot write {self._path}: {error.strerror}. No row was added.") from None

    def write(self, rows: np.ndarray, data: torch.Tensor, crowded: bool) -> None:
        """Fill these rows, which are allocated and in rising order."""
        first, stop, size = int(rows[0]), int(rows[-1]) + 1, data.nbytes
        self.reach(stop)
        if stop - first != len(rows):
            starts, sizes = spans.runs(rows * self.width, np.full(len(rows), self.width))
            if size <= _SMALLEST_RUN_BYTES * len(starts):
                self.array[rows] = data.numpy().reshape(len(rows), self.width)
            else:
                self.write_spans(starts, sizes, data, crowded)
        elif self._prefers_pwrite(size, crowded):
            self._pwrite(data.numpy(), np.array([first * self.width]), np.array([size]))
        elif _worth_threads(size):
            self.tensor[first:stop].view(-1).copy_(data)
        else:
            self.array[first:stop] = data.numpy().reshape(len(rows), self.width)

    def write_spans(self, starts: np.ndarray, sizes: np.ndarray, data: torch.Tensor, crowded: bool) -> None:
        """Fill spans of bytes, which are allocated."""
        if not data.nbytes:
            return
        starts, sizes = spans.runs(starts, sizes)
        if self._prefers_pwrite(data.nbytes // len(sizes), crowded):
            self._pwrite(data.numpy(), starts, sizes)
        else:
            self.reach(int((starts + sizes).max()) // self.width)
            spans.scatter(data.numpy(), starts, sizes, self.array.reshape(-1))

    def read(self, rows: np.ndarray, stop: int) -> torch.Tensor:
        """A copy of the bytes of these rows, which all lie before ``stop``."""
        self.reach(stop)
        if stop > self.rows:
            raise IndexError(f"{self._path} has no row {stop - 1}.")
        copy = self._recycler.take(len(rows) * self.width)
        if _worth_threads(copy.nbytes):
            torch.index_select(self.tensor, 0, torch.from_numpy(rows), out=copy.view(len(rows), self.width))
        else:  # The checking mode copies twice.
            self.array.take(rows, 0, copy.numpy().reshape(len(rows), self.width), "clip")
        return copy

    def read_spans(self, heap: MappedFile, rows: np.ndarray) -> tuple[torch.Tensor, np.ndarray]:
        """A copy of the bytes of ``heap`` that these rows point at, and the size of each."""
        starts, sizes = self.words.take(rows, 0).T
        heap.reach(int((starts + sizes).max(initial=0)))
        copy = self._recycler.take(int(sizes.sum()))
        spans.gather(heap.array.reshape(-1), starts, sizes, copy.numpy())
        return copy, sizes

    def __del__(self) -> None:
        if hasattr(self, "fd"):
            os.close(self.fd)
