"""The file through which a node lets clients on its host touch its cells, and takes that back."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
import struct
from collections.abc import Iterator
from pathlib import Path

from .mapped import MappedFile

MAX_LEASES = 4096


class LeaseFile:
    """A client may touch cells only while its token stands in its word of this file.

    It locks that word while it writes. The node clears the token and then takes the lock before it reuses
    the cells, so not even a client that froze half-way can write into another's row.
    """

    def __init__(self, folder: Path, create: bool) -> None:
        self._file = MappedFile(folder / "leases", 8, "a" if create else "r+")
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
