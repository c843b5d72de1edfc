"""Page-locks host memory, so that a GPU copies to and from it by itself and at the bus's speed."""

from __future__ import annotations

import logging
import mmap
from collections.abc import Iterable

import torch

from ..net.threads import background

logger = logging.getLogger("torchrl_vllm")

_READ_ONLY = 8  # cudaHostRegisterReadOnly


def whole_pages(ranges: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """A page can be locked only once, and a copy must not cross from one locked range into another."""
    merged: list[tuple[int, int]] = []
    for start, stop in sorted(ranges):
        if start == stop:
            continue
        start, stop = start - start % mmap.PAGESIZE, stop + -stop % mmap.PAGESIZE
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(stop, merged[-1][1])
        else:
            merged.append((start, stop))
    return merged


class Pins:
    """The locked ranges of ``data``, which starts on a page. It keeps that memory alive until :meth:`release`."""

    def __init__(self, data: torch.Tensor, device: torch.device) -> None:
        self._data, self._device, self._runtime = data, device, torch.cuda.cudart()
        self._on_device = torch.cuda.device(device)  # Any thread may release them.
        self._addresses: list[int] = []

    def lock(self, ranges: Iterable[tuple[int, int]], writable: bool) -> None:
        """What cannot be locked is still copied, only more slowly."""
        # CUDA keeps a thread's last error, and torch would raise it at that thread's next kernel.
        if error := background(self._lock, whole_pages(ranges), writable).result():
            logger.warning(
                "Host memory for the weights could not be pinned (%s), so copies to and from %s will be several "
                "times slower. Free some host memory, or raise the limit on locked memory (ulimit -l).",
                *(error, self._device),
            )

    def _lock(self, ranges: list[tuple[int, int]], writable: bool) -> str | None:
        with self._on_device:
            for start, stop in ranges:
                address = self._data.data_ptr() + start
                # Most GPUs need the flag for a read-only mapping. Those that share the host's page tables refuse it.
                for flags in (0,) if writable else (_READ_ONLY, 0):
                    if not int(result := self._runtime.cudaHostRegister(address, stop - start, flags)):
                        self._addresses.append(address)
                        break
                else:
                    return f"CUDA error {int(result)}"
        return None

    def release(self) -> None:
        with self._on_device:
            while self._addresses:
                self._runtime.cudaHostUnregister(self._addresses.pop())
