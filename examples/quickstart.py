"""The README's example. Usage: python examples/quickstart.py [MODEL]"""

import sys

import torch
from transformers import AutoModelForCausalLM

from torchrl_vllm import LocalEngine, vLLMRemoteWeightUpdater

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
with LocalEngine(name) as engine, vLLMRemoteWeightUpdater([engine], model=model) as updater:
    model.model.norm.weight.data *= 0.9  # Your training step.
    print(updater.push_weights())
    print(engine.generate(["2 + 2 ="], max_tokens=4)[0].version)
    print(updater.verify())  # The engine's log-probabilities against the trainer's.
