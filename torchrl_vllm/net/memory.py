"""Reuses large buffers once nothing refers to them any more: fresh pages cost more than the copy into them."""

from __future__ import annotations

from typing import NamedTuple

import torch

_SMALLEST, _LARGEST, _KEPT = 1 << 16, 1 << 29, 3
_users = torch._C._storage_Use_Count


class _Buffer(NamedTuple):
    tensor: torch.Tensor
    address: int
    storage: int
    idle_users: int


class Recycler:
    """Hands out views only, so a buffer is free exactly when its storage has as many users as when it was new."""

    def __init__(self) -> None:
        self._buffers: list[_Buffer] = []
        self._last = 0

    def take(self, size: int) -> torch.Tensor:
        """Uninitialised bytes."""
        if not _SMALLEST <= size <= _LARGEST:
            return torch.empty(size, dtype=torch.uint8, device="cpu")
        try:
            # Each is out of the list while it is looked at, so two threads never take the same one.
            busy = []
            while True:
                entry = buffer, address, storage, idle_users = self._buffers.pop()
                if _users(storage) > idle_users:
                    busy.append(entry)
                # One that has moved is in shared memory, where another process may hold it.
                elif size <= buffer.nbytes <= size * 3 // 2 and buffer.data_ptr() == address:
                    break
        except IndexError:
            spare = size // 8 if self._last not in (0, size) else 0  # Sizes vary, so the next may be larger.
            buffer = torch.empty(size + spare, dtype=torch.uint8, device="cpu")
            storage = buffer.untyped_storage()._cdata
            entry = _Buffer(buffer, buffer.data_ptr(), storage, _users(storage))
        self._last = size
        view = buffer.detach()  # Makes it busy before it is back in the list.
        self._buffers += [*busy[: _KEPT - 1], entry]
        return view if view.nbytes == size else view[:size]
