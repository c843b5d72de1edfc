"""
LoRA with a sharded trainer
===========================

Two FSDP2 ranks train a LoRA adapter. Every rank runs the same ``push_weights()``, and only rank 0 has an engine.
We compare merging the adapter into the weights with sending it alone.
"""

# %%
# One rank
# --------
# The updater takes the model as it is trained: sharded, and wrapped by PEFT. Under ``torchrun`` this function
# would be the whole script.

import multiprocessing
import os
import tempfile

import matplotlib.pyplot as plt
import torch
import torch.distributed as dist
import toy
from peft import LoraConfig, get_peft_model
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

from torchrl_vllm import LocalEngine, vLLMRemoteWeightUpdater


def train(rank, folder, engine, results):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=2)
    model = get_peft_model(
        AutoModelForCausalLM.from_pretrained(folder), LoraConfig(r=8, target_modules="all-linear")
    )
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    for module in (*model.base_model.model.model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    ids = torch.randint(2, 40, (2, 16))
    for lora in ("adapter", "merge"):
        with vLLMRemoteWeightUpdater([engine] if rank == 0 else None, model, lora=lora) as updater:
            for _ in range(3):
                model(input_ids=ids, labels=ids).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                report = updater.push_weights()
            gap = max(updater.verify().values())
        if rank == 0:
            results.put((lora, report.bytes_sent, gap))
    dist.destroy_process_group()


# %%
# Two ranks
# ---------
# An engine needs ``enable_lora=True`` to take an adapter. Without it, ``lora="auto"`` merges.

fork = multiprocessing.get_context("fork")
with (
    tempfile.TemporaryDirectory() as folder,
    LocalEngine(toy.save_model(folder), dtype="float32", enable_lora=True) as engine,
):
    results = fork.Queue()
    ranks = [fork.Process(target=train, args=(rank, folder, engine, results)) for rank in range(2)]
    for process in ranks:
        process.start()
    outcomes = [results.get(timeout=300) for _ in range(2)]
    for process in ranks:
        process.join()

for lora, sent, gap in outcomes:
    print(f"{lora}: {sent} bytes a sync, verified to {gap:.0e}")
plt.bar([lora for lora, _, _ in outcomes], [sent / 1e3 for _, sent, _ in outcomes])
plt.ylabel("kB a sync")
