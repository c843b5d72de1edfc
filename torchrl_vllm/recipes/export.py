"""``torchrl-vllm export``: any checkpoint of a run, as a folder for ``from_pretrained``."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

from ..errors import ConfigError, loading_model, require
from ..textfiles import read_record
from ..trainer.export import check_is_new, drafting, save_merged
from .keys import Config, LoraKeys
from .outputs import FORMAT, LABEL, LABEL_FORMAT


def _describe(path: Path) -> tuple[Path, dict[str, Any]]:
    """The checkpoint, and what it was trained from. A run's folder stands for its last checkpoint."""
    if (path / LABEL).exists():
        return path, read_record(path / LABEL, LABEL_FORMAT, "model", "lora")
    for run in (path, path.resolve().parent):  # The first release labelled only the run.
        if (run / "checkpoint.json").exists():
            record = read_record(run / "checkpoint.json", FORMAT, "model", "lora", "step")
            last = run / record.get("folder", f"checkpoint-{record['step']}")
            if run == path or last == path.resolve():
                return last, record
    raise ConfigError(
        f"{path} is not a whole checkpoint. Name a run's output_dir, a checkpoint-N in it, or a store."
    )


def export(path: Path, target: Path) -> None:
    checkpoint, record = _describe(path)
    check_is_new(target)
    require("transformers", "vllm")
    import torch
    from transformers import AutoTokenizer

    from .loading import load_model

    model = load_model(
        Config(model=record["model"], lora=LoraKeys(**record["lora"])), None, torch.device("cpu")
    )
    trained = {
        name: parameter.data for name, parameter in model.named_parameters() if parameter.requires_grad
    }
    if record.get("layout", "torch") == "torch":
        import torch.distributed.checkpoint as dcp

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            dcp.load({"model": trained}, checkpoint_id=checkpoint, no_dist=True)
    else:
        require("deepspeed", "deepspeed")
        from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

        state = get_fp32_state_dict_from_zero_checkpoint(str(checkpoint), "state", True, lazy_mode=True)
        for name, tensor in trained.items():
            tensor.copy_(state[name].contiguous())
    with drafting(target) as draft:
        save_merged(model, draft, write=True)
        with loading_model(record["model"]):
            AutoTokenizer.from_pretrained(record["model"]).save_pretrained(draft)
    print(f"Wrote step {record['step']} to {target}")
