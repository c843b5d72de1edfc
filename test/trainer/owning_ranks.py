"""Run by torchrun on four ranks: the ranges that they own, put together, against the same model gathered."""

import json
import os
import sys

import torch
import torch.distributed as dist
from helpers import load
from peft import LoraConfig, get_peft_model
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from torchrl_vllm.protocol.ranks import Allocate, Copy, ListRanges, ReadModel, Sharing
from torchrl_vllm.trainer import shards
from torchrl_vllm.trainer.capture import RankCapture, SourceCache
from torchrl_vllm.trainer.owner import Owner
from torchrl_vllm.wire.chunks import Partition
from torchrl_vllm.wire.layout import Layout

dist.init_process_group("gloo")
line = dist.device_mesh.init_device_mesh("cpu", (4,))
square = dist.device_mesh.init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b"))
LINEAR = {"target_modules": ["q_proj", "o_proj", "embed_tokens"]}
LORAS = {
    "plain": None,
    "lora": LINEAR,
    "dora": {"target_modules": ["q_proj"], "use_dora": True},
    "experts": {
        "target_modules": [],
        "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
    },
}


def layers(model):
    return [module for module in model.modules() if type(module).__name__.endswith("DecoderLayer")]


def fsdp2(model, mesh=line):
    for module in (*layers(model), model):
        fully_shard(module, mesh=mesh)
    return model


def with_tp(model):
    for layer in layers(model):
        parallelize_module(
            layer.self_attn, square["b"], {"k_proj": ColwiseParallel(), "o_proj": RowwiseParallel()}
        )
    return fsdp2(model, square["a"])


def zero3(model):
    import deepspeed

    zero = {"stage": 3, "stage3_param_persistence_threshold": 0}
    return deepspeed.initialize(model=model, config={"train_batch_size": 4, "zero_optimization": zero})[0]


def compare(model, ties):
    capture = RankCapture(model, model, [0, 1, 2, 3], SourceCache(), owner := Owner(60))
    ask = lambda request: capture.handle(request, lambda: None)  # noqa: E731
    ask(ReadModel())
    claims, part = ask(ListRanges("merged", Sharing(True, True, ties), "")).ranges, capture.part("merged")
    layout = Layout(part.manifest.specs)
    ask(Allocate("weights", "merged", 1, layout.text, 1024, 0, []))
    ask(Copy("merged", 1))
    snapshot, gather, worst = owner.snapshot(1), shards.Gatherer(), 0.0
    for item in part.items:
        for spec, whole in zip(item.specs, item.build(gather(item.inputs)), strict=True):
            if held := snapshot.portion.held.get(spec.name):
                expected = whole.reshape(-1)[held.first : held.first + held.elements]
                worst = max(worst, float((snapshot.values(spec.name) - expected).abs().max()))
    gathered = sum(
        spec.numel
        for item, share in capture._divisions["merged"][1].steps
        if share is True
        for spec in item.specs
    )
    dist.all_gather_object(found := [None] * 4, (claims, worst, gathered))
    partition, total = (
        Partition.of(layout, [row[0] for row in found], 1024),
        sum(s.numel for s in layout.specs),
    )
    return {
        "worst": max(row[1] for row in found),
        "busiest": max(partition.owned_bytes) / layout.nbytes,
        "gathered": sum(row[2] for row in found) / total,
    }


results = {}
wraps = {
    "fsdp2": fsdp2,
    "hsdp": lambda model: fsdp2(model, square),
    "ddp": torch.nn.parallel.DistributedDataParallel,
    "tp": with_tp,
    "zero3": zero3,
}
for layout, wrap in wraps.items():
    for name, lora in LORAS.items() if layout != "tp" else [("plain", None)]:
        torch.manual_seed(0)
        model = load(sys.argv[1])
        model = wrap(
            get_peft_model(model, LoraConfig(r=3, init_lora_weights=False, **lora)) if lora else model
        )
        with torch.no_grad():
            results[f"{layout}-{name}"] = compare(model, [["lm_head.weight", "model.embed_tokens.weight"]])
if not dist.get_rank():
    print("RESULT", json.dumps(results), flush=True)
dist.barrier()
os._exit(0)
