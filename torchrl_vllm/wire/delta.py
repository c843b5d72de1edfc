"""Lossless deltas, of little more than a byte for each value that changed. ``docs/protocol.md`` has the format."""

from __future__ import annotations

import ctypes

import numpy as np
import torch
import zstandard

from ..errors import ResendError

_SAMPLE = 256
MOST_CHANGED = 1 / 3  # Past this, finding and applying the changes costs more than it saves.
# Symbols do not repeat, so looking for matches only costs time.
_ZSTD = zstandard.ZstdCompressionParameters(strategy=zstandard.STRATEGY_FAST, min_match=7, hash_log=6)

_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t


def differs(new: int, old: int, size: int) -> bool:
    """Of the bytes at two addresses on the host."""
    return bool(_memcmp(new, old, size))


def sampled_share(new: np.ndarray, old: np.ndarray, width: int) -> float:
    """About what share of the values differ."""
    step = len(new) // width // _SAMPLE | 1
    after, before = new.view(f"u{width}")[::step], old.view(f"u{width}")[::step]
    return int(np.count_nonzero(after != before)) / len(after)


def _most_symbols(values: int, width: int, count: int) -> int:
    return count * (2 + width) + values // 255


class Encoder:
    """For one thread."""

    def __init__(self) -> None:
        self._zstd = zstandard.ZstdCompressor(compression_params=_ZSTD)

    def encode(self, new: np.ndarray, old: np.ndarray, width: int) -> tuple[int, torch.Tensor] | None:
        """How many values of ``width`` bytes differ, and their delta. None if the bytes themselves are cheaper."""
        from . import kernels

        values = len(new) // width
        places = np.empty(int(MOST_CHANGED * values), np.int64)
        if (count := kernels.find(new, old, width, places)) <= 0:
            return None if count else (0, torch.empty(0, dtype=torch.uint8))
        symbols = np.empty(_most_symbols(values, width, count), np.uint8)
        gaps_end, end = kernels.describe(new, old, width, places[:count], symbols)
        stream, delta = self._zstd.compressobj(end), bytearray()
        for part in (symbols[:count], symbols[count:gaps_end]):  # Each block gets a code of its own.
            delta += stream.compress(part.data) + stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)
        delta += stream.compress(symbols[gaps_end:end].data) + stream.flush()
        return (count, torch.frombuffer(delta, dtype=torch.uint8)) if len(delta) < len(new) else None


def apply(target: torch.Tensor, spans: list[list[int]], delta: torch.Tensor, width: int, count: int) -> None:
    """Turn old bytes into new ones. They lie in ``target`` at ``spans``, given as start and size.

    Raises:
        ResendError: The delta makes no sense. The spans may have been written to.
    """
    if not count:
        return
    from . import kernels

    corrupt, size = ResendError("a delta was corrupted in transit"), sum(size for _, size in spans)
    if width not in (1, 2, 4, 8) or not 0 < count <= size // width:
        raise corrupt
    try:
        frame = delta.numpy().data
        if not count <= zstandard.frame_content_size(frame) <= _most_symbols(size // width, width, count):
            raise corrupt
        symbols = np.frombuffer(bytearray(zstandard.decompress(frame)), np.uint8)
    except zstandard.ZstdError:
        raise corrupt from None
    if not kernels.replay(target.numpy(), np.array(spans, np.int64), width, count, symbols):
        raise corrupt
