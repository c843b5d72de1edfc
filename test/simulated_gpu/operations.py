"""Two of torch's modes. One takes ``device=`` out of the calls of Python, and one follows each kernel."""

import functools

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from . import memory, nccl
from .memory import UNDECIDED, Allocation, allocation_of, mark_of, storage_of, traffic
from .streams import current_stream, here, index_of

aten = torch.ops.aten
TAKE_HOST_INDICES = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
ANSWER_THE_HOST = {aten._local_scalar_dense, aten.equal, aten.nonzero}
COPIES = {aten.copy_, aten.clone, aten._to_copy, aten.cat}


def tensors_in(*values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(*value)


def place(tensor, index):
    """Declare where it is: on that device, or with None on the host."""
    if (storage := storage_of(tensor)) is None:
        return tensor
    storage.simulated = None
    if index is not None:
        stream = current_stream(index)
        storage.simulated = Allocation(index, stream)
        stream.launch([], [storage.simulated])
    return tensor


def where(tensor):
    allocation = allocation_of(tensor)
    return allocation and allocation.index


def _destination(device):
    return index_of(device) if torch.device(device).type == "cuda" else None


class Move(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, index, dtype, non_blocking):
        context.origin = where(tensor), tensor.dtype
        return place(torch.empty_like(tensor, dtype=dtype), index).copy_(tensor, non_blocking)

    @staticmethod
    def backward(context, gradient):
        return Move.apply(gradient, *context.origin, False), None, None, None


def to(tensor, *arguments, copy=False, **options):
    if arguments and isinstance(other := arguments[0], torch.Tensor):
        arguments = other.device, other.dtype, *arguments[1:]
    if "device" in options and options["device"] is None:
        del options["device"]
    device, dtype, non_blocking, form = torch._C._nn._parse_to(*arguments, **options)
    dtype, form = dtype or tensor.dtype, form or torch.preserve_format
    if device is not None and device.type == "meta":
        return torch.Tensor.to(tensor, device, dtype)
    if device is None or _destination(device) == where(tensor) or tensor.is_meta:
        return torch.Tensor.to(tensor, dtype, copy=copy, memory_format=form)
    return Move.apply(tensor, _destination(device), dtype, non_blocking)


def _to_list(tensor):
    return torch.Tensor.tolist(to(tensor.detach(), "cpu"))


def _to_numpy(tensor, force=False):
    if allocation_of(tensor) and not force:
        raise TypeError(f"can't convert {tensor.device} device type tensor to numpy")
    return torch.Tensor.numpy(to(tensor, "cpu"), force=force)


def _address(tensor):
    """As on a GPU, a process that reads a device's address crashes."""
    return torch.Tensor.data_ptr(tensor) + (1 << 62 if allocation_of(tensor) else 0)


def pinned_copy(tensor):
    storage_of(copy := tensor.clone()).pinned = True
    return copy


METHODS = {
    torch.Tensor.to: to,
    torch.Tensor.cpu: lambda tensor: to(tensor, "cpu"),
    torch.Tensor.cuda: lambda tensor, device=None: to(tensor, torch.device("cuda", index_of(device))),
    torch.Tensor.type_as: lambda tensor, other: to(tensor, other),
    torch.Tensor.data_ptr: _address,
    torch.Tensor.tolist: _to_list,
    torch.Tensor.numpy: _to_numpy,
    torch.Tensor.__array__: lambda tensor, dtype=None: _to_numpy(tensor).__array__(dtype),
    # Torch asks about the first byte of the storage.
    torch.Tensor.is_pinned: lambda tensor: memory.is_pinned(tensor.as_strided((1,), (1,), 0)),
    torch.Tensor.record_stream: lambda tensor, stream: None,
}
FROM_VALUES = {torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor}


class Calls(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        options = options or {}
        if not here.active or function is torch._C._nn._parse_to:
            return function(*arguments, **options)
        if function in METHODS:
            return METHODS[function](*arguments, **options)
        device = options.get("device")
        if function is torch.Tensor.new_tensor:
            device = device or arguments[0].device
        if device is None or torch.device(device).type == "meta":
            result = function(*arguments, **options)
            if isinstance(result, torch.Tensor) and mark_of(result) is UNDECIDED:
                place(result, next((where(t) for t in tensors_in(*arguments) if allocation_of(t)), None))
            return result
        result = function(*arguments, **{**options, "device": "cpu"})
        if function in FROM_VALUES:
            return to(result, device)
        return place(result, _destination(device)) if isinstance(result, torch.Tensor) else result


def _copy(target, source, non_blocking=False):
    """Between a device and another, or the host."""
    ends = [allocation_of(target), allocation_of(source)]
    stream = current_stream((ends[1] or ends[0]).index)
    if None in ends:
        host = source if ends[0] else target
        # Torch goes through a temporary on the host unless one memcpy will do.
        is_dense = host.is_contiguous() or host.stride() == torch.empty_like(host).stride() == target.stride()
        is_direct = is_dense and target.dtype == source.dtype
        is_pinned = is_direct and memory.is_pinned(host)
        traffic["host to host"] += 0 if is_direct else host.nbytes
        traffic[f"{'pinned' if is_pinned else 'pageable'} to {'device' if ends[0] else 'host'}"] += (
            host.nbytes
        )
        non_blocking = non_blocking and is_pinned
    moment = stream.launch(list(filter(None, ends[1:])), list(filter(None, ends[:1])))
    if None not in ends:
        current_stream(ends[0].index).wait_stream(stream)
    if non_blocking:
        stream.copy_later(target, source, moment)
        return target
    if None in ends:
        stream.synchronize()
    return target.copy_(source)


@functools.cache
def _writable(function):
    own = enumerate(function._schema.arguments)
    return [(place, each.name) for place, each in own if each.alias_info and each.alias_info.is_write]


def _written(function, arguments, options):
    return tensors_in(
        *(arguments[n] if n < len(arguments) else options.get(name) for n, name in _writable(function))
    )


class Kernels(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if any(memory.is_wrapper(kind) and kind.__name__ != "FakeTensor" for kind in types):
            return NotImplemented  # A wrapper comes back here with its contents.
        with torch._C.DisableTorchFunction():
            if not here.active or function.is_view:
                return function(*arguments, **options or {})
            return _run(function, arguments, options or {})


def _run(function, arguments, options):
    inputs, kind = list(tensors_in(*arguments, *options.values())), function.overloadpacket
    storages = [storage_of(tensor) for tensor in inputs]
    marks = [getattr(storage, "simulated", None) for storage in storages]
    allocations = [mark for mark in marks if isinstance(mark, Allocation)]
    if function.namespace in ("c10d", "_c10d_functional"):
        nccl.check_collective(function, arguments, inputs)
    if not allocations:
        return _run_on_host(function, arguments, options, inputs)
    if kind is aten.copy_ and not any(tensor.is_meta for tensor in inputs):
        for tensor in inputs:
            if mark_of(tensor) is UNDECIDED:
                place(tensor, allocations[0].index)
        return _copy(*arguments, **options)
    index = allocations[0].index
    checked = [arguments[0], *tensors_in(*arguments[2:])] if kind in TAKE_HOST_INDICES else inputs
    is_plain = len(allocations) == len(inputs) and all(each.index == index for each in allocations)
    for tensor in () if is_plain else checked:
        if mark_of(tensor) is UNDECIDED:
            place(tensor, index)
        elif (
            where(tensor) != index
            and storage_of(tensor) is not None
            and (tensor.ndim or allocation_of(tensor))
        ):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {function} found cuda:{index} and {tensor.device}"
            )
    stream = current_stream(index)
    stream.launch(allocations, list(filter(None, map(allocation_of, _written(function, arguments, options)))))
    if function is aten.mm.dtype:  # Only CUDA has it.
        result = arguments[0].to(arguments[2]) @ arguments[1].to(arguments[2])
    else:
        result = function(*arguments, **options)
    for tensor in tensors_in(result):
        if id(storage_of(tensor)) not in map(id, storages):
            place(tensor, index)
    if kind in ANSWER_THE_HOST:
        stream.synchronize()
    return result


def _run_on_host(function, arguments, options, inputs):
    result = function(*arguments, **options)
    is_undecided = all(mark_of(t) is UNDECIDED for t in inputs if t.ndim or len(inputs) == 1)
    for tensor in tensors_in(result):
        if (storage := storage_of(tensor)) is None:
            continue
        if is_undecided and (not inputs or UNDECIDED in map(mark_of, inputs)):
            storage.simulated = UNDECIDED
        elif function.overloadpacket in COPIES:
            traffic["host to host"] += tensor.nbytes
    return result
