"""Saves a model as it is trained (sharded, wrapped, with LoRA) as a plain checkpoint."""

from __future__ import annotations

import contextlib
import json
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from .. import disk
from ..errors import ConfigError
from . import names, shards
from .source import Source

if TYPE_CHECKING:
    from torch import nn
    from transformers import PreTrainedModel

_FILE_BYTES = 4 << 30


def check_is_new(target: Path) -> None:
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise ConfigError(f"{target} exists and would be overwritten. Name a new folder.")


@contextlib.contextmanager
def drafting(target: Path) -> Iterator[Path]:
    """A folder that becomes ``target`` once the block has filled it."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{target.name}-", dir=target.parent) as scratch:
        (draft := Path(scratch, "model")).mkdir()
        yield draft
        disk.sync_tree(draft)
        draft.rename(target)


def save_tensors(tensors: Iterable[tuple[str, torch.Tensor]], folder: Path) -> None:
    """It holds one file's worth at a time."""
    from safetensors.torch import save_file

    files: dict[str, str] = {}
    held: dict[str, torch.Tensor] = {}

    def flush() -> None:
        name = f"model-{len(set(files.values())) + 1:05d}.safetensors"
        save_file(held, folder / name, metadata={"format": "pt"})
        files.update(dict.fromkeys(held, name))
        held.clear()

    size = 0
    for name, tensor in tensors:
        if size > _FILE_BYTES:
            flush()
            size = 0
        held[name] = tensor.to("cpu", copy=True).contiguous()
        size += tensor.nbytes
    flush()
    if len(set(files.values())) == 1:
        (folder / next(iter(files.values()))).rename(folder / "model.safetensors")
    else:
        (folder / "model.safetensors.index.json").write_text(
            json.dumps({"metadata": {}, "weight_map": files})
        )


@torch.no_grad()
def save_merged(model: nn.Module, folder: Path, write: bool) -> None:
    """Every rank calls this, and one has ``write``."""
    gather, items = shards.Gatherer(), Source(model, None, "").weights(merge=True).items
    if not write:
        for item in items:
            gather(item.inputs)
        return
    built = (zip(item.specs, item.build(gather(item.inputs)), strict=True) for item in items)
    save_tensors(((spec.name, tensor) for pairs in built for spec, tensor in pairs), folder)
    core: PreTrainedModel = names.language_model(model)
    core.config.save_pretrained(folder)
    core.generation_config.save_pretrained(folder)
