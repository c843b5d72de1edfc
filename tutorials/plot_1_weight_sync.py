"""
Sync weights from a TorchRL collector
=====================================

A collector generates on a vLLM engine while the trainer changes its model. We watch the two drift apart, and
snap back together at each ``update_policy_weights_()``.
"""

# %%
# An engine, a policy and an updater
# ----------------------------------
# The engine is real vLLM in its own process. The policy sends it requests; the updater sends it weights.

import tempfile

import matplotlib.pyplot as plt
import torch
import toy
from torchrl.collectors.llm import LLMCollector
from torchrl.envs.llm import ChatEnv
from transformers import AutoModelForCausalLM, AutoTokenizer

from torchrl_vllm import LocalEngine, vLLMPolicy, vLLMRemoteWeightUpdater

folder = tempfile.TemporaryDirectory()
path = toy.save_model(folder.name)
model, tokenizer = AutoModelForCausalLM.from_pretrained(path), AutoTokenizer.from_pretrained(path)
engine = LocalEngine(path, dtype="float32")
updater = vLLMRemoteWeightUpdater([engine], model=model)

questions = torch.utils.data.DataLoader([{"query": f"code {n}?"} for n in range(100)], batch_size=1)
collector = LLMCollector(
    ChatEnv.from_dataloader(questions, tokenizer=tokenizer),
    policy=vLLMPolicy([engine], generate_kwargs={"max_new_tokens": 8}),
    weight_updater=updater,
    dialog_turns_per_batch=1,
    total_dialog_turns=12,
    reset_at_each_iter=True,
)

# %%
# Train, and sync every third step
# --------------------------------
# Each batch carries the engine's log-probabilities and the version that produced them.

optimizer, gaps, versions = torch.optim.AdamW(model.parameters(), lr=1e-3), [], []
for step, batch in enumerate(collector, 1):
    turn = batch.reshape(-1)[0]
    ids = turn["tokens", "full"]
    log_probs = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(-1, ids[1:, None])[:, 0]
    gaps.append((log_probs - turn["log_probs", "full"][1:]).abs().max().item())
    versions.append(int(turn["weight_version"]))
    (-log_probs.mean()).backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 3 == 0:
        collector.update_policy_weights_()

print(updater.last_report)
plt.semilogy(range(1, 13), gaps, "o-")
plt.xticks(range(1, 13), [f"{step}\nv{version}" for step, version in enumerate(versions, 1)])
plt.ylabel("largest gap between engine and trainer, in nats")

# %%
# Ask for proof
# -------------
# ``verify`` makes the same comparison on probe sequences, and raises if an engine is off.

print(updater.verify())
for resource in (updater, engine):
    resource.close()
folder.cleanup()
