"""Sharded parameters: DTensors (FSDP2, tensor parallelism) and DeepSpeed ZeRO-3."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.distributed as dist

from ..errors import WeightsError


def is_a(value: object, *class_names: str) -> bool:
    """``isinstance`` by name, for classes of packages that must not be imported just to ask."""
    return not _ancestry(type(value)).isdisjoint(class_names)  # type: ignore[arg-type]


@functools.lru_cache(maxsize=1024)
def _ancestry(kind: type) -> frozenset[str]:
    return frozenset(base.__name__ for base in kind.__mro__)


def is_zero3(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "ds_tensor")


def is_sharded(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "placements") or is_zero3(tensor)


def shape_of(tensor: Any) -> tuple[int, ...]:
    return tuple(tensor.ds_shape if is_zero3(tensor) else tensor.shape)


def local(tensor: Any) -> torch.Tensor:
    """This rank's part."""
    if is_zero3(tensor):
        return tensor.ds_tensor.detach()
    return tensor.detach().to_local() if is_sharded(tensor) else tensor.detach()


def gather(tensor: Any) -> torch.Tensor:
    """The whole tensor; collective if it is sharded. The trainer's own state is left alone."""
    if is_zero3(tensor):
        # Not GatheredParameters: it fails on a parameter that DeepSpeed is prefetching.
        part, group = local(tensor), tensor.ds_process_group
        if getattr(tensor.ds_tensor.status, "name", "") == "NOT_AVAILABLE":
            raise WeightsError("ZeRO-3 parameters offloaded to NVMe cannot be synced. Offload to the CPU.")
        full = part.new_empty(part.numel() * dist.get_world_size(group), device=tensor.device)
        dist.all_gather(list(full.chunk(dist.get_world_size(group))), part.to(tensor.device), group=group)
        return full[: tensor.ds_numel].view(tensor.ds_shape)
    if is_sharded(tensor):
        # With CPU offloading the shards are not on the device that their group communicates on.
        return tensor.detach().to(tensor.device_mesh.device_type).full_tensor()
    return tensor.detach()


def settle(module: Any) -> None:
    """Make FSDP2 expose its shards: the gathered copy left by a forward pass misses later optimizer steps."""
    if is_a(module, "FSDPModule"):
        module.reshard()
    elif is_a(module, "FullyShardedDataParallel"):
        raise WeightsError(
            "FSDP1 flattens parameters and is not supported. Use torch.distributed.fsdp.fully_shard, "
            "or fsdp_version: 2 in Accelerate."
        )
