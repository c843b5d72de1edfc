"""The updater's keywords. Only this file reads ``transport``, ``staging`` and ``delta``."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import Enum

import torch

from ..errors import check_choice
from ..protocol.engine import InFlight
from ..wire.layout import ALIGN, BUCKET_BYTES

MAX_CONTEXT_AGE = 8
_CHUNK_BYTES = 1 << 20


class Route(Enum):
    """How the weights reach one engine."""

    MAP = "it maps the only owner's snapshot, so nothing travels"
    DEVICE = "the same, on a GPU that it shares with the owner"
    PULL = "its hosts fill their shadows while it generates"
    STREAM = "it pauses, and each worker pulls its own slices"
    BROADCAST = "it pauses, and each chunk's owner broadcasts that"


@dataclass(frozen=True, kw_only=True)
class Routing:
    """What an engine's route is chosen from: see ``routes.py``.

    Attributes:
        near: For an engine that can map the only owner's memory. None if no rank's memory is to be read.
        only_near: Whether an engine on no rank's host is an error.
        broadcast: The back end over which a blocking push is broadcast, if any.
        far: For any other engine or push.
        may_stream: Whether an engine whose host has no room for a shadow is streamed to instead.
        deltas: Whether to leave out what has not changed.
    """

    near: Route | None
    only_near: bool
    broadcast: str | None
    far: Route
    may_stream: bool
    deltas: bool

    @property
    def needs_gpu(self) -> bool:
        return self.near is Route.DEVICE or self.broadcast == "nccl"


def resolve(transport: str = "auto", staging: str = "auto", delta: str | bool = "auto") -> Routing:
    check_choice("transport", transport, ("auto", "tcp", "gloo", "nccl", "shm", "ipc"))
    check_choice("staging", staging, ("auto", "host", "none"))
    check_choice("delta", delta, ("auto", True, False))
    broadcast = transport if transport in ("gloo", "nccl") else None
    needs_shadow = staging == "host" or delta is True
    if broadcast and needs_shadow:
        option = 'staging="host"' if staging == "host" else "delta=True"
        raise ValueError(
            f'transport="{transport}" broadcasts to paused engines, so it fills no shadow copy, as {option} '
            f'needs. Write transport="tcp" to keep {option}, or leave that out to broadcast.'
        )
    if needs_shadow and staging == "none":
        raise ValueError('delta=True needs a shadow copy to apply deltas to. Use staging="host".')
    routing = Routing(
        near={"auto": Route.MAP, "shm": Route.MAP, "ipc": Route.DEVICE}.get(transport),
        only_near=transport in ("shm", "ipc"),
        broadcast=broadcast,
        far=Route.STREAM if staging == "none" else Route.PULL,
        may_stream=not needs_shadow,
        deltas=delta is not False,
    )
    if routing.needs_gpu and not torch.cuda.is_available():
        raise ValueError(f'transport="{transport}" needs a GPU, and this process has none. Use "auto".')
    return routing


@dataclass(frozen=True, kw_only=True)
class Options:
    routing: Routing
    master_address: str | None = None
    master_port: int | None = None
    bind_address: str | None = None
    port_range: tuple[int, int] | None = None
    lora: str = "auto"
    in_flight: InFlight = "wait"
    cache: str = "drop"
    max_context_age: int = MAX_CONTEXT_AGE
    min_engines: int = 1
    bucket_bytes: int = BUCKET_BYTES
    timeout: float = 120.0

    def __post_init__(self) -> None:
        check_choice("lora", self.lora, ("auto", "merge", "adapter"))
        check_choice("cache", self.cache, ("drop", "keep"))
        if type(self.max_context_age) is not int or self.max_context_age < 1:
            raise ValueError(
                f"max_context_age is a number of versions, at least 1, not {self.max_context_age!r}. "
                'For none, write cache="drop".'
            )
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

    @property
    def max_age(self) -> int:
        """As a ``ServingState`` has it."""
        return self.max_context_age if self.cache == "keep" else 0

    @property
    def chunk_bytes(self) -> int:
        """A relay passes a chunk on only once it is whole, so those that are pulled are small."""
        size = self.bucket_bytes if self.routing.broadcast else min(self.bucket_bytes, _CHUNK_BYTES)
        return size - size % ALIGN
