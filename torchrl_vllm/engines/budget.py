"""How much of a GPU an engine needs, from its model's configuration alone; and what it gets of one that it shares."""

from __future__ import annotations

import json
import logging
import math
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import torch

from ..errors import EngineError
from ..net.messages import Json

if TYPE_CHECKING:
    from transformers import PretrainedConfig

logger = logging.getLogger("torchrl_vllm")

GB = 1e9
USUAL_SHARE = 0.3  # Left alone, vLLM takes nearly all of a GPU.
_SEQUENCES = 256  # At once. vLLM's own 1,024 would take gigabytes to sample from.
WHEN_SHARING: Json = {
    "max_model_len": -1,
    "max_num_seqs": _SEQUENCES,
}  # The first is whatever fits the cache.
FEWEST_TOKENS = 8192  # Of context, where nobody says how many are needed.
KEPT_ASLEEP = 1.5 * GB  # CUDA's context, its libraries and the graphs.
_AMPLE_TOKENS = 32_768
_LEAST_CACHE = 0.5 * GB  # So that an estimate which is a little low still leaves some.
_PASS_TOKENS = 16_384  # The most that vLLM puts in one pass by default.
_LOGIT_COPIES = 8  # That its sampler holds in float32.


class Footprint(NamedTuple):
    """On each of an engine's GPUs, in bytes: its weights, what it works in, and a token in its cache."""

    weights: float
    working: float
    token: float
    context: int

    def need(self, tokens: int) -> float:
        return self.weights + self.working + self._cache(tokens)

    def _cache(self, tokens: int) -> float:
        return _LEAST_CACHE + tokens * self.token

    def arithmetic(self, tokens: int) -> str:
        return (
            f"{self.need(tokens) / GB:.3g} GB ({self.weights / GB:.3g} of weights, {self.working / GB:.3g} to work "
            f"in, and {self._cache(tokens) / GB:.3g} of cache for {tokens} tokens)"
        )


def footprint(model: str, options: Json) -> Footprint | None:
    """For these options of ``vllm.LLM``. None if transformers does not know the model, which vLLM still may."""
    from transformers import AutoConfig

    try:
        config = AutoConfig.from_pretrained(model, revision=options.get("revision"), trust_remote_code=False)
        return _footprint_of(config, options)
    except Exception as error:  # A model's own code may raise anything.
        logger.debug("The size of %s is not known: %s", model, error)
        return None


def _footprint_of(whole: PretrainedConfig, options: Json) -> Footprint:
    size = 4 if str(options.get("dtype")).removeprefix("torch.") in ("float", "float32") else 2
    tensor, stages = (options.get(f"{kind}_parallel_size", 1) for kind in ("tensor", "pipeline"))
    config = whole.get_text_config()
    usual = config.to_dict()  # As attributes, those that vary from layer to layer would raise.
    width, heads = config.hidden_size, config.num_attention_heads
    if rank := getattr(config, "kv_lora_rank", None):  # Latent attention: each worker has all of it.
        cached = rank + config.qk_rope_head_dim
    else:
        own_heads = math.ceil((usual.get("num_key_value_heads") or heads) / tensor)
        cached = 2 * own_heads * (usual.get("head_dim") or width // heads)
    inner = usual.get("intermediate_size")
    activations = 6 * width + 3 * (inner if isinstance(inner, int) else 4 * width) / tensor
    working = KEPT_ASLEEP + (options.get("max_num_batched_tokens") or _PASS_TOKENS) * activations * size
    working += (options.get("max_num_seqs") or _SEQUENCES) * config.vocab_size * 4 * _LOGIT_COPIES
    return Footprint(
        _weight_bytes(whole, size, options) / tensor / stages,
        working,
        config.num_hidden_layers / stages * cached * size,
        getattr(config, "max_position_embeddings", None) or FEWEST_TOKENS,
    )


def _weight_bytes(config: PretrainedConfig, size: int, options: Json) -> float:
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    has_eyes = hasattr(config, "vision_config")
    with torch.device("meta"):
        model = (AutoModelForImageTextToText if has_eyes else AutoModelForCausalLM).from_config(config)
    every = sum(parameter.numel() for parameter in model.parameters())
    if not (scheme := getattr(config, "quantization_config", None) or options.get("quantization")):
        return every * size
    ends = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
    plain = sum(weight.numel() for weight in ends)
    bits = 4 if re.search(r'bits": 4|fp4|int4|4bit": true', json.dumps(scheme, default=str)) else 8
    return plain * size + (every - plain) * (bits + 0.5) / 8  # With the scales.


def as_share(nbytes: float, total: float) -> float:
    """For ``gpu_memory_utilization``."""
    return math.ceil(1000 * nbytes / total) / 1000


def length_in(options: Mapping[str, object]) -> int | None:
    length = options.get("max_model_len")
    return length if isinstance(length, int) and length > 0 else None


def beside_others(model: str, options: Json, free: float, total: float) -> Json:
    """Defaults for a GPU of which so much is free, where nobody says what the others will yet need."""
    if "gpu_memory_utilization" in options:
        return dict(WHEN_SHARING)
    if (size := footprint(model, options)) is None:
        return {**WHEN_SHARING, "gpu_memory_utilization": USUAL_SHARE}
    tokens = length_in(options) or min(size.context, FEWEST_TOKENS)
    if cache := options.get("kv_cache_memory_bytes"):
        tokens = int(cache // size.token)
    if size.need(tokens) > free:
        raise EngineError(
            f"An engine on {model} needs {size.arithmetic(tokens)} on each GPU, and {free / GB:.3g} GB of "
            f"{total / GB:.3g} are free on the one that it shares. Free some, lower max_model_len, raise "
            "tensor_parallel_size, or give it a GPU of its own. To try all the same, set gpu_memory_utilization."
        )
    ample = min(max(USUAL_SHARE * total, size.need(_AMPLE_TOKENS)), 0.9 * free)
    return {**WHEN_SHARING, "gpu_memory_utilization": as_share(max(ample, size.need(tokens)), total)}
