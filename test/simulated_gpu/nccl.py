"""NCCL, over gloo. Like the real one, it takes no tensor of the host's."""

import contextlib
import types
from datetime import timedelta

import torch
import torch.distributed as dist

from .memory import allocation_of
from .streams import current_stream

_real_init, _real_new_group = dist.init_process_group, dist.new_group
_for_the_host = set()


def _note(group, backend):
    if backend == "gloo":
        _for_the_host.add(group.group_name)
    return group


def init_process_group(backend, *arguments, **options):
    _real_init("gloo", *arguments, **options)
    _note(dist.group.WORLD, backend)


def new_group(*arguments, backend=None, **options):
    return _note(_real_new_group(*arguments, backend="gloo", **options), backend)


def _refuse_the_hosts(tensors):
    if not all(map(allocation_of, tensors)):
        raise RuntimeError("No backend type associated with device type cpu")


def check_collective(function, arguments, tensors):
    """A functional collective has its group's name last. The others have the group as their first object."""
    boxed = next((each for each in arguments if isinstance(each, torch.ScriptObject)), None)
    name = arguments[-1] if boxed is None else dist.ProcessGroup.unbox(boxed).group_name
    if isinstance(name, str) and name not in _for_the_host and "barrier" not in function.__name__:
        _refuse_the_hosts(tensors)


class ProcessGroupNCCL:
    """For a group that is made without ``init_process_group``."""

    class Options:
        def __init__(self):
            self.config = types.SimpleNamespace()

    def __init__(self, store, rank, size, options):
        own = dist.ProcessGroupGloo._Options()
        own._devices, own._threads = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")], 1
        own._timeout = timedelta(seconds=60)
        self._gloo, self._peers = dist.ProcessGroupGloo(store, rank, size, own), set(range(size)) - {rank}

    def broadcast(self, tensors, options):
        _refuse_the_hosts(tensors)
        allocation = allocation_of(tensors[0])
        current_stream(allocation.index).launch([allocation], [allocation])
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            return self._gloo.broadcast(tensors, options)

    def abort(self):
        for peer in self._peers:
            with contextlib.suppress(RuntimeError):
                self._gloo.recv([torch.empty(1)], peer, 1).wait(timedelta(milliseconds=1))
