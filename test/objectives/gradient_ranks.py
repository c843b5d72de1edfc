"""Run on two ranks by test_ranks.py: the sharded gradient is that of the plain computation on all ranks' rows."""

import itertools
import os
import sys

os.environ["DS_ACCELERATOR"] = "cpu"
os.environ["CUDA_VISIBLE_DEVICES"] = ""

import deepspeed
import torch
import torch.distributed as dist
from helpers import load
from objective_parts import error_of, losses, mixed_rows, plain_gradient
from peft import LoraConfig, get_peft_model
from torch.distributed.fsdp import fully_shard

from torchrl_vllm import TokenActor

tied, moe, recurrent = sys.argv[1:]
dist.init_process_group("gloo")
rank, rows = dist.get_rank(), mixed_rows()


def build(path, lora, checkpointing):
    torch.manual_seed(0)
    model = load(path).train()
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return (
        get_peft_model(model, LoraConfig(r=4, target_modules=lora, init_lora_weights=False))
        if lora
        else model
    )


def distributed(model, layout):
    if layout == "ddp":
        return torch.nn.parallel.DistributedDataParallel(model)
    if layout == "zero3":
        zero = {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 1e6}
        settings = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero, "gradient_clipping": 0}
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0)
        return deepspeed.initialize(model=model, optimizer=optimizer, config=settings)[0]
    own_head = [] if model.config.tie_word_embeddings else [model.get_output_embeddings()]
    for module in (
        *(m for m in model.modules() if type(m).__name__.endswith("DecoderLayer")),
        *own_head,
        model,
    ):
        fully_shard(module, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
    return model


def gradient(model, actor, own_rows):
    """The first rank has more micro-batches."""
    engine = actor.model if isinstance(actor.model, deepspeed.DeepSpeedEngine) else None
    for loss in losses(actor, own_rows, 30):
        if engine:
            engine.set_gradient_accumulation_boundary(False)
            engine.backward(loss)
            engine.step()
        else:
            loss.backward()
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    if engine:
        found = {name: deepspeed.utils.safe_get_full_grad(p).clone() for name, p in trained.items()}
        engine.set_gradient_accumulation_boundary(True)
        engine.step()
        return found
    found = {
        name: p.grad.full_tensor() if hasattr(p.grad, "full_tensor") else p.grad
        for name, p in trained.items()
    }
    model.zero_grad()
    return found


CASES = [
    (tied, None, False),
    (tied, "all-linear", True),
    (moe, None, True),
    (moe, ["q_proj", "lm_head"], False),
    (moe, ["v_proj"], False),
    (recurrent, None, False),
]
for case, layout in itertools.product(CASES, ("ddp", "fsdp2", "zero3")):
    expected, model = plain_gradient(build(*case), rows), build(*case)
    actor = TokenActor(distributed(model, layout))
    assert actor.abilities.finish and actor.abilities.takes_forests == (case[0] != recurrent)
    for shares in ((rows[:8], rows[8:]), (rows, [])):
        error = error_of(gradient(model, actor, shares[rank]), expected)
        assert error < 1e-4, (case, layout, error)
    print("equal", flush=True)
dist.destroy_process_group()
