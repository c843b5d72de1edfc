"""The updater's keywords; its docstring explains them."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from ..errors import check_choice
from ..protocol.engine import InFlight
from ..wire.layout import ALIGN, BUCKET_BYTES

_CHUNK_BYTES = 1 << 20


@dataclass(frozen=True, kw_only=True)
class Options:
    master_address: str | None = None
    master_port: int | None = None
    bind_address: str | None = None
    port_range: tuple[int, int] | None = None
    transport: str = "auto"
    staging: str = "auto"
    delta: str | bool = "auto"
    lora: str = "auto"
    in_flight: InFlight = "wait"
    min_engines: int = 1
    bucket_bytes: int = BUCKET_BYTES
    timeout: float = 120.0

    def __post_init__(self) -> None:
        check_choice("transport", self.transport, ("auto", "tcp", "gloo", "nccl", "shm", "ipc"))
        check_choice("staging", self.staging, ("auto", "host", "none"))
        check_choice("delta", self.delta, ("auto", True, False))
        check_choice("lora", self.lora, ("auto", "merge", "adapter"))
        is_seconds = type(self.in_flight) in (int, float) and 0 <= float(self.in_flight) < math.inf
        if not is_seconds and self.in_flight not in ("wait", "abort", "keep"):
            raise ValueError(
                f"in_flight must be one of 'wait', 'abort', 'keep' or a number of seconds, not {self.in_flight!r}."
            )
        if self.timeout <= 0 or self.min_engines < 0 or self.bucket_bytes < 1024:
            raise ValueError(
                "timeout must be positive, min_engines at least 0, and bucket_bytes at least 1024."
            )
        match self.port_range:
            case None:
                pass
            case (int(first), int(last)) if 0 < first <= last < 65536:
                pass
            case other:
                raise ValueError(
                    f"port_range is a first and a last port, such as (29600, 29631), not {other!r}."
                )
        if self.delta is True and (
            self.staging == "none" or (self.transport, self.staging) == ("nccl", "auto")
        ):
            raise ValueError('delta=True needs a shadow copy to apply deltas to. Use staging="host".')
        if self.needs_gpu and not torch.cuda.is_available():
            raise ValueError(
                f'transport="{self.transport}" needs a GPU, and this process has none. Use "auto".'
            )

    @property
    def needs_gpu(self) -> bool:
        return self.transport in ("nccl", "ipc")

    @property
    def maps_memory(self) -> bool:
        return self.transport in ("auto", "shm", "ipc")

    @property
    def broadcasts(self) -> bool:
        """Whether a blocking push is a collective."""
        return (self.transport, self.staging) in (("nccl", "auto"), ("nccl", "none"), ("gloo", "none"))

    @property
    def chunk_bytes(self) -> int:
        """A relay passes a chunk on only once it is whole, so those that are pulled are small."""
        size = self.bucket_bytes if self.broadcasts else min(self.bucket_bytes, _CHUNK_BYTES)
        return size - size % ALIGN
