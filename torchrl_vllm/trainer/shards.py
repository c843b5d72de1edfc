"""Sharded parameters: DTensors (FSDP2, tensor parallelism) and DeepSpeed ZeRO-3."""

from __future__ import annotations

import collections
import functools
import itertools
import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.nn.functional import pad

from ..errors import WeightsError

# Renamed in torch 2.13.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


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


class Gatherer:
    """Makes tensors whole, collectively if they are sharded. The trainer's own state is left alone.

    Host tensors share one buffer, and last until the next call: malloc would keep a block for each.
    """

    def __init__(self) -> None:
        self._buffer = torch.empty(0, dtype=torch.uint8)

    def __call__(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        if not any(map(is_sharded, tensors)):
            return [tensor.detach() for tensor in tensors]
        splits = [_split_of(tensor) for tensor in tensors]
        sizes = [split.nbytes if split and split.device.type == "cpu" else 0 for split in splits]
        starts = list(itertools.accumulate((size + -size % 64 for size in sizes), initial=0))
        if starts[-1] > len(self._buffer):
            del self._buffer  # First, so that the two never exist together.
            self._buffer = torch.empty(starts[-1], dtype=torch.uint8)
        return [
            split.gather(self._buffer[start : start + size] if size else None) if split else _whole(tensor)
            for tensor, split, start, size in zip(tensors, splits, starts, sizes, strict=False)
        ]


class _Split(NamedTuple):
    """A tensor whose elements lie with the ranks of ``group`` in order, at most ``each`` with one."""

    part: torch.Tensor
    shape: tuple[int, ...]
    each: int
    group: dist.ProcessGroup
    device: torch.device

    @property
    def nbytes(self) -> int:
        return self.each * self.group.size() * self.part.itemsize

    def gather(self, memory: torch.Tensor | None) -> torch.Tensor:
        if memory is None:
            memory = torch.empty(self.nbytes, dtype=torch.uint8, device=self.device)
        full = memory.view(self.part.dtype)
        parts = full.view(self.group.size(), self.each)
        own = parts[self.group.rank()]
        own[: self.part.numel()] = self.part.reshape(-1)
        if full.is_cpu:  # Gloo's all-gather goes through a second copy of the whole.
            for rank, part in enumerate(parts):
                dist.broadcast(part, group=self.group, group_src=rank)
        else:
            _all_gather(full, own, group=self.group)
        return full[: math.prod(self.shape)].view(self.shape)


def _split_of(tensor: Any) -> _Split | None:
    """None unless the tensor is cut along its first dimension only, as FSDP2 and ZeRO-3 do it."""
    shape = shape_of(tensor)
    if not is_sharded(tensor) or not math.prod(shape):
        return None
    part = local(tensor)
    if is_zero3(tensor):
        # Not GatheredParameters: it fails on a parameter that DeepSpeed is prefetching.
        if getattr(tensor.ds_tensor.status, "name", "") == "NOT_AVAILABLE":
            raise WeightsError("ZeRO-3 parameters offloaded to NVMe cannot be synced. Offload to the CPU.")
        return _Split(part, shape, part.numel(), tensor.ds_process_group, tensor.device)
    cuts = [(dim, cut) for dim, cut in enumerate(tensor.placements) if not cut.is_replicate()]
    if len(cuts) != 1 or type(cuts[0][1]).__name__ != "Shard" or cuts[0][1].dim:
        return None
    mesh, dim = tensor.device_mesh, cuts[0][0]
    group = mesh.get_group(dim)
    if not mesh.mesh.diff(dim=dim).gt(0).all():  # A group numbers its ranks in rising order.
        return None
    each = math.ceil(shape[0] / group.size()) * math.prod(shape[1:])
    return _Split(part, shape, each, group, torch.device(mesh.device_type))


class Cut(NamedTuple):
    """The elements ``first:stop`` that a rank holds, as one of several ``replicas``. None: it is not asked."""

    first: int
    stop: int
    replica: int | None
    replicas: int


def cut_of(tensor: Any, ranks: list[int], rank: int) -> Cut | None:
    """None, on every rank, unless each holds one flat range. Of several groups, the first rank's counts."""
    numel = math.prod(shape_of(tensor))
    if not is_sharded(tensor):
        if isinstance(tensor, torch.nn.Parameter):
            return Cut(0, numel, ranks.index(rank), len(ranks))
        return Cut(0, numel, None if rank != ranks[0] else 0, 1)  # Buffers may differ from rank to rank.
    if (split := _split_of(tensor)) is None:
        return None
    first, stop = (min(numel, split.each * (split.group.rank() + step)) for step in (0, 1))
    if is_zero3(tensor):
        return Cut(first, stop, 0 if ranks[0] in dist.get_process_group_ranks(split.group) else None, 1)
    mesh, replica, replicas = tensor.device_mesh, 0, 1
    for placement, coordinate, size in zip(tensor.placements, mesh.get_coordinate(), mesh.shape, strict=True):
        if placement.is_replicate():
            replica, replicas = replica * size + coordinate, replicas * size
    return Cut(first, stop, replica if ranks[0] in mesh.mesh.flatten().tolist() else None, replicas)


def kind_of(tensor: Any) -> object:
    """Equal for tensors that are cut alike."""
    placed = (tensor.device_mesh, tensor.placements) if hasattr(tensor, "placements") else None
    return shape_of(tensor), placed, is_zero3(tensor), isinstance(tensor, torch.nn.Parameter)


def gather_together(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Make many small tensors whole, with one collective for each group and dtype."""
    splits = [_split_of(tensor) for tensor in tensors]
    whole = [None if split else _whole(tensor) for tensor, split in zip(tensors, splits, strict=True)]
    batches = collections.defaultdict(list)
    for index, split in enumerate(splits):
        if split:
            batches[split.group, split.part.dtype, split.device].append((index, split))
    for (group, _, device), batch in batches.items():
        sizes = [split.each for _, split in batch]
        own = torch.cat([pad(s.part.reshape(-1), (0, s.each - s.part.numel())).to(device) for _, s in batch])
        rows = own.new_empty(group.size(), len(own))
        dist.all_gather(list(rows), own, group=group)
        for (index, split), columns in zip(batch, rows.split(sizes, 1), strict=True):
            whole[index] = columns.reshape(-1)[: math.prod(split.shape)].view(split.shape)
    return [tensor for tensor in whole if tensor is not None]


def _whole(tensor: Any) -> torch.Tensor:
    if hasattr(tensor, "placements"):
        # With CPU offloading the shards are not on the device that their group communicates on.
        return tensor.detach().to(tensor.device_mesh.device_type).full_tensor()
    return tensor.detach().reshape(shape_of(tensor))


def reshard(module: Any) -> None:
    """Make FSDP2 expose its shards: the gathered copy left by a forward pass misses later optimizer steps."""
    if is_a(module, "FSDPModule"):
        module.reshard()
    elif is_a(module, "FullyShardedDataParallel"):
        raise WeightsError(
            "FSDP1 flattens parameters and is not supported. Use torch.distributed.fsdp.fully_shard, "
            "or fsdp_version: 2 in Accelerate."
        )
