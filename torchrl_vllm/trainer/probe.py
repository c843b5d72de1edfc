"""The trainer's own log-probabilities, which engines are held to."""

from __future__ import annotations

import torch
from torch import nn

from . import names
from .shards import is_a


@torch.no_grad()
def trainer_logprobs(model: nn.Module, token_ids: list[list[int]]) -> torch.Tensor:
    """Collective for a sharded model. Dropout is off for the call."""
    # FSDP2 gathers parameters in hooks on the outermost module that it wraps, and PEFT adds a prefix in its own.
    core = names.language_model(model)
    entry = next((m for m in model.modules() if m is core or is_a(m, "FSDPModule", "PeftModel")), core)
    modes = {module: module.training for module in entry.modules()}
    device = next(entry.parameters()).device
    if is_a(entry, "FSDPModule") and torch.cuda.is_available():
        device = torch.device("cuda")
    ids = torch.tensor(token_ids, device=device)
    try:
        entry.eval()
        logits = entry(input_ids=ids, attention_mask=torch.ones_like(ids)).logits[:, -ids.shape[1] :]
    finally:
        for module, training in modes.items():
            module.training = training
    return logits[:, :-1].float().log_softmax(-1).gather(-1, ids[:, 1:, None]).squeeze(-1).cpu()
