"""The files of a replay directory, as the node and the clients on its host map them.

``docs/replay.md`` describes the format. A *slot* is a row's index; a *cell* is where a row's bytes lie.
A write fills free cells and then points slots at them, so no reader ever sees a row half-written.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import itertools
import mmap
import os
import struct
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

import numpy as np
import torch

from ..errors import ReplayError
from ..net.frames import NO_BYTES, memory_of
from ..net.memory import Recycler
from .packing import Packed
from .schema import Schema

FORMAT = 1
MAX_LEASES = 4096
# The words that the ``cells`` file has for each cell. PRIORITY is a float64.
SERIAL, PRIORITY, DRAWS, START, SIZE = range(5)
CELL_WORDS = 5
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


class Mapped:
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
                os.ftruncate(self.fd, max(rows + rows // 4, min(4 * rows, expected)) * self.width)
        self.reach(rows)
        self._allocated = rows

    def write(self, first: int, data: torch.Tensor, crowded: bool) -> None:
        """Fill the rows from ``first`` on, which are allocated.

        Writing to a mapped page is fastest, but faults the first time in each process, and again after each
        write-back to disk. In a large file, or one that is ``crowded`` with writers, a process seldom comes
        back to a page before that, and ``pwrite`` is up to eight times faster. A writer that gets its own cells
        back is not crowded.
        """
        size = data.nbytes
        stop = first + data.shape[0]
        self.reach(stop)
        if size < mmap.PAGESIZE or not (self.large or crowded):
            if _worth_threads(size):
                self.tensor[first:stop].copy_(data)
            else:
                self.array[first:stop] = data.numpy()
            return
        rest, offset = memory_of(data), first * self.width
        try:
            while len(rest):
                written = os.pwrite(self.fd, rest, offset)
                rest, offset = rest[written:], offset + written
        except OSError as error:
            raise ReplayError(f"Cannot write {self._path}: {error.strerror}. No row was added.") from None

    def read(self, rows: np.ndarray, stop: int) -> torch.Tensor:
        """A copy of these rows, which all lie before ``stop``."""
        self.reach(stop)
        if stop > self.rows:
            raise IndexError(f"{self._path} has no row {stop - 1}.")
        copy = self._recycler.take(len(rows), self.width)
        if _worth_threads(len(rows) * self.width):
            return torch.index_select(self.tensor, 0, torch.from_numpy(rows), out=copy)
        self.array.take(rows, 0, copy.numpy(), "clip")  # The checking mode copies twice.
        return copy

    def __del__(self) -> None:
        if hasattr(self, "fd"):
            os.close(self.fd)


class RowFiles:
    """The bytes of the rows."""

    def __init__(self, path_of: Callable[[str], Path], schema: Schema, capacity: int, mode: Mode) -> None:
        self.cells = Mapped(path_of("cells"), 8 * CELL_WORDS, mode)
        self.heap = Mapped(path_of("heap"), 1, mode)
        self.columns = [
            Mapped(path_of(f"column-{i}"), f.nbytes, mode, capacity) for i, f in enumerate(schema.columns)
        ]
        self._has_records, self._column_bytes = bool(schema.others), schema.column_bytes
        self.small = not any(column.large for column in self.columns)

    def write(self, cells: np.ndarray, start: int, packed: Packed, crowded: bool = False) -> None:
        """Fill ``cells``, which are in rising order, and the heap from ``start``."""
        first, stop = int(cells[0]), int(cells[-1]) + 1
        if stop - first == len(cells):
            for column, data in zip(self.columns, packed.columns, strict=True):
                column.write(first, data, crowded)
        else:
            edges = [0, *(np.flatnonzero(np.diff(cells) > 1) + 1).tolist(), len(cells)]
            for column, data in zip(self.columns, packed.columns, strict=True):
                if data.nbytes < _SMALLEST_RUN_BYTES * len(edges):
                    column.reach(stop)
                    column.array[cells] = data.numpy()
                    continue
                for begin, end in itertools.pairwise(edges):
                    column.write(int(cells[begin]), data[begin:end], crowded)
        if self._has_records:
            self.heap.write(start, packed.records.view(-1, 1), crowded)

    def size_of(self, cells: np.ndarray) -> int:
        records = int(self.cells.words[cells, SIZE].sum()) if self._has_records else 0
        return len(cells) * self._column_bytes + records

    def read(self, cells: np.ndarray) -> Packed:
        """A copy of these rows."""
        stop = int(cells.max(initial=-1)) + 1
        columns = [column.read(cells, stop) for column in self.columns]
        if not self._has_records or not len(cells):
            return Packed(len(cells), columns, NO_BYTES, [])
        self.cells.reach(stop)
        spans = self.cells.words[cells][:, [START, SIZE]]
        self.heap.reach(int(spans.sum(1).max()))
        records = np.concatenate([self.heap.array[start : start + size, 0] for start, size in spans.tolist()])
        return Packed(len(cells), columns, torch.from_numpy(records), spans[:, 1].tolist())


class LeaseFile:
    """A client may touch cells only while its token stands in its word of this file.

    It locks that word while it writes. The node clears the token and then takes the lock before it reuses
    the cells, so not even a client that froze half-way can write into another's row.
    """

    def __init__(self, folder: Path, create: bool) -> None:
        self._file = Mapped(folder / "leases", 8, "a" if create else "r+")
        if create:
            self._file.allocate(MAX_LEASES)
        self.tokens = self._file.words[:MAX_LEASES, 0]

    def _set_lock(self, kind: int, index: int, count: int) -> None:
        fcntl.fcntl(
            self._file.fd, fcntl.F_OFD_SETLK, struct.pack("hhqqi", kind, os.SEEK_SET, index, count, 0)
        )

    @contextlib.contextmanager
    def locked(self, index: int, count: int = 1) -> Iterator[bool]:
        """Yields whether the lock was free. Raises OSError where such locks do not work."""
        try:
            self._set_lock(fcntl.F_WRLCK, index, count)
        except (BlockingIOError, PermissionError):
            yield False
            return
        try:
            yield True
        finally:
            self._set_lock(fcntl.F_UNLCK, index, count)


@functools.cache
def boot_id() -> str:
    """Mapped files and their locks are coherent only under one kernel."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
