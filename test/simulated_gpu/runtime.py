"""``torch.cuda`` and its neighbours. Only a thread inside :func:`simulating`, and those that it starts, see a GPU."""

import contextlib
import functools
import os
import threading
import types
from unittest import mock

import torch
import torch.distributed as dist

from . import memory, nccl, streams
from .operations import Calls, Kernels, pinned_copy, place, where
from .streams import here, index_of

COUNT, MEMORY = 4, 80 * 10**9


class Runtime:
    """What ``torch.cuda.cudart()`` gives."""

    def cudaHostRegister(self, address, size, flags):
        memory.contexts.add(here.device)
        here.error = result = memory.register(address, size, flags)
        return result

    def cudaHostUnregister(self, address):
        memory.contexts.add(here.device)
        return 0 if memory.registered.pop(address, None) else memory.NOT_REGISTERED


class OnDevice:
    def __init__(self, device):
        self._index = index_of(device)

    def __enter__(self):
        self._before, here.device = here.device, self._index

    def __exit__(self, *_):
        here.device = self._before


def set_device(device):
    here.device = index_of(device)


def properties(device=None):
    index = index_of(device)
    return types.SimpleNamespace(name="a simulated GPU", uuid=f"simulated-{index}", total_memory=MEMORY)


def export(storage):
    """An IPC handle. The storage moves to shared memory, which another process finds by its descriptor."""
    fd, size = storage._share_fd_cpu_()
    return storage.simulated.index, f"/proc/{os.getpid()}/fd/{fd}".encode(), size


def imported(index, path, size):
    with open(path, "r+b") as file:
        storage = torch.UntypedStorage._new_shared_fd_cpu(file.fileno(), size)
    storage.simulated = memory.Allocation(index, streams.current_stream(index))
    return storage


def set_storage(tensor, *arguments):
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        return torch._C.TensorBase.set_(tensor, *arguments)


def _on_the_cpu(real):
    """For a function that takes the name of a device type."""

    def rename(value):
        return "cpu" if isinstance(value, str) and value == "cuda" else value

    return lambda *arguments, **options: real(
        *map(rename, arguments), **{k: rename(v) for k, v in options.items()}
    )


def _replacements():
    wrapper, start = torch.Tensor._make_wrapper_subclass, threading.Thread.start
    backward = torch.autograd._engine_run_backward

    def start_inside(thread):
        thread.run = _inside()(thread.run)
        start(thread)

    def backward_inside(*arguments, **options):
        with Calls():  # Torch has left that mode to run the call that it passed on.
            return backward(*arguments, **options)

    shared = {
        "is_available": lambda: True,
        "device_count": lambda: COUNT,
        "current_stream": streams.current_stream,
        "set_stream": streams.set_stream,
        "synchronize": streams.synchronize,
        "empty_cache": lambda: None,
    }
    yield (
        torch.accelerator,
        shared | {"current_accelerator": lambda check_available=False: torch.device("cuda")},
    )
    yield (
        torch.cuda,
        shared
        | dict.fromkeys(
            ("memory_allocated", "memory_reserved", "max_memory_allocated"), lambda device=None: 0
        )
        | {
            "is_initialized": lambda: True,
            "is_current_stream_capturing": lambda: False,
            "is_bf16_supported": lambda **_: True,
            "reset_peak_memory_stats": lambda device=None: None,
            "current_device": lambda: here.device,
            "set_device": set_device,
            "get_device_properties": properties,
            "get_device_name": lambda device=None: properties(device).name,
            "stream": streams.on_stream,
            "mem_get_info": lambda device=None: (MEMORY, MEMORY),
            "cudart": Runtime,
        },
    )
    yield (
        torch,
        {name: _on_the_cpu(getattr(torch, name)) for name in ("is_autocast_enabled", "get_autocast_dtype")},
    )
    yield torch.autocast, {"__init__": _on_the_cpu(torch.autocast.__init__)}
    yield torch.autograd, {"_engine_run_backward": backward_inside}
    yield torch.UntypedStorage, {"_share_cuda_": export, "_new_shared_cuda": imported}
    yield torch.Tensor, {"set_": set_storage, "pin_memory": pinned_copy}
    yield torch.Tensor, {"_make_wrapper_subclass": lambda *a, **k: wrapper(*a, **_without_cuda(k))}
    yield (
        dist,
        {
            "init_process_group": nccl.init_process_group,
            "new_group": nccl.new_group,
            "is_nccl_available": lambda: True,
        },
    )
    yield threading.Thread, {"start": start_inside}


def _without_cuda(options):
    return {**options, "device": "cpu"} if str(options.get("device")).startswith("cuda") else options


def _if_active(simulated, real):
    @functools.wraps(real)
    def either(*arguments, **options):
        return (simulated if here.active else real)(*arguments, **options)

    return either


def _attribute(name, on_device):
    real = getattr(torch._C.TensorBase, name)

    def get(tensor):
        if here.active and (index := where(tensor)) is not None:
            return on_device(index)
        with torch._C.DisableTorchFunction():
            return real.__get__(tensor)

    return property(get)


@contextlib.contextmanager
def installed():
    """By itself, this changes nothing that a thread can see."""
    with contextlib.ExitStack() as stack:

        def patch(owner, name, value):
            stack.enter_context(mock.patch.object(owner, name, value, create=True))

        for owner, functions in list(_replacements()):
            for name, function in functions.items():
                patch(owner, name, _if_active(function, getattr(owner, name)))
        patch(torch.Tensor, "device", _attribute("device", lambda index: torch.device("cuda", index)))
        patch(torch.Tensor, "is_cuda", _attribute("is_cuda", lambda index: True))
        patch(torch.Tensor, "is_cpu", _attribute("is_cpu", lambda index: False))
        for name, kind in {"Stream": streams.Stream, "Event": streams.Event, "device": OnDevice}.items():
            patch(torch.cuda, name, kind)
        patch(dist, "ProcessGroupNCCL", nccl.ProcessGroupNCCL)
        yield


@contextlib.contextmanager
def _inside():
    before, here.active = here.active, True
    try:
        with Calls(), Kernels():
            yield
    finally:
        here.active = before


@contextlib.contextmanager
def simulating(install=True):
    with installed() if install else contextlib.nullcontext(), _inside():
        yield


@contextlib.contextmanager
def outside():
    """For what must see the machine as it is, such as the start of a real engine."""
    before, here.active = here.active, False
    try:
        yield
    finally:
        here.active = before


def declare(model, index):
    """Have a model be on that device from now on, without a copy."""
    for tensor in (*model.parameters(), *model.buffers()):
        if where(tensor) is None:
            place(tensor, index)
