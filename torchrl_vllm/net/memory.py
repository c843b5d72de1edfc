"""Reuses large buffers once nothing refers to them any more: fresh pages cost more than the copy into them."""

from __future__ import annotations

import torch

_SMALLEST, _LARGEST, _KEPT = 1 << 16, 1 << 26, 3


def _users(tensor: torch.Tensor) -> int:
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


class Recycler:
    """Hands out views only, so a buffer is free exactly when its storage has as many users as when it was new."""

    def __init__(self) -> None:
        self._buffers: list[tuple[torch.Tensor, int]] = []

    def take(self, size: int) -> torch.Tensor:
        if not _SMALLEST <= size <= _LARGEST:
            return torch.empty(size, dtype=torch.uint8, device="cpu")
        try:
            # Each is out of the list while it is looked at, so two threads never take the same one.
            busy = []
            while True:
                buffer, idle = self._buffers.pop()
                if _users(buffer) > idle:
                    busy.append((buffer, idle))
                elif len(buffer) == size and not buffer.is_shared():  # Shared: another process may hold it.
                    break
        except IndexError:
            buffer = torch.empty(size, dtype=torch.uint8, device="cpu")
            idle = _users(buffer)
        view = buffer[:]
        self._buffers += [*busy[: _KEPT - 1], (buffer, idle)]
        return view
