"""Saves a model as it is trained (sharded, wrapped, with LoRA) as a plain checkpoint."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from . import names, shards
from .source import Source

if TYPE_CHECKING:
    from torch import nn
    from transformers import PreTrainedModel

_FILE_BYTES = 4 << 30


@torch.no_grad()
def save_merged(model: nn.Module, folder: Path, write: bool) -> None:
    """Every rank calls this, and one has ``write``. No rank holds more than one file's worth."""
    from safetensors.torch import save_file

    files: dict[str, str] = {}
    held: dict[str, torch.Tensor] = {}

    def flush() -> None:
        name = f"model-{len(set(files.values())) + 1:05d}.safetensors"
        save_file(held, folder / name, metadata={"format": "pt"})
        files.update(dict.fromkeys(held, name))
        held.clear()

    gather = shards.Gatherer()
    for item in Source(model, None, "").weights(merge=True).items:
        gathered = gather(item.inputs)
        if write:
            if sum(tensor.nbytes for tensor in held.values()) > _FILE_BYTES:
                flush()
            for spec, tensor in zip(item.specs, item.build(gathered), strict=True):
                held[spec.name] = tensor.to("cpu", copy=True).contiguous()
    if not write:
        return
    flush()
    if len(set(files.values())) == 1:
        (folder / next(iter(files.values()))).rename(folder / "model.safetensors")
    else:
        (folder / "model.safetensors.index.json").write_text(
            json.dumps({"metadata": {}, "weight_map": files})
        )
    core: PreTrainedModel = names.language_model(model)
    core.config.save_pretrained(folder)
    core.generation_config.save_pretrained(folder)
