"""What published weights say of their model, so that a store can turn them into a folder again."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING

from torch import nn

from ..protocol.parameter_server import AboutModel, Announce
from .names import language_model
from .shards import is_a

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def announcement(weights: object, precision: str) -> Announce:
    """Bare tensors say nothing."""
    if isinstance(weights, str | os.PathLike):
        folder = Path(weights).absolute()
        files = folder / "config.json", folder / "generation_config.json"
        config, generation = (file.read_text() if file.is_file() else "" for file in files)
        return Announce(AboutModel(str(folder), config, generation, precision), [])
    if not isinstance(weights, nn.Module) or not is_a(model := language_model(weights), "PreTrainedModel"):
        return Announce(AboutModel(precision=precision), [])
    return _of_model(model, precision)


def _of_model(model: PreTrainedModel, precision: str) -> Announce:
    name, generation = model.name_or_path, getattr(model, "generation_config", None)
    config = json.loads(model.config.to_json_string())
    config["architectures"] = [type(model).__name__.removeprefix("FSDP")]  # As save_pretrained has it.
    about = AboutModel(
        os.path.abspath(name) if os.path.isdir(name) else name,
        json.dumps(config),
        generation.to_json_string() if generation else "",
        precision,
    )
    return Announce(about, sorted(getattr(model, "_keep_in_fp32_modules_strict", None) or ()))
