"""Run by torchrun, with a GPU for each rank: FSDP2 steps and pushes, to pickled engines or to a parameter server."""

import contextlib
import pickle
import sys

import torch
import torch.distributed as dist
from gpu_parts import ROWS, check_published, step
from helpers import gap, load
from simulated_gpu.plugin import gpus
from torch.distributed.tensor import DTensor, Shard

from torchrl_vllm import ParameterServer, vLLMRemoteWeightUpdater
from torchrl_vllm.recipes.config import make_config
from torchrl_vllm.recipes.learner import Learner
from torchrl_vllm.recipes.loading import with_lora
from torchrl_vllm.recipes.ranks import joined
from torchrl_vllm.trainer import shards

path, *pickled = sys.argv[1:]


def whole_on_the_host(model, config):
    plain = with_lora(load(path), config.lora)
    plain.load_state_dict({name: tensor.full_tensor().cpu() for name, tensor in model.state_dict().items()})
    return plain


def offload(model):
    """As ``CPUOffloadPolicy`` leaves it: the shards are on the host, and their group is not."""
    for parameter in model.parameters():
        parameter._local_tensor = parameter._local_tensor.cpu()


def check_gathering(mesh):
    whole = torch.arange(48.0).view(6, 8)
    for dim in (0, 1):
        own = whole.chunk(mesh.size(), dim)[dist.get_rank()].contiguous()
        tensor = DTensor.from_local(own.cuda(), mesh, [Shard(dim)])
        for local in (own.cuda(), own):
            tensor._local_tensor = local
            gathered = *shards.Gatherer()([tensor]), *shards.gather_together([tensor])
            assert all(found.cpu().equal(whole) for found in gathered)


with gpus(), joined() as ranks, contextlib.ExitStack() as stack:
    if not dist.is_initialized():  # The recipe would leave one rank unsharded.
        dist.init_process_group("nccl")
        stack.callback(dist.destroy_process_group)
    assert torch.cuda.current_device() == dist.get_rank()
    engines = pickle.loads(bytes.fromhex(pickled[0])) if pickled and ranks.is_first else []
    if not pickled:
        server = ranks.on_first(lambda: stack.enter_context(ParameterServer()))
        handle = pickle.loads(bytes.fromhex(ranks.from_first(pickle.dumps(server).hex())))
        server = server or stack.enter_context(handle)
    for rank in (0, 4):
        keys = {"lora.rank": rank, "optimizer.lr": 0.01, "trainer.precision": "float32"}
        learner = Learner(config := make_config({"model": path, **keys}), ranks.device)
        step(learner, ROWS[dist.get_rank() :: dist.get_world_size()])
        plain = whole_on_the_host(learner.model, config)
        if pickled:
            with vLLMRemoteWeightUpdater(engines, learner.model, lora="merge") as updater:
                # On a stream of the caller's own, which the threads that gather must follow.
                (stream := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(stream), torch.no_grad():
                    for parameter in learner.model.parameters():
                        parameter.mul_(1)
                    updater.push_weights()
                torch.cuda.synchronize()
                updater.verify()
            assert all(gap(engine, plain) < 5e-3 for engine in engines)
        else:
            for change in (lambda model: None, offload):
                change(learner.model)
                server.publish(learner.model)
                check_published(server, plain)
    check_gathering(dist.device_mesh.init_device_mesh("cuda", (dist.get_world_size(),)))
    print("PASSED")
