"""A segment in GPU memory, which an engine on the same GPU maps by CUDA IPC."""

from __future__ import annotations

import json
from collections.abc import Iterable

import torch

from ..errors import SyncError
from .segment import Segment

PREFIX = "cuda:"


class DeviceSegment(Segment):
    """The stamp stays in host memory, where reading it needs no synchronization."""

    def __init__(self, header: Segment, data: torch.Tensor, address: str) -> None:
        self._header, self._map = header, header._map
        self.data, self.address = data, address

    @classmethod
    def create(cls, nbytes: int, sparse: bool = False) -> DeviceSegment:
        try:
            data = torch.zeros(nbytes, dtype=torch.uint8, device="cuda")
        except torch.OutOfMemoryError:
            raise SyncError(
                f'The GPU has no room for {nbytes / 1e9:.1f} GB of weights. Use transport="shm".'
            ) from None
        header = Segment.create(1)
        _, *handle = data.untyped_storage()._share_cuda_()
        fields = [{"hex": field.hex()} if isinstance(field, bytes) else field for field in handle]
        return cls(header, data, PREFIX + json.dumps([header.address, nbytes, fields]))

    @classmethod
    def open_on(cls, address: str, device: torch.device) -> DeviceSegment:
        """``device`` is this process's own name for the GPU, which may differ from the trainer's."""
        header_address, nbytes, fields = json.loads(address.removeprefix(PREFIX))
        header = Segment.open(header_address)
        handle = [bytes.fromhex(field["hex"]) if isinstance(field, dict) else field for field in fields]
        storage = torch.UntypedStorage._new_shared_cuda(device.index, *handle)
        return cls(
            header, torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)[:nbytes], address
        )

    def pin(self, device: torch.device, ranges: Iterable[tuple[int, int]] | None = None) -> None:
        pass


def open_segment(address: str, device: torch.device) -> Segment:
    return DeviceSegment.open_on(address, device) if address.startswith(PREFIX) else Segment.open(address)
