"""With ``worker_extension_cls="simulated_gpu.worker.Extension"``, each of our calls to a worker finds it on a GPU.

vLLM's own steps run on the CPU as ever, on the same memory. Worker N has ``cuda:N+1``, so that a thread which never
chose its device shows, unless ``TORCHRL_VLLM_FIRST_GPU`` names another for the first.
"""

import contextlib
import functools
import os
import types
from unittest import mock

import gpu_layout
import torch
from spies import Spies

from torchrl_vllm.worker import adapters, compat, worker_sync

from . import memory, runtime, streams

_sync_of, _commit, _prepare, _swap_in = (
    worker_sync.sync_of,
    worker_sync.WorkerSync.commit,
    compat.prepare,
    compat.swap_in,
)
_patches = contextlib.ExitStack()
_prepare_adapter = adapters.Adapters.prepare
pauses = []


def _as_on_the_cpu(function):
    """The CPU's kernels still need what we do for them."""

    def run(worker, *arguments):
        with mock.patch.object(worker, "device", torch.device("cpu")):
            return function(worker, *arguments)

    return run


@functools.cache
def _install():
    """Not on import: vLLM's CPU worker has yet to put stand-ins of its own into ``torch.cuda``."""
    _patches.enter_context(runtime.installed())


def _call(worker, message):
    _install()
    device = torch.device("cuda", int(os.environ.get("TORCHRL_VLLM_FIRST_GPU", 1)) + worker.rank)
    with runtime.simulating(install=False), mock.patch.object(worker, "device", device):
        torch.cuda.set_device(device)
        runtime.declare(compat.model_of(worker), device.index)
        return _sync_of(worker).call(message)


def _counted_commit(self, *arguments):
    before = memory.traffic.copy()
    _commit(self, *arguments)
    assert not streams.unfinished(), "The engine would go on while another stream still writes its weights."
    pauses.append(dict(memory.traffic - before))


def _prepare_pinned_adapter(*arguments):
    """On a GPU, vLLM pins an adapter's tensors, and that takes a context."""
    memory.contexts.add(torch.cuda.current_device())
    _prepare_adapter(*arguments)


class Extension(Spies):
    def last_pause(self):
        """The bytes that moved in it, and the devices on which this worker has a context."""
        return pauses[-1], sorted(memory.contexts)

    def layers_that_are_swapped(self):
        """Those with parameters that cannot be loaded in place."""
        layers = compat.model_of(self).named_modules()
        return [
            name for name, layer in layers if layer._parameters and not compat.loads_in_place(self, layer)
        ]

    def leave_room_for_patches(self, size):
        _sync_of(self)._patcher.room = size

    def bytes_to_host(self):
        return memory.traffic["pageable to host"]

    def repack_on_another_stream(self):
        """As some of the GPU's kernel libraries do."""
        layer = compat.model_of(self).model.layers[0].mlp.down_proj
        method = getattr(layer, "base_layer", layer).quant_method

        def process(layer, process=method.process_weights_after_loading):
            with torch.cuda.stream(torch.cuda.Stream()):
                torch.zeros(1, device="cuda")
            process(layer)

        method.process_weights_after_loading = process


gpu_layout.install()
worker_sync.sync_of = lambda worker: types.SimpleNamespace(call=functools.partial(_call, worker))
worker_sync.WorkerSync.commit, adapters.Adapters.prepare = _counted_commit, _prepare_pinned_adapter
compat.prepare, compat.swap_in = _as_on_the_cpu(_prepare), _as_on_the_cpu(_swap_in)
