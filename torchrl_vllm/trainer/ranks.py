"""Which ranks of a trainer take part in a call, and collectives among them that cannot hang."""

from __future__ import annotations

import concurrent.futures
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ..errors import SyncError
from ..net.messages import T
from ..net.threads import background
from . import shards

Weights = nn.Module | dict[str, torch.Tensor]


def tensors_of(weights: Weights) -> Iterable[torch.Tensor]:
    return weights.parameters() if isinstance(weights, nn.Module) else weights.values()


def device_of(weights: Weights, needs_gpu: bool) -> torch.device:
    """This rank's GPU, if the transport needs one."""
    if not needs_gpu:
        return torch.device("cpu")
    own = (tensor.device for tensor in tensors_of(weights) if tensor.is_cuda)
    return next(own, torch.device("cuda", torch.cuda.current_device()))


def ranks_of(weights: Weights) -> list[int]:
    """The ranks that hold these weights together, or none if they are this process's own affair."""
    if not (dist.is_available() and dist.is_initialized()):
        return []
    modules: list[Any] = list(weights.modules()) if isinstance(weights, nn.Module) else []
    for module in modules:
        if shards.is_a(module, "DistributedDataParallel"):
            return dist.get_process_group_ranks(module.process_group)
    wrapped = any(shards.is_a(module, "DeepSpeedEngine", "FSDPModule") for module in modules)
    return (
        list(range(dist.get_world_size()))
        if wrapped or any(map(shards.is_sharded, tensors_of(weights)))
        else []
    )


def is_first_of_several() -> bool:
    return (
        dist.is_available() and dist.is_initialized() and dist.get_rank() == 0 and dist.get_world_size() > 1
    )


def is_later_rank() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_rank() > 0


def supervise(work: Callable[[Callable[[], None]], T], check: Callable[[], None], timeout: float) -> T:
    """Run collectives on a thread, so that a rank which never joins them cannot hold this one for ever.

    ``work`` gets a function to call whenever it progresses; ``check`` raises if another rank has failed.
    """
    progressed = time.monotonic()
    abandoned = False
    stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None

    def tick() -> None:
        nonlocal progressed
        if abandoned:
            raise SyncError("The sync was given up.")
        progressed = time.monotonic()

    def run() -> T:
        if stream is not None:
            torch.cuda.set_stream(stream)  # That also chooses its device.
        with torch.no_grad():
            return work(tick)

    future = background(run)
    try:
        while not concurrent.futures.wait([future], 0.05).done:
            check()
            if time.monotonic() - progressed > timeout:
                raise SyncError(f"Gathering the weights made no progress for {timeout:g} s: a rank is stuck.")
        return future.result()
    finally:
        abandoned = True
