"""Where a tensor is belongs to its storage, so views, parameters and saved activations all agree on it."""

import collections
import dataclasses
import functools
from pathlib import Path

import torch

READ_ONLY_FLAG = 8
INVALID_VALUE, ALREADY_REGISTERED, NOT_REGISTERED = 1, 712, 713
# Torch's own C++ makes tensors "on the input's device", which it takes for the CPU. Those go with any device.
UNDECIDED = "undecided"

traffic = collections.Counter()
"""Bytes: "pinned to device", "pageable to device", "pinned to host", "pageable to host" and "host to host"."""
registered = {}
"""The start and stop of each pinned range."""
contexts = set()
"""The devices on which this process would have a context, which costs each half a gigabyte."""


@dataclasses.dataclass(eq=False)
class Allocation:
    """``written`` is the stream and the moment of the last write, and ``arriving`` the copies yet to land in it."""

    index: int
    stream: object
    written: tuple | None = None
    arriving: list = dataclasses.field(default_factory=list)


@functools.cache
def is_wrapper(kind):
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def storage_of(tensor):
    """None if it has none. A wrapper, such as a DTensor, is where its contents are."""
    with torch._C.DisableTorchFunction():
        while is_wrapper(type(tensor)):
            inner = (getattr(tensor, name, None) for name in ("_local_tensor", "elem", "part", "_values"))
            if (tensor := next((t for t in inner if isinstance(t, torch.Tensor)), None)) is None:
                return None
        return tensor.untyped_storage() if tensor.layout == torch.strided and not tensor.is_meta else None


def mark_of(tensor):
    return getattr(storage_of(tensor), "simulated", None)


def allocation_of(tensor):
    return mark if isinstance(mark := mark_of(tensor), Allocation) else None


def is_pinned(tensor):
    start = tensor.data_ptr()
    stop = start + tensor.nbytes
    for first, last in list(registered.items()):
        if first <= start < last:
            if stop > last:
                raise RuntimeError(
                    "CUDA error: invalid argument (a copy runs past the end of a pinned range)"
                )
            return True
    return hasattr(storage_of(tensor), "pinned")


def register(start, size, flags):
    """``cudaHostRegister``'s answer."""
    if any(first < start + size and start < last for first, last in list(registered.items())):
        return ALREADY_REGISTERED
    if not size or not (flags & READ_ONLY_FLAG or _is_writable(start)):
        return INVALID_VALUE
    registered[start] = start + size
    return 0


def _is_writable(address):
    for line in Path("/proc/self/maps").read_text().splitlines():
        extent, rights = line.split()[:2]
        first, last = (int(edge, 16) for edge in extent.split("-"))
        if first <= address < last:
            return "w" in rights
    return False
