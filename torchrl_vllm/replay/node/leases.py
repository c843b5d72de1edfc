"""What the node has promised to clients that work on its files directly."""

from __future__ import annotations

import contextlib
import secrets
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..storage.lease_file import MAX_LEASES, LeaseFile
from ..storage.space import FreeSpace, Reservation

IDLE_SECONDS = 10.0
_FEW_CLIENTS = 8
_LAST_WRITE_SECONDS = 2.0


@dataclass
class Lease:
    """Cells to write into, and the cells of the last batch, which stay as they are until the next call."""

    index: int
    token: int
    used: float
    reservation: Reservation | None = None
    pinned: np.ndarray | None = None

    def unpin(self, space: FreeSpace) -> None:
        if self.pinned is not None:
            space.unpin(self.pinned)
            self.pinned = None

    def cancel(self, space: FreeSpace) -> None:
        if self.reservation is not None:
            space.cancel(self.reservation)
            self.reservation = None


class Leases:
    """An idle lease ends, whether its client is dead or merely slow. A slow one just takes another."""

    def __init__(self, folder: Path) -> None:
        self._file = LeaseFile(folder, create=True)
        self._leases: dict[int, Lease] = {}
        self._swept = time.monotonic()

    @property
    def crowded(self) -> bool:
        return len(self._leases) > _FEW_CLIENTS

    def revoke_inherited(self) -> bool:
        """End the leases of the node's last run. False if a client is stuck in the middle of a write."""
        self._file.tokens[:] = 0
        deadline = time.monotonic() + _LAST_WRITE_SECONDS
        with contextlib.suppress(OSError):
            while time.monotonic() < deadline:
                with self._file.locked(0, MAX_LEASES) as free:
                    if free:
                        return True
                time.sleep(0.01)
        return False

    def open(self, space: FreeSpace) -> tuple[int, int] | None:
        """None if all are taken, or cannot be locked. The client's rows then travel in messages."""
        if (now := time.monotonic()) - self._swept > 1:
            self._sweep(now, space)
        taken = {lease.index for lease in self._leases.values()}
        with contextlib.suppress(OSError):
            for index in (index for index in range(MAX_LEASES) if index not in taken):
                with self._file.locked(index) as free:
                    if free:
                        self._file.tokens[index] = token = secrets.randbits(62) + 1
                        self._leases[token] = Lease(index, token, now)
                        return index, token
        return None

    def use(self, token: int, space: FreeSpace) -> Lease | None:
        """The lease, if it still holds. Its client is done with what it was reading."""
        now = time.monotonic()
        lease = self._leases.get(token)
        if lease is not None and self._file.tokens[lease.index] == token:
            lease.used = now
            lease.unpin(space)
        else:
            lease = None
        if now - self._swept > 1:
            self._sweep(now, space)
        return lease

    def _sweep(self, now: float, space: FreeSpace) -> None:
        self._swept = now
        for token, lease in list(self._leases.items()):
            if now - lease.used > IDLE_SECONDS:
                self._file.tokens[lease.index] = 0
                with contextlib.suppress(OSError), self._file.locked(lease.index) as free:
                    if free:
                        lease.unpin(space)
                        lease.cancel(space)
                        space.forget(token)
                        del self._leases[token]
