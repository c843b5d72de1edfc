"""Shared memory without a name: it vanishes with its last user, even after ``kill -9``."""

from __future__ import annotations

import mmap
import os
import secrets
import warnings
import weakref
from pathlib import Path

import torch

from ..errors import ResendError, SyncError
from .layout import Layout

_HEADER = mmap.PAGESIZE
DIRTY = 0


def host_id() -> str:
    """Equal for processes that can open each other's segments and share a network stack."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    spaces = [os.stat(f"/proc/self/ns/{kind}").st_ino for kind in ("pid", "net", "user")]
    return f"{boot}/{spaces}/{os.getuid()}"


def available_memory() -> int:
    """Bytes that can still be allocated, within the container's limit if there is one."""
    words = Path("/proc/meminfo").read_text().split()
    free = int(words[words.index("MemAvailable:") + 1]) << 10
    group = Path("/sys/fs/cgroup")
    try:
        stat = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        used = int(stat["anon"]) + int(stat["shmem"])
        return min(free, int((group / "memory.max").read_text()) - used)
    except (OSError, ValueError, KeyError):
        return free


def check_memory(nbytes: int) -> None:
    free = available_memory()
    if nbytes > free:
        raise SyncError(
            f"A copy of the weights needs {nbytes / 1e9:.1f} GB of host memory, and {free / 1e9:.1f} GB are "
            'free. Free some; on an engine\'s host, staging="none" needs no copy.'
        )


class Segment:
    """Bytes that one process writes and others map read-only, under a stamp that says what they hold.

    The writer sets the stamp to DIRTY before it overwrites. A reader that finds the same stamp before and
    after reading has therefore read one whole version.
    """

    _views: tuple[Layout, dict[str, torch.Tensor]] | None = None

    def __init__(self, fd: int, address: str, writable: bool) -> None:
        self.address = address
        protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
        self._map = mmap.mmap(fd, 0, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE, prot=protection)
        self._map.madvise(mmap.MADV_DONTFORK)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given buffer is not writable")
            self.data = torch.frombuffer(self._map, dtype=torch.uint8)[_HEADER:]
        self._pinned = False

    @classmethod
    def create(cls, nbytes: int) -> Segment:
        check_memory(nbytes)
        name = f"torchrl-vllm-{secrets.token_hex(8)}"
        fd = os.memfd_create(name)
        try:
            os.posix_fallocate(fd, 0, _HEADER + nbytes)  # An error now, rather than SIGBUS on first touch.
            segment = cls(fd, f"/proc/{os.getpid()}/fd/{fd}#{name}", writable=True)
        except BaseException:
            os.close(fd)
            raise
        weakref.finalize(segment, os.close, fd)
        return segment

    @classmethod
    def open(cls, address: str) -> Segment:
        """Map another process's segment. The random name proves that it is the one meant."""
        path, name = address.split("#")
        try:
            if name in os.readlink(path):
                with open(path, "rb") as file:
                    if name in os.readlink(f"/proc/self/fd/{file.fileno()}"):
                        return cls(file.fileno(), address, writable=False)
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
        """Its tensors, for a layout of whole ones."""
        if self._views is None or self._views[0] is not layout:
            self._views = layout, {name: layout.tensor(self.data, name) for name in layout.spans}
        return self._views[1]

    def pin(self) -> None:
        """Page-lock a writable segment, so that copies to and from a GPU are asynchronous."""
        if not self._pinned and len(self.data):
            runtime = torch.cuda.cudart()
            torch.cuda.check_error(runtime.cudaHostRegister(self.data.data_ptr(), len(self.data), 0))
            weakref.finalize(self, lambda data: runtime.cudaHostUnregister(data.data_ptr()), self.data)
            self._pinned = True
