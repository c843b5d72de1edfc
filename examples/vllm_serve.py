"""Sync a stock vLLM server.

VLLM_SERVER_DEV_MODE=1 vllm serve MODEL --enable-scale-out --host 127.0.0.1
python examples/vllm_serve.py MODEL http://127.0.0.1:8000
"""

import sys

import torch
from transformers import AutoModelForCausalLM

from torchrl_vllm import HTTPEngine, vLLMRemoteWeightUpdater

name, url = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

with HTTPEngine(url) as engine, vLLMRemoteWeightUpdater([engine], model=model) as updater:
    for _ in range(2):
        [sample] = engine.generate(["Once upon a time"], max_tokens=16)
        ids = torch.tensor([sample.prompt_token_ids + sample.token_ids])
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"trained on a sample from version {sample.version}: {updater.push_weights()}")
    print("verified:", updater.verify())
