"""Shared memory without a name: it vanishes with its last user, even after ``kill -9``."""

from __future__ import annotations

import functools
import mmap
import os
import secrets
import warnings
import weakref
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch

from ..errors import NoRoomError, ResendError
from .layout import Layout
from .memory import check_memory
from .pinning import Pins

_HEADER = mmap.PAGESIZE
DIRTY = 0

# A fork has our maps' objects without their memory. If it freed one, it would unmap whatever it has put there since.
_maps: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()
_inherited: list[mmap.mmap] = []
os.register_at_fork(after_in_child=lambda: _inherited.extend(_maps))


def host_id() -> str:
    """Equal for processes that can open each other's segments and share a network stack."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    spaces = [os.stat(f"/proc/self/ns/{kind}").st_ino for kind in ("pid", "net", "user")]
    return f"{boot}/{spaces}/{os.getuid()}"


def _allocate(fd: int, start: int, size: int) -> None:
    """An error now, rather than SIGBUS on first touch."""
    try:
        os.posix_fallocate(fd, start, size)
    except OSError as error:
        raise NoRoomError(f"There is no host memory for a copy of the weights: {error.strerror}.") from None


class Segment:
    """Bytes that one process writes and others map read-only, under a stamp that says what they hold.

    The writer sets the stamp to DIRTY before it overwrites. A reader that finds the same stamp before and
    after reading has therefore read one whole version.
    """

    _views: tuple[Layout, dict[str, torch.Tensor]] | None = None

    def __init__(self, fd: int, address: str, writable: bool, populate: bool) -> None:
        """Takes over ``fd``."""
        self.fd, self.address = fd, address
        weakref.finalize(self, os.close, fd)
        protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
        self._map = mmap.mmap(
            fd, 0, flags=mmap.MAP_SHARED | (mmap.MAP_POPULATE if populate else 0), prot=protection
        )
        self._map.madvise(mmap.MADV_DONTFORK)
        _maps.add(self._map)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given buffer is not writable")
            self.data = torch.frombuffer(self._map, dtype=torch.uint8)[_HEADER:]
        self._writable, self._pinned = writable, False

    @classmethod
    def create(cls, nbytes: int, sparse: bool = False) -> Segment:
        """A ``sparse`` one has memory only where :meth:`reserve` asks for it."""
        check_memory(0 if sparse else nbytes)
        name = f"torchrl-vllm-{secrets.token_hex(8)}"
        fd = os.memfd_create(name)
        try:
            os.ftruncate(fd, _HEADER + nbytes)
            _allocate(fd, 0, _HEADER + (0 if sparse else nbytes))
        except BaseException:
            os.close(fd)
            raise
        return cls(fd, f"/proc/{os.getpid()}/fd/{fd}#{name}", writable=True, populate=not sparse)

    @functools.cached_property
    def array(self) -> np.ndarray:
        """``data`` for numpy, which slices it ten times faster."""
        return self.data.numpy()

    def reserve(self, start: int, size: int) -> None:
        _allocate(self.fd, _HEADER + start, size)

    def file_offset(self, start: int) -> int:
        return _HEADER + start

    def view(self, start: int, size: int) -> memoryview:
        return memoryview(self._map)[_HEADER + start : _HEADER + start + size]

    def read_into(self, target: memoryview, start: int) -> None:
        """Through the kernel, which needs neither the GIL nor this process's page tables."""
        while len(target):
            count = os.preadv(self.fd, [target], _HEADER + start)
            target, start = target[count:], start + count

    @classmethod
    def open(cls, address: str, populate: bool = True) -> Segment:
        """Map another process's segment. The random name proves that it is the one meant."""
        path, name = address.split("#")
        try:
            if name in os.readlink(path):
                with open(path, "rb") as file:
                    if name in os.readlink(f"/proc/self/fd/{file.fileno()}"):
                        size = os.fstat(file.fileno())  # Populating would fill the holes of a sparse one.
                        dense = size.st_blocks * 512 >= size.st_size
                        return cls(
                            os.dup(file.fileno()), address, writable=False, populate=populate and dense
                        )
        except OSError as error:
            raise ResendError(f"cannot map the shared memory at {path}: {error.strerror}") from None
        raise ResendError(f"the shared memory at {path} is gone")

    @property
    def stamp(self) -> int:
        return int.from_bytes(self._map[:8], "little")

    @stamp.setter
    def stamp(self, value: int) -> None:
        self._map[:8] = value.to_bytes(8, "little")

    def views(self, layout: Layout) -> dict[str, torch.Tensor]:
        if self._views is None or self._views[0] is not layout:
            self._views = layout, {name: layout.tensor(self.data, name) for name in layout.spans}
        return self._views[1]

    def pin(self, device: torch.device, ranges: Iterable[tuple[int, int]] | None = None) -> None:
        """Page-lock these bytes, or all, for as long as this process maps them. Only the first call counts."""
        if not self._pinned:
            self._pinned, pins = True, Pins(self.data, device)
            weakref.finalize(self, pins.release).atexit = False
            pins.lock([(0, len(self.data))] if ranges is None else ranges, self._writable)
