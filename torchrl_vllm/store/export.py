"""A stored version as transformers takes it: with its configuration and tokenizer, or as a folder."""

from __future__ import annotations

import contextlib
import json
import logging
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import ConfigError, loading_model, require
from ..trainer.export import check_is_new, drafting, save_tensors
from .reader import Rebuilt, StoreReader

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger("torchrl_vllm")


def config_of(version: Rebuilt, model: str | None) -> str:
    """The text of a ``config.json``: that of ``model`` if one is named, and otherwise the store's."""
    from transformers import AutoConfig

    text = version.model.about.config
    if model:
        with loading_model(model):
            text = AutoConfig.from_pretrained(model, trust_remote_code=False).to_json_string()
    if not text:
        raise ConfigError(
            f"Version {version.name.version} was published as bare tensors, so the store does not know their model. "
            "Name one of the same architecture, as --model or model=."
        )
    config = {key: value for key, value in json.loads(text).items() if key != "torch_dtype"}
    return json.dumps({**config, "dtype": version.dtype}, indent=2)


def tokenizer_of(version: Rebuilt, model: str | None) -> PreTrainedTokenizerBase | None:
    """Nothing is downloaded on a store's word."""
    from transformers import AutoTokenizer
    from transformers.utils import cached_file

    if model:
        with loading_model(model):
            return AutoTokenizer.from_pretrained(model, trust_remote_code=False)
    with contextlib.suppress(OSError, ValueError):
        if cached_file(name := version.model.about.name, "tokenizer_config.json", local_files_only=True):
            return AutoTokenizer.from_pretrained(name, local_files_only=True, trust_remote_code=False)
    return None


def export(url: str, number: int | None, target: Path, model: str | None) -> None:
    """``torchrl-vllm export``, for a store."""
    check_is_new(target)
    require("transformers", "vllm")
    store = StoreReader(url)
    version = store.rebuild(store.newest() if number is None else number)
    about, config, tokenizer = version.model.about, config_of(version, model), tokenizer_of(version, model)
    with drafting(target) as draft:
        save_tensors(version.tensors().items(), draft)
        (draft / "config.json").write_text(config)
        if about.generation_config:
            (draft / "generation_config.json").write_text(about.generation_config)
        if tokenizer is not None:
            tokenizer.save_pretrained(draft)
    if tokenizer is None:
        logger.warning(
            "%s has no tokenizer: that of %r is not on this host. Name one with --model.", target, about.name
        )
    print(f"Wrote version {version.name.version} to {target}")
