"""What a sync returns, and the options that it runs under."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch

from ..errors import check_choice


@dataclass(frozen=True)
class SyncReport:
    """The outcome of one sync.

    Attributes:
        version: The version that the engines now serve: 1, 2, and so on.
        seconds: From the call until the last engine resumed.
        stall_seconds: The longest time for which an engine took up no new request.
        bytes_sent: Payload bytes, counted once for each broadcast. Over shared memory, the bytes that changed.
        failed: The error of each engine that did not take this version. On trainer ranks other than the
            first, the keys are the engines' names.
    """

    version: int
    seconds: float
    stall_seconds: float
    bytes_sent: int
    failed: dict[Any, Exception] = field(default_factory=dict)


def report_to_json(report: SyncReport) -> dict[str, Any]:
    return {**vars(report), "failed": {str(engine): str(error) for engine, error in report.failed.items()}}


def report_from_json(value: dict[str, Any]) -> SyncReport:
    return SyncReport(**{**value, "failed": {name: RuntimeError(e) for name, e in value["failed"].items()}})


@dataclass(frozen=True)
class Options:
    """The updater's keywords; its docstring explains them."""

    master_address: str | None
    master_port: int | None
    transport: str
    staging: str
    delta: str | bool
    lora: str
    in_flight: str
    min_engines: int
    bucket_bytes: int
    timeout: float

    def __post_init__(self) -> None:
        check_choice("transport", self.transport, ("auto", "gloo", "nccl", "shm", "ipc"))
        check_choice("staging", self.staging, ("auto", "host", "none"))
        check_choice("delta", self.delta, ("auto", True, False))
        check_choice("lora", self.lora, ("auto", "merge", "adapter"))
        check_choice("in_flight", self.in_flight, ("wait", "abort", "keep"))
        if self.timeout <= 0 or self.min_engines < 0 or self.bucket_bytes < 1024:
            raise ValueError(
                "timeout must be positive, min_engines at least 0, and bucket_bytes at least 1024."
            )
        if self.delta is True and (
            self.staging == "none" or (self.transport, self.staging) == ("nccl", "auto")
        ):
            raise ValueError('delta=True needs a shadow copy to apply deltas to. Use staging="host".')
        if self.transport in ("nccl", "ipc") and not torch.cuda.is_available():
            raise ValueError(
                f'transport="{self.transport}" needs a GPU, and this process has none. Use "auto".'
            )
