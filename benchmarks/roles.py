"""What a stand-in host of ``hosts.py`` can be: an engine, a trainer's rank, or a bare receiver of weights."""

import contextlib
import ctypes
import os
import pickle
import socket
import sys
import threading
import time
import traceback
import types
import urllib.request
from datetime import timedelta
from pathlib import Path

import faults
import hosts
import psutil
import torch
import torch.distributed as dist
from hosts import limit  # noqa: F401 - called by name

import torchrl_vllm
from torchrl_vllm.engines.hosted import HostedBackend
from torchrl_vllm.net import rpc
from torchrl_vllm.protocol.engine import EngineInfo
from torchrl_vllm.protocol.workers import Agreement, ModelInfo
from torchrl_vllm.trainer import shards
from torchrl_vllm.wire.checksum import checksum
from torchrl_vllm.wire.plan import LoadPlan
from torchrl_vllm.worker.endpoint import Endpoint

sys.path.append(str(Path(__file__).parent.parent / "test"))
import helpers

here = types.SimpleNamespace(address="127.0.0.1", running=contextlib.ExitStack(), model=None, updater=None)


def plug_in():
    hosts._up("lo")
    hosts._up("eth0", here.address)
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"


def engine(path, size=1, **options):
    """A handle to a new engine in place of any earlier one, and its process id."""
    here.running.close()
    options = {"dtype": "float32", **helpers.SMALL, **options}
    started = here.running.enter_context(torchrl_vllm.LocalEngine(path, size, host=here.address, **options))
    return started, started.pid


def follow(model, url, environment, versions, **options):
    """An engine that follows the store, and the seconds of its commits from a server without one."""
    os.environ.update(environment)
    here.engine, _ = engine(model, **options)
    versions, commits = torch.load(versions), []
    with torchrl_vllm.ParameterServer([here.engine]) as server:
        for tensors in versions * 6:
            version, began = server.publish(tensors), time.time()
            commits.append(has_version(version) - began)
    here.running.enter_context(torchrl_vllm.ParameterServer([here.engine], follow=url))
    return here.engine, commits[4:]


def has_version(version):
    """When the engine was first seen with it."""
    deadline = time.time() + 300
    while here.engine.version < version:
        assert time.time() < deadline
        time.sleep(0.004)
    return time.time()


def download(url):
    began = time.perf_counter()
    with urllib.request.urlopen(url, timeout=60) as reply:
        reply.read()
    return time.perf_counter() - began


def replay_node(capacity):
    return here.running.enter_context(torchrl_vllm.ReplayBufferNode(capacity)).serve(here.address)


class Sink(Endpoint):
    """Stages everything and loads nothing, so that only the wire is measured."""

    def introduce(self):
        return 0, "", ModelInfo()

    def agree(self, request):
        return Agreement(LoadPlan.whole(request.manifest))

    def commit(self, session, order, before):
        self.staged, self.state = session.staged("weights", order.weights), order.state


def sink():
    here.sink = own = Sink(torch.device("cpu"))
    listener = here.running.enter_context(contextlib.closing(rpc.serve(own.handlers(), here.address)))
    return torchrl_vllm.Engine(
        HostedBackend(str(listener.address), 300), f"sink {here.address}", EngineInfo()
    )


def sunk():
    return {name: checksum(tensor) for name, tensor in here.sink.staged.tensors().items()}


def receive_bare(address, size):
    """The other end of a bare sendfile."""
    here.buffer = view = getattr(here, "buffer", None) or memoryview(bytearray(size))
    with socket.create_connection(address) as connection:
        while view:
            view = view[connection.recv_into(view, 0, socket.MSG_WAITALL) :]


def join(master, port, rank, world):
    os.environ.update(MASTER_ADDR=master, MASTER_PORT=str(port), RANK=str(rank), WORLD_SIZE=str(world))
    os.environ.update(LOCAL_RANK="0", LOCAL_SIZE="1", DS_ACCELERATOR="cpu")
    dist.init_process_group("gloo", timeout=timedelta(seconds=600))


def build(path, layout, lora=False, dtype=torch.float32):
    """The model that this rank trains. Returns its bytes."""
    torch.manual_seed(0)
    model = helpers.load(path, dtype=dtype)
    size, world = sum(parameter.nbytes for parameter in model.parameters()), dist.get_world_size()
    if lora:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False))
    if layout == "zero3":
        import deepspeed

        zero = {"stage": 3, "stage3_param_persistence_threshold": 0}
        config = {"train_batch_size": world, "zero_optimization": zero}
        model = deepspeed.initialize(model=model, config=config, dist_init_required=False)[0]
    elif layout == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    elif layout in ("fsdp2", "hsdp"):
        from torch.distributed.fsdp import fully_shard

        shape, names = (
            ((world,), ("shard",)) if layout == "fsdp2" else ((2, world // 2), ("replica", "shard"))
        )
        mesh = dist.device_mesh.init_device_mesh("cpu", shape, mesh_dim_names=names)
        for module in [m for m in model.modules() if type(m).__name__.endswith("DecoderLayer")] + [model]:
            fully_shard(module, mesh=mesh)
    here.model = model
    return size


def connect(engines, **options):
    """A new updater; with no engines at all, none."""
    if here.updater:
        here.updater.close()
    own = engines if dist.get_rank() == 0 else None
    here.updater = engines and torchrl_vllm.vLLMRemoteWeightUpdater(own, here.model, lora="merge", **options)


@torch.no_grad()
def change(model=None, share=1.0):
    """Scale that share of the values. The same on a sharded model as on a whole one."""
    model = here.model if model is None else model
    for module in model.modules():
        shards.reshard(module)
    for parameter in model.parameters():
        shards.local(parameter).view(-1)[:: round(1 / share)] *= 1.02


def _memory(kind):
    words = Path("/proc/self/status").read_text().split()
    return int(words[words.index(f"{kind}:") + 1]) << 10


def push(**options):
    """The report's figures or the error, with the most private memory that it took, and the shared memory."""
    ctypes.CDLL(None).malloc_trim(0)
    before, peaks, done = _memory("RssAnon"), [0], threading.Event()
    watcher = threading.Thread(
        target=lambda: peaks.extend(_memory("RssAnon") for _ in iter(lambda: done.wait(0.01), True))
    )
    watcher.start()
    try:
        report = here.updater.push_weights(**options)
        report = report.result() if options.get("wait") is False else report
    except torchrl_vllm.SyncError as error:
        return {"error": str(error)}
    finally:
        done.set()
        watcher.join()
    memory = {"buffers": max(0, max(peaks) - before), "shared": _memory("RssShmem")}
    return {**vars(report), "failed": list(map(str, report.failed.values())), **memory}


def verify():
    return max(here.updater.verify().values(), default=0)


def updater_call(name, *arguments):
    getattr(here.updater, name)(*arguments)


def listening_on():
    """The ports of this host on which somebody waits."""
    return [each.laddr.port for each in psutil.net_connections() if each.status == psutil.CONN_LISTEN]


def plant(folder):
    faults.install(Path(folder))


def gather_and_broadcast(store, rank, size, shapes=None):
    """PyTorch's own way: every rank gathers each tensor, and the first broadcasts it. Engine hosts pass ``shapes``."""
    group = None
    if rank is not None:
        patience = timedelta(seconds=600)
        group = dist.ProcessGroupGloo(dist.TCPStore(*store, timeout=patience), rank, size, patience)
    began = time.perf_counter()
    if shapes:
        tensors = map(torch.empty, shapes)
    else:
        tensors = (
            p.full_tensor() if shards.is_sharded(p) else p for p in map(torch.detach, here.model.parameters())
        )
    for tensor in tensors:
        if group:
            group.broadcast([tensor]).wait()
    return time.perf_counter() - began


def shapes():
    return [tuple(parameter.shape) for parameter in here.model.parameters()]


if __name__ == "__main__":
    here.address, answers = sys.argv[1], os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    torch.set_num_threads(1)
    with here.running, contextlib.suppress(EOFError):
        while True:
            name, arguments, options = pickle.load(sys.stdin.buffer)
            try:
                answer = globals()[name](*arguments, **options), None
            except Exception:
                answer = None, traceback.format_exc()
            pickle.dump(answer, answers)
            answers.flush()
    os._exit(0)  # A process group whose members have left may not end.
