"""The loops over a tensor's bytes that numpy is too slow for. numba compiles them, and they run without the GIL.

A value is ``width`` bytes, taken as an unsigned integer. Importing this file takes a moment: see ``compiled.py``.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TypeVar, cast

import numba
import numpy as np
from numba import int64, uint64
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Places = NDArray[np.int64]
_Function = TypeVar("_Function", bound=Callable[..., object])
_SKIP = 255  # Among gaps: so many unchanged values, and the gap goes on.
_ESCAPE, _NO_STEP = 0, 128  # Among steps. After the first, the new value is written out.

assert sys.byteorder == "little"
# When a CPU engine of vLLM 0.32 starts, it reads the __dict__ of every module's every attribute. This one of numba's
# compiler would answer with a function.
getattr(getattr(sys.modules.get("llvmlite.binding.ffi"), "lib", None), "_fntab", {})["__dict__"] = {}


def _kernel(signature: str) -> Callable[[_Function], _Function]:
    """One signature each: numba's cache on disk can mix several up if processes fill it together."""

    def compile_now(function: _Function) -> _Function:
        try:
            return cast(_Function, numba.njit(signature, nogil=True, cache=True)(function))
        except (RuntimeError, OSError):  # There is no folder to keep it in.
            return cast(_Function, numba.njit(signature, nogil=True)(function))

    return compile_now


@numba.njit(forceinline=True)
def _read(data: Bytes, start: int, width: int) -> int:
    if width == 2:
        return int64(data[uint64(start)]) | int64(data[uint64(start + 1)]) << 8
    value = 0
    for byte in range(width):
        value |= int64(data[uint64(start + byte)]) << 8 * byte
    return value


@numba.njit(forceinline=True)
def _write(data: Bytes, start: int, width: int, value: int) -> None:
    if width == 2:
        data[uint64(start)], data[uint64(start + 1)] = value & 255, value >> 8 & 255
        return
    for byte in range(width):
        data[uint64(start + byte)] = value >> 8 * byte & 255


@numba.njit
def _find(new: Bytes, old: Bytes, width: int, places: Places) -> int:
    """Note the byte at which each differing value starts. Returns their number, or -1 if ``places`` is too short."""
    blocks, count = len(new) // 512, 0
    after, before = new[: 512 * blocks].view(np.uint64), old[: 512 * blocks].view(np.uint64)
    value_bits = uint64(-1) >> uint64(64 - 8 * width)
    for block in range(blocks):
        first, words = uint64(64 * block), uint64(0)
        for word in range(64):  # The compiler makes vector instructions of this.
            words |= uint64(after[first + uint64(word)] != before[first + uint64(word)]) << uint64(word)
        while words:
            at = first + trailing_zeros(words)
            words &= words - uint64(1)
            bits = after[at] ^ before[at]
            while bits:
                if count == len(places):
                    return -1
                byte = int64(trailing_zeros(bits)) >> 3 & -width
                bits &= ~(value_bits << uint64(8 * byte))
                places[uint64(count)] = 8 * int64(at) + byte
                count += 1
    for start in range(512 * blocks, len(new) - width + 1, width):
        if _read(new, start, width) != _read(old, start, width):
            if count == len(places):
                return -1
            places[count] = start
            count += 1
    return count


@_kernel("UniTuple(int64, 2)(uint8[::1], uint8[::1], int64, int64[::1], uint8[::1])")
def describe(new: Bytes, old: Bytes, width: int, room: Places, symbols: Bytes) -> tuple[int, int]:
    """Write steps, gaps and escaped values. Returns what :func:`_find` does, and where the symbols end."""
    count = _find(new, old, width, room)
    if count < 0:
        return -1, 0
    places, end, expected, shift = room[:count], count, 0, int64(trailing_zeros(width))
    for place in places:
        gap, expected = place - expected >> shift, place + width
        while gap >= _SKIP:
            symbols[uint64(end)] = _SKIP
            end, gap = end + 1, gap - _SKIP
        symbols[uint64(end)] = gap
        end += 1
    spare = 64 - 8 * width
    for n, place in enumerate(places):
        value = _read(new, place, width)
        step = value - _read(old, place, width) << spare >> spare
        if -_NO_STEP < step < _NO_STEP:
            symbols[uint64(n)] = step + _NO_STEP
        else:
            symbols[uint64(n)] = _ESCAPE
            _write(symbols, end, width, value)
            end += width
    return count, end


@numba.njit
def _warm(data: Bytes, spans: Places) -> int:
    """Bring bytes into the processor's cache in order, which is quicker than to miss it at each change."""
    total = 0
    for span in range(len(spans)):
        for line in range(spans[span, 0], spans[span, 0] + spans[span, 1], 64):
            total += data[uint64(line)]
    return total


@_kernel("boolean(uint8[::1], int64[:, ::1], int64, int64, uint8[::1])")
def replay(target: Bytes, spans: Places, width: int, count: int, symbols: Bytes) -> bool:
    """Undo :func:`describe`. False if the symbols make no sense. Whatever they are, it keeps inside the spans."""
    places, end, span, inside = np.empty(count + 1, np.int64), count, 0, 0
    for n in range(count):
        while True:
            if end >= len(symbols):
                return False
            gap = int64(symbols[uint64(end)])
            end, inside = end + 1, inside + gap * width
            if gap != _SKIP:
                break
        while span < len(spans) and inside >= spans[span, 1]:
            span, inside = span + 1, inside - spans[span, 1]
        if span == len(spans) or inside + width > spans[span, 1]:
            return False
        places[n] = spans[span, 0] + inside
        inside += width
    places[count] = _warm(target, spans)  # Stored, or the compiler would leave the reads out.
    for n, place in enumerate(places[:count]):
        symbol = int64(symbols[uint64(n)])
        if symbol != _ESCAPE:
            _write(target, place, width, _read(target, place, width) + symbol - _NO_STEP)
        elif end + width <= len(symbols):
            _write(target, place, width, _read(symbols, end, width))
            end += width
        else:
            return False
    return end == len(symbols)


@_kernel(
    "Tuple((int64, int64[::1], uint8[::1], int64))(uint8[::1], uint8[::1], int64, int64[::1], int64, int64)"
)
def changes(
    new: Bytes, old: Bytes, width: int, room: Places, start: int, page: int
) -> tuple[int, Places, Bytes, int]:
    """What :func:`_find` returns; the values' numbers and new bytes; and what they add to a ``weighted_sum``.

    ``start`` is the byte of its parameter at which ``old`` begins, and ``page`` that sum's, a power of two.
    """
    count = _find(new, old, width, room)
    places = room[: max(0, count)]
    numbers, values, added = np.empty(len(places), np.int64), np.empty(len(places) * width, np.uint8), 0
    shift, page_shift = int64(trailing_zeros(width)), int64(trailing_zeros(page))
    for n, place in enumerate(places):
        value, byte = _read(new, place, width), start + place
        numbers[n] = place >> shift
        _write(values, n * width, width, value)
        added += (value - _read(old, place, width) << 8 * (byte & 7)) * (2 * (byte >> page_shift) + 1)
    return count, numbers, values, added


@_kernel("int64(uint8[::1], int64)")
def weighted_sum(data: Bytes, page: int) -> int:
    """The sum of ``worker/imprint.py``."""
    words, total = data[: len(data) & -8].view(np.int64), 0
    for number, first in enumerate(range(0, len(words), page // 8)):
        total += words[first : first + page // 8].sum() * (2 * number + 1)
    return total + _read(data, 8 * len(words), len(data) & 7) * (2 * (len(data) // page) + 1)
