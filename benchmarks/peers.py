"""The baselines for ``weight_sync.py`` and ``sparse_sync.py``, in the same engine process as our own path."""

import contextlib
import math
import time
from datetime import timedelta

import faults  # noqa: F401 - it lays the weights out as on a GPU, if that is asked for.
import torch
import torch.distributed as dist

from torchrl_vllm import Engine
from torchrl_vllm.engines.hosted import HostedBackend
from torchrl_vllm.engines.local import engine_defaults
from torchrl_vllm.net import rpc
from torchrl_vllm.net.frames import parse_dtype
from torchrl_vllm.net.messages import Request, encode
from torchrl_vllm.net.process import Child
from torchrl_vllm.net.threads import background
from torchrl_vllm.wire.transports.collective import Rendezvous
from torchrl_vllm.worker import compat


def _group(address, rank):
    limit = timedelta(seconds=300)
    return dist.ProcessGroupGloo(
        dist.TCPStore(address["host"], address["port"], timeout=limit), rank, 2, limit
    )


class WhilePaused(Request[None]):
    name: str
    arguments: tuple


class Peers:
    """A worker extension. Each way of loading is made correct: vLLM's reload, then the tied head again."""

    @contextlib.contextmanager
    def _reloaded(self):
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.model_loader import reload

        model = compat.model_of(self)
        with torch.no_grad(), set_current_vllm_config(self.vllm_config):
            reload.initialize_layerwise_reload(model)
            yield model
            reload.finalize_layerwise_reload(model, self.vllm_config.model_config)
        compat.repack(model.lm_head)

    def peer_join(self, address):
        self.peer_group = _group(address, 1)

    def peer_per_tensor(self, meta, keep):
        """One broadcast and one load for each tensor, as in OpenRLHF and Trinity, in a single control call."""
        held = []
        with self._reloaded() as model:
            for name, dtype, shape in meta:
                tensor = torch.empty(shape, dtype=parse_dtype(dtype))
                self.peer_group.broadcast([tensor]).wait()
                model.load_weights([(name, tensor)])
                held += [(name, tensor)] * keep
        if keep:
            self.peer_held = held

    def peer_floor(self):
        with self._reloaded() as model:
            model.load_weights(iter(self.peer_held))

    def peer_sparse_disk(self, folder, version):
        """vLLM's own back end, from 0.36 on."""
        if version == 1:
            self.init_weight_transfer_engine({"patch_dir": folder})
        self.start_weight_update()
        self.update_weights({"version": version})
        self.finish_weight_update()

    def peer_disk(self, path):
        from safetensors.torch import load_file

        with self._reloaded() as model:
            model.load_weights(load_file(path).items())


@contextlib.contextmanager
def run_engine(options):
    from vllm import LLM

    from torchrl_vllm.worker.service import EngineService

    llm = LLM(worker_extension_cls="peers.Peers", **options)
    service = EngineService(llm, "127.0.0.1")

    def paused(request, caller):
        def work():
            llm.collective_rpc(request.name, args=request.arguments)
            llm.reset_prefix_cache()

        service._run(work, caller, drain=math.inf)

    yield service.address, str(rpc.serve({WhilePaused: paused}).address)


class BenchEngine(Engine):
    """A local engine that can also be updated in the baselines' ways."""

    def __init__(self, path, **options):
        defaults, env = engine_defaults(path, 1)
        options = {**defaults, "model": path, **options}
        child = Child(
            "peers:run_engine", {"options": options}, {**env, "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
        )
        address, extra = child.ready(900)
        super().__init__(HostedBackend(address, 600), "the benchmark's engine")
        self._release, self._extra, self.pid = child.close, rpc.Client(extra), child.pid
        self._rendezvous = Rendezvous("127.0.0.1", "gloo", 2, 300)
        joining = self._call("peer_join", encode(self._rendezvous.address))
        self._sender = _group(encode(self._rendezvous.address), 0)
        joining.result()

    def _call(self, name, *arguments):
        return background(lambda: self._extra.ask(WhilePaused(name, arguments), 600))

    def per_tensor(self, model, keep=False):
        tensors = {name: parameter.detach() for name, parameter in model.named_parameters()}
        loading = self._call(
            "peer_per_tensor", [(n, str(t.dtype), t.shape) for n, t in tensors.items()], keep
        )
        for tensor in tensors.values():
            self._sender.broadcast([tensor]).wait()
        loading.result()

    def floor(self):
        self._call("peer_floor").result()

    def sparse_disk(self, old, new, folder, version):
        """Returns the seconds paused, and the bytes of the patch."""
        from vllm.distributed.weight_transfer.sparse_disk_engine import SparseWeightPatch, save_sparse_patches

        patches = []
        for name, tensor in new.items():
            places = (tensor.view(torch.int16) != old[name].view(torch.int16)).view(-1).nonzero().view(-1)
            patches.append(
                SparseWeightPatch(name, places.int(), tensor.view(-1)[places], tuple(tensor.shape))
            )
        size, began = save_sparse_patches(patches, folder, version).stat().st_size, time.perf_counter()
        self._call("peer_sparse_disk", folder, version).result()
        return time.perf_counter() - began, size

    def from_disk(self, model, path):
        from safetensors.torch import save_file

        save_file({name: parameter.detach() for name, parameter in model.named_parameters()}, path)
        self._call("peer_disk", str(path)).result()
