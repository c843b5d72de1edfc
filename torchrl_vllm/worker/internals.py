"""The names that a commit needs of vLLM. An engine that lacks one is refused at its start, with its weights whole."""

from __future__ import annotations

import operator
import pkgutil
from collections.abc import Iterator

from ..protocol import release_of
from . import compat, kept_cache

_RELOAD = "vllm.model_executor.model_loader.reload"
_LAYERS = "vllm.model_executor.layers"
ALWAYS = {
    "vllm.config": ["set_current_vllm_config"],
    "vllm.distributed": ["get_ep_group", "get_tp_group"],
    "vllm.distributed.kv_transfer": ["get_kv_transfer_group", "has_kv_transfer_group"],
    "vllm.distributed.kv_transfer.kv_connector.v1": ["KVConnectorBase_V1.reset_cache"],
    f"{_LAYERS}.attention": ["is_deferred_attention_layer"],
    f"{_LAYERS}.linear": ["UnquantizedLinearMethod"],
    f"{_LAYERS}.vocab_parallel_embedding": ["UnquantizedEmbeddingMethod", "VocabParallelEmbedding"],
    "vllm.model_executor.model_loader": ["get_model_loader"],
    _RELOAD: ["finalize_layerwise_processing", "initialize_layerwise_reload"],
    f"{_RELOAD}.layerwise": [
        "_get_original_loader",
        "_layerwise_process",
        "_place_kernel_tensors",
        "get_layerwise_info",
    ],
    f"{_RELOAD}.meta": ["SKIP_TENSORS"],
    f"{_RELOAD}.sanitize": ["restore_layer_refs"],
    f"{_RELOAD}.utils": ["get_layer_params_buffers"],
    "vllm.v1.engine.core": [f"EngineCore.{method}" for method in kept_cache.OF_THE_CORE],
    "vllm.v1.engine.llm_engine": [
        f"LLMEngine.{method}"
        for method in ("reset_encoder_cache", "reset_prefix_cache", "set_weight_version", "sleep", "wake_up")
    ],
}
WITH_LORA = {
    "vllm.lora.lora_model": ["LoRAModel.clone", "LoRAModel.from_lora_tensors"],
    "vllm.lora.peft_helper": ["PEFTHelper"],
    "vllm.lora.utils": ["parse_fine_tuned_lora_name"],
    "vllm.model_executor.models.utils": ["WeightsMapper.get_rename_mapper", "is_pp_missing_parameter"],
}
# Older releases do without these. In a newer one, doing without would leave derived weights stale.
FROM_0_35 = {
    _RELOAD: ["finish_reload", "start_reload", "weight_update_active"],
    "vllm.model_executor.model_loader.weight_utils": ["finalize_model_weights"],
    "vllm.v1.worker.extensible_kv_cache": ["kv_cache_lent_for_weight_update"],
}
_OF_A_LAYERS_INFO = ["kernel_non_persistent_buffers", "kernel_tensors", "reset", "restore_metadata"]


def _lacking(owner: object, title: str, names: list[str]) -> Iterator[str]:
    for name in names:
        try:
            operator.attrgetter(name)(owner)
        except AttributeError:
            yield f"{title}.{name}"


def _lacking_in_modules(wanted: dict[str, list[str]]) -> Iterator[str]:
    for module, names in wanted.items():
        try:
            yield from _lacking(pkgutil.resolve_name(f"{module}:"), module, names)
        except ImportError:
            yield module


def _missing(worker: compat.Worker) -> list[str]:
    tables, of_worker = [ALWAYS], ["sleep", "wake_up", "model_runner.get_model"]
    if release_of(compat.version()) >= (0, 35):
        tables.append(FROM_0_35)
        of_worker.append("model_runner.on_target_weights_replaced")
    if worker.vllm_config.lora_config is not None:
        tables.append(WITH_LORA)
        of_worker += [
            f"model_runner.lora_manager.{name}" for name in ("_load_adapter", "remove_all_adapters")
        ]
    if worker.vllm_config.speculative_config is not None:
        of_worker.append("model_runner.get_draft_model")
    missing = [name for table in tables for name in _lacking_in_modules(table)]
    if missing := missing + list(_lacking(worker, "Worker", of_worker)):
        return missing
    from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info

    return list(
        _lacking(get_layerwise_info(compat.model_of(worker)), "LayerReloadingInfo", _OF_A_LAYERS_INFO)
    )


def refusal(worker: compat.Worker) -> str | None:
    if not (missing := _missing(worker)):
        return None
    return (
        f"vLLM {compat.version()} has no {', '.join(missing)}, which a sync needs. Upgrade torchrl-vllm, or install "
        "a vLLM that it supports: pip install 'torchrl-vllm[vllm]'."
    )
