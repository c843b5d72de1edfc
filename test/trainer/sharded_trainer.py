"""Run by torchrun on two ranks: trains a step under each layout, syncs, and prints each engine's gap."""

import json
import os
import pickle
import sys

import torch
import torch.distributed as dist
from helpers import PROBES, load, logprobs, perturb
from peft import LoraConfig, get_peft_model
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from torchrl_vllm import SyncError, vLLMRemoteWeightUpdater
from torchrl_vllm.trainer import shards
from torchrl_vllm.wire import fault_points

engines, path = pickle.loads(bytes.fromhex(sys.argv[1]))
dist.init_process_group("gloo")
rank = dist.get_rank()
engines = engines if rank == 0 else None


def build(lora):
    torch.manual_seed(0)
    model = perturb(load(path))
    config = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    return get_peft_model(model, config) if lora else model


def adamw(model):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-3)


def ddp(model):
    return torch.nn.parallel.DistributedDataParallel(model), adamw(model)


def fsdp2(model):
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    for module in [m for m in model.modules() if type(m).__name__.endswith("DecoderLayer")] + [model]:
        fully_shard(module, mesh=mesh)
    return model, adamw(model)


def zero(stage):
    def wrap(model):
        import deepspeed

        optimization = {"stage": stage, "stage3_param_persistence_threshold": 200, "reduce_bucket_size": 1e6}
        config = {
            "train_batch_size": 2,
            "zero_optimization": optimization,
            "zero_allow_untested_optimizer": True,
        }
        return deepspeed.initialize(model=model, optimizer=adamw(model), config=config)[0], None

    return wrap


def accelerate(model):
    from accelerate import Accelerator

    return Accelerator(cpu=True).prepare(model, adamw(model))


def train(model, optimizer):
    ids = torch.tensor(PROBES[:1])
    loss = model(input_ids=ids, labels=ids).loss
    if optimizer is None:
        model.backward(loss)
        model.step()
    else:
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def say(**values):
    os.write(1, f"\nRESULT {json.dumps({'rank': rank, **values})}\n".encode())


def gaps_to(model):
    expected = logprobs(model, PROBES[0])
    return [float((torch.tensor(e.score(PROBES)[0]) - expected).abs().max()) for e in engines or ()]


def push_changed(case, updater, model, weights=lambda: None):
    for module in model.modules():
        shards.reshard(module)  # Or the change would go to the copy that the last forward pass gathered.
    perturb(model)
    report = updater.push_weights(weights())
    say(case=case, version=report.version, gaps=gaps_to(model))


def failure_of(push):
    try:
        push()
    except SyncError as error:
        return str(error)


layouts = {"ddp": ddp, "accelerate": accelerate, "fsdp2": fsdp2, "zero2": zero(2), "zero3": zero(3)}
for name, wrap in layouts.items():
    for lora in (None, "merge", "adapter"):
        model, optimizer = wrap(build(lora))
        with vLLMRemoteWeightUpdater(engines, model, lora=lora or "auto") as updater:
            gaps = []
            for wait in (True, False):
                train(model, optimizer)
                report = updater.push_weights() if wait else updater.push_weights(wait=False).result(120)
                gaps += gaps_to(model)
            say(case=f"{name}-{lora}", gaps=gaps, version=report.version, verified=len(updater.verify()))

with vLLMRemoteWeightUpdater(engines, model := build(None)) as updater:
    push_changed("plain", updater, model)

mesh, whole = dist.device_mesh.init_device_mesh("cpu", (2,)), torch.arange(105.0).view(7, 5, 3)
cuts = {
    "uneven": (whole, mesh, [Shard(0)]),
    "one rank empty": (whole[:1], mesh, [Shard(0)]),
    "columns": (whole, mesh, [Shard(1)]),
    "replicated": (whole, mesh, [Replicate()]),
    "hybrid": (whole.bfloat16(), dist.device_mesh.init_device_mesh("cpu", (1, 2)), [Replicate(), Shard(0)]),
}
gathered = shards.Gatherer()([distribute_tensor(*cut) for cut in cuts.values()])
say(
    case="placements",
    **{name: cuts[name][0].equal(found) for name, found in zip(cuts, gathered, strict=True)},
)

model, _ = fsdp2(build(None))
with vLLMRemoteWeightUpdater(engines, model, timeout=8) as updater:
    push_changed("state_dict", updater, model, model.state_dict)
    for caller in (0, 1):
        say(
            case=f"only-{caller}-calls",
            error=failure_of(updater.push_weights) if rank == caller else "absent",
        )
        dist.barrier()
    push_changed("recovered", updater, model)
    if rank == 1:
        fault_points.planted["capture"] = lambda _: (_ for _ in ()).throw(SyncError("out of memory"))
    say(case="rank-1-fails", error=failure_of(updater.push_weights))
    fault_points.planted.clear()
    push_changed("after-failure", updater, model)
    before = [engine.version for engine in engines or ()]
    if rank == 1:
        fault_points.planted["capture"] = lambda _: os._exit(0)
    error = failure_of(updater.push_weights)
    say(case="rank-1-dies", error=error, unchanged=before == [engine.version for engine in engines])
os._exit(0)
