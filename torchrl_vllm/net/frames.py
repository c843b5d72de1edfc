"""The frame format: a fixed prefix, a JSON document, then the raw bytes of the tensors that it names."""

from __future__ import annotations

import ctypes
import json
import math
import struct
from typing import Any

import numpy as np
import torch

PREFIX = struct.Struct("<IQ")  # bytes of JSON, bytes of tensors
NO_BYTES = torch.empty(0, dtype=torch.uint8)
_ALIGN = 16
_TENSOR = "\0tensor"
_DTYPES = {str(d): d for d in vars(torch).values() if isinstance(d, torch.dtype)}


def parse_dtype(text: str) -> torch.dtype:
    """The dtype written as ``torch.float32`` or ``float32``."""
    dtype = _DTYPES.get(text) or _DTYPES.get(f"torch.{text}")
    if dtype is None:
        raise ValueError(f"{text!r} is not a torch dtype.")
    return dtype


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """The same values, contiguous in host memory and without a gradient."""
    if tensor.requires_grad or not tensor.is_cpu or tensor.is_conj() or tensor.is_neg():
        tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    return tensor.contiguous()


def memory_of(tensor: torch.Tensor) -> memoryview:
    """The bytes of a contiguous host tensor, without a copy. The view keeps the tensor alive."""
    if not tensor.nbytes:
        return memoryview(bytearray())
    if tensor.dtype == torch.uint8 and tensor.ndim == 1:  # ctypes makes a class for each new length.
        return tensor.numpy().data
    array: Any = (ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())
    array.owner = tensor
    return memoryview(array).cast("B")


def encode(message: Any) -> list[bytes | memoryview]:
    """The buffers that make up one frame. Tensors are not copied."""
    body: list[bytes | memoryview] = []
    size = 0

    def place(value: Any) -> Any:
        nonlocal size
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"A {type(value).__name__} cannot be sent: only JSON values and tensors can.")
        offset = size
        if value.nbytes:
            padding = -value.nbytes % _ALIGN
            body.append(memory_of(plain(value)))
            body.append(bytes(padding))
            size += value.nbytes + padding
        return {_TENSOR: [str(value.dtype), value.shape, offset]}

    text = json.dumps(message, default=place, separators=(",", ":")).encode()
    return [PREFIX.pack(len(text), size) + text, *(part for part in body if len(part))]


def decode(text: bytes | bytearray, body: torch.Tensor) -> Any:
    """The message in a frame; its tensors are views of ``body``. Raises ValueError if malformed."""

    def restore(value: dict[str, Any]) -> Any:
        if _TENSOR not in value:
            return value
        name, shape, offset = value[_TENSOR]
        dtype = parse_dtype(name)
        if not all(type(n) is int and n >= 0 for n in (offset, *shape)):
            raise ValueError("a size is not a natural number")
        end = offset + math.prod(shape) * dtype.itemsize
        if end > len(body):
            raise ValueError("a tensor lies outside the frame")
        return body[offset:end].view(dtype).view(shape) if end > offset else torch.empty(shape, dtype=dtype)

    try:
        # JSON can write the NUL in a tensor's key in one way only. Without a hook, parsing is twice as fast.
        return json.loads(text.decode(), object_hook=restore if b"\\u0000" in text else None)
    except (ValueError, TypeError, RuntimeError, OverflowError) as error:
        raise ValueError(f"Malformed frame: {error}") from None


def read(memory: memoryview) -> Any:
    """The message in the frame with which this memory begins. Its tensors are copies."""
    text_size, body_size = PREFIX.unpack_from(memory)
    middle = PREFIX.size + text_size
    body = torch.from_numpy(np.array(memory[middle : middle + body_size], np.uint8))  # Now it is aligned.
    return decode(bytes(memory[PREFIX.size : middle]), body)
