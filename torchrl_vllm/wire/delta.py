"""Lossless deltas, of little more than a byte for each value that changed. ``docs/protocol.md`` has the format."""

from __future__ import annotations

import ctypes
import struct
import threading

import numpy as np
import torch
import zstandard

from ..errors import ResendError

_LENGTH = struct.Struct("<I")
_SAMPLE = 256
MOST_CHANGED = 1 / 3  # Past this, finding and applying the changes costs more than it saves.
# Symbols do not repeat, so looking for matches only costs time.
_ZSTD = zstandard.ZstdCompressionParameters(strategy=zstandard.STRATEGY_FAST, min_match=7, hash_log=6)

_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t


class _Workspace(threading.local):
    """What a thread keeps from one chunk to the next."""

    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(compression_params=_ZSTD)
        self.decompressor = zstandard.ZstdDecompressor()
        self.places, self.symbols = np.empty(0, np.int64), np.empty(0, np.uint8)


_workspace = _Workspace()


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


def encode(new: np.ndarray, old: np.ndarray, width: int) -> tuple[int, torch.Tensor] | None:
    """How many values of ``width`` bytes differ, and their delta. None if the bytes themselves are cheaper."""
    from . import kernels

    own, values = _workspace, len(new) // width
    most = int(MOST_CHANGED * values)
    if len(own.places) < most or len(own.symbols) < _most_symbols(values, width, most):
        own.places = np.empty(most, np.int64)
        own.symbols = np.empty(_most_symbols(values, width, most), np.uint8)
    count, end = kernels.describe(new, old, width, own.places[:most], own.symbols)
    if count <= 0:
        return None if count else (0, torch.empty(0, dtype=torch.uint8))
    # Each frame gets a code of its own.
    steps = own.compressor.compress(own.symbols[:count].data)
    rest = own.compressor.compress(own.symbols[count:end].data)
    delta = bytearray(_LENGTH.pack(len(steps))) + steps + rest
    return (count, torch.frombuffer(delta, dtype=torch.uint8)) if len(delta) < len(new) else None


def apply(target: np.ndarray, spans: list[list[int]], delta: torch.Tensor, width: int, count: int) -> None:
    """Turn old bytes into new ones. They lie in ``target`` at ``spans``, given as start and size.

    Raises:
        ResendError: The delta makes no sense. The spans may have been written to.
    """
    if not count:
        return
    from . import kernels

    corrupt = ResendError("a delta was corrupted in transit")
    values = sum(size for _, size in spans) // max(1, width)
    if width not in (1, 2, 4, 8) or not 0 < count <= values:
        raise corrupt
    data, symbols = delta.numpy().data, bytearray()
    try:
        middle = _LENGTH.size + _LENGTH.unpack_from(data)[0]
        for frame in (data[_LENGTH.size : middle], data[middle:]):
            if not 0 < zstandard.frame_content_size(frame) <= _most_symbols(values, width, count):
                raise corrupt
            symbols += _workspace.decompressor.decompress(frame)
    except (struct.error, zstandard.ZstdError):
        raise corrupt from None
    if not kernels.replay(target, np.array(spans, np.int64), width, count, np.frombuffer(symbols, np.uint8)):
        raise corrupt
