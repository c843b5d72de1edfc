"""Checksums of tensors. Each starts with the name of its algorithm, so the two ends cannot disagree."""

from __future__ import annotations

import functools
import hashlib

import torch
import xxhash

from ..net.frames import memory_of

_PAGE = 512  # 64-bit words


def checksum(tensor: torch.Tensor, portable: bool = False) -> str:
    """XXH3 on the host. On a device, or if ``portable``, weighted sums that any device computes alike."""
    tensor = tensor.detach().contiguous()
    if portable or not tensor.is_cpu:
        return "sums:" + _weighted_sums(tensor.reshape(-1).view(torch.uint8))
    return "xxh3:" + xxhash.xxh3_128_hexdigest(memory_of(tensor))


def checksum_of_parts(parts: list[memoryview]) -> str:
    """As of their concatenation."""
    total = xxhash.xxh3_128()
    for part in parts:
        total.update(part)
    return "xxh3:" + total.hexdigest()


def matches(tensor: torch.Tensor, expected: str) -> bool:
    return checksum(tensor, portable=expected.startswith("sums:")) == expected


@functools.cache
def _weights(device: torch.device) -> torch.Tensor:
    # Odd, so that no change to a single word can vanish modulo 2**64.
    digest = bytearray(hashlib.shake_128(b"torchrl-vllm").digest(8 * _PAGE))
    return (torch.frombuffer(digest, dtype=torch.int64) | 1).to(device)


def _weighted_sums(data: torch.Tensor) -> str:
    if data.storage_offset() % 8:
        data = data.clone()
    paged = len(data) - len(data) % (8 * _PAGE)
    digest = hashlib.blake2b(memory_of(data[paged:].cpu()), digest_size=16)
    if paged:
        pages = data[:paged].view(torch.int64).view(-1, _PAGE)
        tiles = pages.split(256 if data.is_cpu else 16384)
        weights = _weights(data.device)
        # The shift folds high bits down: two flipped top bits would cancel in a plain sum.
        sums = [tile.bitwise_right_shift(32).add_(tile).mul_(weights).sum(1) for tile in tiles]
        digest.update(memory_of(torch.cat(sums).cpu()))
    return digest.hexdigest()
